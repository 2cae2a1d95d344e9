"""Plans and launches the Gaussian NLL.

A layer is (mean, var, target, weight). If `var` is None, `mean` holds both, along axis 1.
"""

import math
from typing import Any, NamedTuple

import torch

from . import launch, one_pass, vid_kernel
from .layout import (
    Dims,
    Layout,
    View,
    broadcast_view,
    cdiv,
    constant,
    exact,
    index_type,
    power_of_two,
    varying,
    view,
)

# Fewer rows would leave a shared variance's partial sums a visible share of the traffic.
_SHORTEST_BAND = 32


class _Outputs(NamedTuple):
    mean_grad: Layout | None
    var_grad: Layout | None
    target_grad: Layout | None
    unreduced: Layout | None


class Call(one_pass.OnePass):
    def __init__(
        self,
        tensors: Any,
        needs: tuple[bool, ...],
        mode: str,
        per_layer: bool,
        options: tuple[Any, ...],
        dtype: torch.dtype,
    ) -> None:
        raw, floor, shift = options
        plan = _plan(tensors, needs, mode, per_layer, (bool(raw),), dtype)
        super().__init__(plan, tensors[0], needs, per_layer, dtype, (floor, shift))
        self.inputs, self.grads = tensors, []
        totals: dict[int, torch.Tensor] = {}
        for layer, outputs in enumerate(plan.outputs):
            mean, var, target, weight = tensors[4 * layer : 4 * layer + 4]
            mean_grad, var_grad, target_grad, unreduced = [
                each and each.allocate(mean) for each in outputs
            ]
            self.grads += [mean_grad, var_grad, target_grad, None]
            if var is None:
                mean, var = mean.detach().chunk(2, 1)
                if mean_grad is not None:
                    mean_grad, var_grad = mean_grad.chunk(2, 1)
            if weight is not None and mode == "mean" and id(weight) not in totals:
                totals[id(weight)] = weight.sum(dtype=dtype)
            grads = mean_grad, var_grad, target_grad
            total = totals.get(id(weight))
            self.layers.append(
                vid_kernel.Tensors(mean, var, target, weight, total, *grads, unreduced)
            )

    def gradients(self, upstream: torch.Tensor) -> list[torch.Tensor | None]:
        self.correct(upstream)
        for index in range(1, len(self.grads), 4):
            grad, var = self.grads[index], self.inputs[index]
            if grad is not None and grad.shape != var.shape:
                self.grads[index] = torch.empty_like(var).copy_(grad.sum_to_size(var.shape))
        return self.grads


