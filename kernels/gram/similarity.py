"""Similarity preservation: one Gram with the batch as rows, compared row by row."""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.core.job import NoOptions, Pair
from kdkernels.core.maths import UNIT_FLOOR

from ..runtime import unit_distance
from ..runtime.layout import Layout
from ..runtime.packing import Aligned, Work
from ..runtime.planning import LayerPlan, Request, Task
from ..runtime.symmetric import Outputs, Symmetric, Tensors
from ..runtime.totals import Total
from . import direct, tiles as g
from .plan import Engine, Matrices
from .records import Plan, Saved, Squares


class _Symmetrise(NamedTuple):
    squares: Squares
    saved: Saved
    slopes: int
    samples: int


@triton.jit
def symmetrise(program: tl.tensor, plan: _Symmetrise, tensors: Tensors, work: Work) -> None:
    """An entry of the Gram is in two rows, so the multiplier is the slopes plus their transpose."""
    place, slopes = g.place_of(program, plan.squares), work.scratch + plan.slopes
    rows, cols = g.spans(place, plan.squares)
    down, across, side = rows[:, None], cols[None, :], plan.squares.side
    inside = (down < plan.samples) & (across < plan.samples)
    tile = tl.load(slopes + down * side + across, mask=inside, other=0.0)
    tile += tl.load(slopes + across * side + down, mask=inside, other=0.0)
    g.store_square(g.multiplier(0, 0, plan.saved, work), place, tile, tile, plan.squares)


class Call(Symmetric[NoOptions]):
    @staticmethod
    def plan_layer(request: Request[Pair[Layout], NoOptions]) -> LayerPlan[Outputs]:
        # A Gram does not depend on the order of its columns, so take them as they lie.
        layouts, scratch = (request.layer.student, request.layer.teacher), request.scratch
        s, t = (Matrices(x, [0], [dim for dim in x.order() if dim], batched=False) for x in layouts)
        engine, grad = Engine(s, t, request), s.layout.gradient()
        squares, operands = engine.squares(True, engine.width), engine.operands(engine.width)
        samples, square, splits = engine.rows, squares.side**2, squares.splits
        results, slopes = scratch.take(2 * samples), scratch.take(square * bool(grad))
        rows = unit_distance.Plan(
            unit_distance.Source(squares.parts, splits, 2 * square, squares.side),
            unit_distance.Source(Aligned(squares.parts + square), splits, 2 * square, squares.side),
            length=samples,
            pitch=squares.side,
            vectors=samples,
            results=results,
            slopes=slopes if grad else None,
            scale=1 / samples**2,
            floor=UNIT_FLOOR,
        )
        multiply = engine.task(direct.multiply, squares.tiles * splits, Plan(operands, squares))
        saved = engine.saved(squares.tiles, samples, 1.0, False, int(bool(grad)))
        saved = saved._replace(peaks=results + samples)
        output = engine.output(1.0, engine.width)
        backward = [
            engine.task(symmetrise, squares.tiles, _Symmetrise(squares, saved, slopes, samples)),
            engine.task(direct.gradient, output.tiles, Plan(operands, saved=saved, output=output)),
        ]
        forward = [multiply, Task(unit_distance.compare, samples, rows)]
        total = Total(results, 1, samples)
        return LayerPlan(forward, total, Outputs(grad), backward if grad else ())
