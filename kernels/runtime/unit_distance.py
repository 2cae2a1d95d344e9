"""The distance between pairs of short vectors after each is scaled to norm 1, and its gradient.

Attention maps and the rows of a similarity matrix are such vectors. They are small beside the
features, so this works in float64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .packing import Work
from .symmetric import Tensors
from .tiles import span

_BLOCK = tl.constexpr(256)
# Squares are taken at this scale. They then hold every norm from under the floor to 1e290.
_SHRINK = tl.constexpr(2.0**-460)


class Source(NamedTuple):
    """Vectors in `work.parts`, each still to be added up over splits."""

    start: int
    splits: int
    split_stride: int
    pitch: int  # from one vector to the next


class Plan(NamedTuple):
    student: Source
    teacher: Source
    length: int
    pitch: int  # of the slopes
    vectors: int
    results: int  # [2, vector]: the loss, and the largest slope
    slopes: int | None  # [vector, pitch]
    scale: float
    floor: float  # a shorter vector gets no gradient
    ADD_FLOOR: bool = False  # divide by norm + floor, not by the larger of the two
    SQUARED: bool = True


@triton.jit
def _add_splits(vector: tl.tensor, source: Source, length: tl.tensor) -> tl.tensor:
    """Leave the sum in the first split, and return its norm."""
    squares, shrink = tl.zeros((_BLOCK,), tl.float64), tl.full((), _SHRINK, tl.float64)
    for block in range(tl.cdiv(length, _BLOCK)):
        index = span(block, _BLOCK)
        sums = tl.zeros((_BLOCK,), tl.float64)
        for first in range(0, source.splits, 4):
            for k in tl.static_range(4):
                inside = (index < length) & (first + k < source.splits)
                split = vector + tl.cast(first + k, tl.int64) * source.split_stride
                sums += tl.load(split + index, mask=inside, other=0.0)
        stored = sums.to(vector.dtype.element_ty)
        tl.store(vector + index, stored, mask=(index < length) & (source.splits > 1))
        squares += (stored * shrink) * (stored * shrink)
    return tl.sqrt(tl.sum(squares)) / shrink


@triton.jit
def _unit(vector: tl.tensor, index: tl.tensor, length: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.load(vector + index, mask=index < length, other=0.0) * (1 / divisor)


@triton.jit
def compare(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    length, offset = plan.length, program.to(tl.int64) * plan.pitch
    student = work.parts + plan.student.start + program.to(tl.int64) * plan.student.pitch
    teacher = work.parts + plan.teacher.start + program.to(tl.int64) * plan.teacher.pitch
    s_norm = _add_splits(student, plan.student, length)
    t_norm = _add_splits(teacher, plan.teacher, length)
    tl.debug_barrier()
    floor, scale = tl.cast(plan.floor, tl.float64), tl.cast(plan.scale, tl.float64)
    if plan.ADD_FLOOR:
        s_divisor, t_divisor = s_norm + floor, t_norm + floor
    else:
        s_divisor = tl.where(s_norm < floor, floor, s_norm)
        t_divisor = tl.where(t_norm < floor, floor, t_norm)

    squares, along = tl.zeros((_BLOCK,), tl.float64), tl.zeros((_BLOCK,), tl.float64)
    for block in range(tl.cdiv(length, _BLOCK)):
        index = span(block, _BLOCK)
        unit = _unit(student, index, length, s_divisor)
        error = unit - _unit(teacher, index, length, t_divisor)
        squares += error * error
        along += error * unit
    distance = tl.sum(squares)
    if plan.SQUARED:
        rate = 2 * scale
    else:
        distance = tl.sqrt(distance)
        rate = tl.where(distance == 0, 0.0, scale / distance)
    tl.store(work.scratch + plan.results + program, scale * distance)

    if plan.slopes is not None:
        projection = tl.where(s_norm < floor, 0.0, tl.sum(along) * s_divisor / s_norm)
        rate = tl.where(s_norm < floor, 0.0, rate / s_divisor)
        peak = tl.zeros((_BLOCK,), tl.float64)
        for block in range(tl.cdiv(length, _BLOCK)):
            index = span(block, _BLOCK)
            unit = _unit(student, index, length, s_divisor)
            slope = (unit - _unit(teacher, index, length, t_divisor) - projection * unit) * rate
            tl.store(work.scratch + plan.slopes + offset + index, slope, mask=index < length)
            peak = tl.maximum(peak, tl.abs(slope))
        tl.store(work.scratch + plan.results + plan.vectors + program, tl.max(peak))
