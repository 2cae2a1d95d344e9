"""Attention transfer: sum a power of the features over channels, then compare the maps."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from . import launch, maths, pairs, tiles, unit_distance
from .layout import Layout, View, cdiv, constant, exact, index_type, varying, view

_ZOO_FLOOR = 1e-6


class _Positions(NamedTuple):
    """A tensor with one row for each position of each sample."""

    features: View
    grad: View | None
    size: tuple[int, int]
    splits: int
    maps: int  # in `work.parts`: [split, row]
    slopes: int | None
    upstream: int
    scale: tuple[float, float]
    WHICH: tl.constexpr
    POWER: tl.constexpr
    ABSOLUTE: tl.constexpr
    ROWS: tl.constexpr
    COLS: tl.constexpr
    INDEX: tl.constexpr


@triton.jit
def _power(x: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    if POWER == 0:
        return tl.full(x.shape, 1, x.dtype)
    elif POWER % 1 == 0:
        result = x
        for _ in tl.static_range(POWER - 1):
            result *= x
        return result
    else:
        return maths.exp(tl.log(x), tl.full((), POWER, x.dtype))


@triton.jit
def _place(program: tl.tensor, plan: _Positions) -> tuple[tl.tensor, ...]:
    """A program's rows, its split, and the range of column blocks in that split."""
    blocks = tl.cdiv(plan.size[0], plan.ROWS)
    rows = (program % blocks).to(plan.INDEX) * plan.ROWS + tl.arange(0, plan.ROWS)
    split, steps = program // blocks, tl.cdiv(plan.size[1], plan.COLS)
    first, stop = tiles.slice_of(split, tiles.count(plan.splits), steps)
    return rows, split.to(tl.int64), first, stop


@triton.jit
def _map(program: tl.tensor, plan: _Positions, t: pairs.Tensors, work: pairs.Work) -> None:
    DTYPE: tl.constexpr = work.parts.dtype.element_ty
    rows, split, first, stop = _place(program, plan)
    sums = tl.zeros((plan.ROWS, plan.COLS), DTYPE)
    for step in range(first, stop):
        cols = tl.cast(step, plan.INDEX) * plan.COLS + tl.arange(0, plan.COLS)
        x = tiles.load(t[plan.WHICH], plan.features, rows, cols, plan.size).to(DTYPE)
        sums += _power(tl.abs(x) if plan.ABSOLUTE else x, plan.POWER)
    pointers = work.parts + plan.maps + split * plan.size[0] + rows
    tl.store(pointers, tl.sum(sums, 1) * tiles.number(plan.scale, DTYPE), mask=rows < plan.size[0])


@triton.jit
def _gradient(program: tl.tensor, plan: _Positions, t: pairs.Tensors, work: pairs.Work) -> None:
    rows, _, first, stop = _place(program, plan)
    slope = tl.load(work.sums + plan.slopes + rows, mask=rows < plan.size[0], other=0.0)
    upstream = tl.load(work.upstream + tiles.count(plan.upstream))
    slope *= upstream * tiles.number(plan.scale, slope.dtype) * tl.full((), plan.POWER, slope.dtype)
    for step in range(first, stop):
        cols = tl.cast(step, plan.INDEX) * plan.COLS + tl.arange(0, plan.COLS)
        x = tiles.load(t.student, plan.features, rows, cols, plan.size).to(slope.dtype)
        grad = _power(tl.abs(x) if plan.ABSOLUTE else x, plan.POWER - 1) * slope[:, None]
        if plan.ABSOLUTE:
            grad *= tl.where(x == 0, 0.0, tl.where(x < 0, -1.0, 1.0))
        tiles.store(t.grad, plan.grad, rows, cols, plan.size, grad)


def _plan_side(
    layer: pairs.Layer, which: int, slopes: int | None
) -> tuple[launch.Task, unit_distance.Source]:
    request, layout = layer.request, (layer.student, layer.teacher)[which]
    dims, power = [0, *range(2, len(layout.shape))], request.options[1]
    size = layout.size(dims), layout.shape[1]
    features = view(layout, dims, [1])
    rows, cols = pairs.row_tile(features, size[1], request)
    blocks = cdiv(size[0], rows)
    splits = min(cdiv(request.settings.programs // 2, blocks), cdiv(size[1], 4 * cols))
    plan = _Positions(
        features=features,
        grad=view(layout.dense(), dims, [1]) if slopes is not None else None,
        size=size,
        splits=varying(splits),
        maps=layer.parts.take(splits * size[0]),
        slopes=slopes,
        upstream=layer.upstream,
        scale=exact(1 / size[1] if request.mode == "code" else 1),
        WHICH=constant(which),
        POWER=constant(int(power) if power % 1 == 0 else power),
        ABSOLUTE=constant(request.mode == "zoo"),
        ROWS=constant(rows),
        COLS=constant(cols),
        INDEX=index_type(layout),
    )
    task = launch.Task(
        _map, blocks * splits, plan, request.settings.warps, beside_previous=which == 1
    )
    return task, unit_distance.Source(plan.maps, plan.splits, varying(size[0]))


def _plan_layer(layer: pairs.Layer) -> pairs.Tasks:
    student: Layout = layer.student
    samples, positions = student.shape[0], student.size(range(2, len(student.shape)))
    zoo, paper = layer.request.mode == "zoo", layer.request.mode == "paper"
    slopes = layer.sums.take(samples * positions) if layer.needs_grad else None
    student_task, student_maps = _plan_side(layer, 0, slopes)
    teacher_task, teacher_maps = _plan_side(layer, 1, None)
    plan = unit_distance.Plan(
        student_maps,
        teacher_maps,
        length=varying(positions),
        pitch=varying(positions),
        vectors=varying(samples),
        results=layer.sums.take(2 * samples),
        slopes=slopes,
        scale=exact(1 / samples if paper else 1 / (samples * positions)),
        floor=exact(_ZOO_FLOOR if zoo else unit_distance.FLOOR.value),
        ADD_FLOOR=constant(zoo),
        SQUARED=constant(not paper),
    )
    # Maps of float32 features can agree to more digits than float32 sums keep.
    half = student.dtype.itemsize == 2 or layer.teacher.dtype.itemsize == 2
    return pairs.Tasks(
        [student_task, teacher_task, launch.Task(unit_distance.compare, samples, plan)],
        launch.plain_sum(plan.results, samples),
        [student_task._replace(body=_gradient)],
        parts_dtype=torch.float32 if half else torch.float64,
    )


class Call(pairs.Call):
    plan = pairs.planner(_plan_layer)
