"""Neuron selectivity transfer: the plain Gram loss over positions, with unit channels."""

from typing import NamedTuple

import triton
import triton.language as tl

from . import gram_plan, launch, pairs, tiles, unit_distance
from .layout import Layout, View, cdiv, constant, index_type, view


class _Channels(NamedTuple):
    """A tensor with one row for each channel of each sample."""

    features: View
    grad: View
    size: tuple[int, int]
    units: int
    WHICH: tl.constexpr
    ROWS: tl.constexpr
    COLS: tl.constexpr
    INDEX: tl.constexpr


@triton.jit
def _dot_rows(
    a: tl.tensor, b: tl.tensor, b_view: View, rows: tl.tensor, plan: _Channels, DTYPE: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros((plan.ROWS, plan.COLS), DTYPE)
    for start in range(0, plan.size[1], plan.COLS):
        cols = tl.cast(start, plan.INDEX) + tl.arange(0, plan.COLS)
        left = tiles.load(a, plan.features, rows, cols, plan.size).to(DTYPE)
        sums += left * (left if b is None else tiles.load(b, b_view, rows, cols, plan.size))
    return tl.sum(sums, 1)


@triton.jit
def _measure(program: tl.tensor, plan: _Channels, t: pairs.Tensors, work: pairs.Work) -> None:
    DTYPE: tl.constexpr = work.sums.dtype.element_ty
    rows = program.to(plan.INDEX) * plan.ROWS + tl.arange(0, plan.ROWS)
    norm = tl.sqrt(_dot_rows(t[plan.WHICH], None, None, rows, plan, DTYPE).to(tl.float64))
    # The sign marks a channel under the floor, and no Gram entry depends on it.
    units = tl.where(norm < unit_distance.FLOOR, -1 / unit_distance.FLOOR, 1 / norm)
    tl.store(work.sums + plan.units + rows, units, mask=rows < plan.size[0])


@triton.jit
def _project(program: tl.tensor, plan: _Channels, t: pairs.Tensors, work: pairs.Work) -> None:
    """Turn the gradient of the unit channels into that of the channels."""
    rows = program.to(plan.INDEX) * plan.ROWS + tl.arange(0, plan.ROWS)
    units = tl.load(work.sums + plan.units + rows, mask=rows < plan.size[0], other=0.0)
    along = _dot_rows(t.student, t.product, plan.grad, rows, plan, units.dtype) * units * units
    tl.debug_barrier()  # the product may be the gradient's own memory
    for start in range(0, plan.size[1], plan.COLS):
        cols = tl.cast(start, plan.INDEX) + tl.arange(0, plan.COLS)
        student = tiles.load(t.student, plan.features, rows, cols, plan.size)
        grad = tiles.load(t.product, plan.grad, rows, cols, plan.size) - student * along[:, None]
        grad *= tl.maximum(units, 0.0)[:, None]
        tiles.store(t.grad, plan.grad, rows, cols, plan.size, grad)


def _plan_side(layer: pairs.Layer, which: int) -> tuple[gram_plan.Matrices, _Channels, int]:
    layout: Layout = (layer.student, layer.teacher)[which]
    positions = range(2, len(layout.shape))
    size = layout.size([0, 1]), layout.size(positions)
    features = view(layout, [0, 1], positions)
    rows, cols = pairs.row_tile(features, size[1], layer.request)
    plan = _Channels(
        features,
        view(layout.dense(), [0, 1], positions),
        size,
        layer.sums.take(size[0]),
        constant(which),
        constant(rows),
        constant(cols),
        index_type(layout),
    )
    matrices = gram_plan.Matrices(layout, positions, [1], 1 / layout.shape[1], plan.units)
    return matrices, plan, cdiv(size[0], rows)


def _plan_layer(layer: pairs.Layer) -> pairs.Tasks:
    student, student_plan, student_programs = _plan_side(layer, 0)
    teacher, teacher_plan, teacher_programs = _plan_side(layer, 1)
    gram = gram_plan.plan_loss(layer, student, teacher, 1 / student.samples())
    measure = [
        launch.Task(_measure, student_programs, student_plan),
        launch.Task(_measure, teacher_programs, teacher_plan, beside_previous=True),
    ]
    project = launch.Task(_project, student_programs, student_plan)
    # The projection cancels, so a half-precision gradient is rounded only after it.
    dtype = layer.request.dtype
    product = None if layer.student.dtype == dtype else layer.student.dense(dtype)
    return pairs.Tasks(measure + gram.forward, gram.total, [*gram.backward, project], product)


class Call(pairs.Call):
    plan = pairs.planner(_plan_layer)
