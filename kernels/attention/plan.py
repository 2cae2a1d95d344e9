"""Plans attention transfer: the two maps, their distance, and the student's gradient."""

import math

import torch

from kdkernels.core.job import Pair
from kdkernels.losses.attention import Options, floor_of

from ..runtime import unit_distance
from ..runtime.layout import Layout, cdiv, view
from ..runtime.planning import LayerPlan, Request, Task
from ..runtime.rows import Rows, plan_rows
from ..runtime.symmetric import Outputs, Symmetric
from ..runtime.totals import Total
from . import kernel


def _folded(layout: Layout) -> tuple[Layout, int]:
    """Take enough channels as one for their positions to fill 128-bit loads, as 8 do at 7 x 7."""
    (samples, channels), positions = layout.shape[:2], layout.size(layout.positions())
    fold = math.gcd(8 // math.gcd(positions, 8), channels)
    matrix = view(layout, [1], layout.positions())
    if (matrix.rows, matrix.cols) != ((positions,), (1,)):
        return layout, 1
    shape = samples, channels // fold, fold * positions
    return layout._replace(shape=shape, strides=(layout.strides[0], shape[2], 1)), fold


def _rows(layout: Layout, request: Request[Pair[Layout], Options]) -> Rows:
    return plan_rows(layout, [0, *layout.positions()], [1], request)


def _plan_side(features: Layout, request: Request[Pair[Layout], Options]) -> kernel.Side:
    (layout, fold), (p, variant) = _folded(features), request.options
    rows = _rows(layout, request)
    # The two models share the card. A split of under four tiles is not worth its partial maps.
    splits = min(cdiv(request.settings.programs, 2 * fold * rows.blocks), cdiv(rows.steps, 4))
    maps, power = request.parts.take(splits * rows.size[0]), int(p) if p % 1 == 0 else p
    scale = 1 / features.shape[1] if variant == "code" else 1.0
    positions = features.size(features.positions())
    return kernel.Side(rows, splits, maps, positions, fold, scale, power, variant == "zoo")


def _source(side: kernel.Side) -> unit_distance.Source:
    pieces = side.splits * side.fold
    return unit_distance.Source(side.maps, pieces, side.positions, pieces * side.positions)


class Call(Symmetric[Options]):
    @staticmethod
    def plan_layer(request: Request[Pair[Layout], Options]) -> LayerPlan[Outputs]:
        layer, (p, variant), warps = request.layer, request.options, request.settings.warps
        if p > 2:  # such powers of ordinary outliers leave float32's range
            request.scratch.dtype = request.parts.dtype = torch.float64
        elif min(layer.student.dtype.itemsize, layer.teacher.dtype.itemsize) > 2:
            request.parts.dtype = torch.float64  # such maps can agree beyond float32's digits
        sides = _plan_side(layer.student, request), _plan_side(layer.teacher, request)
        samples, length = layer.student.shape[0], layer.student.shape[0] * sides[0].positions
        programs = [each.rows.blocks * each.splits for each in sides]
        grad, slopes, backward = layer.student.gradient(), None, []
        if grad:
            slopes = request.scratch.take(length)
            folded = _folded(layer.student)[0].dense()
            plan = kernel.Backward(sides[0], _rows(folded, request).view, slopes)
            backward.append(Task(kernel.gradient, programs[0], plan, warps))
        distance = unit_distance.Plan(
            _source(sides[0]),
            _source(sides[1]),
            length=length // samples,
            pitch=length // samples,
            vectors=samples,
            results=request.scratch.take(2 * samples),
            slopes=slopes,
            scale=1 / (samples if variant == "paper" else length),
            floor=floor_of(variant),
            ADD_FLOOR=variant == "zoo",
            SQUARED=variant != "paper",
        )
        maps = Task(kernel.maps, sum(programs), Pair(*sides), warps)
        forward = [maps, Task(unit_distance.compare, samples, distance)]
        return LayerPlan(forward, Total(distance.results, 1, samples), Outputs(grad), backward)
