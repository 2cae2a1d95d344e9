"""What the two forms of the Gram engine share.

A sample is a pair of matrices S and T with equal rows. The engine computes the squared norm of
E = a S Sᵀ - b T Tᵀ and the product (E - lean a S Sᵀ) S, which is the gradient up to a scale.
A plain loss has fixed a and b, and lean = 0. A normalised one takes all three from the data.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from . import maths, tiles
from .layout import Exact, View
from .pairs import Tensors, Work


class Operand(NamedTuple):
    view: View
    sample_stride: int
    size: tuple[int, int]
    scale: Exact  # a or b of a plain loss
    units: int | None  # where the factors that give each column norm 1 are
    DTYPE: tl.constexpr  # on the tensor cores


class Parts(NamedTuple):
    """Products over slices of a long sum: [sample, split, product, side, side]."""

    start: int
    splits: int


class Plan(NamedTuple):
    """Offsets are into `work.sums`; the comments give each range's axes."""

    student: Operand
    teacher: Operand
    product: Operand | None
    side: int  # of the square matrices, padded to 16
    tiles: int  # on or above their diagonal
    parts: Parts | None
    norms: int | None  # [sample, 3, tile]: ‖G_s‖², ‖G_t‖² and their inner product
    weights: int | None  # [sample, matrix, side, side]: the matrices that backward applies
    shares: int
    results: int  # [2, sample, share]: the loss, and a bound on the weights' size
    samples: int
    loss_scale: Exact
    grad_scale: Exact
    upstream: int
    WEIGHTS: tl.constexpr
    MIRROR_PARTS: tl.constexpr  # whole rows of the Grams are needed
    TILE: tl.constexpr
    STEP: tl.constexpr
    OUT_ROWS: tl.constexpr
    OUT_COLS: tl.constexpr
    TF32: tl.constexpr
    INDEX: tl.constexpr


@triton.jit
def span(block: tl.tensor, LENGTH: tl.constexpr, plan: Plan) -> tl.tensor:
    return tl.cast(block, plan.INDEX) * LENGTH + tl.arange(0, LENGTH)


