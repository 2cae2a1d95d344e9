"""The Gram engine where the columns are many: tiles of both Grams, subtracted last."""

import triton
import triton.language as tl

from . import gram_tiles as g
from . import tiles
from .gram_tiles import Plan
from .pairs import Tensors, Work


@triton.jit
def store_parts(program: tl.tensor, plan: Plan, t: Tensors, work: Work) -> None:
    # The tiles of one slice run together, so that they share its loads in the cache.
    index, _, i, j = g.place(program, plan)
    splits = tiles.count(plan.parts.splits)
    sample, split = index // splits, (index % splits).to(tl.int32)
    down, across = g.span(i, plan.TILE, plan), g.span(j, plan.TILE, plan)
    for which in tl.static_range(2):
        tile = g.gram(t[which], plan[which], sample, down, across, plan, work, split, splits)
        pointer = g.part(sample, split, which, 2, plan, work)
        g.store_square(pointer, i, j, tile, tile if plan.MIRROR_PARTS else None, plan)


@triton.jit
def _grams(
    sample: tl.tensor, i: tl.tensor, j: tl.tensor, plan: Plan, t: Tensors, work: Work
) -> tuple[tl.tensor, tl.tensor]:
    if plan.parts is None:
        down, across = g.span(i, plan.TILE, plan), g.span(j, plan.TILE, plan)
        student = g.gram(t.student, plan.student, sample, down, across, plan, work)
        teacher = g.gram(t.teacher, plan.teacher, sample, down, across, plan, work)
    else:
        student = g.added_parts(sample, i, j, 0, 2, plan, work)
        teacher = g.added_parts(sample, i, j, 1, 2, plan, work)
    return student, teacher


@triton.jit
def measure(program: tl.tensor, plan: Plan, t: Tensors, work: Work) -> None:
    sample, tile, i, j = g.place(program, plan)
    student, teacher = _grams(sample, i, j, plan, t, work)
    norms = (
        g.whole(student * student, i, j),
        g.whole(teacher * teacher, i, j),
        g.whole(student * teacher, i, j),
    )
    g.store_three(plan.norms, sample, tile, norms, plan, work)


@triton.jit
def compare(program: tl.tensor, plan: Plan, t: Tensors, work: Work) -> None:
    sample, tile, i, j = g.place(program, plan)
    a, b, lean = g.scales(sample, plan, work)
    student, teacher = _grams(sample, i, j, plan, t, work)
    error = a * student - b * teacher
    weights = error if plan.norms is None else error - (lean * a) * student
    g.store_result(sample, tile, g.whole(error * error, i, j), g.peak(weights, plan), plan, work)
    if plan.weights is not None:
        stored = weights.to(plan.WEIGHTS)
        g.store_square(g.weights(sample, plan, work), i, j, stored, stored, plan)


@triton.jit
def gradient(program: tl.tensor, plan: Plan, t: Tensors, work: Work) -> None:
    sample, rows, cols = g.output_tile(program, plan)
    lift = g.lift(sample, plan, work)
    pointer = g.weights(sample, plan, work)
    product = tl.zeros((plan.OUT_ROWS, plan.OUT_COLS), work.sums.dtype.element_ty)
    for step in range(tl.cdiv(plan.student.size[0], plan.STEP)):
        inner = g.span(step, plan.STEP, plan)
        weights = g.load_square(pointer, rows, inner, plan)
        student = g.features(t.student, plan.student, sample, inner, cols, work)
        product = g.dot(g.narrow(weights, lift, plan), student, product, plan)
    g.store_gradient(sample, rows, cols, product, lift, plan, t, work)
