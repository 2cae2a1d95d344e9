"""The last kernel of every loss. It adds the partial sums in a fixed order, so all runs agree."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import tiles
from .packing import Work, choose


class Total(NamedTuple):
    """A layer's loss, from a matrix of partial sums in the scratch."""

    start: int
    rows: int
    width: int
    ROOTS: bool = False  # the mean over rows of the root of each row's sum, and not the plain sum


class Totals(NamedTuple):
    layers: tuple[Total, ...]
    per_layer: int


@triton.jit
def add_up(program: tl.tensor, plan: Totals, tensors: tl.tuple, work: Work) -> None:
    loss, result = tensors[0], tl.zeros((), work.scratch.dtype.element_ty)
    for layer in range(len(plan.layers)):
        value = _layer_loss(choose(tl.cast(layer, tl.int32), plan.layers), work.scratch)
        result += value
        tl.store(loss + layer, value, mask=plan.per_layer != 0)
    tl.store(loss, result, mask=plan.per_layer == 0)


@triton.jit
def _layer_loss(total: Total, scratch: tl.tensor) -> tl.tensor:
    if total.ROOTS:
        roots = tl.zeros((128,), scratch.dtype.element_ty)
        for block in range(tl.cdiv(total.rows, 128)):
            row = tiles.span(block, 128, tl.int64)[:, None]
            squares = tl.zeros((128, 8), roots.dtype)
            for step in range(tl.cdiv(total.width, 8)):
                col = tiles.span(step, 8)[None, :]
                inside = (row < total.rows) & (col < total.width)
                squares += tl.load(scratch + total.start + row * total.width + col, inside, 0.0)
            roots += tl.sqrt(tl.sum(squares, 1))
        return tl.sum(roots) / total.rows
    return tiles.total(scratch + total.start, total.rows * total.width, 1024)
