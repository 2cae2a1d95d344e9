"""Neuron selectivity transfer."""

from torch import Tensor, nn

from .. import functional
from ..arguments import Features


class NSTLoss(nn.Module):
    """See `functional.nst_loss`."""

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return functional.nst_loss(student, teacher, per_layer=per_layer)