@launch.planner
def _plan(request: launch.Request) -> one_pass.Schedule:
    arena = launch.Arena()
    elements = sum(target.numel() for target in request.layouts[2::4])
    layers = [_plan_layer(request, k, elements, arena) for k in range(len(request.layouts) // 4)]
    tasks, outputs = zip(*layers, strict=True)
    totals = tuple(launch.plain_sum(task.plan.losses, task.programs) for task in tasks)
    launches = launch.schedule([[task] for task in tasks])
    return one_pass.Schedule(launches, totals, arena.size, list(outputs))


def _plan_layer(
    request: launch.Request, layer: int, elements: int, arena: launch.Arena
) -> tuple[launch.Task, _Outputs]:
    stored, var, target, weight = request.layouts[4 * layer : 4 * layer + 4]
    needs_mean, needs_var, needs_target, _ = request.needs[4 * layer : 4 * layer + 4]
    shape, settings, packed = target.shape, request.settings, var is None
    mean = stored._replace(shape=shape)
    var = mean if packed else var
    spread, weights = var.expand(shape), weight and weight.expand(shape)
    rows, cols, shared = _choose_matrix(mean, var, target, weights)

    # A variance that is broadcast in any other way gets a full gradient, summed afterwards.
    own_shape = shared or var.shape == shape
    outputs = _Outputs(
        stored.dense() if needs_mean else None,
        (var.dense() if own_shape else mean.dense(request.dtype)) if needs_var else None,
        target.dense() if needs_target else None,
        mean.dense(request.dtype) if request.mode == "none" else None,
    )
    mean_grad = outputs.mean_grad and outputs.mean_grad._replace(shape=shape)
    var_grad = mean_grad if packed else outputs.var_grad

    def matrix(layout: Layout | None) -> Any:
        return layout and view(layout, rows, cols)

    height, width = mean.size(rows), mean.size(cols)
    tile_rows, tile_cols = _tile_shape(height, width, [matrix(mean), matrix(target)], request)
    budget = cdiv(settings.programs * mean.numel(), elements)
    blocks, steps = cdiv(width, tile_cols), cdiv(height, tile_rows)
    band = max(cdiv(steps, cdiv(budget, blocks)), cdiv(_SHORTEST_BAND, tile_rows) if shared else 1)
    bands = cdiv(steps, band)
    programs = one_pass.share_out(bands * blocks, budget)

    channels = None
    if shared and var_grad:
        channels = _plan_channels(var_grad.expand(shape), cols, tile_cols, bands, arena)
    guess = None
    if needs_mean or needs_var or needs_target:
        guess = one_pass.plan_guess(request, layer, math.prod(shape[1:2]), arena.take(programs))
    repeats = mean.numel() // (weight.numel() if weight else 1)
    plan = vid_kernel.Plan(
        mean=matrix(mean),
        var=matrix(spread)._replace(rows=None) if shared else matrix(spread),
        target=matrix(target),
        weight=weights and broadcast_view(weights, rows, cols),
        mean_grad=matrix(mean_grad),
        var_grad=None if shared else matrix(var_grad),
        target_grad=matrix(outputs.target_grad),
        unreduced=matrix(outputs.unreduced),
        shared=channels,
        size=(height, width),
        band=varying(band),
        programs=varying(programs),
        losses=arena.take(programs),
        scale=exact(1 / repeats if request.mode == "mean" else 1),
        guess=guess,
        ROWS=constant(tile_rows),
        COLS=constant(tile_cols),
        STAGES=constant(settings.stages if shared and height > 2 else 1),
        RAW=constant(request.options[0]),
        INDEX=index_type(stored, var, target, weight),
    )
    return launch.Task(vid_kernel.nll, programs, plan, settings.warps), outputs


def _choose_matrix(
    mean: Layout, var: Layout, target: Layout, weight: Layout | None
) -> tuple[Dims, Dims, bool]:
    """Split the axes into rows and columns; also say if the variance is shared by the rows."""
    spread = var.expand(mean.shape)
    sizes = (1,) * (len(mean.shape) - len(var.shape)) + var.shape
    full = [each for each in (mean, var, target) if each.shape == mean.shape]

    def candidates(order: tuple[int, ...]) -> list[tuple[Dims, Dims, bool]]:
        own = [place for place, dim in enumerate(order) if sizes[dim] > 1]
        if len(own) < len(order) and own and own[-1] - own[0] == len(own) - 1:
            return [(order[: own[0]], order[own[0] :], True)]
        return [(order[:cut], order[cut:], not own) for cut in range(len(order) or 1)]

    def merit(candidate: tuple[Dims, Dims, bool]) -> tuple[int, ...]:
        rows, cols, shared = candidate
        views = [view(each, rows, cols) for each in full]
        coalesced = all(each.rows_adjacent() or each.cols_adjacent() for each in views)
        widest = min(each.run() for each in views)
        views += [view(each, rows, cols) for each in (spread, weight) if each]
        divisions = sum(len(each.cols or ()) for each in views)
        return coalesced, shared, widest, -divisions, mean.size(cols)

    orders = dict.fromkeys([mean.order(), target.order()])
    return max((each for order in orders for each in candidates(order)), key=merit)


def _tile_shape(
    height: int, width: int, views: list[View], request: launch.Request
) -> tuple[int, int]:
    tile = request.settings.tile // (4 if request.dtype == torch.float64 else 1)
    transposing = any(each.rows_adjacent() for each in views)
    least_rows = 32 if transposing else 8 if height > 2 else 1
    cols = min(power_of_two(width), max(tile // least_rows, 1))
    return tile // cols, cols


def _plan_channels(
    grad: Layout, cols: Dims, tile_cols: int, bands: int, arena: launch.Arena
) -> vid_kernel.Channels:
    own = [dim for dim in cols if grad.strides[dim]]
    channels = grad.size(own)
    columns_each = grad.size(cols) // channels
    group = tile_cols
    if channels > 1:
        group = next(n for n in (64, 16, 4, 1) if columns_each % n == 0 and n <= tile_cols)
    pieces = cdiv(columns_each, group)
    return vid_kernel.Channels(
        start=arena.take(bands * channels * pieces),
        channels=channels,
        pieces=varying(pieces),
        grad=view(grad, own, ()).rows or (0,),
        GROUP=constant(group),
        BLOCK=constant(min(max(power_of_two(channels) // 128, 1), 256)),
    )
