"""Attention transfer."""

from torch import Tensor, nn

from .. import functional
from ..arguments import Features


class AttentionTransferLoss(nn.Module):
    """See `functional.attention_transfer_loss`."""

    def __init__(self, p: float = 2, *, variant: str = "code") -> None:
        super().__init__()
        self.p, self.variant = p, variant

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return functional.attention_transfer_loss(
            student, teacher, self.p, variant=self.variant, per_layer=per_layer
        )
