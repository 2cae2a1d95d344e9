"""For kernels that go along the rows of a matrix: a program takes a block of them, tile by tile."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import tiles
from .layout import Dims, Layout, View, cdiv, index_type, view
from .planning import Request


class Rows(NamedTuple):
    view: View
    size: tuple[int, int]
    blocks: int  # of rows
    steps: int  # along them
    ROWS: int
    COLS: int
    INDEX: tl.dtype


def plan_rows(layout: Layout, rows: Dims, cols: Dims, request: Request[Any, Any]) -> Rows:
    """The tile is long where memory is contiguous, in one of three shapes."""
    matrix, size = view(layout, rows, cols), (layout.size(rows), layout.size(cols))
    matrix = matrix._replace(TRANSPOSED=matrix.ROW_VECTOR == 1)
    tile = request.settings.tile * 4 // request.dtype.itemsize
    across = min(16 if matrix.ROW_VECTOR else 64 if size[1] <= 128 else 256, tile)
    counts = cdiv(size[0], tile // across), cdiv(size[1], across)
    return Rows(matrix, size, *counts, tile // across, across, index_type(rows, layout))


@triton.jit
def window(rows: tl.tensor, step: tl.tensor, plan: Rows) -> tl.tuple:
    return rows, tiles.span(step, plan.COLS, plan.INDEX), plan.size
