"""Loads, stores and sums that all kernels share. Device side of `layout`."""

import triton
import triton.language as tl

from .layout import View


@triton.jit
def span(block: tl.tensor, LENGTH: tl.constexpr, INDEX: tl.constexpr = tl.int32) -> tl.tensor:
    """The indices of the `block`-th stretch of `LENGTH`."""
    return tl.cast(block, INDEX) * LENGTH + tl.arange(0, LENGTH)


@triton.jit
def slice_of(split: tl.tensor, splits: tl.tensor, steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    each = tl.cdiv(steps, splits)
    return split * each, tl.minimum((split + 1) * each, steps)


@triton.jit
def assume_multiple(value: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """Changes no value, but shows the compiler that wide loads are safe.

    `tl.multiple_of` is dropped when it is applied to an argument.
    """
    return value // OF * OF if OF > 1 else value


@triton.jit
def offsets(
    index: tl.tensor, axis: tl.tuple, VECTOR: tl.constexpr, ALIGN: tl.constexpr, OUTER: tl.constexpr
) -> tl.tensor:
    """Where each index of an axis lies. The outermost product has the type `OUTER`."""
    step = 1 if VECTOR > 0 else assume_multiple(axis[0], ALIGN)
    inner = 0
    for k in tl.static_range(1, len(axis), 2):
        size = assume_multiple(axis[k], VECTOR if k == 1 else 1)
        inner += index % size * step
        index = index // size
        step = assume_multiple(axis[k + 1], ALIGN)
    return inner + index.to(OUTER) * step


@triton.jit
def inside(view: View, window: tl.tuple, where: tl.tensor = None) -> tl.tensor:
    """A window is a tile's rows, its columns, and the size of the whole matrix."""
    rows, cols, size = window
    mask = tl.full((), 1, tl.int1)
    if view.rows is not None:
        mask &= (rows < assume_multiple(size[0], view.ROW_VECTOR))[:, None]
    if view.cols is not None:
        mask &= (cols < assume_multiple(size[1], view.COL_VECTOR))[None, :]
    return mask if where is None else mask & where


@triton.jit
def _locate(pointer: tl.tensor, view: View, window: tl.tuple) -> tl.tensor:
    rows, cols, _ = window
    ALIGN: tl.constexpr = max(view.ROW_VECTOR, view.COL_VECTOR)
    OUTER: tl.constexpr = tl.int64 if view.BATCH_ROWS else rows.dtype
    if view.rows is not None:
        pointer += offsets(rows, view.rows, view.ROW_VECTOR, ALIGN, OUTER)[:, None]
    if view.cols is not None:
        pointer += offsets(cols, view.cols, view.COL_VECTOR, ALIGN, cols.dtype)[None, :]
    return pointer


@triton.jit
def load(
    pointer: tl.tensor, view: View, window: tl.tuple, where: tl.tensor = None, OR: tl.constexpr = 0
) -> tl.tensor:
    """A broadcast axis comes back with length 1."""
    return tl.load(_locate(pointer, view, window), mask=inside(view, window, where), other=OR)


@triton.jit
def store(
    pointer: tl.tensor, view: View, window: tl.tuple, tile: tl.tensor, where: tl.tensor = None
) -> None:
    tl.store(_locate(pointer, view, window), tile, mask=inside(view, window, where))


@triton.jit
def fold(tile: tl.tensor, view: View) -> tl.tensor:
    """Add the neighbours that one load took, so that a running sum needs few registers."""
    WIDTH: tl.constexpr = min(view.COL_VECTOR, 4)
    if WIDTH > 1 and tile.shape[1] > WIDTH:
        return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // WIDTH, WIDTH)), 2)
    else:
        return tile


@triton.jit
def total(pointer: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr = 32) -> tl.tensor:
    """Add `length` consecutive values, in a fixed order."""
    sums = tl.zeros((BLOCK,), pointer.dtype.element_ty)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        sums += tl.load(pointer + index, mask=index < length, other=0.0)
    return tl.sum(sums)
