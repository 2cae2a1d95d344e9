"""Plans and launches logit distillation: one layer of (student, teacher, T, labels, weight)."""

from typing import Any

import torch

from . import kd_kernel, launch, one_pass
from .layout import Layout, cdiv, constant, exact, index_type, power_of_two, varying, view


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
        dim, ignore_index, *numbers = options
        plan = _plan(tensors, needs, mode, per_layer, (dim, ignore_index), dtype)
        student, _, _, labels, weight = tensors
        super().__init__(plan, student, needs, per_layer, dtype, numbers)
        total = labelled = None
        if mode == "mean" and weight is not None:
            total = weight.sum(dtype=dtype)
        if mode == "mean" and labels is not None:
            counted = labels != ignore_index
            labelled = (counted if weight is None else counted * weight).sum(dtype=dtype)
        outputs = [each and each.allocate(student) for each in plan.outputs]
        self.layers.append(kd_kernel.Tensors._make((*tensors, total, labelled, *outputs)))

    def gradients(self, upstream: torch.Tensor) -> list[torch.Tensor | None]:
        self.correct(upstream)
        return [self.layers[0].student_grad, self.layers[0].teacher_grad, None, None, None]


@launch.planner
def _plan(request: launch.Request) -> one_pass.Schedule:
    student, teacher, _, labels, weight = request.layouts
    dim, ignore_index = request.options
    settings, arena = request.settings, launch.Arena()
    rows = [each for each in student.order() if each != dim]
    height, classes = student.size(rows), student.shape[dim]
    row_shape = student.shape[:dim] + student.shape[dim + 1 :]
    row_strides = student.strides[:dim] + student.strides[dim + 1 :]

    def matrix(layout: Layout | None) -> Any:
        return layout and view(layout, rows, [dim])

    def column(layout: Layout | None) -> Any:
        dims = [each - (each > dim) for each in rows]
        return layout and view(layout.expand(row_shape), dims, ())._replace(cols=None)

    outputs = [
        student.dense() if request.needs[0] else None,
        teacher.dense() if request.needs[1] else None,
        Layout(row_shape, row_strides, request.dtype).dense() if request.mode == "none" else None,
    ]
    refine = max(student.dtype.itemsize, teacher.dtype.itemsize) == 4
    # Wider elements, narrow loads and further outputs all take registers.
    lean = request.dtype == torch.float32 and not refine and matrix(student).run() > 1
    widest = settings.class_tile // (1 if lean and not request.needs[1] else 2)
    if matrix(student).rows_adjacent():
        cols = min(power_of_two(classes), 32)
        tile = max(widest // 2, cols)
    else:
        cols = min(power_of_two(classes), widest)
        tile = max(widest // 4, cols)
    programs = one_pass.share_out(cdiv(height, tile // cols), settings.programs)
    guess = None
    if any(request.needs):
        guess = one_pass.plan_guess(request, 0, classes, arena.take(programs))
    repeats = height // (weight.numel() if weight else 1)
    plan = kd_kernel.Plan(
        student=matrix(student),
        teacher=matrix(teacher),
        labels=column(labels),
        weight=column(weight),
        student_grad=matrix(outputs[0]),
        teacher_grad=matrix(outputs[1]),
        unreduced=column(outputs[2]),
        size=(height, classes),
        programs=varying(programs),
        losses=arena.take(programs),
        scale=exact(1 / repeats if request.mode == "mean" else 1),
        ignore_index=ignore_index,
        guess=guess,
        ROWS=constant(tile // cols),
        COLS=constant(cols),
        STAGES=constant(settings.stages if classes > cols else 1),
        FITS=constant(classes <= cols),
        REFINE=constant(refine),
        INDEX=index_type(student, teacher, labels, weight),
    )
    warps = settings.warps * (2 if tile * 2 >= widest else 1)
    task = launch.Task(kd_kernel.divergence, programs, plan, warps)
    totals = (launch.plain_sum(plan.losses, programs),)
    return one_pass.Schedule(launch.schedule([[task]]), totals, arena.size, outputs)
