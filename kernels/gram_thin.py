"""The Gram engine where the columns are few: products of the columns, and no rows x rows matrix.

With T scaled so that b = a, and D = S - T, the error is E = a (D Sᵀ + T Dᵀ). Its norm and the
product E S = a (D SᵀS + T DᵀS) then follow from DᵀD, SᵀS and DᵀS, and stay accurate however
near T is to S, or however much larger. They cancel only if the Grams agree while the columns
do not. Such a sample is found on the device and takes the exact form, tile by tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import gram_tiles as g
from . import maths, tiles
from .pairs import Tensors, Work


class Plan(NamedTuple):
    gram: g.Plan
    estimates: int  # [sample, 3, tile]: ‖E‖², the size of its terms, the weights' peak
    exact: int  # [sample]: whether it takes the exact form
    exact_shares: int
    cancellation: float  # how much larger than ‖E‖² its terms may be
    underflow: float  # what DᵀD would be if D were the smallest normal number
    MEASURING: tl.constexpr  # T stands in for D, to find the norms
    KEEP_ROUNDING: tl.constexpr  # too few samples to average out D's rounding to bfloat16
    ONE_TILE: tl.constexpr
    ALONE: tl.constexpr  # one program has the whole sample


@triton.jit
def _columns(
    sample: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ratio: tl.tensor,
    plan: g.Plan,
    t: Tensors,
    work: Work,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return tiles of S, of T as stored, of D, and of what rounding dropped from D."""
    student = g.features(t.student, plan.student, sample, rows, cols, work)
    teacher = g.features(t.teacher, plan.teacher, sample, rows, cols, work)
    wide = teacher.to(work.sums.dtype.element_ty)
    if ratio is not None:
        wide = student - ratio * wide
    difference = teacher if ratio is None else wide.to(student.dtype)
    return student, teacher, difference, (wide - difference).to(student.dtype)


@triton.jit
def _ratio(scales: tl.tuple) -> tl.tensor:
    """What T is multiplied by, so that b = a."""
    a, b = scales[0], scales[1]
    return tl.sqrt(b.to(tl.float64) / a).to(a.dtype)


@triton.jit
def _snapped(scales: tl.tuple, plan: g.Plan) -> tl.tensor:
    """The ratio that D is formed with.

    In 16 bits, a ratio just off 1 would be rounded out of S - T alike in every element.
    It is then left out of D, and `compare` applies it to the products.
    """
    ratio = _ratio(scales)
    if plan.student.DTYPE == tl.bfloat16 or plan.student.DTYPE == tl.float16:
        ratio = tl.where(tl.abs(ratio - 1) < 2.0**-6, 1.0, ratio)
    return ratio


