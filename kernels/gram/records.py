"""The Gram engine's plan. Offsets are into the scratch; the comments give each range's axes."""

from typing import Any, NamedTuple

import triton.language as tl

from ..runtime.layout import View

UNUSED: Any = None


class Factors(NamedTuple):
    """What each row or each column is multiplied by as it is loaded."""

    start: int  # [sample, row or column]
    AXIS: int = 1
    MASKED: bool = False  # a factor may be 0, and then hides even NaN
    LATE: bool = False  # a row's is applied to the products, so the operands keep their 16 bits


class Operand(NamedTuple):
    view: View
    sample_stride: int
    size: tuple[int, int]
    factors: Factors  # or UNUSED
    DTYPE: tl.dtype  # on the tensor cores
    RUN: int = 0  # if its short rows adjoin, and are moved as one aligned run: their padded length


class Operands(NamedTuple):
    student: Operand
    teacher: Operand
    STEP: int  # along a product's sum
    PRECISION: str  # of float32 products on NVIDIA's tensor cores
    INDEX: tl.dtype
    KEEP_ROUNDING: bool = False  # too few samples to average out D's rounding to bfloat16
    ONE_TILE: bool = False  # the thin form's two sides are the same columns


class Squares(NamedTuple):
    """A sample's symmetric matrices, as tiles on or above the diagonal."""

    side: int
    tiles: int
    parts: int  # products over slices of a long sum: [sample, split, product, side, side]
    splits: int  # 0 if the products are used where they are formed
    down: int | None  # tiles, if the matrices are rectangles and all their tiles are formed
    TILE: int
    INDEX: tl.dtype


class Saved(NamedTuple):
    """What forward leaves behind."""

    a: float  # of a plain loss
    b: float
    norms: int  # [sample, 3, tile] in float64: ‖G_s‖², ‖G_t‖² and their inner product
    estimates: int  # [sample, 3, tile]: the thin form's ‖E‖², the size of its terms, the peak
    tiles: int
    rejected: int  # [sample]: 1 if it takes the exact form
    cancellation: float  # how much larger than ‖E‖² its terms may be
    underflow: float  # what DᵀD would be if D were the smallest normal number
    multipliers: int  # [sample, matrix, side, side]: what backward multiplies the features by
    side: int
    losses: int  # [sample, share]
    peaks: int  # [sample, share]: bounds on the multipliers' size
    shares: int
    loss_scale: float
    NORMALISED: bool
    MULTIPLIERS: int  # 0 if there is no backward
    DTYPE: tl.dtype  # of the multipliers
    HALF: bool  # the operands have 16 bits
    FLOAT16: bool  # backward must scale the multipliers into range


class Output(NamedTuple):
    """Where backward's product goes."""

    product: Operand
    scale: float
    tiles: int  # of a sample
    ROWS: int
    COLS: int
    PROJECT: bool  # turn the gradient of the unit columns into that of the features
    TRANSPOSED: bool = False  # multiply by Eᵀ, where E is a rectangle


class Plan(NamedTuple):
    """A kernel is given only the parts that it reads, so that the others add no variants to it."""

    operands: Operands = UNUSED
    squares: Squares = UNUSED
    saved: Saved = UNUSED  # without it, forward only stores the whole Grams, as parts
    output: Output = UNUSED
