"""Attention transfer's kernels: sum a power of the features over channels, and its gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.core.job import Pair

from ..runtime import maths, tiles
from ..runtime.layout import View
from ..runtime.packing import Work
from ..runtime.rows import Rows, window
from ..runtime.symmetric import Tensors


class Side(NamedTuple):
    """One model's features, with a row for each position of `fold` channels of each sample."""

    rows: Rows
    splits: int  # of the channels
    maps: int  # in the parts: [sample, split, fold, position]
    positions: int
    fold: int
    scale: float
    POWER: float
    ABSOLUTE: bool


@triton.jit
def _power(x: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    if POWER % 1 == 0:
        result = tl.full(x.shape, 1, x.dtype)
        for _ in tl.static_range(POWER):
            result *= x
    else:
        result = maths.exp(tl.log(x), tl.full((), POWER, x.dtype))
    return result


@triton.jit
def _place(program: tl.tensor, side: Side) -> tl.tuple:
    """A program's rows, its split, and the range of steps in that split."""
    split, block = program // side.rows.blocks, program % side.rows.blocks
    first, stop = tiles.slice_of(split, side.splits, side.rows.steps)
    return tiles.span(block, side.rows.ROWS, side.rows.INDEX), split.to(tl.int64), first, stop


@triton.jit
def _map(program: tl.tensor, side: Side, features: tl.tensor, work: Work) -> None:
    rows, split, first, stop = _place(program, side)
    sums = tl.zeros((side.rows.ROWS, side.rows.COLS), work.parts.dtype.element_ty)
    for step in range(first, stop):
        x = tiles.load(features, side.rows.view, window(rows, step, side.rows)).to(sums.dtype)
        sums += _power(tl.abs(x) if side.ABSOLUTE else x, side.POWER)
    each = side.fold * side.positions
    pointers = (
        work.parts
        + side.maps
        + (rows // each * (tl.cast(side.splits, tl.int64) - 1) + split) * each
        + rows
    )
    tl.store(pointers, tl.sum(sums, 1) * side.scale, mask=rows < side.rows.size[0])


@triton.jit
def maps(program: tl.tensor, plan: Pair, tensors: Tensors, work: Work) -> None:
    students = plan.student.rows.blocks * plan.student.splits
    if program < students:
        _map(program, plan.student, tensors.student, work)
    else:
        _map(program - students, plan.teacher, tensors.teacher, work)


class Backward(NamedTuple):
    side: Side
    grad: View
    slopes: int  # in the scratch: [sample, position]


@triton.jit
def gradient(program: tl.tensor, plan: Backward, tensors: Tensors, work: Work) -> None:
    rows, _, first, stop = _place(program, plan.side)
    positions = plan.side.positions
    places = rows // (plan.side.fold * positions) * positions + rows % positions
    slope = tl.load(work.scratch + plan.slopes + places, rows < plan.side.rows.size[0], 0.0)
    slope *= tl.load(work.upstream) * plan.side.scale * tl.full((), plan.side.POWER, slope.dtype)
    for step in range(first, stop):
        tile = window(rows, step, plan.side.rows)
        x = tiles.load(tensors.student, plan.side.rows.view, tile).to(slope.dtype)
        grad = _power(tl.abs(x) if plan.side.ABSOLUTE else x, plan.side.POWER - 1) * slope[:, None]
        if plan.side.ABSOLUTE:
            grad *= tl.where(x == 0, 0.0, tl.where(x < 0, -1.0, 1.0))
        tiles.store(tensors.grad, plan.grad, tile, grad)
