"""The thin form's way out: a sample whose estimate cancelled forms E tile by tile, in registers.

Most samples need none of this, so there are few programs, and each loops over its tiles.
"""

import triton
import triton.language as tl

from ..runtime.maths import INF
from ..runtime.packing import Work
from ..runtime.symmetric import Tensors
from ..runtime.tiles import span
from . import tiles as g
from .records import Plan


@triton.jit
def accept_or_recompute(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    """Accept a sample's estimate, or compute one share of its exact loss."""
    sample, share = (program // plan.saved.shares).to(tl.int64), program % plan.saved.shares
    squares, terms, peak = g.total_of_three(work.scratch + plan.saved.estimates, sample, plan.saved)
    # An estimate that overflowed in float16 is not sound either.
    sound = (terms <= plan.saved.cancellation * squares) & (terms < INF)
    tl.store(work.scratch + plan.saved.rejected + sample, tl.where(sound, 0.0, 1.0), share == 0)
    squares = tl.where(sound & (share == 0), squares, 0.0)
    peak = tl.where(sound & (share == 0), peak, 0.0)
    if not sound:
        scales = g.scales_of(sample, plan.saved, work)
        for tile in range(share, plan.squares.tiles, plan.saved.shares):
            place = g.place_of(tl.cast(tile, tl.int32), plan.squares)
            down, across = g.spans(place, plan.squares)
            grams = g.grams((sample, down, across, 0, 1), plan, tensors, work)
            error, multiplier = g.error_tile(grams, scales, plan.saved)
            squares += g.symmetric_sum(error * error, place)
            peak = tl.maximum(peak, g.peak(multiplier, plan.saved))
    g.store_result(program, (squares, peak), plan.saved, work)


@triton.jit
def gradient(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    sample, share = (program // plan.saved.shares).to(tl.int64), program % plan.saved.shares
    if tl.load(work.scratch + plan.saved.rejected + sample) == 0:
        return
    scales, scale = g.scales_of(sample, plan.saved, work), g.fp16_scale(sample, plan.saved, work)
    for tile in range(share, plan.output.tiles, plan.saved.shares):
        _, rows, cols = g.output_tile(tl.cast(tile, tl.int32), plan.output, plan.operands.INDEX)
        product = tl.zeros((plan.output.ROWS, plan.output.COLS), scales.a.dtype)
        for step in range(tl.cdiv(plan.operands.student.size[0], plan.operands.STEP)):
            inner = span(step, plan.operands.STEP, plan.operands.INDEX)
            grams = g.grams((sample, rows, inner, 0, 1), plan, tensors, work)
            left = g.error_tile(grams, scales, plan.saved)[1]
            right = g.features(tensors.student, plan.operands.student, (sample, inner, cols), work)
            product = g.dot(g.to_operand_dtype(left, scale, right.dtype), right, product, plan)
        g.store_gradient(
            (sample, rows, cols),
            product,
            (scales.a, scale),
            plan,
            (tensors.student, tensors.product),
            work,
        )
