"""Plans and launches logit distillation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kdkernels.core.job import Setup
from kdkernels.kernels.runtime import one_pass, planning
from kdkernels.kernels.runtime.launch import Total
from kdkernels.kernels.runtime.layout import (
    Layout,
    View,
    allocate,
    cdiv,
    index_type,
    power_of_two,
    view,
)
from kdkernels.kernels.runtime.packing import split_float
from kdkernels.kernels.runtime.planning import Buffers, LayerPlan, Request, Task
from kdkernels.losses.kd import Inputs, Options, without_classes

from . import kernel


class _Key(NamedTuple):
    """The options that a plan depends on. The others may change at every step."""

    dim: int
    ignore_index: int
    reduction: str


class _Outputs(NamedTuple):
    student_grad: Layout | None
    teacher_grad: Layout | None
    unreduced: Layout | None


class Call(one_pass.OnePass):
    def __init__(self, layers: Sequence[Inputs[Tensor]], setup: Setup[Options]) -> None:
        (layer,), options = layers, setup.options
        key = _Key(options.dim, options.ignore_index, options.reduction)
        schedule = planning.schedule(_plan_layer, layers, key, setup)
        super().__init__(schedule, layer.student, setup)
        total = labelled = None
        if options.reduction == "mean" and layer.weight is not None:
            total = layer.weight.sum(dtype=setup.dtype)
        if options.reduction == "mean" and layer.labels is not None:
            counted = layer.labels != options.ignore_index
            counted = counted if layer.weight is None else counted * layer.weight
            labelled = counted.sum(dtype=setup.dtype)
        written = [each and allocate(each, layer.student) for each in schedule.outputs[0]]
        self.student_grad, self.teacher_grad, self.unreduced = written
        numbers = map(split_float, (options.temperature, options.kd_weight, options.ce_weight))
        self.tensors.append(kernel.Tensors(layer, total, labelled, *written, *numbers))

    def gradients(self, upstream: Tensor) -> list[Inputs[Tensor | None]]:
        self.correct(upstream)
        return [Inputs(self.student_grad, self.teacher_grad)]


def _plan_layer(
    layer: Inputs[Layout], request: Request[Inputs[Layout], _Key], buffers: Buffers
) -> LayerPlan[_Outputs]:
    student, teacher, settings = layer.student, layer.teacher, request.settings
    dim, ignore_index, reduction = request.options
    rows = [each for each in student.order() if each != dim]
    height, classes = student.size(rows), student.shape[dim]
    row_shape, row_dims = without_classes(student.shape, dim), [d - (d > dim) for d in rows]

    def matrix(layout: Layout) -> View:
        # A vocabulary never changes, so a further width costs no variant. BERT's allows 2.
        return view(layout, rows, [dim], widths=(8, 4, 2, 1))

    logits = matrix(student)

    def column(layout: Layout) -> View:
        whole = view(layout.expand(row_shape), row_dims, ())
        return whole.narrowed(max(logits.ROW_VECTOR, 1))._replace(cols=None)

    unreduced = None
    if reduction == "none":
        unreduced = Layout(row_shape, without_classes(student.strides, dim), request.dtype).dense()
    outputs = _Outputs(student.gradient(), teacher.gradient(), unreduced)
    itemsize = max(student.dtype.itemsize, teacher.dtype.itemsize)
    # Wider elements, narrow loads and further outputs all take registers.
    spare_registers = itemsize == 2 and logits.vector_width() > 1 and not teacher.needs_grad
    widest = settings.class_tile // (1 if spare_registers else max(itemsize // 2, 2))
    cols = min(power_of_two(classes), 32 if logits.ROW_VECTOR else widest)
    tile = max(widest // (2 if logits.ROW_VECTOR else 4), cols)
    programs = one_pass.share_out(cdiv(height, tile // cols), settings.programs)
    guess = None
    if student.needs_grad or teacher.needs_grad:
        key = "kd", teacher.needs_grad, reduction, classes
        guess = one_pass.plan_guess(key, buffers.scratch.take(programs))
    repeats = height // (layer.weight.numel() if layer.weight else 1)
    columns = [each.expand(row_shape) for each in (layer.labels, layer.weight) if each]
    indices = index_type(rows, student, teacher), index_type(row_dims, *columns)
    plan = kernel.Plan(
        student=logits,
        teacher=matrix(teacher),
        labels=layer.labels and column(layer.labels),
        weight=layer.weight and column(layer.weight),
        student_grad=outputs.student_grad and matrix(outputs.student_grad),
        teacher_grad=outputs.teacher_grad and matrix(outputs.teacher_grad),
        unreduced=unreduced and column(unreduced),
        size=(height, classes),
        programs=programs,
        losses=buffers.scratch.take(programs),
        scale=1 / repeats if reduction == "mean" else 1.0,
        ignore_index=ignore_index,
        guess=guess,
        ROWS=tile // cols,
        COLS=cols,
        STAGES=settings.stages if classes > cols else 1,
        FITS=classes <= cols,
        REFINE=itemsize == 4 and request.dtype == torch.float32,
        INDEX=max(indices, key=lambda each: each.primitive_bitwidth),
    )
    task = Task(
        kernel.divergence, programs, plan, settings.warps * (2 if tile * 2 >= widest else 1)
    )
    return LayerPlan([task], Total(plan.losses, 1, programs), outputs)
