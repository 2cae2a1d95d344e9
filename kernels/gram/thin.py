"""The Gram engine where the columns are few: products of the columns, and no rows x rows matrix.

With T scaled by ρ = sqrt(b / a), and D = S - T, the error is E = a (D Sᵀ + T Dᵀ). Its norm and
the product E S = a (D SᵀS + T DᵀS) then follow from DᵀD, SᵀS and DᵀS, and stay accurate however
near T is to S, or however much larger. They cancel only if the Grams agree while the columns
do not. Such a sample is found on the device and takes the form in `exact`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.kernels.runtime.launch import Work
from kdkernels.kernels.runtime.symmetric import Tensors
from kdkernels.kernels.runtime.tiles import slice_of, span

from . import tiles as g


class Estimate(NamedTuple):
    squares: g.Squares
    saved: g.Saved
    estimates: int  # in the scratch, [sample, 3, tile]: ‖E‖², the size of its terms, the peak
    underflow: float  # what DᵀD would be if D were the smallest normal number
    HALF: bool  # D is rounded to 16 bits


class Multiply(NamedTuple):
    operands: g.Operands
    estimate: Estimate
    KEEP_ROUNDING: bool  # too few samples to average out D's rounding to bfloat16
    ONE_TILE: bool


class Gradient(NamedTuple):
    operands: g.Operands
    output: g.Output
    saved: g.Saved
    side: int
    rejected: int  # in the scratch: [sample], 1 if it takes the exact form
    HALF: bool


@triton.jit
def _ratios(scales: g.Scales, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return ρ, and the ratio that D is formed with.

    In 16 bits, a ratio just off 1 would be rounded out of S - ρ T alike in every element. Within
    four roundings of bfloat16 it is left out of D, and applied to the products instead.
    """
    ratio = tl.sqrt(scales.b.to(tl.float64) / scales.a).to(scales.a.dtype)
    return ratio, tl.where(tl.abs(ratio - 1) < 2.0**-6, 1.0, ratio) if HALF else ratio


