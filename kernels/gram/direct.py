"""The Gram engine where the columns are many: tiles of both Grams, subtracted last."""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.kernels.runtime.launch import Work
from kdkernels.kernels.runtime.symmetric import Tensors
from kdkernels.kernels.runtime.tiles import span

from . import tiles as g


class Multiply(NamedTuple):
    operands: g.Operands
    squares: g.Squares
    saved: g.Saved | None  # None: only store the whole Grams, as parts


class AddParts(NamedTuple):
    squares: g.Squares
    saved: g.Saved


class Gradient(NamedTuple):
    operands: g.Operands
    output: g.Output
    saved: g.Saved
    side: int


@triton.jit
def multiply(program: tl.tensor, plan: Multiply, tensors: Tensors, work: Work) -> None:
    splits = tl.maximum(plan.squares.splits, 1)
    place = g.place_of(program, plan.squares, splits)
    down = span(place.i, plan.squares.TILE, plan.operands.INDEX)
    across = span(place.j, plan.squares.TILE, plan.operands.INDEX)
    grams = g.grams(place.sample, down, across, plan.operands, tensors, work, place.split, splits)
    if plan.saved is None:
        g.store_parts(place, grams, plan.squares, work, MIRROR=True)
    elif plan.squares.splits > 0:
        g.store_parts(place, grams, plan.squares, work)
    else:
        _use(place, grams[0], grams[1], plan.squares, plan.saved, work)


@triton.jit
def add_parts(program: tl.tensor, plan: AddParts, tensors: Tensors, work: Work) -> None:
    place = g.place_of(program, plan.squares)
    student = g.added_parts(place, 0, 2, plan.squares, work)
    teacher = g.added_parts(place, 1, 2, plan.squares, work)
    _use(place, student, teacher, plan.squares, plan.saved, work)


@triton.jit
def _use(
    place: g.Place,
    student: tl.tensor,
    teacher: tl.tensor,
    squares: g.Squares,
    saved: g.Saved,
    work: Work,
) -> None:
    """Take a tile of each Gram into their norms, or into the loss and the multiplier."""
    if saved.NORMALISED and work.phase == g.MEASURE:
        s, s_size = g.rescaled(student)
        t, t_size = g.rescaled(teacher)
        norms = (
            g.symmetric_sum(s * s, place.i, place.j) * s_size * s_size,
            g.symmetric_sum(t * t, place.i, place.j) * t_size * t_size,
            g.symmetric_sum(s * t, place.i, place.j) * s_size * t_size,
        )
        g.store_three(g.norms(saved, work), place, norms, saved)
    else:
        scales = g.scales_of(place.sample, saved, work)
        error, multiplier = g.error_tile(student, teacher, scales, saved)
        loss = g.symmetric_sum(error * error, place.i, place.j)
        index = place.sample * saved.shares + place.tile
        g.store_result(index, loss, g.peak(multiplier, saved), saved, work)
        if saved.MULTIPLIERS is not None:
            stored = multiplier.to(saved.MULTIPLIERS)
            pointer = g.multiplier(place.sample, squares.side, saved, work)
            g.store_square(pointer, place, stored, stored, squares)


@triton.jit
def gradient(program: tl.tensor, plan: Gradient, tensors: Tensors, work: Work) -> None:
    each = g.output_tiles(plan.output)
    sample = (program // each).to(tl.int64)
    rows, cols = g.output_tile(program % each, plan.output, plan.operands.INDEX)
    range_scale = g.fp16_scale(sample, plan.saved, work)
    pointer = g.multiplier(sample, plan.side, plan.saved, work)
    product = tl.zeros((plan.output.ROWS, plan.output.COLS), work.scratch.dtype.element_ty)
    for step in range(tl.cdiv(plan.operands.student.size[0], plan.operands.STEP)):
        inner = span(step, plan.operands.STEP, plan.operands.INDEX)
        left = g.load_square(pointer, rows, inner, plan.side)
        student = g.features(tensors.student, plan.operands.student, sample, inner, cols, work)
        left = g.to_operand_dtype(left, range_scale, student.dtype)
        product = g.dot(left, student, product, plan.operands.TF32)
    scales = g.scales_of(sample, plan.saved, work)
    g.store_gradient(
        sample, (rows, cols), product, scales, range_scale, plan.output, plan.saved, tensors, work
    )
