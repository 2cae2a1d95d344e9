"""What the two forms of the Gram engine share.

A sample is a pair of matrices S and T with equal rows. The engine computes the squared norm of
E = a S Sᵀ - b T Tᵀ and the product (E - λ a S Sᵀ) S, which is the gradient up to a scale. λ is the
projection of E on a S Sᵀ. A plain loss has fixed a and b, and λ = 0. A normalised one takes all
three from the data, in a first pass.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from kdkernels.kernels.runtime import maths, tiles
from kdkernels.kernels.runtime.launch import Work
from kdkernels.kernels.runtime.layout import View
from kdkernels.kernels.runtime.packing import Aligned
from kdkernels.kernels.runtime.symmetric import Tensors

MEASURE, COMPARE = tl.constexpr(1), tl.constexpr(2)  # the phases: find the norms, then E


class Factors(NamedTuple):
    """What each row or each column is multiplied by as it is loaded."""

    start: int  # in the scratch: [sample, row or column]
    AXIS: int = 1
    MASKED: bool = False  # a factor may be 0, and then hides even NaN


class Operand(NamedTuple):
    view: View
    sample_stride: int
    size: tuple[int, int]
    factors: Factors | None
    DTYPE: tl.dtype  # on the tensor cores


class Operands(NamedTuple):
    student: Operand
    teacher: Operand
    STEP: int  # along a product's sum
    TF32: bool
    INDEX: tl.dtype


class Squares(NamedTuple):
    """A sample's symmetric matrices, as tiles on or above the diagonal."""

    side: Aligned
    tiles: int
    parts: Aligned  # products over slices of a long sum: [sample, split, product, side, side]
    splits: int  # 0 if the products are used where they are formed
    TILE: int
    INDEX: tl.dtype


class Saved(NamedTuple):
    """What forward leaves in the scratch. The comments give each range's axes."""

    a: float  # of a plain loss
    b: float
    norms: Aligned  # [sample, 3, tile] in float64: ‖G_s‖², ‖G_t‖² and their inner product
    tiles: int
    multipliers: Aligned  # [sample, matrix, side, side]: what backward multiplies the features by
    losses: int  # [sample, share]
    peaks: int  # [sample, share]: bounds on the multipliers' size
    shares: int
    loss_scale: float
    NORMALISED: bool
    MULTIPLIERS: tl.dtype | None  # None if there is no backward
    FLOAT16: bool  # backward must scale the multipliers into range


class Output(NamedTuple):
    """Where backward's product goes."""

    product: Operand
    scale: float
    ROWS: int
    COLS: int


class Scales(NamedTuple):
    a: tl.tensor
    b: tl.tensor
    projection: tl.tensor


