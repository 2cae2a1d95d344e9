"""How a tensor of any strides is addressed as a matrix. Host side; `tiles` reads it."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

WIDEST_RUN = 8  # 16-bit elements in a 128-bit load

Dims = Sequence[int]  # tensor axes, outermost first
# (stride, size, stride, ..., stride), innermost first. The outermost needs no size.
Axis = tuple[int, ...]
Exact = tuple[float, float]
Buffer = Any  # a tensor on the host, and a pointer inside a kernel


class Layout(NamedTuple):
    """All that planning needs to know about a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def size(self, dims: Iterable[int]) -> int:
        return math.prod(self.shape[dim] for dim in dims)

    def numel(self) -> int:
        return math.prod(self.shape)

    def order(self) -> tuple[int, ...]:
        """The axes longer than 1, from the largest stride to the smallest."""
        dims = (dim for dim, size in enumerate(self.shape) if size > 1)
        return tuple(sorted(dims, key=lambda dim: -(self.strides[dim] or math.inf)))

    def dense(self, dtype: torch.dtype | None = None) -> "Layout":
        """The same shape and order of axes, with no gaps or overlaps."""
        strides, step = list(self.strides), 1
        for dim in reversed(self.order()):
            strides[dim], step = step, step * self.shape[dim]
        return Layout(self.shape, tuple(strides), dtype or self.dtype)

    def expand(self, shape: tuple[int, ...]) -> "Layout":
        own = [s if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True)]
        return Layout(shape, (0,) * (len(shape) - len(own)) + tuple(own), self.dtype)

    def allocate(self, beside: torch.Tensor) -> torch.Tensor:
        return beside.new_empty_strided(self.shape, self.strides, dtype=self.dtype)


class View(NamedTuple):
    """A matrix in memory. A run is how many aligned neighbours one load may take."""

    rows: Axis | None  # None: broadcast along this axis
    cols: Axis | None
    row_run: tl.constexpr
    col_run: tl.constexpr

    def run(self) -> int:
        return max(self.row_run.value, self.col_run.value)

    def rows_adjacent(self) -> bool:
        return self.rows is not None and self.rows[0] == 1

    def cols_adjacent(self) -> bool:
        return self.cols is not None and self.cols[0] == 1


def view(layout: Layout, rows: Dims, cols: Dims, sample_stride: int = 0) -> View:
    """Address `layout` with the axes `rows` as one index and `cols` as the other."""
    down, across = _merge(layout, rows), _merge(layout, cols)

    def run(own: list[int], other: list[int]) -> tl.constexpr:
        aligned = math.gcd(WIDEST_RUN, own[1], *own[2::2], *other[::2], sample_stride)
        return constant(aligned if own[0] == 1 else 1)

    return View(tuple(down[:-1]), tuple(across[:-1]), run(down, across), run(across, down))


def broadcast_view(layout: Layout, rows: Dims, cols: Dims) -> View:
    """As `view`, but a matrix that is constant along an axis is read once along it."""
    full = view(layout, rows, cols)
    if full.rows == (0,):
        return full._replace(rows=None)
    return full._replace(cols=None) if full.cols == (0,) else full


def _merge(layout: Layout, dims: Dims) -> list[int]:
    """Strides and sizes in turn, innermost first, with adjoining axes made one."""
    merged: list[int] = []
    for dim in reversed(dims):
        size, stride = layout.shape[dim], layout.strides[dim]
        if size == 1:
            continue
        if merged and stride == merged[-2] * merged[-1]:
            merged[-1] *= size
        else:
            merged += [stride, size]
    return merged or [0, 1]


def index_type(*layouts: Layout | None) -> tl.constexpr:
    """32-bit offsets are cheaper, and are used where they are far from wrapping."""
    reach = max(
        max(each.numel(), sum((n - 1) * s for n, s in zip(*each[:2], strict=True)))
        for each in layouts
        if each is not None
    )
    return constant(tl.int32 if reach < 2**30 else tl.int64)


def element_type(dtype: torch.dtype) -> tl.constexpr:
    return constant(getattr(tl, str(dtype).removeprefix("torch.")))


class _Constant(tl.constexpr):
    # Every launch hashes every constant. Interned ones can do that in C.
    __hash__ = object.__hash__


@functools.lru_cache(maxsize=None, typed=True)
def constant(value: Any) -> tl.constexpr:
    """A field of a plan that is fixed when the kernel compiles."""
    return _Constant(value)


def varying(count: int) -> int:
    """Encode a count so that no value of it compiles anew; `tiles.count` decodes it.

    Triton specialises each integer in a tuple on being 1 or a multiple of 16.
    """
    return 2 * count + 3


def exact(value: float) -> Exact:
    """Split a float in two, since kernels take float32; `tiles.number` joins them."""
    mantissa, exponent = math.frexp(value)
    high = math.ldexp(round(mantissa * 2**24), exponent - 24)
    return high, value - high


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
