"""Attention transfer's kernels: sum a power of the features over channels, and its gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.kernels.runtime import maths, tiles
from kdkernels.kernels.runtime.launch import Work
from kdkernels.kernels.runtime.layout import View
from kdkernels.kernels.runtime.symmetric import Tensors


class Side(NamedTuple):
    """One model's features, with a row for each position of each sample."""

    features: View
    size: tuple[int, int]
    splits: int  # of the channels
    programs: int
    maps: int  # in the parts: [split, row]
    scale: float
    POWER: float
    ABSOLUTE: bool
    ROWS: int
    COLS: int
    INDEX: tl.dtype


class Forward(NamedTuple):
    student: Side
    teacher: Side


class Backward(NamedTuple):
    student: Side
    grad: View
    slopes: int  # in the scratch: [row]


@triton.jit
def _power(x: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    if POWER == 0:
        return tl.full(x.shape, 1, x.dtype)
    elif POWER % 1 == 0:
        result = x
        for _ in tl.static_range(POWER - 1):
            result *= x
        return result
    else:
        return maths.exp(tl.log(x), tl.full((), POWER, x.dtype))


@triton.jit
def _place(program: tl.tensor, side: Side) -> tuple[tl.tensor, ...]:
    """A program's rows, its split, and the range of column blocks in that split."""
    blocks = tl.cdiv(side.size[0], side.ROWS)
    split = program // blocks
    first, stop = tiles.slice_of(split, side.splits, tl.cdiv(side.size[1], side.COLS))
    return tiles.span(program % blocks, side.ROWS, side.INDEX), split.to(tl.int64), first, stop


@triton.jit
def _map(program: tl.tensor, side: Side, features: tl.tensor, work: Work) -> None:
    rows, split, first, stop = _place(program, side)
    sums = tl.zeros((side.ROWS, side.COLS), work.parts.dtype.element_ty)
    for step in range(first, stop):
        cols = tiles.span(step, side.COLS, side.INDEX)
        x = tiles.load(features, side.features, rows, cols, side.size).to(sums.dtype)
        sums += _power(tl.abs(x) if side.ABSOLUTE else x, side.POWER)
    pointers = work.parts + side.maps + split * side.size[0] + rows
    tl.store(pointers, tl.sum(sums, 1) * side.scale, mask=rows < side.size[0])


@triton.jit
def maps(program: tl.tensor, plan: Forward, tensors: Tensors, work: Work) -> None:
    if program < plan.student.programs:
        _map(program, plan.student, tensors.student, work)
    else:
        _map(program - plan.student.programs, plan.teacher, tensors.teacher, work)


@triton.jit
def gradient(program: tl.tensor, plan: Backward, tensors: Tensors, work: Work) -> None:
    rows, _, first, stop = _place(program, plan.student)
    size = plan.student.size
    slope = tl.load(work.scratch + plan.slopes + rows, mask=rows < size[0], other=0.0)
    power = tl.full((), plan.student.POWER, slope.dtype)
    slope *= tl.load(work.upstream) * plan.student.scale * power
    for step in range(first, stop):
        cols = tiles.span(step, plan.student.COLS, plan.student.INDEX)
        x = tiles.load(tensors.student, plan.student.features, rows, cols, size).to(slope.dtype)
        base = tl.abs(x) if plan.student.ABSOLUTE else x
        grad = _power(base, plan.student.POWER - 1) * slope[:, None]
        if plan.student.ABSOLUTE:
            grad *= tl.where(x == 0, 0.0, tl.where(x < 0, -1.0, 1.0))
        tiles.store(tensors.grad, plan.grad, rows, cols, size, grad)