@triton.jit
def upper_tile(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The (row, column) of tile 0, 1, 2, ...: (0, 0), (0, 1), (1, 1), ..."""
    col = ((tl.sqrt(8.0 * tile + 2) - 1) / 2).to(tl.int32)
    col -= (col * (col + 1) // 2 > tile).to(tl.int32)
    col += ((col + 1) * (col + 2) // 2 <= tile).to(tl.int32)
    return tile - col * (col + 1) // 2, col


class Place(NamedTuple):
    sample: tl.tensor
    split: tl.tensor
    tile: tl.tensor
    i: tl.tensor
    j: tl.tensor


@triton.jit
def place_of(program: tl.tensor, squares: Squares, splits: tl.tensor = 1) -> Place:
    # The tiles of one slice run together, so that they share its loads in the cache.
    index, tile = program // squares.tiles, program % squares.tiles
    i, j = upper_tile(tile)
    return Place((index // splits).to(tl.int64), index % splits, tile, i, j)


@triton.jit
def sample_of(pointer: tl.tensor, operand: Operand, sample: tl.tensor) -> tl.tensor:
    ALIGN: tl.constexpr = max(operand.view.ROW_VECTOR, operand.view.COL_VECTOR)
    return pointer + sample * tiles.assume_multiple(operand.sample_stride, ALIGN)


@triton.jit
def features(
    pointer: tl.tensor,
    operand: Operand,
    sample: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    work: Work,
) -> tl.tensor:
    pointer = sample_of(pointer, operand, sample)
    tile = tiles.load(pointer, operand.view, rows, cols, operand.size).to(operand.DTYPE)
    if operand.factors is not None:
        AXIS: tl.constexpr = operand.factors.AXIS
        index, length = cols if AXIS else rows, operand.size[AXIS]
        pointers = work.scratch + operand.factors.start + sample * length + index
        factors = tl.expand_dims(tl.load(pointers, mask=index < length, other=0.0), 1 - AXIS)
        tile *= factors
        if operand.factors.MASKED:
            tile = tl.where(factors == 0, 0.0, tile)
    return tile


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if a.dtype != tl.float32 or (maths.COMPILED and is_hip()):
        return tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)
    else:
        return tl.dot(a, b, sums, input_precision="tf32" if TF32 else "tf32x3")


@triton.jit
def grams(
    sample: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    operands: Operands,
    tensors: Tensors,
    work: Work,
    split: tl.tensor = 0,
    splits: tl.tensor = 1,
) -> tuple[tl.tensor, tl.tensor]:
    """One tile of S Sᵀ and of T Tᵀ, over one slice of the columns."""
    where = sample, down, across, split, splits
    return (
        _gram(tensors.student, operands.student, where, operands, work),
        _gram(tensors.teacher, operands.teacher, where, operands, work),
    )


@triton.jit
def _gram(
    pointer: tl.tensor, operand: Operand, where: tl.tuple, operands: Operands, work: Work
) -> tl.tensor:
    sample, down, across, split, splits = where
    sums = tl.zeros((down.shape[0], across.shape[0]), work.scratch.dtype.element_ty)
    first, stop = tiles.slice_of(split, splits, tl.cdiv(operand.size[1], operands.STEP))
    for step in range(first, stop):
        cols = tiles.span(step, operands.STEP, operands.INDEX)
        left = features(pointer, operand, sample, down, cols, work)
        right = features(pointer, operand, sample, across, cols, work)
        sums = dot(left, tl.trans(right), sums, operands.TF32)
    return sums


@triton.jit
def load_square(
    pointer: tl.tensor, down: tl.tensor, across: tl.tensor, side: tl.tensor
) -> tl.tensor:
    side = side.to(down.dtype)
    inside = (down < side)[:, None] & (across < side)[None, :]
    return tl.load(pointer + down[:, None] * side + across[None, :], mask=inside, other=0.0)


@triton.jit
def store_square(
    pointer: tl.tensor, place: Place, tile: tl.tensor, mirror: tl.tensor, squares: Squares
) -> None:
    """Store tile (i, j), and the transpose of `mirror`, if given, as tile (j, i)."""
    down = tiles.span(place.i, squares.TILE, squares.INDEX)[:, None]
    across = tiles.span(place.j, squares.TILE, squares.INDEX)[None, :]
    side = tl.cast(squares.side, squares.INDEX)
    inside = (down < side) & (across < side)
    tl.store(pointer + down * side + across, tile, mask=inside)
    if mirror is not None:
        tl.store(pointer + across * side + down, mirror, mask=inside & (place.i != place.j))


@triton.jit
def store_parts(
    place: Place, products: tl.tuple, squares: Squares, work: Work, MIRROR: tl.constexpr = False
) -> None:
    first = (place.sample * squares.splits + place.split) * len(products)
    for k in tl.static_range(len(products)):
        pointer = work.parts + squares.parts + (first + k) * squares.side * squares.side
        store_square(pointer, place, products[k], products[k] if MIRROR else None, squares)


@triton.jit
def added_parts(
    place: Place, which: tl.tensor, products: tl.tensor, squares: Squares, work: Work
) -> tl.tensor:
    down = tiles.span(place.i, squares.TILE, squares.INDEX)
    across = tiles.span(place.j, squares.TILE, squares.INDEX)
    sums = tl.zeros((squares.TILE, squares.TILE), work.parts.dtype.element_ty)
    for split in range(squares.splits):
        matrix = (place.sample * squares.splits + split) * products + which
        pointer = work.parts + squares.parts + matrix * squares.side * squares.side
        sums += load_square(pointer, down, across, squares.side)
    return sums


@triton.jit
def multiplier(matrix: tl.tensor, side: tl.tensor, saved: Saved, work: Work) -> tl.tensor:
    start = (work.scratch + saved.multipliers).to(tl.pointer_type(saved.MULTIPLIERS))
    return start + matrix * side * side


@triton.jit
def symmetric_sum(tile: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The sum of a symmetric matrix's tile and of its mirror image."""
    return tl.sum(tile) * tl.where(i == j, 1.0, 2.0)


@triton.jit
def rescaled(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile whose squares stay in range, and the float64 factor that restores it."""
    scale = 1 / tl.maximum(tl.max(tl.abs(tile)), 1e-37)
    return tile * scale, 1 / scale.to(tl.float64)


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
    first = pointer + 3 * sample * saved.tiles
    return (
        tiles.total(first, saved.tiles),
        tiles.total(first + saved.tiles, saved.tiles),
        tiles.total(first + 2 * saved.tiles, saved.tiles),
    )


@triton.jit
def norms(saved: Saved, work: Work) -> tl.tensor:
    return (work.scratch + saved.norms).to(tl.pointer_type(tl.float64))


@triton.jit
def scales_of(sample: tl.tensor, saved: Saved, work: Work) -> Scales:
    DTYPE: tl.constexpr = work.scratch.dtype.element_ty
    if saved.NORMALISED:
        student, teacher, inner = total_of_three(norms(saved, work), sample, saved)
        # A zero Gram stays zero under any scale.
        a = 1 / tl.sqrt(tl.where(student == 0, 1.0, student))
        b = 1 / tl.sqrt(tl.where(teacher == 0, 1.0, teacher))
        return Scales(a.to(DTYPE), b.to(DTYPE), (1 - inner * a * b).to(DTYPE))
    else:
        return Scales(saved.a, saved.b, tl.zeros((), DTYPE))


@triton.jit
def error_tile(student: tl.tensor, teacher: tl.tensor, scales: Scales, saved: Saved) -> tl.tuple:
    """From a tile of each Gram, that of E and that of the multiplier, E - λ a S Sᵀ."""
    student *= scales.a
    error = student - scales.b * teacher
    return error, error - scales.projection * student if saved.NORMALISED else error


@triton.jit
def store_result(
    index: tl.tensor, squares: tl.tensor, largest: tl.tensor, saved: Saved, work: Work
) -> None:
    tl.store(work.scratch + saved.losses + index, squares * saved.loss_scale)
    if saved.FLOAT16:
        tl.store(work.scratch + saved.peaks + index, largest)


@triton.jit
def output_tiles(output: Output) -> tl.tensor:
    height, width = output.product.size
    return tl.cdiv(height, output.ROWS) * tl.cdiv(width, output.COLS)


@triton.jit
def output_tile(tile: tl.tensor, output: Output, INDEX: tl.constexpr) -> tl.tuple:
    """The rows and columns of one of a sample's tiles in backward."""
    down = tl.cdiv(output.product.size[0], output.ROWS)
    return tiles.span(tile % down, output.ROWS, INDEX), tiles.span(tile // down, output.COLS, INDEX)


@triton.jit
def fp16_scale(sample: tl.tensor, saved: Saved, work: Work) -> tl.tensor:
    """The factor that brings the multipliers into float16's range."""
    if saved.FLOAT16:
        largest = tiles.total(work.scratch + saved.peaks + sample * saved.shares, saved.shares)
        return 16384.0 / tl.maximum(largest, 1e-30)
    else:
        return 1.0


@triton.jit
def to_operand_dtype(tile: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (tile * scale if DTYPE == tl.float16 else tile).to(DTYPE)


@triton.jit
def store_gradient(
    sample: tl.tensor,
    where: tl.tuple,
    product: tl.tensor,
    scales: Scales,
    range_scale: tl.tensor,
    output: Output,
    saved: Saved,
    tensors: Tensors,
    work: Work,
) -> None:
    factor = scales.a * output.scale
    if saved.NORMALISED:
        squares = tiles.total(work.scratch + saved.losses + sample * saved.shares, saved.shares)
        factor = tl.where(squares == 0, 0.0, factor / tl.sqrt(squares))
    if saved.FLOAT16:
        product *= 1 / range_scale
    product *= factor * tl.load(work.upstream)
    pointer = sample_of(tensors.product, output.product, sample)
    tiles.store(pointer, output.product.view, where[0], where[1], output.product.size, product)
