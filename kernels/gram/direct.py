"""The Gram engine where the columns are many: tiles of both Grams, subtracted last."""

import triton
import triton.language as tl

from ..runtime.packing import Work
from ..runtime.symmetric import Tensors
from ..runtime.tiles import span
from . import tiles as g
from .records import Plan


@triton.jit
def multiply(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    place = g.place_of(program, plan.squares, tl.maximum(plan.squares.splits, 1))
    down, across = g.spans(place, plan.squares)
    grams = g.grams((place.sample, down, across, place.split, place.splits), plan, tensors, work)
    if plan.saved is None or plan.squares.splits > 0:
        g.store_parts(place, grams, plan, work)
    else:
        use(place, grams, plan, work)


@triton.jit
def add_parts(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    place = g.place_of(program, plan.squares)
    use(place, g.added_parts(place, plan.squares, work, 2), plan, work)


@triton.jit
def use(place: g.Place, grams: tl.tuple, plan: Plan, work: Work) -> None:
    """Take a tile of each Gram into their norms, or into the loss and the multiplier."""
    if plan.saved.NORMALISED and work.phase == g.MEASURE:
        s, t = grams
        ss, tt = g.inner_product(s, s, place), g.inner_product(t, t, place)
        norms = ss, tt, g.inner_product(s, t, place)
        g.store_three(g.norms(plan.saved, work), place, norms, plan.saved)
    else:
        scales = g.scales_of(place.sample, plan.saved, work)
        error, multiplier = g.error_tile(grams, scales, plan.saved)
        result = g.symmetric_sum(error * error, place), g.peak(multiplier, plan.saved)
        g.store_result(place.sample * plan.saved.shares + place.tile, result, plan.saved, work)
        if plan.saved.MULTIPLIERS > 0:
            start = g.multiplier(place.sample, 0, plan.saved, work)
            stored = multiplier.to(plan.saved.DTYPE)
            g.store_square(start, place, stored, stored, plan.squares)


@triton.jit
def gradient(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    multiply_back(program, plan, tensors.student, tensors.product, work)


@triton.jit
def multiply_back(
    index: tl.tensor, plan: Plan, features: tl.tensor, grad: tl.tensor, work: Work
) -> None:
    """One tile of the multiplier times the features."""
    sample, rows, cols = g.output_tile(index, plan.output, plan.operands.INDEX)
    scale, start = g.fp16_scale(sample, plan.saved, work), g.multiplier(sample, 0, plan.saved, work)
    product = tl.zeros((plan.output.ROWS, plan.output.COLS), work.scratch.dtype.element_ty)
    for step in range(tl.cdiv(plan.operands.student.size[0], plan.operands.STEP)):
        inner = span(step, plan.operands.STEP, plan.operands.INDEX)
        if plan.output.TRANSPOSED:
            left = g.load_square(start, inner, rows, plan.saved.side).T
        else:
            left = g.load_square(start, rows, inner, plan.saved.side)
        if plan.operands.student.factors is not None and plan.operands.student.factors.LATE:
            left *= g.factors_at(inner, sample, plan.operands.student, work)[None, :]
        right = g.features(features, plan.operands.student, (sample, inner, cols), work)
        product = g.dot(g.to_operand_dtype(left, scale, right.dtype), right, product, plan)
    scales = g.scales_of(sample, plan.saved, work).a, scale
    g.store_gradient((sample, rows, cols), product, scales, plan, (features, grad), work)
