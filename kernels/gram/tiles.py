"""What the forms of the Gram engine share on the device.

A sample is a pair of matrices S and T with equal rows. The engine computes the squared norm of
E = a S Sᵀ - b T Tᵀ and the product (E - λ a S Sᵀ) S, which is the gradient up to a scale. λ is the
projection of E on a S Sᵀ. A plain loss has fixed a and b, and λ = 0. A normalised one takes all
three from the data, in a first phase.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from kdkernels.core.maths import UNIT_FLOOR

from ..runtime import maths, tiles
from ..runtime.packing import Work
from ..runtime.symmetric import Tensors
from .records import Operand, Output, Plan, Saved, Squares

_FLOOR = tl.constexpr(UNIT_FLOOR)
MEASURE, COMPARE = tl.constexpr(1), tl.constexpr(2)  # the phases: find the norms, then E


class Place(NamedTuple):
    """Tile (i, j) of a sample's symmetric matrices, over one slice of their sum."""

    sample: tl.tensor
    split: tl.tensor
    splits: tl.tensor
    tile: tl.tensor
    i: tl.tensor
    j: tl.tensor
    mirrored: tl.tensor  # it stands for tile (j, i) too


class Scales(NamedTuple):
    a: tl.tensor
    b: tl.tensor
    projection: tl.tensor


