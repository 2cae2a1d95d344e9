"""The Gram engine where the columns are few: products of the columns, and no rows x rows matrix.

With T scaled by ρ = sqrt(b / a), and D = S - T, the error is E = a (D Sᵀ + T Dᵀ). Its norm and
the product E S = a (D SᵀS + T DᵀS) then follow from DᵀD, SᵀS and DᵀS, and stay accurate however
near T is to S, or however much larger. They cancel only if the Grams agree while the columns
do not. Such a sample is found on the device and takes the form in `exact`.
"""

import triton
import triton.language as tl

from ..runtime.packing import Work
from ..runtime.symmetric import Tensors
from ..runtime.tiles import slice_of, span
from . import tiles as g
from .records import Plan, Saved


@triton.jit
def _ratios(scales: g.Scales, saved: Saved) -> tuple[tl.tensor, tl.tensor]:
    """Return ρ, and the ratio that D is formed with.

    In 16 bits, a ratio just off 1 would be rounded out of S - ρ T alike in every element. Within
    four roundings of bfloat16 it is left out of D, and applied to the products instead.
    """
    ratio = tl.sqrt(scales.b.to(tl.float64) / scales.a).to(scales.a.dtype)
    return ratio, tl.where(tl.abs(ratio - 1) < 2.0**-6, 1.0, ratio) if saved.HALF else ratio


