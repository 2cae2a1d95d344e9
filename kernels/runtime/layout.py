"""How a tensor of any strides is addressed as a matrix. Host side; `tiles` reads it.

No compile-time field here follows the batch size, so a partial batch compiles nothing.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import triton.language as tl

Dims = Sequence[int]  # tensor axes, outermost first
# (stride, size, stride, ..., stride), innermost first. The outermost needs no size.
Axis = tuple[int, ...]

# Each vector width compiles anew, so there are few. Rows of 14 x 14 positions allow 4.
WIDTHS = (8, 4, 1)
_LARGEST_BATCH = 2**16  # a longer first axis is a flattened tensor's


class Layout(NamedTuple):
    """All that planning needs to know about a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    needs_grad: bool = False

    def size(self, dims: Iterable[int]) -> int:
        return math.prod([self.shape[dim] for dim in dims])

    def numel(self) -> int:
        return math.prod(self.shape)

    def positions(self) -> range:
        return range(2, len(self.shape))

    def order(self) -> tuple[int, ...]:
        """The batch and the axes longer than 1, from the largest stride to the smallest."""
        shape, strides = self.shape, self.strides
        dims = [dim for dim, size in enumerate(shape) if size > 1 or dim == 0]
        return tuple(sorted(dims, key=lambda d: -((shape[d] > 1 and strides[d]) or math.inf)))

    def dense(self, dtype: torch.dtype | None = None) -> "Layout":
        """The same shape and order of axes, with no gaps or overlaps."""
        strides, step = list(self.strides), 1
        for dim in reversed(self.order()):
            strides[dim], step = step, step * self.shape[dim]
        return Layout(self.shape, tuple(strides), dtype or self.dtype)

    def gradient(self) -> "Layout | None":
        return self.dense() if self.needs_grad else None

    def expand(self, shape: tuple[int, ...]) -> "Layout":
        missing = len(shape) - len(self.shape)
        own = zip(self.shape, self.strides, shape[missing:], strict=True)
        strides = [stride if size == wanted else 0 for size, stride, wanted in own]
        return Layout(shape, (0,) * missing + tuple(strides), self.dtype)

    def allocate(self, like: torch.Tensor) -> torch.Tensor:
        return like.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


class View(NamedTuple):
    """A matrix in memory. An axis of None is broadcast, and is read once.

    A vector width is how many aligned neighbours one load may take, or 0 if they lie apart.
    """

    rows: Axis | None
    cols: Axis | None  # Triton 3.6 fails at `view is None` if an axis is None: test the pointer
    ROW_VECTOR: int
    COL_VECTOR: int
    BATCH_ROWS: bool  # the rows start with the batch, whose offset is always taken in 64 bits
    TRANSPOSED: bool = False  # Triton would not see that threads should go down the rows

    def vector_width(self) -> int:
        return max(self.ROW_VECTOR, self.COL_VECTOR, 1)

    def narrowed(self, width: int) -> "View":
        widths = min(self.ROW_VECTOR, width), min(self.COL_VECTOR, width)
        return self._replace(ROW_VECTOR=widths[0], COL_VECTOR=widths[1])


def view(
    layout: Layout, rows: Dims, cols: Dims, sample_stride: int = 0, widths: Sequence[int] = WIDTHS
) -> View:
    """Address `layout` with the axes `rows` as one index and `cols` as the other."""
    down, across = _merge(layout, rows), _merge(layout, cols)

    def width(dims: Dims, own: list[int], other: list[int]) -> int:
        if own[0] != 1:
            return 0
        length, batch = own[1], layout.shape[0]
        if len(own) == 2 and dims[0] == 0 and batch < _LARGEST_BATCH:
            length //= batch
        aligned = math.gcd(widths[0], length, *own[2::2], *other[::2], sample_stride)
        return min(next(each for each in widths if each <= aligned), 16 // layout.dtype.itemsize)

    vectors = width(rows, down, across), width(cols, across, down)
    return View(tuple(down[:-1]), tuple(across[:-1]), *vectors, not rows or rows[0] == 0)


def _merge(layout: Layout, dims: Dims) -> list[int]:
    """Strides and sizes in turn, innermost first, with adjoining axes made one."""
    merged: list[int] = []
    for dim in reversed(dims):
        size, stride = layout.shape[dim], layout.strides[dim]
        if size == 1 and dim:
            continue
        if merged and stride == merged[-2] * merged[-1]:
            merged[-1] *= size
        else:
            merged += [stride, size]
    return merged or [0, 1]


def index_type(rows: Dims, *layouts: Layout | None) -> tl.dtype:
    """32-bit indices are cheaper, and are used where they are far from wrapping."""
    reach = 0
    for each in filter(None, layouts):
        inner = range(0 in rows[:1], len(each.shape))
        last = sum([(each.shape[dim] - 1) * each.strides[dim] for dim in inner])
        reach = max(reach, last, each.size(inner), each.size(rows))
    return tl.int32 if reach < 2**30 else tl.int64


def element_type(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


# Triton's own `cdiv` and `next_power_of_2` take a microsecond a call, which planning cannot spare.


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
