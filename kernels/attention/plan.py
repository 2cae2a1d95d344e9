"""Plans attention transfer: the two maps, their distance, and the student's gradient."""

import torch

from kdkernels.core.job import Pair
from kdkernels.losses.attention import Options, floor_of

from ..runtime import unit_distance
from ..runtime.layout import Layout, cdiv, view
from ..runtime.planning import LayerPlan, Request, Task
from ..runtime.rows import plan_rows
from ..runtime.symmetric import Outputs, Symmetric
from ..runtime.totals import Total
from . import kernel


def _plan_side(layout: Layout, request: Request[Pair[Layout], Options]) -> kernel.Side:
    rows, (p, variant) = plan_rows(layout, [0, *layout.positions()], [1], request), request.options
    # The two models share the card. A split of under four tiles is not worth its partial map.
    splits = min(cdiv(request.settings.programs // 2, rows.blocks), cdiv(rows.steps, 4))
    maps, scale = request.parts.take(splits * rows.size[0]), rows.size[1] ** -1.0
    scale, power = scale if variant == "code" else 1.0, int(p) if p % 1 == 0 else p
    return kernel.Side(rows, splits, maps, scale, power, ABSOLUTE=variant == "zoo")


class Call(Symmetric[Options]):
    @staticmethod
    def plan_layer(request: Request[Pair[Layout], Options]) -> LayerPlan[Outputs]:
        layer, (p, variant), warps = request.layer, request.options, request.settings.warps
        if p > 2:  # such powers of ordinary outliers leave float32's range
            request.scratch.dtype = request.parts.dtype = torch.float64
        elif min(layer.student.dtype.itemsize, layer.teacher.dtype.itemsize) > 2:
            request.parts.dtype = torch.float64  # such maps can agree beyond float32's digits
        sides = _plan_side(layer.student, request), _plan_side(layer.teacher, request)
        samples, length = layer.student.shape[0], sides[0].rows.size[0]
        programs = [each.rows.blocks * each.splits for each in sides]
        grad, slopes, backward = layer.student.gradient(), None, []
        if grad:
            slopes = request.scratch.take(length)
            plan = kernel.Backward(sides[0], view(grad, [0, *grad.positions()], [1]), slopes)
            backward.append(Task(kernel.gradient, programs[0], plan, warps))
        student, teacher = (unit_distance.Source(each.maps, each.splits, length) for each in sides)
        distance = unit_distance.Plan(
            student,
            teacher,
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
