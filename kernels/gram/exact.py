"""The thin form's way out: a sample whose estimate cancelled forms E tile by tile, in registers.

Most samples need none of this, so there are few programs, and each loops over its tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.kernels.runtime import maths
from kdkernels.kernels.runtime.launch import Work
from kdkernels.kernels.runtime.symmetric import Tensors
from kdkernels.kernels.runtime.tiles import span

from . import tiles as g


class Check(NamedTuple):
    operands: g.Operands
    saved: g.Saved
    estimates: int
    rejected: int
    cancellation: float  # how much larger than ‖E‖² its terms may be
    TILE: int


class Gradient(NamedTuple):
    operands: g.Operands
    output: g.Output
    saved: g.Saved
    rejected: int


@triton.jit
def accept_or_recompute(program: tl.tensor, plan: Check, tensors: Tensors, work: Work) -> None:
    """Accept a sample's estimate, or compute one share of its exact loss."""
    sample, share = (program // plan.saved.shares).to(tl.int64), program % plan.saved.shares
    squares, terms, peak = g.total_of_three(work.scratch + plan.estimates, sample, plan.saved)
    # An estimate that overflowed in float16 is not sound either.
    sound = (terms <= plan.cancellation * squares) & (terms < maths.INF)
    tl.store(work.scratch + plan.rejected + sample, tl.where(sound, 0.0, 1.0), mask=share == 0)
    squares = tl.where(sound & (share == 0), squares, 0.0)
    peak = tl.where(sound & (share == 0), peak, 0.0)
    if not sound:
        scales = g.scales_of(sample, plan.saved, work)
        across = tl.cdiv(plan.operands.student.size[0], plan.TILE)
        for tile in range(share, across * (across + 1) // 2, plan.saved.shares):
            i, j = g.upper_tile(tile)
            down = span(i, plan.TILE, plan.operands.INDEX)
            right = span(j, plan.TILE, plan.operands.INDEX)
            student, teacher = g.grams(sample, down, right, plan.operands, tensors, work)
            error, multiplier = g.error_tile(student, teacher, scales, plan.saved)
            squares += g.symmetric_sum(error * error, i, j)
            peak = tl.maximum(peak, g.peak(multiplier, plan.saved))
    g.store_result(program, squares, peak, plan.saved, work)


@triton.jit
def gradient(program: tl.tensor, plan: Gradient, tensors: Tensors, work: Work) -> None:
    sample = (program // plan.saved.shares).to(tl.int64)
    if tl.load(work.scratch + plan.rejected + sample) == 0:
        return
    scales = g.scales_of(sample, plan.saved, work)
    range_scale = g.fp16_scale(sample, plan.saved, work)
    for tile in range(program % plan.saved.shares, g.output_tiles(plan.output), plan.saved.shares):
        where = g.output_tile(tile, plan.output, plan.operands.INDEX)
        rows, cols = where
        product = tl.zeros((plan.output.ROWS, plan.output.COLS), scales.a.dtype)
        for step in range(tl.cdiv(plan.operands.student.size[0], plan.operands.STEP)):
            others = span(step, plan.operands.STEP, plan.operands.INDEX)
            student, teacher = g.grams(sample, rows, others, plan.operands, tensors, work)
            _, left = g.error_tile(student, teacher, scales, plan.saved)
            right = g.features(tensors.student, plan.operands.student, sample, others, cols, work)
            left = g.to_operand_dtype(left, range_scale, right.dtype)
            product = g.dot(left, right, product, plan.operands.TF32)
        g.store_gradient(
            sample, where, product, scales, range_scale, plan.output, plan.saved, tensors, work
        )