@triton.jit
def _multiply(
    sample: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    thin: Plan,
    t: Tensors,
    work: Work,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Tile (i, j) of SᵀS, DᵀD, DᵀS and SᵀD, over one slice of the rows."""
    ratio = None
    if not thin.MEASURING:
        ratio = _snapped(g.scales(sample, thin.gram, work), thin.gram)
    ss = tl.zeros((thin.gram.TILE, thin.gram.TILE), work.sums.dtype.element_ty)
    dd, ds, sd = ss, ss, ss
    left, right = g.span(i, thin.gram.TILE, thin.gram), g.span(j, thin.gram.TILE, thin.gram)
    first, stop = tiles.slice_of(split, splits, tl.cdiv(thin.gram.student.size[0], thin.gram.STEP))
    for step in range(first, stop):
        rows = g.span(step, thin.gram.STEP, thin.gram)
        s_left, _, d_left, rest_left = _columns(sample, rows, left, ratio, thin.gram, t, work)
        s_right, d_right, rest_right = s_left, d_left, rest_left
        if not thin.ONE_TILE:
            s_right, _, d_right, rest_right = _columns(
                sample, rows, right, ratio, thin.gram, t, work
            )
        ss = g.dot(tl.trans(s_left), s_right, ss, thin.gram)
        dd = g.dot(tl.trans(d_left), d_right, dd, thin.gram)
        ds = g.dot(tl.trans(d_left), s_right, ds, thin.gram)
        if not thin.ONE_TILE:
            sd = g.dot(tl.trans(s_left), d_right, sd, thin.gram)
        if thin.KEEP_ROUNDING and not thin.MEASURING:
            dd = g.dot(tl.trans(rest_left), d_right, dd, thin.gram)
            dd = g.dot(tl.trans(d_left), rest_right, dd, thin.gram)
            ds = g.dot(tl.trans(rest_left), s_right, ds, thin.gram)
            if not thin.ONE_TILE:
                sd = g.dot(tl.trans(s_left), rest_right, sd, thin.gram)
    return ss, dd, ds, tl.trans(ds) if thin.ONE_TILE else sd


@triton.jit
def store_parts(program: tl.tensor, thin: Plan, t: Tensors, work: Work) -> None:
    index, _, i, j = g.place(program, thin.gram)
    splits = tiles.count(thin.gram.parts.splits)
    sample, split = index // splits, (index % splits).to(tl.int32)
    products = _multiply(sample, i, j, split, splits, thin, t, work)
    for which in tl.static_range(4):
        pointer = g.part(sample, split, which, 4, thin.gram, work)
        g.store_square(pointer, i, j, products[which], None, thin.gram)


@triton.jit
def _products(
    sample: tl.tensor, i: tl.tensor, j: tl.tensor, thin: Plan, t: Tensors, work: Work
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    if thin.gram.parts is None:
        return _multiply(sample, i, j, 0, 1, thin, t, work)
    else:
        return (
            g.added_parts(sample, i, j, 0, 4, thin.gram, work),
            g.added_parts(sample, i, j, 1, 4, thin.gram, work),
            g.added_parts(sample, i, j, 2, 4, thin.gram, work),
            g.added_parts(sample, i, j, 3, 4, thin.gram, work),
        )


@triton.jit
def measure(program: tl.tensor, thin: Plan, t: Tensors, work: Work) -> None:
    sample, tile, i, j = g.place(program, thin.gram)
    ss, tt, ts, st = _products(sample, i, j, thin, t, work)
    norms = g.whole(ss * ss, i, j), g.whole(tt * tt, i, j), g.whole(ts * ts + st * st, i, j) / 2
    g.store_three(thin.gram.norms, sample, tile, norms, thin.gram, work)


@triton.jit
def _weights(sample: tl.tensor, which: tl.tensor, plan: g.Plan, work: Work) -> tl.tensor:
    return g.weights(sample * (3 if plan.WEIGHTS == tl.bfloat16 else 2) + which, plan, work)


@triton.jit
def compare(program: tl.tensor, thin: Plan, t: Tensors, work: Work) -> None:
    sample, tile, i, j = g.place(program, thin.gram)
    ss, dd, ds, sd = _products(sample, i, j, thin, t, work)
    a, b, lean = g.scales(sample, thin.gram, work)
    ss, dd, ds, sd = a * ss, a * dd, a * ds, a * sd
    ratio, snapped = _ratio((a, b)), _snapped((a, b), thin.gram)
    formed, left_out = tl.abs(dd), snapped - ratio
    kept = 1 - left_out
    dd = kept * kept * dd + left_out * (kept * (ds + sd) + left_out * ss)
    ds, sd = kept * ds + left_out * ss, kept * sd + left_out * ss
    tt = (ss - ds) + (dd - sd)
    squares = dd * (ss + tt) + (ds - dd) * sd + (sd - dd) * ds
    terms = (tl.maximum(tl.abs(dd), formed) + a * thin.underflow) * (tl.abs(ss) + tl.abs(tt))
    on_difference = (1 - lean) * ss
    both = left_out * on_difference - (ratio * lean) * ss
    on_teacher, mirror = ratio * ds + both, ratio * sd + both
    largest = tl.maximum(tl.abs(on_difference), tl.maximum(tl.abs(on_teacher), tl.abs(mirror)))
    estimates = g.whole(squares, i, j), g.whole(terms, i, j), g.peak(largest, thin.gram)
    g.store_three(thin.estimates, sample, tile, estimates, thin.gram, work)
    if thin.gram.weights is not None:
        g.store_square(
            _weights(sample, 0, thin.gram, work), i, j, on_difference, on_difference, thin.gram
        )
        g.store_square(_weights(sample, 1, thin.gram, work), i, j, on_teacher, mirror, thin.gram)
        if thin.gram.WEIGHTS == tl.bfloat16:
            # Features with a large mean cancel against this matrix, so keep what rounding drops.
            on_teacher -= on_teacher.to(tl.bfloat16)
            mirror -= mirror.to(tl.bfloat16)
            g.store_square(
                _weights(sample, 2, thin.gram, work), i, j, on_teacher, mirror, thin.gram
            )
    if thin.ALONE:
        tl.debug_barrier()
        settle(program, thin, t, work)


@triton.jit
def _exact_tile(
    sample: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    scales: tl.tuple,
    plan: g.Plan,
    t: Tensors,
    work: Work,
) -> tuple[tl.tensor, tl.tensor]:
    """One tile of E, and of the weights."""
    a, b, lean = scales
    student = a * g.gram(t.student, plan.student, sample, down, across, plan, work)
    error = student - b * g.gram(t.teacher, plan.teacher, sample, down, across, plan, work)
    return error, error if plan.norms is None else error - lean * student


@triton.jit
def settle(program: tl.tensor, thin: Plan, t: Tensors, work: Work) -> None:
    """Accept a sample's estimate, or compute one share of its exact loss."""
    shares = tiles.count(thin.gram.shares)
    sample, share = (program // shares).to(tl.int64), program % shares
    squares, terms, peak = g.total_of_three(thin.estimates, sample, thin.gram, work)
    # An estimate that overflowed in float16 is not sound either.
    sound = (terms <= thin.cancellation * squares) & (terms < maths.INF)
    tl.store(work.sums + thin.exact + sample, tl.where(sound, 0.0, 1.0), mask=share == 0)
    squares = tl.where(sound & (share == 0), squares, 0.0)
    peak = tl.where(sound & (share == 0), peak, 0.0)
    if ~sound:
        scales = g.scales(sample, thin.gram, work)
        across = tl.cdiv(thin.gram.student.size[0], thin.gram.TILE)
        for tile in range(share, across * (across + 1) // 2, shares):
            i, j = g.upper_tile(tile)
            down, right = g.span(i, thin.gram.TILE, thin.gram), g.span(j, thin.gram.TILE, thin.gram)
            error, weights = _exact_tile(sample, down, right, scales, thin.gram, t, work)
            squares += g.whole(error * error, i, j)
            peak = tl.maximum(peak, g.peak(weights, thin.gram))
    g.store_result(sample, share, squares, peak, thin.gram, work)


@triton.jit
def gradient(program: tl.tensor, thin: Plan, t: Tensors, work: Work) -> None:
    sample, rows, cols = g.output_tile(program, thin.gram)
    if tl.load(work.sums + thin.exact + sample) == 0:
        _apply_weights(sample, rows, cols, thin.gram, t, work)


@triton.jit
def _apply_weights(
    sample: tl.tensor, rows: tl.tensor, cols: tl.tensor, plan: g.Plan, t: Tensors, work: Work
) -> None:
    lift, ratio = g.lift(sample, plan, work), _snapped(g.scales(sample, plan, work), plan)
    product = tl.zeros((plan.OUT_ROWS, plan.OUT_COLS), ratio.dtype)
    for step in range(tl.cdiv(plan.side, plan.STEP)):
        inner = g.span(step, plan.STEP, plan)
        _, teacher, difference, _ = _columns(sample, rows, inner, ratio, plan, t, work)
        for which in tl.static_range(3 if plan.WEIGHTS == tl.bfloat16 else 2):
            weights = g.load_square(_weights(sample, which, plan, work), inner, cols, plan)
            left = difference if which == 0 else teacher
            product = g.dot(left, g.narrow(weights, lift, plan), product, plan)
    g.store_gradient(sample, rows, cols, product, lift, plan, t, work)


@triton.jit
def exact_gradient(program: tl.tensor, thin: Plan, t: Tensors, work: Work) -> None:
    """Few programs, since for most samples they have nothing to do."""
    shares = tiles.count(thin.exact_shares)
    sample, each = program // shares, g.output_tiles(thin.gram)
    if tl.load(work.sums + thin.exact + sample) != 0:
        for tile in range(program % shares, each, shares):
            _apply_exactly(sample.to(tl.int64) * each + tile, thin.gram, t, work)


@triton.jit
def _apply_exactly(tile: tl.tensor, plan: g.Plan, t: Tensors, work: Work) -> None:
    sample, rows, cols = g.output_tile(tile, plan)
    lift, scales = g.lift(sample, plan, work), g.scales(sample, plan, work)
    product = tl.zeros((plan.OUT_ROWS, plan.OUT_COLS), work.sums.dtype.element_ty)
    for step in range(tl.cdiv(plan.student.size[0], plan.STEP)):
        others = g.span(step, plan.STEP, plan)
        weights = _exact_tile(sample, rows, others, scales, plan, t, work)[1]
        student = g.features(t.student, plan.student, sample, others, cols, work)
        product = g.dot(g.narrow(weights, lift, plan), student, product, plan)
    g.store_gradient(sample, rows, cols, product, lift, plan, t, work)
