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
    pointers, mask = _locate(pointer, view, window), inside(view, window, where)
    if view.TRANSPOSED:
        return tl.load(pointers.T, mask=mask.T, other=OR).T
    else:
        return tl.load(pointers, mask=mask, other=OR)


@triton.jit
def _run(window: tl.tuple, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask of a run of memory that holds the window's whole rows."""
    rows, _, size = window
    local = tl.arange(0, rows.shape[0])
    first = assume_multiple(rows - local, 8)[:, None] * size[1]
    offsets = first + (local[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    end = tl.minimum(first + rows.shape[0] * size[1], assume_multiple(size[0] * size[1], 8))
    return offsets, offsets < end


@triton.jit
def load_run(pointer: tl.tensor, window: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """For adjoining rows of at most `WIDTH`, such as 7 x 7 maps. Each is unaligned; 8 are not."""
    rows, cols, size = window
    offsets, mask = _run(window, WIDTH)
    run, real = tl.load(pointer + offsets, mask=mask, other=0).ravel(), (cols < size[1])[None, :]
    places = tl.where(real, tl.arange(0, rows.shape[0])[:, None] * size[1] + cols[None, :], 0)
    return tl.where(real, tl.gather(run, places.ravel(), 0).reshape(places.shape), 0)


@triton.jit
def store_run(pointer: tl.tensor, window: tl.tuple, tile: tl.tensor) -> None:
    WIDTH: tl.constexpr = tile.shape[1]
    index, length = tl.arange(0, tile.numel), window[2][1]
    row = ((index + 0.5) * (1.0 / length)).to(tl.int32)  # an integer division is far slower
    places = tl.minimum(index + row * (WIDTH - length), tile.numel - 1)
    offsets, mask = _run(window, WIDTH)
    tl.store(pointer + offsets, tl.gather(tile.ravel(), places, 0).reshape(tile.shape), mask=mask)


@triton.jit
def store(
    pointer: tl.tensor, view: View, window: tl.tuple, tile: tl.tensor, where: tl.tensor = None
) -> None:
    pointers, mask = _locate(pointer, view, window), inside(view, window, where)
    if view.TRANSPOSED:
        tl.store(pointers.T, tile.broadcast_to(pointers.shape).T, mask=mask.T)
    else:
        tl.store(pointers, tile, mask=mask)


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