@triton.jit
def _blend(where: tl.tuple, blend: tl.tuple, plan: Plan, tensors: Tensors, work: Work) -> tl.tuple:
    """Return tiles of S, of T as stored, of D as their `blend`, and of what rounding dropped."""
    student = g.features(tensors.student, plan.operands.student, where, work)
    teacher = g.features(tensors.teacher, plan.operands.teacher, where, work)
    wide = tl.fma(blend[0], student.to(blend[0].dtype), blend[1] * teacher)
    difference = wide.to(student.dtype)
    # A loaded tile must not feed both arithmetic and a product: on sm_90, Triton would start the
    # next copy into its buffer while the product still reads it. This select makes new tiles
    # for Triton, keeps the loads pipelined, and is then folded away by LLVM.
    always = tl.program_id(0) >= 0
    student, teacher = tl.where(always, student, difference), tl.where(always, teacher, difference)
    return student, teacher, difference, (wide - difference).to(student.dtype)


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor, DOWN: tl.constexpr) -> tl.tensor:
    """`DOWN` says that memory is contiguous along the rows' axis, and not along the columns'."""
    ROWS: tl.constexpr = left.shape[0]
    both = tl.join(left, right).permute(0, 2, 1).reshape(ROWS, 2 * left.shape[1])
    if DOWN:  # Triton lays shared memory out along the last join. Swapping rows changes no sum.
        even, odd = both.T.reshape(both.shape[1], ROWS // 2, 2).split()
        both = tl.interleave(odd, even).T
    return both


@triton.jit
def _stacked(
    where: tl.tuple, blend: tl.tuple, plan: Plan, tensors: Tensors, work: Work
) -> tuple[tl.tensor, tl.tensor]:
    """[S D], so that one product gives all four. Likewise the rest."""
    student, _, difference, rest = _blend(where, blend, plan, tensors, work)
    DOWN: tl.constexpr = plan.operands.student.view.ROW_VECTOR > 0
    return _beside(student, difference, DOWN), _beside(tl.zeros_like(rest), rest, DOWN)


@triton.jit
def multiply(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    """Tile (i, j) of SᵀS, DᵀD, DᵀS and SᵀD, over one slice of the rows."""
    place = g.place_of(program, plan.squares, tl.maximum(plan.squares.splits, 1))
    left, right = g.spans(place, plan.squares)
    scales = g.scales_of(place.sample, plan.saved, work)
    ratio, measuring = _ratios(scales, plan.saved)[1], work.phase == g.MEASURE
    # While the norms are being measured, T stands in for D.
    blend = tl.where(measuring, 0, 1).to(ratio.dtype), tl.where(measuring, 1.0, -ratio)
    TILE: tl.constexpr = plan.squares.TILE
    sums = tl.zeros((2 * TILE, 2 * TILE), ratio.dtype)
    steps = tl.cdiv(plan.operands.student.size[0], plan.operands.STEP)
    first, stop = slice_of(place.split, place.splits, steps)
    for step in range(first, stop):
        rows = span(step, plan.operands.STEP, plan.operands.INDEX)
        a, a_rest = _stacked((place.sample, rows, left), blend, plan, tensors, work)
        b, b_rest = a, a_rest
        if not plan.operands.ONE_TILE:
            b, b_rest = _stacked((place.sample, rows, right), blend, plan, tensors, work)
        sums = g.dot(tl.trans(a), b, sums, plan)
        if plan.operands.KEEP_ROUNDING:
            sums = g.dot(tl.trans(a), b_rest, g.dot(tl.trans(a_rest), b, sums, plan), plan)
    on_student, on_difference = sums.reshape(2, TILE, 2, TILE).permute(1, 3, 0, 2).split()
    ss, ds = on_student.split()
    sd, dd = on_difference.split()
    products = ss, dd, ds, sd
    if plan.squares.splits > 0:
        g.store_parts(place, products, plan, work)
    else:
        _use(place, products, scales, plan, work)


@triton.jit
def add_parts(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    place = g.place_of(program, plan.squares)
    products = g.added_parts(place, plan.squares, work, 4)
    _use(place, products, g.scales_of(place.sample, plan.saved, work), plan, work)


@triton.jit
def _use(place: g.Place, products: tl.tuple, scales: g.Scales, plan: Plan, work: Work) -> None:
    if plan.saved.NORMALISED and work.phase == g.MEASURE:
        # ‖S Sᵀ‖ = ‖SᵀS‖, and ⟨S Sᵀ, T Tᵀ⟩ = ‖TᵀS‖².
        ss, tt, cross = products[0], products[1], tl.join(products[2], products[3])
        inner = g.inner_product(cross, cross, place) / 2
        norms = g.inner_product(ss, ss, place), g.inner_product(tt, tt, place), inner
        g.store_three(g.norms(plan.saved, work), place, norms, plan.saved)
    else:
        _estimate(place, products, scales, plan, work)


@triton.jit
def _estimate(place: g.Place, products: tl.tuple, scales: g.Scales, plan: Plan, work: Work) -> None:
    a, projection = scales.a, scales.projection
    ss, dd, ds, sd = a * products[0], a * products[1], a * products[2], a * products[3]
    ratio, formed_with = _ratios(scales, plan.saved)
    # If δ of the ratio was left out of the D that was formed, the true one is (1 - δ) D + δ S.
    formed, delta, rest = tl.abs(dd), formed_with - ratio, 1 - (formed_with - ratio)
    dd = rest * rest * dd + delta * (rest * (ds + sd) + delta * ss)
    ds, sd = rest * ds + delta * ss, rest * sd + delta * ss
    # ‖E‖² = ⟨DᵀD, SᵀS + TᵀT⟩ + ⟨DᵀT, SᵀD⟩ + ⟨TᵀD, DᵀS⟩, with T = S - D.
    tt = (ss - ds) + (dd - sd)
    squares = g.symmetric_sum(dd * (ss + tt) + (ds - dd) * sd + (sd - dd) * ds, place)
    terms = (tl.maximum(tl.abs(dd), formed) + a * plan.saved.underflow) * (tl.abs(ss) + tl.abs(tt))
    # In the D that was formed and the T that is stored, (E - λ a S Sᵀ) S is
    # D (1 - λ) SᵀS + T (ρ DᵀS + δ (1 - λ) SᵀS - ρ λ SᵀS).
    on_difference = (1 - projection) * ss
    symmetric = delta * on_difference - (ratio * projection) * ss
    on_teacher, mirror = ratio * ds + symmetric, ratio * sd + symmetric
    largest = tl.maximum(tl.abs(on_difference), tl.maximum(tl.abs(on_teacher), tl.abs(mirror)))
    estimates = squares, g.symmetric_sum(terms, place), g.peak(largest, plan.saved)
    g.store_three(work.scratch + plan.saved.estimates, place, estimates, plan.saved)
    # Features with a large mean cancel against T's matrix, so in bfloat16 a third holds its rest.
    rests = on_teacher - on_teacher.to(tl.bfloat16), mirror - mirror.to(tl.bfloat16)
    matrices = (on_difference, on_difference), (on_teacher, mirror), rests
    for k in tl.static_range(plan.saved.MULTIPLIERS):
        start = g.multiplier(place.sample, k, plan.saved, work)
        g.store_square(start, place, matrices[k][0], matrices[k][1], plan.squares)


@triton.jit
def gradient(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    sample, rows, cols = g.output_tile(program, plan.output, plan.operands.INDEX)
    if tl.load(work.scratch + plan.saved.rejected + sample) != 0:
        return
    scales, scale = g.scales_of(sample, plan.saved, work), g.fp16_scale(sample, plan.saved, work)
    blend = tl.full((), 1, scales.a.dtype), -_ratios(scales, plan.saved)[1]
    product = tl.zeros((plan.output.ROWS, plan.output.COLS), scales.a.dtype)
    for step in range(tl.cdiv(tl.cast(plan.saved.side, tl.int32), plan.operands.STEP)):
        inner = span(step, plan.operands.STEP, plan.operands.INDEX)
        _, teacher, difference, _ = _blend((sample, rows, inner), blend, plan, tensors, work)
        for k in tl.static_range(plan.saved.MULTIPLIERS):
            start = g.multiplier(sample, k, plan.saved, work)
            right = g.load_square(start, inner, cols, plan.saved.side)
            right = g.to_operand_dtype(right, scale, teacher.dtype)
            product = g.dot(difference if k == 0 else teacher, right, product, plan)
    g.store_gradient(
        (sample, rows, cols),
        product,
        (scales.a, scale),
        plan,
        (tensors.student, tensors.product),
        work,
    )
