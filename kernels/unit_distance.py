"""The distance between pairs of short vectors after each is scaled to norm 1, and its gradient.

Attention maps and the rows of a similarity matrix are such vectors. They are small beside the
features, so this works in float64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import tiles
from .layout import Exact
from .pairs import Tensors, Work

FLOOR = tl.constexpr(1e-12)  # a shorter vector is divided by this, and gets no gradient
_BLOCK = tl.constexpr(256)


class Source(NamedTuple):
    """Vectors in `work.parts`, each still to be added up over splits."""

    start: int
    splits: int
    split_stride: int


class Plan(NamedTuple):
    student: Source
    teacher: Source
    length: int
    pitch: int  # from one vector to the next
    vectors: int
    results: int  # [2, vector]: the loss, and the largest slope
    slopes: int | None  # [vector, pitch]
    scale: Exact
    floor: Exact
    ADD_FLOOR: tl.constexpr  # divide by norm + floor, not by the larger of the two
    SQUARED: tl.constexpr


@triton.jit
def _add_splits(vector: tl.tensor, source: Source, length: tl.tensor) -> tl.tensor:
    """Leave the sum in the first split, and return its norm."""
    squares = tl.zeros((_BLOCK,), tl.float64)
    for start in range(0, length, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        sums = tl.zeros((_BLOCK,), tl.float64)
        for first in range(0, tiles.count(source.splits), 4):
            for k in tl.static_range(4):
                inside = (index < length) & (first + k < tiles.count(source.splits))
                split = vector + tl.cast(first + k, tl.int64) * tiles.count(source.split_stride)
                sums += tl.load(split + index, mask=inside, other=0.0)
        stored = sums.to(vector.dtype.element_ty)
        tl.store(vector + index, stored, mask=index < length)
        squares += stored.to(tl.float64) * stored
    return tl.sqrt(tl.sum(squares))


@triton.jit
def _unit(vector: tl.tensor, index: tl.tensor, length: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.load(vector + index, mask=index < length, other=0.0) * (1 / divisor)


@triton.jit
def compare(program: tl.tensor, plan: Plan, t: Tensors, work: Work) -> None:
    length, pitch = tiles.count(plan.length), tiles.count(plan.pitch)
    offset = program.to(tl.int64) * pitch
    student = work.parts + plan.student.start + offset
    teacher = work.parts + plan.teacher.start + offset
    s_norm = _add_splits(student, plan.student, length)
    t_norm = _add_splits(teacher, plan.teacher, length)
    tl.debug_barrier()
    floor, scale = tiles.number(plan.floor, tl.float64), tiles.number(plan.scale, tl.float64)
    if plan.ADD_FLOOR:
        s_divisor, t_divisor = s_norm + floor, t_norm + floor
    else:
        s_divisor = tl.where(s_norm < floor, floor, s_norm)
        t_divisor = tl.where(t_norm < floor, floor, t_norm)

    squares, along = tl.zeros((_BLOCK,), tl.float64), tl.zeros((_BLOCK,), tl.float64)
    for start in range(0, length, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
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
    tl.store(work.sums + plan.results + program, scale * distance)

    if plan.slopes is not None:
        lean = tl.where(s_norm < floor, 0.0, tl.sum(along) * s_divisor / s_norm)
        rate = tl.where(s_norm < floor, 0.0, rate / s_divisor)
        peak = tl.zeros((_BLOCK,), tl.float64)
        for start in range(0, length, _BLOCK):
            index = start + tl.arange(0, _BLOCK)
            unit = _unit(student, index, length, s_divisor)
            slope = (unit - _unit(teacher, index, length, t_divisor) - lean * unit) * rate
            tl.store(work.sums + plan.slopes + offset + index, slope, mask=index < length)
            peak = tl.maximum(peak, tl.abs(slope))
        tl.store(work.sums + plan.results + tiles.count(plan.vectors) + program, tl.max(peak))
