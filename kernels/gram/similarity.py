"""Similarity preservation: one Gram with the batch as rows, compared row by row."""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.core.job import NoOptions, Pair
from kdkernels.core.maths import UNIT_FLOOR
from kdkernels.kernels.runtime import unit_distance
from kdkernels.kernels.runtime.launch import Total, Work
from kdkernels.kernels.runtime.layout import Layout
from kdkernels.kernels.runtime.packing import Aligned
from kdkernels.kernels.runtime.planning import Buffers, LayerPlan, Request, Task
from kdkernels.kernels.runtime.symmetric import Outputs, Symmetric, Tensors
from kdkernels.kernels.runtime.tiles import span

from . import direct
from . import tiles as g
from .plan import Engine, Matrices


class _Symmetrise(NamedTuple):
    squares: g.Squares
    saved: g.Saved
    slopes: int
    samples: int


@triton.jit
def symmetrise(program: tl.tensor, plan: _Symmetrise, tensors: Tensors, work: Work) -> None:
    """An entry of the Gram is in two rows, so the multiplier is the slopes plus their transpose."""
    place, side = g.place_of(program, plan.squares), plan.squares.side
    down = span(place.i, plan.squares.TILE, plan.squares.INDEX)[:, None]
    across = span(place.j, plan.squares.TILE, plan.squares.INDEX)[None, :]
    slopes, inside = work.scratch + plan.slopes, (down < plan.samples) & (across < plan.samples)
    tile = tl.load(slopes + down * side + across, mask=inside, other=0.0)
    tile += tl.load(slopes + across * side + down, mask=inside, other=0.0)
    g.store_square(g.multiplier(0, side, plan.saved, work), place, tile, tile, plan.squares)


def _matrix(layout: Layout) -> Matrices:
    # A Gram does not depend on the order of its columns, so take them as they lie.
    return Matrices(layout, [0], [dim for dim in layout.order() if dim], batched=False)


def _plan_layer(
    layer: Pair[Layout], request: Request[Pair[Layout], NoOptions], buffers: Buffers
) -> LayerPlan[Outputs]:
    engine = Engine(_matrix(layer.student), _matrix(layer.teacher), request, buffers)
    squares, samples, grad = engine.squares(store=True), engine.rows, layer.student.gradient()
    operands, square = engine.operands(engine.width), squares.side**2
    results, slopes = buffers.scratch.take(2 * samples), buffers.scratch.take(square * bool(grad))
    rows = unit_distance.Plan(
        unit_distance.Source(squares.parts, squares.splits, 2 * square),
        unit_distance.Source(Aligned(squares.parts + square), squares.splits, 2 * square),
        length=samples,
        pitch=squares.side,
        vectors=samples,
        results=results,
        slopes=slopes if grad else None,
        scale=1 / samples**2,
        floor=UNIT_FLOOR,
        ADD_FLOOR=False,
        SQUARED=True,
    )
    multiply = direct.Multiply(operands, squares, saved=None)
    forward = [
        engine.task(direct.multiply, squares.tiles * squares.splits, multiply),
        Task(unit_distance.compare, samples, rows),
    ]
    saved = engine.saved(squares.tiles, samples, 1.0, normalised=False)
    saved, output = saved._replace(peaks=results + samples), engine.output(1.0, engine.width)
    gradient = direct.Gradient(operands, output, saved, squares.side)
    backward = [
        engine.task(symmetrise, squares.tiles, _Symmetrise(squares, saved, slopes, samples)),
        engine.task(direct.gradient, engine.output_tiles(output), gradient),
    ]
    return LayerPlan(forward, Total(results, 1, samples), Outputs(grad), backward if grad else ())


class Call(Symmetric[NoOptions]):
    plan_layer = staticmethod(_plan_layer)
