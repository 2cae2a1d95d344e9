"""The flow of solution procedure."""

from collections.abc import Sequence

from torch import Tensor, nn

from .. import functional


class FSPLoss(nn.Module):
    """See `functional.fsp_loss`."""

    def forward(
        self, student: Sequence[Tensor], teacher: Sequence[Tensor], *, per_layer: bool = False
    ) -> Tensor:
        return functional.fsp_loss(student, teacher, per_layer=per_layer)
