"""Similarity preservation."""

from torch import Tensor, nn

from .. import functional
from ..arguments import Features


class SimilarityLoss(nn.Module):
    """See `functional.similarity_loss`."""

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return functional.similarity_loss(student, teacher, per_layer=per_layer)
