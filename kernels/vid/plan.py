"""Plans and launches the Gaussian NLL."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kdkernels.core.job import Setup
from kdkernels.kernels.runtime import one_pass, planning
from kdkernels.kernels.runtime.launch import Total
from kdkernels.kernels.runtime.layout import (
    Dims,
    Layout,
    View,
    allocate,
    cdiv,
    index_type,
    power_of_two,
    view,
)
from kdkernels.kernels.runtime.planning import Arena, Buffers, LayerPlan, Request, Task
from kdkernels.losses.vid import Inputs, Options

from . import kernel

# Fewer rows would leave a shared variance's partial sums a visible share of the traffic.
_SHORTEST_BAND = 32
# A smaller sample is not given a row of its own, whose last tile would be a visible share of it.
_LARGE_SAMPLE = 2**16


class _Outputs(NamedTuple):
    mean_grad: Layout | None
    var_grad: Layout | None
    target_grad: Layout | None
    unreduced: Layout | None


class Call(one_pass.OnePass):
    def __init__(self, layers: Sequence[Inputs[Tensor]], setup: Setup[Options]) -> None:
        schedule = planning.schedule(_plan_layer, layers, setup.options, setup)
        super().__init__(schedule, layers[0].mean, setup)
        self.layers = layers
        self.grads: list[Inputs[Tensor | None]] = []
        totals: dict[int, Tensor] = {}
        for (mean, var, target, weight), outputs in zip(layers, schedule.outputs, strict=True):
            mean_grad, var_grad, target_grad, self.unreduced = [
                each and allocate(each, mean) for each in outputs
            ]
            self.grads.append(Inputs(mean_grad, var_grad, target_grad, None))
            if var is None:
                mean, var = mean.detach().chunk(2, 1)
                if mean_grad is not None:
                    mean_grad, var_grad = mean_grad.chunk(2, 1)
            if (
                weight is not None
                and setup.options.reduction == "mean"
                and id(weight) not in totals
            ):
                totals[id(weight)] = weight.sum(dtype=setup.dtype)
            written = mean_grad, var_grad, target_grad, self.unreduced
            self.tensors.append(
                kernel.Tensors(mean, var, target, weight, totals.get(id(weight)), *written)
            )

    def gradients(self, upstream: Tensor) -> list[Inputs[Tensor | None]]:
        self.correct(upstream)
        for index, layer in enumerate(self.layers):
            grad = self.grads[index].var
            if grad is not None and layer.var is not None and grad.shape != layer.var.shape:
                summed = torch.empty_like(layer.var).copy_(grad.sum_to_size(layer.var.shape))
                self.grads[index] = self.grads[index]._replace(var=summed)
        return self.grads


class _Matrix(NamedTuple):
    rows: Dims
    cols: Dims
    shared: bool  # the variance depends on the column alone


def _plan_layer(
    layer: Inputs[Layout], request: Request[Inputs[Layout], Options], buffers: Buffers
) -> LayerPlan[_Outputs]:
    target, settings, options = layer.target, request.settings, request.options
    shape, scratch = target.shape, buffers.scratch
    mean = layer.mean._replace(shape=shape)
    var, weight = layer.var or mean, layer.weight and layer.weight.expand(shape)
    rows, cols, shared = matrix = _choose_matrix(mean, var, target, weight)
    var_grad = layer.var and layer.var.gradient()
    if var_grad and not shared and var.shape != shape:
        var_grad = mean.dense(request.dtype)  # summed to its own shape afterwards
    unreduced = mean.dense(request.dtype) if options.reduction == "none" else None
    outputs = _Outputs(layer.mean.gradient(), var_grad, target.gradient(), unreduced)

    views: dict[Layout, View] = {}

    def viewed(layout: Layout) -> View:
        layout = Layout(shape, layout.strides, layout.dtype)
        if layout not in views:
            views[layout] = view(layout, rows, cols)
        return views[layout]

    height, width = mean.size(rows), mean.size(cols)
    transposing = viewed(mean).ROW_VECTOR > 0 or viewed(target).ROW_VECTOR > 0
    tile_rows, tile_cols = _tile_shape(matrix, width, transposing, request)
    elements = sum([each.target.numel() for each in request.layers])
    budget = cdiv(settings.programs * mean.numel(), elements)
    blocks, steps = cdiv(width, tile_cols), cdiv(height, tile_rows)
    band = max(cdiv(steps, cdiv(budget, blocks)), cdiv(_SHORTEST_BAND, tile_rows)) if shared else 1
    bands = cdiv(steps, band)
    programs = one_pass.share_out(bands * blocks, budget)

    needs = [each is not None for each in outputs]
    key = len(request.layers), needs, options.reduction, math.prod(shape[1:2])
    var_view, channels = viewed(var.expand(shape)), None
    if shared:
        var_view = var_view._replace(rows=None, cols=var_view.cols if var.numel() > 1 else None)
        channels = var_grad and _plan_channels(var_grad, shape, cols, tile_cols, bands, scratch)
    element_grad = None if shared else var_grad if layer.var else outputs.mean_grad
    repeats = mean.numel() // (layer.weight.numel() if layer.weight else 1)
    plan = kernel.Plan(
        mean=viewed(mean),
        var=var_view,
        target=viewed(target),
        weight=weight and _read_once(viewed(weight), viewed(mean)),
        mean_grad=outputs.mean_grad and viewed(outputs.mean_grad),
        var_grad=element_grad and viewed(element_grad),
        target_grad=outputs.target_grad and viewed(outputs.target_grad),
        unreduced=unreduced and viewed(unreduced),
        shared=channels,
        size=(height, width),
        band=band,
        programs=programs,
        losses=scratch.take(programs),
        scale=1 / repeats if options.reduction == "mean" else 1.0,
        floor=options.floor,
        constant=options.constant,
        guess=one_pass.plan_guess(key, scratch.take(programs)) if any(outputs[:3]) else None,
        ROWS=tile_rows,
        COLS=tile_cols,
        STAGES=settings.stages if shared else 1,
        RAW=options.raw,
        INDEX=index_type(rows, layer.mean, var.expand(shape), target, weight),
    )
    task = Task(kernel.nll, programs, plan, settings.warps)
    return LayerPlan([task], Total(plan.losses, 1, programs), outputs)


def _read_once(matrix: View, mean: View) -> View:
    """A matrix that is constant along an axis is read once along it."""
    if matrix.rows == (0,):
        return matrix._replace(rows=None)
    if matrix.cols == (0,):  # as a mask on tokens, whose alignment would follow their number
        return matrix.narrowed(max(mean.ROW_VECTOR, 1))._replace(cols=None)
    return matrix


def _choose_matrix(mean: Layout, var: Layout, target: Layout, weight: Layout | None) -> _Matrix:
    """Split the axes into rows and columns."""
    sizes = (1,) * (len(mean.shape) - len(var.shape)) + var.shape
    full = {each.strides: each for each in (mean, var, target) if each.shape == mean.shape}
    broadcast = [var.expand(mean.shape)] * (var.shape != mean.shape) + [weight] * bool(weight)
    large_sample = math.prod(mean.shape[1:]) >= _LARGE_SAMPLE

    def candidates(order: tuple[int, ...]) -> list[_Matrix]:
        own = [at for at, dim in enumerate(order) if sizes[dim] > 1 or var.shape == mean.shape]
        if len(own) < len(order) and own and own[-1] - own[0] == len(own) - 1:
            return [_Matrix(order[: own[0]], order[own[0] :], shared=True)]
        return [_Matrix(order[:cut], order[cut:], not own) for cut in range(len(order) or 1)]

    def merit(matrix: _Matrix) -> tuple[int, ...]:
        views = [view(each, matrix.rows, matrix.cols) for each in full.values()]
        coalesced = all([each.ROW_VECTOR or each.COL_VECTOR for each in views])
        widest = min([each.vector_width() for each in views])
        views += [view(each, matrix.rows, matrix.cols) for each in broadcast if each]
        divisions = sum([len(each.cols or ()) for each in views])
        # With the batch in the rows, its size cannot call for 64-bit indices.
        batch_in_rows = large_sample and bool(matrix.rows)
        return coalesced, matrix.shared, widest, -divisions, batch_in_rows, -len(matrix.rows)

    found = [each for order in {mean.order(): 0, target.order(): 0} for each in candidates(order)]
    return max(found, key=merit) if len(found) > 1 else found[0]


def _tile_shape(
    matrix: _Matrix, width: int, transposing: bool, request: Request[Inputs[Layout], Options]
) -> tuple[int, int]:
    """One of a few shapes, so that layers share a launch and sizes compile nothing anew."""
    tile = request.settings.tile // (4 if request.dtype == torch.float64 else 1)
    if transposing:
        cols = tile // 32  # both axes must be long enough to coalesce
    elif not matrix.rows or (width >= 4 * tile and not matrix.shared):
        cols = tile
    elif width > tile:
        cols = tile // 4  # a thread holds a shared variance for one load's columns, not two
    elif width <= 16:
        cols = 16
    else:
        channels = min([math.prod(each.target.shape[1:2]) for each in request.layers])
        cols = min(max(power_of_two(min(width, channels)), 64), tile // 8)
    return tile // max(cols, 1), max(cols, 1)


def _plan_channels(
    grad: Layout, shape: tuple[int, ...], cols: Dims, tile_cols: int, bands: int, scratch: Arena
) -> kernel.Channels:
    channels, grad = grad.numel(), grad.expand(shape)
    columns = grad.size(cols) // channels
    # A program adds up each channel in its tile in turn, unless there are more than 16.
    piece = tile_cols if 16 * columns >= tile_cols else 1
    pieces = (columns + piece - 2) // piece + 1
    own = [dim for dim in cols if grad.strides[dim] and shape[dim] > 1]
    return kernel.Channels(
        start=scratch.take(bands * channels * pieces),
        channels=channels,
        columns=columns,
        piece=piece,
        pieces=pieces,
        grad=view(grad, own, ()).rows or (0,),
        BLOCK=8 if channels > 1 else 1,
    )
