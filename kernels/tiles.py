"""Loads, stores and sums that all kernels share. Device side of `layout`."""

import triton
import triton.language as tl

from . import interpreter
from .layout import View

if triton.knobs.runtime.interpret:
    interpreter.install()


@triton.jit
def count(encoded: tl.tensor) -> tl.tensor:
    return (encoded >> 1) - 1


@triton.jit
def number(parts: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.cast(parts[0], DTYPE) + tl.cast(parts[1], DTYPE)


@triton.jit
def slice_of(split: tl.tensor, splits: tl.tensor, steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    each = tl.cdiv(steps, splits)
    return split * each, tl.minimum((split + 1) * each, steps)


@triton.jit
def offsets(index: tl.tensor, axis: tl.tuple, RUN: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    # `x // n * n` changes no value here. It shows the compiler that wide loads are safe.
    step = 1 if RUN > 1 else axis[0] // ALIGN * ALIGN
    result = tl.zeros_like(index)
    for k in tl.static_range(1, len(axis), 2):
        size = axis[k] // RUN * RUN if k == 1 else axis[k]
        result += index % size * step
        index = index // size
        step = axis[k + 1] // ALIGN * ALIGN
    return result + index * step


@triton.jit
def inside(view: View, rows: tl.tensor, cols: tl.tensor, size: tl.tuple) -> tl.tensor:
    mask = True
    if view.rows is not None:
        mask = (rows < size[0] // view.row_run * view.row_run)[:, None]
    if view.cols is not None:
        mask &= (cols < size[1] // view.col_run * view.col_run)[None, :]
    return mask


@triton.jit
def _locate(pointer: tl.tensor, view: View, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    ALIGN: tl.constexpr = view.row_run * view.col_run
    if view.rows is not None:
        pointer += offsets(rows, view.rows, view.row_run, ALIGN)[:, None]
    if view.cols is not None:
        pointer += offsets(cols, view.cols, view.col_run, ALIGN)[None, :]
    return pointer


@triton.jit
def load(
    pointer: tl.tensor,
    view: View,
    rows: tl.tensor,
    cols: tl.tensor,
    size: tl.tuple,
    where: tl.tensor = True,
    OTHER: tl.constexpr = 0,
) -> tl.tensor:
    """Read a tile of a matrix of `size`. A broadcast axis comes back with length 1."""
    mask = inside(view, rows, cols, size) & where
    return tl.load(_locate(pointer, view, rows, cols), mask=mask, other=OTHER)


@triton.jit
def store(
    pointer: tl.tensor,
    view: View,
    rows: tl.tensor,
    cols: tl.tensor,
    size: tl.tuple,
    tile: tl.tensor,
    where: tl.tensor = True,
) -> None:
    tl.store(_locate(pointer, view, rows, cols), tile, mask=inside(view, rows, cols, size) & where)


@triton.jit
def fold(tile: tl.tensor, view: View) -> tl.tensor:
    """Add the neighbours that one load took, so that a running sum needs few registers."""
    RUN: tl.constexpr = view.col_run if view.col_run < 4 else 4
    if RUN > 1 and tile.shape[1] > RUN:
        return tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // RUN, RUN)), 2)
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
