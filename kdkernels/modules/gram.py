"""Losses on the channels' Gram matrices."""

from torch import Tensor, nn

from .. import functional
from ..arguments import Features


class GramLoss(nn.Module):
    """See `functional.gram_loss`."""

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return functional.gram_loss(student, teacher, per_layer=per_layer)


class GramAttentionLoss(nn.Module):
    """See `functional.gram_attention_loss`."""

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return functional.gram_attention_loss(student, teacher, per_layer=per_layer)
