"""Plans and launches the Gaussian NLL."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kdkernels.core.job import Setup
from kdkernels.losses.vid import Inputs, Options

from ..runtime import one_pass
from ..runtime.layout import Dims, Layout, View, cdiv, index_type, power_of_two, view
from ..runtime.planning import Arena, LayerPlan, Request, Task
from ..runtime.totals import Total
from . import kernel

_Request = Request[Inputs[Layout], Options]
_Outputs = tuple[Layout | None, ...]  # the last four of the arrays
# Fewer rows would leave a shared variance's partial sums a visible share of the traffic.
_SHORTEST_BAND = 32
# A smaller sample is not given a row of its own, whose last tile would be a visible share of it.
_LARGE_SAMPLE = 2**16


class Call(one_pass.OnePass[_Outputs]):
    def __init__(self, layers: Sequence[Inputs[Tensor]], setup: Setup[Options]) -> None:
        super().__init__(_plan_layer, layers, setup)
        self.layers, self.tensors, self.grads = layers, [], []
        totals: dict[int, Tensor] = {}
        for (mean, var, target, weight), outputs in zip(layers, self.schedule.outputs, strict=True):
            allocated = [each.allocate(mean) if each else None for each in outputs]
            mean_grad, var_grad, target_grad, self.unreduced = allocated
            self.grads.append(Inputs(mean_grad, var_grad, target_grad, None))
            if var is None:
                mean, var = mean.detach().chunk(2, 1)
                if mean_grad is not None:
                    mean_grad, var_grad = mean_grad.chunk(2, 1)
            if (
                setup.options.reduction == "mean"
                and weight is not None
                and id(weight) not in totals
            ):
                totals[id(weight)] = weight.sum(dtype=setup.dtype)
            rest = mean_grad, var_grad, target_grad, self.unreduced, totals.get(id(weight))
            self.tensors.append(kernel.Arrays(mean, var, target, weight, *rest))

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


def _plan_layer(request: _Request) -> LayerPlan[_Outputs]:
    layer, settings, options = request.layer, request.settings, request.options
    target, shape, scratch = layer.target, layer.target.shape, request.scratch
    mean = layer.mean._replace(shape=shape)
    var, weight = layer.var or mean, layer.weight and layer.weight.expand(shape)
    rows, cols, shared = matrix = _choose_matrix(mean, var, target, weight)
    mean_grad, var_grad = layer.mean.gradient(), layer.var and layer.var.gradient()
    if var_grad and not shared and var.shape != shape:
        var_grad = mean.dense(request.dtype)  # summed to its own shape afterwards
    unreduced = mean.dense(request.dtype) if options.reduction == "none" else None
    outputs = mean_grad, var_grad, target.gradient(), unreduced

    element_grad = None if shared else var_grad if layer.var else mean_grad
    arrays = mean, var.expand(shape), target, weight, mean_grad, element_grad, *outputs[2:]
    found = [each and view(Layout(shape, each.strides, each.dtype), rows, cols) for each in arrays]
    views = kernel.Arrays[View]._make([*found, None])
    views = views._replace(weight=views.weight and _read_once(views.weight, views.mean))

    height, width = mean.size(rows), mean.size(cols)
    transposing = views.mean.ROW_VECTOR > 0 or views.target.ROW_VECTOR > 0
    tile_rows, tile_cols = _tile_shape(matrix, width, transposing, request)
    elements = sum([each.target.numel() for each in request.layers])
    budget = cdiv(settings.programs * mean.numel(), elements)
    blocks, steps = cdiv(width, tile_cols), cdiv(height, tile_rows)
    band, channels = 1, None
    if shared:
        band = max(cdiv(steps, cdiv(budget, blocks)), cdiv(_SHORTEST_BAND, tile_rows))
        by_column = views.var.cols if var.numel() > 1 else None
        views = views._replace(var=views.var._replace(rows=None, cols=by_column))
    bands = cdiv(steps, band)
    if shared and var_grad:
        channels = _plan_channels(var_grad, shape, cols, tile_cols, bands, scratch)
    programs = one_pass.share_out(bands * blocks, budget)
    key = len(request.layers), list(map(bool, outputs)), options.reduction, shape[1:2]
    repeats = mean.numel() // (layer.weight.numel() if layer.weight else 1)
    plan = kernel.Plan(
        views,
        channels,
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


def _tile_shape(matrix: _Matrix, width: int, transposing: bool, request: _Request) -> list[int]:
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
    return [tile // max(cols, 1), max(cols, 1)]


def _plan_channels(
    grad: Layout, shape: tuple[int, ...], cols: Dims, tile_cols: int, bands: int, scratch: Arena
) -> kernel.Channels:
    channels, grad = grad.numel(), grad.expand(shape)
    columns = grad.size(cols) // channels
    # A program adds up each channel in its tile in turn, unless there are more than 16.
    piece = tile_cols if 16 * columns >= tile_cols else 1
    pieces = (columns + piece - 2) // piece + 1
    own = [dim for dim in cols if grad.strides[dim] and shape[dim] > 1]
    start, places = scratch.take(bands * channels * pieces), view(grad, own, ()).rows or (0,)
    block = 8 if channels > 1 else 1
    return kernel.Channels(start, channels, columns, piece, pieces, places, BLOCK=block)
