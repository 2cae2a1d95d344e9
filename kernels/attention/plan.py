"""Plans attention transfer: the two maps, their distance, and the student's gradient."""

import torch

from kdkernels.core.job import Pair
from kdkernels.kernels.runtime import symmetric, unit_distance
from kdkernels.kernels.runtime.launch import Total
from kdkernels.kernels.runtime.layout import Layout, cdiv, index_type, view
from kdkernels.kernels.runtime.planning import Arena, Buffers, LayerPlan, Request, Task
from kdkernels.losses.attention import Options, floor_of

from . import kernel

_Request = Request[Pair[Layout], Options]


def _plan_side(layout: Layout, request: _Request, parts: Arena) -> kernel.Side:
    dims, (power, variant) = [0, *layout.positions()], request.options
    size = layout.size(dims), layout.shape[1]
    features = view(layout, dims, [1])
    rows, cols = symmetric.row_tile(features, size[1], request)
    blocks = cdiv(size[0], rows)
    # The two models share the card. A split of under four tiles is not worth its partial map.
    splits = min(cdiv(request.settings.programs // 2, blocks), cdiv(size[1], 4 * cols))
    return kernel.Side(
        features=features,
        size=size,
        splits=splits,
        programs=blocks * splits,
        maps=parts.take(splits * size[0]),
        scale=1 / size[1] if variant == "code" else 1.0,
        POWER=int(power) if power % 1 == 0 else power,
        ABSOLUTE=variant == "zoo",
        ROWS=rows,
        COLS=cols,
        INDEX=index_type(dims, layout),
    )


def _plan_layer(
    layer: Pair[Layout], request: _Request, buffers: Buffers
) -> LayerPlan[symmetric.Outputs]:
    (scratch, parts), options, warps = buffers, request.options, request.settings.warps
    if options.p > 2:  # such powers of ordinary outliers leave float32's range
        scratch.dtype = parts.dtype = torch.float64
    elif min(layer.student.dtype.itemsize, layer.teacher.dtype.itemsize) > 2:
        parts.dtype = torch.float64  # these maps can agree to more digits than float32 sums keep
    samples, positions = layer.student.shape[0], layer.student.size(layer.student.positions())
    student, teacher = (_plan_side(each, request, parts) for each in (layer.student, layer.teacher))
    grad, slopes, backward = layer.student.gradient(), None, []
    if grad:
        slopes = scratch.take(samples * positions)
        plan = kernel.Backward(student, view(grad, [0, *grad.positions()], [1]), slopes)
        backward.append(Task(kernel.gradient, student.programs, plan, warps))
    distance = unit_distance.Plan(
        unit_distance.Source(student.maps, student.splits, samples * positions),
        unit_distance.Source(teacher.maps, teacher.splits, samples * positions),
        length=positions,
        pitch=positions,
        vectors=samples,
        results=scratch.take(2 * samples),
        slopes=slopes,
        scale=1 / samples if options.variant == "paper" else 1 / (samples * positions),
        floor=floor_of(options.variant),
        ADD_FLOOR=options.variant == "zoo",
        SQUARED=options.variant != "paper",
    )
    programs = student.programs + teacher.programs
    forward = [
        Task(kernel.maps, programs, kernel.Forward(student, teacher), warps),
        Task(unit_distance.compare, samples, distance),
    ]
    return LayerPlan(
        forward, Total(distance.results, 1, samples), symmetric.Outputs(grad), backward
    )


class Call(symmetric.Symmetric[Options]):
    plan_layer = staticmethod(_plan_layer)