@triton.jit
def place_of(program: tl.tensor, squares: Squares, splits: tl.tensor = 1) -> Place:
    """Tiles go (0, 0), (0, 1), (1, 1), ... A slice's are neighbours, to share its loads."""
    index, tile = program // squares.tiles, program % squares.tiles
    if squares.down is None:
        j = ((tl.sqrt(8.0 * tile + 2) - 1) / 2).to(tl.int32)
        j -= (j * (j + 1) // 2 > tile).to(tl.int32)
        j += ((j + 1) * (j + 2) // 2 <= tile).to(tl.int32)
        i = tile - j * (j + 1) // 2
    else:
        i, j = tile % squares.down, tile // squares.down
    sample, split = (index // splits).to(tl.int64), (index % splits).to(tl.int32)
    mirrored = (i != j) & (squares.down is None)
    return Place(sample, split, tl.cast(splits, tl.int32), tile, i, j, mirrored)


@triton.jit
def spans(place: Place, squares: Squares) -> tuple[tl.tensor, tl.tensor]:
    down = tiles.span(place.i, squares.TILE, squares.INDEX)
    return down, tiles.span(place.j, squares.TILE, squares.INDEX)


@triton.jit
def _sample_of(pointer: tl.tensor, operand: Operand, sample: tl.tensor) -> tl.tensor:
    ALIGN: tl.constexpr = (
        8 if operand.RUN else max(operand.view.ROW_VECTOR, operand.view.COL_VECTOR)
    )
    return pointer + sample * tiles.assume_multiple(operand.sample_stride, ALIGN)


@triton.jit
def factors_at(index: tl.tensor, sample: tl.tensor, operand: Operand, work: Work) -> tl.tensor:
    length = operand.size[operand.factors.AXIS]
    pointers = work.scratch + operand.factors.start + sample * length + index
    return tl.load(pointers, mask=index < length, other=0.0)


@triton.jit
def features(pointer: tl.tensor, operand: Operand, where: tl.tuple, work: Work) -> tl.tensor:
    sample, rows, cols = where
    pointer, window = _sample_of(pointer, operand, sample), (rows, cols, operand.size)
    if operand.RUN:
        tile = tiles.load_run(pointer, window, operand.RUN).to(operand.DTYPE)
    else:
        tile = tiles.load(pointer, operand.view, window).to(operand.DTYPE)
    if operand.factors is not None:
        AXIS: tl.constexpr = operand.factors.AXIS
        factors = factors_at(cols if AXIS else rows, sample, operand, work).expand_dims(1 - AXIS)
        if not operand.factors.LATE:
            tile *= factors
        if operand.factors.MASKED:
            tile = tl.where(factors == 0, tl.zeros_like(tile), tile)
    return tile


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, plan: Plan) -> tl.tensor:
    PLAIN: tl.constexpr = a.dtype != tl.float32 or (maths.COMPILED and is_hip())
    PRECISION: tl.constexpr = "ieee" if PLAIN else plan.operands.PRECISION
    return tl.dot(a, b, sums, input_precision=PRECISION, out_dtype=sums.dtype)


@triton.jit
def grams(where: tl.tuple, plan: Plan, tensors: Tensors, work: Work) -> tl.tuple:
    """A tile of S Sᵀ and of T Tᵀ, for a sample, two spans of rows and a slice of the columns."""
    s, t = (tensors.student, tensors.student), (tensors.teacher, tensors.teacher)
    student = product(s, plan.operands.student, plan.operands.student, where, plan, work)
    return student, product(t, plan.operands.teacher, plan.operands.teacher, where, plan, work)


@triton.jit
def product(
    pointers: tl.tuple, left: Operand, right: Operand, where: tl.tuple, plan: Plan, work: Work
) -> tl.tensor:
    sample, down, across, split, splits = where
    sums = tl.zeros((down.shape[0], across.shape[0]), work.scratch.dtype.element_ty)
    first, stop = tiles.slice_of(split, splits, tl.cdiv(left.size[1], plan.operands.STEP))
    for step in range(first, stop):
        cols = tiles.span(step, plan.operands.STEP, plan.operands.INDEX)
        a = features(pointers[0], left, (sample, down, cols), work)
        b = features(pointers[1], right, (sample, across, cols), work)
        sums = dot(a, tl.trans(b), sums, plan)
    if left.factors is not None and left.factors.LATE:
        sums *= factors_at(down, sample, left, work)[:, None]
        sums *= factors_at(across, sample, right, work)[None, :]
    return sums


@triton.jit
def load_square(start: tl.tensor, down: tl.tensor, across: tl.tensor, side: tl.tensor) -> tl.tensor:
    side = side.to(down.dtype)
    inside = (down < side)[:, None] & (across < side)[None, :]
    return tl.load(start + down[:, None] * side + across[None, :], mask=inside, other=0.0)


@triton.jit
def _store_apart(pointers: tl.tensor, tile: tl.tensor, mask: tl.tensor) -> None:
    """Triton would spread narrow loads of this shape as it does this wide store, with gaps."""
    tl.store(pointers[None, :, :], tile[None, :, :], mask=mask[None, :, :])


@triton.jit
def store_square(
    start: tl.tensor, place: Place, tile: tl.tensor, mirror: tl.tensor, squares: Squares
) -> None:
    """Store tile (i, j), and the transpose of `mirror`, if given, as tile (j, i)."""
    rows, cols = spans(place, squares)
    down, across, side = rows[:, None], cols[None, :], tl.cast(squares.side, squares.INDEX)
    inside = (down < side) & (across < side)
    _store_apart(start + down * side + across, tile, inside)
    if mirror is not None and squares.down is None:
        _store_apart(start + across * side + down, mirror, inside & place.mirrored)


@triton.jit
def store_parts(place: Place, products: tl.tuple, plan: Plan, work: Work) -> None:
    first, side = (place.sample * place.splits + place.split) * len(products), plan.squares.side
    for k in tl.static_range(len(products)):
        start = work.parts + plan.squares.parts + (first + k) * side * side
        mirror = products[k] if plan.saved is None else None
        store_square(start, place, products[k], mirror, plan.squares)


@triton.jit
def added_parts(place: Place, squares: Squares, work: Work, PRODUCTS: tl.constexpr) -> tl.tuple:
    down, across = spans(place, squares)
    products: tl.tuple = ()
    for k in tl.static_range(PRODUCTS):
        sums = tl.zeros((squares.TILE, squares.TILE), work.parts.dtype.element_ty)
        for split in range(squares.splits):
            matrix = (place.sample * squares.splits + split) * PRODUCTS + k
            start = work.parts + squares.parts + matrix * squares.side * squares.side
            sums += load_square(start, down, across, squares.side)
        products += (sums,)
    return products


@triton.jit
def multiplier(sample: tl.tensor, which: tl.tensor, saved: Saved, work: Work) -> tl.tensor:
    start = (work.scratch + saved.multipliers).to(tl.pointer_type(saved.DTYPE))
    return start + (sample * saved.MULTIPLIERS + which) * saved.side * saved.side


@triton.jit
def symmetric_sum(tile: tl.tensor, place: Place) -> tl.tensor:
    """The sum of a symmetric matrix's tile and of its mirror image."""
    return tl.sum(tile) * tl.where(place.mirrored, 2.0, 1.0)


@triton.jit
def inner_product(x: tl.tensor, y: tl.tensor, place: Place) -> tl.tensor:
    """In float64, from tiles that are scaled so that their products stay in float32's range."""
    x_scale = 1 / tl.maximum(tl.max(tl.abs(x)), 1e-37)
    y_scale = 1 / tl.maximum(tl.max(tl.abs(y)), 1e-37)
    return symmetric_sum((x * x_scale) * (y * y_scale), place).to(tl.float64) / x_scale / y_scale


@triton.jit
def peak(tile: tl.tensor, saved: Saved) -> tl.tensor:
    """The largest entry, which only float16 needs."""
    return tl.max(tl.abs(tile)) if saved.FLOAT16 else tl.zeros((), tile.dtype)


@triton.jit
def store_three(pointer: tl.tensor, place: Place, three: tl.tuple, saved: Saved) -> None:
    for k in tl.static_range(3):
        tl.store(pointer + (3 * place.sample + k) * saved.tiles + place.tile, three[k])


@triton.jit
def total_of_three(pointer: tl.tensor, sample: tl.tensor, saved: Saved) -> tl.tuple:
    first, each = pointer + 3 * sample * saved.tiles, saved.tiles
    last = tiles.total(first + 2 * each, each)
    return tiles.total(first, each), tiles.total(first + each, each), last


@triton.jit
def norms(saved: Saved, work: Work) -> tl.tensor:
    return (work.scratch + saved.norms).to(tl.pointer_type(tl.float64))


@triton.jit
def scales_of(sample: tl.tensor, saved: Saved, work: Work) -> Scales:
    DTYPE: tl.constexpr = work.scratch.dtype.element_ty
    a, b, projection = saved.a, saved.b, tl.zeros((), DTYPE)
    if saved.NORMALISED and work.phase != MEASURE:
        student, teacher, inner = total_of_three(norms(saved, work), sample, saved)
        # A zero Gram stays zero under any scale.
        wide_a = 1 / tl.sqrt(tl.where(student == 0, 1.0, student))
        wide_b = 1 / tl.sqrt(tl.where(teacher == 0, 1.0, teacher))
        a, b = wide_a.to(DTYPE), wide_b.to(DTYPE)
        projection = (1 - inner * wide_a * wide_b).to(DTYPE)
    return Scales(a, b, projection)


@triton.jit
def error_tile(grams: tl.tuple, scales: Scales, saved: Saved) -> tl.tuple:
    """From a tile of each Gram, that of E and that of the multiplier, E - λ a S Sᵀ."""
    student = scales.a * grams[0]
    error = student - scales.b * grams[1]
    return error, error - scales.projection * student if saved.NORMALISED else error


@triton.jit
def store_result(index: tl.tensor, result: tl.tuple, saved: Saved, work: Work) -> None:
    """A share of ‖E‖², and of the bound on the multipliers."""
    tl.store(work.scratch + saved.losses + index, result[0] * saved.loss_scale)
    if saved.FLOAT16:
        tl.store(work.scratch + saved.peaks + index, result[1])


@triton.jit
def output_tile(index: tl.tensor, output: Output, INDEX: tl.constexpr) -> tl.tuple:
    """The sample, rows and columns of one of backward's tiles."""
    tile, down = index % output.tiles, tl.cdiv(output.product.size[0], output.ROWS)
    rows = tiles.span(tile % down, output.ROWS, INDEX)
    return (index // output.tiles).to(tl.int64), rows, tiles.span(tile // down, output.COLS, INDEX)


@triton.jit
def fp16_scale(sample: tl.tensor, saved: Saved, work: Work) -> tl.tensor:
    """The factor that brings the multipliers into float16's range."""
    scale = 1.0
    if saved.FLOAT16:
        largest = tiles.total(work.scratch + saved.peaks + sample * saved.shares, saved.shares)
        scale = 16384.0 / tl.maximum(largest, 1e-30)
    return scale


@triton.jit
def to_operand_dtype(tile: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (tile * scale if DTYPE == tl.float16 else tile).to(DTYPE)


@triton.jit
def projected(
    where: tl.tuple, product: tl.tensor, plan: Plan, student: tl.tensor, work: Work
) -> tl.tensor:
    """With g the gradient of a unit column s = x / ‖x‖, that of x is (g - s ⟨s, g⟩) / ‖x‖."""
    sample, _, cols = where
    units = features(student, plan.operands.student, where, work)
    if plan.saved.MULTIPLIERS == 1:  # the direct form, whose one tile holds whole columns
        along = tl.sum(units * product, 0)
    else:  # ⟨s, g⟩ is a column's sum of a (SᵀS² - TᵀS²), from the multipliers a SᵀS and ρ a DᵀS
        sums = tl.zeros((plan.operands.STEP, cols.shape[0]), product.dtype)
        ratio = tl.sqrt(plan.saved.b / plan.saved.a)
        for step in range(tl.cdiv(tl.cast(plan.saved.side, tl.int32), plan.operands.STEP)):
            inner = tiles.span(step, plan.operands.STEP, plan.operands.INDEX)
            ss = load_square(multiplier(sample, 0, plan.saved, work), inner, cols, plan.saved.side)
            ds = load_square(multiplier(sample, 1, plan.saved, work), inner, cols, plan.saved.side)
            ds *= 1 / ratio
            sums += ds * (2 * ss - ds)
        along = tl.sum(sums, 0) / plan.saved.a
    factors = factors_at(cols, sample, plan.operands.student, work)
    factors = tl.where(factors * _FLOOR > 1 - 2.0**-20, 0.0, factors)
    return (product - units * along[None, :]) * factors[None, :]


@triton.jit
def store_gradient(
    where: tl.tuple,
    product: tl.tensor,
    scales: tl.tuple,
    plan: Plan,
    pointers: tl.tuple,
    work: Work,
) -> None:
    """`scales` are a, and the `fp16_scale` that the product was taken with."""
    sample, rows, cols = where
    student, grad = pointers
    if plan.output.PROJECT:
        product = projected(where, product, plan, student, work)
    factor = scales[0] * plan.output.scale
    if plan.saved.NORMALISED:
        shares = plan.saved.shares
        squares = tiles.total(work.scratch + plan.saved.losses + sample * shares, shares)
        factor = tl.where(squares == 0, 0.0, factor / tl.sqrt(squares))
    if plan.saved.FLOAT16:
        product *= 1 / scales[1]
    product *= factor * tl.load(work.upstream)
    pointer = _sample_of(grad, plan.output.product, sample)
    window = rows, cols, plan.output.product.size
    if plan.output.product.RUN:
        tiles.store_run(pointer, window, product.to(grad.dtype.element_ty))
    else:
        tiles.store(pointer, plan.output.product.view, window, product)