@triton.jit
def upper_tile(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The (row, column) of tile 0, 1, 2, ...: (0, 0), (0, 1), (1, 1), ..."""
    col = ((tl.sqrt(8.0 * tile + 2) - 1) / 2).to(tl.int32)
    col -= (col * (col + 1) // 2 > tile).to(tl.int32)
    col += ((col + 1) * (col + 2) // 2 <= tile).to(tl.int32)
    return tile - col * (col + 1) // 2, col


@triton.jit
def place(program: tl.tensor, plan: Plan) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A program's sample, its tile's number, and that tile's row and column."""
    tile = program % tiles.count(plan.tiles)
    i, j = upper_tile(tile)
    return (program // tiles.count(plan.tiles)).to(tl.int64), tile, i, j


@triton.jit
def sample_of(pointer: tl.tensor, operand: Operand, sample: tl.tensor) -> tl.tensor:
    ALIGN: tl.constexpr = operand.view.row_run * operand.view.col_run
    return pointer + sample * (operand.sample_stride // ALIGN * ALIGN)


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
    if operand.units is not None:
        units = work.sums + operand.units + sample * operand.size[1] + cols
        tile *= tl.load(units, mask=cols < operand.size[1], other=0.0)[None, :]
    return tile


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, plan: Plan) -> tl.tensor:
    if a.dtype != tl.float32 or (maths.COMPILED and is_hip()):
        return tl.dot(a, b, sums, input_precision="ieee", out_dtype=sums.dtype)
    else:
        return tl.dot(a, b, sums, input_precision="tf32" if plan.TF32 else "tf32x3")


@triton.jit
def gram(
    pointer: tl.tensor,
    operand: Operand,
    sample: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    plan: Plan,
    work: Work,
    split: tl.tensor = 0,
    splits: tl.tensor = 1,
) -> tl.tensor:
    """One tile of X Xᵀ, over one slice of the columns."""
    sums = tl.zeros((down.shape[0], across.shape[0]), work.sums.dtype.element_ty)
    first, stop = tiles.slice_of(split, splits, tl.cdiv(operand.size[1], plan.STEP))
    for step in range(first, stop):
        cols = span(step, plan.STEP, plan)
        left = features(pointer, operand, sample, down, cols, work)
        right = features(pointer, operand, sample, across, cols, work)
        sums = dot(left, tl.trans(right), sums, plan)
    return sums


@triton.jit
def load_square(pointer: tl.tensor, down: tl.tensor, across: tl.tensor, plan: Plan) -> tl.tensor:
    inside = (down < plan.side)[:, None] & (across < plan.side)[None, :]
    return tl.load(pointer + down[:, None] * plan.side + across[None, :], mask=inside, other=0.0)


@triton.jit
def store_square(
    pointer: tl.tensor, i: tl.tensor, j: tl.tensor, tile: tl.tensor, mirror: tl.tensor, plan: Plan
) -> None:
    """Store tile (i, j), and the transpose of `mirror`, if given, as tile (j, i)."""
    down, across = span(i, plan.TILE, plan)[:, None], span(j, plan.TILE, plan)[None, :]
    inside = (down < plan.side) & (across < plan.side)
    tl.store(pointer + down * plan.side + across, tile, mask=inside)
    if mirror is not None:
        tl.store(pointer + across * plan.side + down, mirror, mask=inside & (i != j))


@triton.jit
def part(
    sample: tl.tensor,
    split: tl.tensor,
    which: tl.tensor,
    products: tl.tensor,
    plan: Plan,
    work: Work,
) -> tl.tensor:
    matrix = (sample * tiles.count(plan.parts.splits) + split) * products + which
    return work.parts + plan.parts.start + matrix * plan.side * plan.side


@triton.jit
def added_parts(
    sample: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    which: tl.tensor,
    products: tl.tensor,
    plan: Plan,
    work: Work,
) -> tl.tensor:
    sums = tl.zeros((plan.TILE, plan.TILE), work.sums.dtype.element_ty)
    for split in range(tiles.count(plan.parts.splits)):
        pointer = part(sample, split, which, products, plan, work)
        sums += load_square(pointer, span(i, plan.TILE, plan), span(j, plan.TILE, plan), plan)
    return sums


@triton.jit
def weights(matrix: tl.tensor, plan: Plan, work: Work) -> tl.tensor:
    start = (work.sums + plan.weights).to(tl.pointer_type(plan.WEIGHTS))
    return start + matrix * plan.side * plan.side


@triton.jit
def whole(tile: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The sum of a symmetric matrix's tile and of its mirror image."""
    return tl.sum(tile) * tl.where(i == j, 1.0, 2.0)


@triton.jit
def peak(tile: tl.tensor, plan: Plan) -> tl.tensor:
    """The largest entry, which only float16 needs."""
    if plan.student.DTYPE == tl.float16:
        return tl.max(tl.abs(tile))
    else:
        return tl.zeros((), tile.dtype)


@triton.jit
def store_three(
    start: tl.tensor, sample: tl.tensor, tile: tl.tensor, three: tl.tuple, plan: Plan, work: Work
) -> None:
    for k in tl.static_range(3):
        tl.store(work.sums + start + (3 * sample + k) * tiles.count(plan.tiles) + tile, three[k])


@triton.jit
def total_of_three(
    start: tl.tensor, sample: tl.tensor, plan: Plan, work: Work
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    each = tiles.count(plan.tiles)
    first = work.sums + start + 3 * sample * each
    return (
        tiles.total(first, each),
        tiles.total(first + each, each),
        tiles.total(first + 2 * each, each),
    )


@triton.jit
def scales(sample: tl.tensor, plan: Plan, work: Work) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return a, b and lean."""
    DTYPE: tl.constexpr = work.sums.dtype.element_ty
    if plan.norms is None:
        a, b = tiles.number(plan.student.scale, DTYPE), tiles.number(plan.teacher.scale, DTYPE)
        return a, b, tl.zeros((), DTYPE)
    else:
        student, teacher, inner = total_of_three(plan.norms, sample, plan, work)
        # A zero Gram stays zero under any scale.
        a = 1 / tl.sqrt(tl.where(student == 0, 1.0, student).to(tl.float64))
        b = 1 / tl.sqrt(tl.where(teacher == 0, 1.0, teacher).to(tl.float64))
        return a.to(DTYPE), b.to(DTYPE), (1 - inner * a * b).to(DTYPE)


@triton.jit
def _result(which: tl.tensor, sample: tl.tensor, plan: Plan, work: Work) -> tl.tensor:
    row = which * tiles.count(plan.samples) + sample
    return work.sums + plan.results + row * tiles.count(plan.shares)


@triton.jit
def store_result(
    sample: tl.tensor,
    share: tl.tensor,
    squares: tl.tensor,
    largest: tl.tensor,
    plan: Plan,
    work: Work,
) -> None:
    loss = squares * tiles.number(plan.loss_scale, squares.dtype)
    tl.store(_result(0, sample, plan, work) + share, loss)
    if plan.student.DTYPE == tl.float16:
        tl.store(_result(1, sample, plan, work) + share, largest)


@triton.jit
def output_tiles(plan: Plan) -> tl.tensor:
    height, width = plan.student.size
    return tl.cdiv(height, plan.OUT_ROWS) * tl.cdiv(width, plan.OUT_COLS)


@triton.jit
def output_tile(program: tl.tensor, plan: Plan) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A backward program's sample, rows and columns."""
    down, tile = tl.cdiv(plan.student.size[0], plan.OUT_ROWS), program % output_tiles(plan)
    rows, cols = span(tile % down, plan.OUT_ROWS, plan), span(tile // down, plan.OUT_COLS, plan)
    return (program // output_tiles(plan)).to(tl.int64), rows, cols


@triton.jit
def lift(sample: tl.tensor, plan: Plan, work: Work) -> tl.tensor:
    """The factor that brings the weights into float16's range."""
    if plan.student.DTYPE == tl.float16:
        largest = tiles.total(_result(1, sample, plan, work), tiles.count(plan.shares))
        return 16384.0 / tl.maximum(largest, 1e-30)
    else:
        return 1.0


@triton.jit
def narrow(tile: tl.tensor, factor: tl.tensor, plan: Plan) -> tl.tensor:
    if plan.student.DTYPE == tl.float16:
        tile *= factor
    return tile.to(plan.student.DTYPE)


@triton.jit
def store_gradient(
    sample: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    product: tl.tensor,
    lifted: tl.tensor,
    plan: Plan,
    t: Tensors,
    work: Work,
) -> None:
    a, _, _ = scales(sample, plan, work)
    factor = a * tiles.number(plan.grad_scale, a.dtype)
    if plan.norms is not None:
        squares = tiles.total(_result(0, sample, plan, work), tiles.count(plan.shares))
        factor = tl.where(squares == 0, 0.0, factor / tl.sqrt(squares))
    if plan.student.DTYPE == tl.float16:
        product *= 1 / lifted
    product *= factor * tl.load(work.upstream + tiles.count(plan.upstream))
    pointer = sample_of(t.product, plan.product, sample)
    tiles.store(pointer, plan.product.view, rows, cols, plan.student.size, product)
