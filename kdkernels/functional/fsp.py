"""The flow of solution procedure: how one layer's channels relate to the next's."""

from collections.abc import Sequence

from torch import Tensor

from .. import arguments
from ..portable.fsp import formula
from .dispatch import evaluate_portably


def fsp_loss(
    student: Sequence[Tensor], teacher: Sequence[Tensor], *, per_layer: bool = False
) -> Tensor:
    """The mean squared difference of each neighbouring pair's channel products, summed."""
    return evaluate_portably(formula, arguments.fsp(student, teacher, per_layer))