@triton.jit
def _columns(
    where: tl.tuple, blend: tl.tuple, operands: g.Operands, tensors: Tensors, work: Work
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return tiles of S, of T as stored, of D as their `blend`, and of what rounding dropped."""
    sample, rows, cols = where
    student = g.features(tensors.student, operands.student, sample, rows, cols, work)
    teacher = g.features(tensors.teacher, operands.teacher, sample, rows, cols, work)
    wide = tl.fma(blend[0], student.to(blend[0].dtype), blend[1] * teacher)
    difference = wide.to(student.dtype)
    # A loaded tile must not feed both arithmetic and a product: on sm_90, Triton would start the
    # next copy into its buffer while the product still reads it. This select makes new tiles
    # for Triton, keeps the loads pipelined, and is then folded away by LLVM.
    always = tl.program_id(0) >= 0
    student, teacher = tl.where(always, student, difference), tl.where(always, teacher, difference)
    return student, teacher, difference, (wide - difference).to(student.dtype)


@triton.jit
def multiply(program: tl.tensor, plan: Multiply, tensors: Tensors, work: Work) -> None:
    """Tile (i, j) of SᵀS, DᵀD, DᵀS and SᵀD, over one slice of the rows."""
    TILE: tl.constexpr = plan.estimate.squares.TILE
    TF32: tl.constexpr = plan.operands.TF32
    splits = tl.maximum(plan.estimate.squares.splits, 1)
    place = g.place_of(program, plan.estimate.squares, splits)
    scales = _scales_if_known(place.sample, plan.estimate.saved, work)
    ratio = _ratios(scales, plan.estimate.HALF)[1]
    measuring = work.phase == g.MEASURE  # T then stands in for D
    blend = tl.where(measuring, 0, 1).to(ratio.dtype), tl.where(measuring, 1.0, -ratio)
    ss = tl.zeros((TILE, TILE), ratio.dtype)
    dd, ds, sd = ss, ss, ss
    left, right = span(place.i, TILE, plan.operands.INDEX), span(place.j, TILE, plan.operands.INDEX)
    steps = tl.cdiv(plan.operands.student.size[0], plan.operands.STEP)
    first, stop = slice_of(place.split, splits, steps)
    for step in range(first, stop):
        rows = span(step, plan.operands.STEP, plan.operands.INDEX)
        tiles = _columns((place.sample, rows, left), blend, plan.operands, tensors, work)
        s_left, _, d_left, rest_left = tiles
        if not plan.ONE_TILE:
            tiles = _columns((place.sample, rows, right), blend, plan.operands, tensors, work)
        s_right, _, d_right, rest_right = tiles
        ss = g.dot(tl.trans(s_left), s_right, ss, TF32)
        dd = g.dot(tl.trans(d_left), d_right, dd, TF32)
        ds = g.dot(tl.trans(d_left), s_right, ds, TF32)
        if not plan.ONE_TILE:
            sd = g.dot(tl.trans(s_left), d_right, sd, TF32)
        if plan.KEEP_ROUNDING:
            dd = g.dot(tl.trans(rest_left), d_right, dd, TF32)
            dd = g.dot(tl.trans(d_left), rest_right, dd, TF32)
            ds = g.dot(tl.trans(rest_left), s_right, ds, TF32)
            if not plan.ONE_TILE:
                sd = g.dot(tl.trans(s_left), rest_right, sd, TF32)
    products = ss, dd, ds, tl.trans(ds) if plan.ONE_TILE else sd
    if plan.estimate.squares.splits > 0:
        g.store_parts(place, products, plan.estimate.squares, work)
    else:
        _use(place, products, scales, plan.estimate, work)


@triton.jit
def add_parts(program: tl.tensor, plan: Estimate, tensors: Tensors, work: Work) -> None:
    place = g.place_of(program, plan.squares)
    products = (
        g.added_parts(place, 0, 4, plan.squares, work),
        g.added_parts(place, 1, 4, plan.squares, work),
        g.added_parts(place, 2, 4, plan.squares, work),
        g.added_parts(place, 3, 4, plan.squares, work),
    )
    _use(place, products, _scales_if_known(place.sample, plan.saved, work), plan, work)


@triton.jit
def _scales_if_known(sample: tl.tensor, saved: g.Saved, work: Work) -> g.Scales:
    a, b, projection = saved.a, saved.b, tl.zeros((), work.scratch.dtype.element_ty)
    if saved.NORMALISED and work.phase == g.COMPARE:
        a, b, projection = g.scales_of(sample, saved, work)
    return g.Scales(a, b, projection)


@triton.jit
def _use(place: g.Place, products: tl.tuple, scales: g.Scales, plan: Estimate, work: Work) -> None:
    if plan.saved.NORMALISED and work.phase == g.MEASURE:
        # ‖S Sᵀ‖ = ‖SᵀS‖, and ⟨S Sᵀ, T Tᵀ⟩ = ‖TᵀS‖².
        ss, s_size = g.rescaled(products[0])
        tt, t_size = g.rescaled(products[1])
        cross, size = g.rescaled(tl.join(products[2], products[3]))
        norms = (
            g.symmetric_sum(ss * ss, place.i, place.j) * s_size * s_size,
            g.symmetric_sum(tt * tt, place.i, place.j) * t_size * t_size,
            g.symmetric_sum(cross * cross, place.i, place.j) * size * size / 2,
        )
        g.store_three(g.norms(plan.saved, work), place, norms, plan.saved)
    else:
        _estimate(place, products, scales, plan, work)


@triton.jit
def _estimate(
    place: g.Place, products: tl.tuple, scales: g.Scales, plan: Estimate, work: Work
) -> None:
    a, projection = scales.a, scales.projection
    ss, dd, ds, sd = a * products[0], a * products[1], a * products[2], a * products[3]
    ratio, formed_with = _ratios(scales, plan.HALF)
    # If δ of the ratio was left out of the D that was formed, the true one is (1 - δ) D + δ S.
    formed, delta = tl.abs(dd), formed_with - ratio
    rest = 1 - delta
    dd = rest * rest * dd + delta * (rest * (ds + sd) + delta * ss)
    ds, sd = rest * ds + delta * ss, rest * sd + delta * ss
    # ‖E‖² = ⟨DᵀD, SᵀS + TᵀT⟩ + ⟨DᵀT, SᵀD⟩ + ⟨TᵀD, DᵀS⟩, with T = S - D.
    tt = (ss - ds) + (dd - sd)
    squares = dd * (ss + tt) + (ds - dd) * sd + (sd - dd) * ds
    terms = (tl.maximum(tl.abs(dd), formed) + a * plan.underflow) * (tl.abs(ss) + tl.abs(tt))
    # In the D that was formed and the T that is stored, (E - λ a S Sᵀ) S is
    # D (1 - λ) SᵀS + T (ρ DᵀS + δ (1 - λ) SᵀS - ρ λ SᵀS).
    on_difference = (1 - projection) * ss
    symmetric = delta * on_difference - (ratio * projection) * ss
    on_teacher, mirror = ratio * ds + symmetric, ratio * sd + symmetric
    largest = tl.maximum(tl.abs(on_difference), tl.maximum(tl.abs(on_teacher), tl.abs(mirror)))
    estimates = (
        g.symmetric_sum(squares, place.i, place.j),
        g.symmetric_sum(terms, place.i, place.j),
        g.peak(largest, plan.saved),
    )
    g.store_three(work.scratch + plan.estimates, place, estimates, plan.saved)
    if plan.saved.MULTIPLIERS is not None:
        _store_multiplier(place, 0, on_difference, on_difference, plan, work)
        _store_multiplier(place, 1, on_teacher, mirror, plan, work)
        if plan.saved.MULTIPLIERS == tl.bfloat16:
            # Features with a large mean cancel against this matrix, so keep what rounding drops.
            on_teacher -= on_teacher.to(tl.bfloat16)
            _store_multiplier(place, 2, on_teacher, mirror - mirror.to(tl.bfloat16), plan, work)


@triton.jit
def _multiplier(
    sample: tl.tensor, which: tl.tensor, side: tl.tensor, saved: g.Saved, work: Work
) -> tl.tensor:
    EACH: tl.constexpr = 3 if saved.MULTIPLIERS == tl.bfloat16 else 2
    return g.multiplier(sample * EACH + which, side, saved, work)


@triton.jit
def _store_multiplier(
    place: g.Place, which: tl.tensor, tile: tl.tensor, mirror: tl.tensor, plan: Estimate, work: Work
) -> None:
    pointer = _multiplier(place.sample, which, plan.squares.side, plan.saved, work)
    g.store_square(pointer, place, tile, mirror, plan.squares)


@triton.jit
def gradient(program: tl.tensor, plan: Gradient, tensors: Tensors, work: Work) -> None:
    each = g.output_tiles(plan.output)
    sample = (program // each).to(tl.int64)
    if tl.load(work.scratch + plan.rejected + sample) != 0:
        return
    rows, cols = g.output_tile(program % each, plan.output, plan.operands.INDEX)
    scales = g.scales_of(sample, plan.saved, work)
    range_scale = g.fp16_scale(sample, plan.saved, work)
    ratio = _ratios(scales, plan.HALF)[1]
    blend = tl.full((), 1, ratio.dtype), -ratio
    product = tl.zeros((plan.output.ROWS, plan.output.COLS), ratio.dtype)
    for step in range(tl.cdiv(tl.cast(plan.side, tl.int32), plan.operands.STEP)):
        inner = span(step, plan.operands.STEP, plan.operands.INDEX)
        tiles = _columns((sample, rows, inner), blend, plan.operands, tensors, work)
        _, teacher, difference, _ = tiles
        for which in tl.static_range(3 if plan.saved.MULTIPLIERS == tl.bfloat16 else 2):
            pointer = _multiplier(sample, which, plan.side, plan.saved, work)
            right = g.load_square(pointer, inner, cols, plan.side)
            right = g.to_operand_dtype(right, range_scale, teacher.dtype)
            left = difference if which == 0 else teacher
            product = g.dot(left, right, product, plan.operands.TF32)
    g.store_gradient(
        sample, (rows, cols), product, scales, range_scale, plan.output, plan.saved, tensors, work
    )
