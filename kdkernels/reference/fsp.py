"""The flow of solution procedure: how one layer's channels relate to the next's."""

from collections.abc import Sequence

from torch import Tensor

from .. import arguments
from .common import evaluate, matrices, mean, products, widen


def flow(first: Tensor, second: Tensor) -> Tensor:
    first, second = matrices(first), matrices(second)
    return products(first, second) / max(first.shape[2], 1)


def formula(
    s_first: Tensor, t_first: Tensor, s_second: Tensor, t_second: Tensor, mode: str
) -> Tensor:
    s_first, t_first, s_second, t_second = widen(s_first, t_first, s_second, t_second)
    return mean((flow(s_first, s_second) - flow(t_first, t_second)) ** 2)


def fsp_loss(
    student: Sequence[Tensor], teacher: Sequence[Tensor], *, per_layer: bool = False
) -> Tensor:
    return evaluate(formula, arguments.fsp(student, teacher, per_layer))
