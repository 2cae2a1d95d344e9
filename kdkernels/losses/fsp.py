"""The flow of solution procedure between neighbouring layers (Yim et al., 2017)."""

import itertools
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

from torch import Tensor, nn

from ..core import Job, Kernels, Loss, NoOptions, T
from ..core.arguments import POOL_ADVICE, mismatch
from ..core.maths import matrices, mean
from ..core.portable import Result
from .gram import same_channels
from .heads import pooled_alike
from .products import product, sum_of_squares, times

Layers = Sequence[Tensor]


class Inputs(NamedTuple, Generic[T]):
    student: T
    teacher: T
    next_student: T
    next_teacher: T


def formula(layer: Inputs[Tensor], options: NoOptions) -> Tensor:
    def flow(first: Tensor, second: Tensor) -> Tensor:
        first, second = matrices(first), matrices(second)
        return product(first, second) / max(first.shape[2], 1)

    student = flow(layer.student, layer.next_student)
    return mean((student - flow(layer.teacher, layer.next_teacher)) ** 2)


def portable(layer: Inputs[Tensor], options: NoOptions, needs: Sequence[bool]) -> Result:
    s, t, next_s, next_t = [matrices(each) for each in layer]
    ratio = s.shape[2] / t.shape[2]
    error = product(s, next_s).sub_(product(t, next_t), alpha=ratio)
    scale = 1 / (error.numel() * s.shape[2] ** 2)

    def backward(upstream: Tensor) -> Any:
        own = error.mul_(upstream * (2 * scale))
        theirs = own * -ratio if any(needs[1::2]) else own
        factors = (own, next_s, s), (theirs, next_t, t), (own.mT, s, next_s), (theirs.mT, t, next_t)
        each = zip(factors, layer, needs, strict=True)
        return [times(*these).view(x.shape) if need else None for these, x, need in each]

    return sum_of_squares(error).sum() * scale, backward


def _kernels() -> Kernels[Inputs[Tensor], NoOptions]:
    from ..kernels.gram.fsp import Call

    return Call


FSP = Loss("fsp", Inputs, NoOptions, formula, portable, _kernels, Inputs._fields, tensor_cores=True)


@FSP.function
def fsp_loss(student: Layers, teacher: Layers, *, per_layer: bool = False) -> Job:
    """The mean squared difference of each neighbouring pair's channel products, summed."""
    maps = same_channels(student, teacher)
    if len(maps) < 2:
        raise ValueError("fsp_loss compares neighbouring layers: pass lists of two or more")
    layers = []
    for k in range(len(maps) - 1):
        (s, t, _), (next_s, next_t, _) = maps[k], maps[k + 1]
        for first, second in ((s, next_s), (t, next_t)):
            if first.shape[2:] != second.shape[2:] or first.shape[0] != second.shape[0]:
                raise mismatch("one layer", first, "the next", second, POOL_ADVICE)
        layers.append(Inputs(s, t, next_s, next_t))
    return Job(layers, NoOptions(), per_layer)


def pooled_fsp_losses(students: Layers, teachers: Layers) -> list[Tensor]:
    """One loss for each pair of neighbours, after pooling them to the same positions."""
    neighbours = zip(itertools.pairwise(students), itertools.pairwise(teachers), strict=True)
    return [fsp_loss(pooled_alike(*s), pooled_alike(*t)) for s, t in neighbours]


class FSPLoss(nn.Module):
    """See `functional.fsp_loss`."""

    def forward(self, student: Layers, teacher: Layers, *, per_layer: bool = False) -> Tensor:
        return fsp_loss(student, teacher, per_layer=per_layer)
