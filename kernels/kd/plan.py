"""Plans and launches logit distillation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kdkernels.core.job import Setup
from kdkernels.losses.kd.inputs import COEFFICIENTS, Inputs, Options, without_classes

from ..runtime import one_pass
from ..runtime.layout import Layout, View, cdiv, index_type, power_of_two, view
from ..runtime.packing import split_float
from ..runtime.planning import LayerPlan, Request, Task
from ..runtime.totals import Total
from . import kernel, records

_Outputs = tuple[Layout | None, ...]  # the two gradients, the unreduced loss and the slopes


class Call(one_pass.OnePass[_Outputs]):
    def __init__(self, layers: Sequence[Inputs[Tensor]], setup: Setup[Options]) -> None:
        (layer,), (options, per_layer, dtype, needs) = layers, setup
        # The coefficients may change at every step, so no plan depends on them.
        beta = options.beta if options.beta in (0, 1) else 0.5
        fixed = Options(options.dim, options.ignore_index, options.reduction, 0.0, 0.0, 0.0, beta)
        super().__init__(_plan_layer, layers, Setup(fixed, per_layer, dtype, needs))
        self.layer, total, labelled = layer, None, None
        if options.reduction == "mean" and layer.weight is not None:
            total = layer.weight.sum(dtype=dtype)
        if options.reduction == "mean" and layer.labels is not None:
            counted = layer.labels != options.ignore_index
            counted = counted if layer.weight is None else counted * layer.weight
            labelled = counted.sum(dtype=dtype)
        written = [x.allocate(self.scratch) if x else None for x in self.schedule.outputs[0]]
        self.student_grad, self.teacher_grad, self.unreduced, self.slopes = written
        numbers = map(
            split_float, (options.temperature, options.kd_weight, options.ce_weight, options.beta)
        )
        self.tensors = [records.Tensors(layer, total, labelled, *written, *numbers)]

    def gradients(self, upstream: Tensor) -> list[Inputs[Tensor | None]]:
        self.correct(upstream)
        grads = Inputs(self.student_grad, self.teacher_grad)
        if self.slopes is None:
            return [grads]
        layer, slopes = self.layer, self.slopes.sum(1) * upstream
        learned = zip(COEFFICIENTS, slopes, self.setup.needs[-3:], strict=True)
        return [
            grads._replace(
                **{
                    name: x.to(getattr(layer, name).dtype, copy=True)
                    for name, x, need in learned
                    if need
                }
            )
        ]


def _plan_layer(request: Request[Inputs[Layout], Options]) -> LayerPlan[_Outputs]:
    layer, settings, scratch = request.layer, request.settings, request.scratch
    student, teacher, dim = layer.student, layer.teacher, request.options.dim
    rows, reduction = [each for each in student.order() if each != dim], request.options.reduction
    height, classes = student.size(rows), student.shape[dim]
    row_shape, row_dims = without_classes(student.shape, dim), [d - (d > dim) for d in rows]

    def matrix(layout: Layout) -> View:
        # The classes never change, so a further width costs no variant.
        return view(layout, rows, [dim], widths=(8, 4, 2, 1))

    def column(layout: Layout) -> View:
        whole = view(layout.expand(row_shape), row_dims, ())
        return whole.narrowed(max(logits.ROW_VECTOR, 1))._replace(cols=None)

    logits, unreduced = matrix(student), None
    if reduction == "none":
        unreduced = Layout(row_shape, without_classes(student.strides, dim), request.dtype).dense()
    student_grad, teacher_grad = student.gradient(), teacher.gradient()
    arrays = student, teacher, student_grad or student, teacher_grad or teacher
    views = edges = records.Views._make(map(matrix, arrays))
    learns = any(
        [x and x.needs_grad for x in (layer.temperature, layer.kd_weight, layer.ce_weight)]
    )
    beta: Any = request.options.beta
    itemsize = max(student.dtype.itemsize, teacher.dtype.itemsize)
    # Wider elements, narrow loads and further outputs all take registers.
    spare_registers = itemsize == 2 and logits.vector_width() > 1 and not (teacher_grad or beta)
    widest = settings.class_tile // (1 if spare_registers else max(itemsize // 2, 2))
    cols = min(power_of_two(classes), 32 if logits.ROW_VECTOR else widest)
    tile = max(widest // (2 if logits.ROW_VECTOR else 4), cols)
    warps, lanes, peeled = settings.warps * (1 + (2 * tile >= widest)), 1, False
    if classes > cols and not logits.ROW_VECTOR:
        # Large programs keep few rows in flight, and so in the cache, but have few registers.
        smaller = 2 if beta or learns or teacher_grad or layer.labels else 1
        warps, width = max(settings.long_row_warps // smaller, 1), 16 // itemsize
        tile = cols = min(
            settings.long_row_tile * 2 // itemsize // smaller**2, power_of_two(classes) // 2
        )
        lanes = min(32 * warps, cols // width)
        dense = all([(each.rows, each.cols) == ((classes,), (1,)) for each in views])
        if peeled := dense and logits.COL_VECTOR < width and lanes >= 2 * width:
            views, edges = (records.Views(*[View(None, (1,), 0, n, False)] * 4) for n in (width, 1))
    programs = one_pass.share_out(cdiv(height, tile // cols), settings.programs)
    slopes = Layout((3, programs), (programs, 1), request.dtype) if learns else None
    outputs = student_grad, teacher_grad, unreduced, slopes
    guess = one_pass.plan_guess((bool(teacher_grad), reduction, classes), scratch.take(programs))
    repeats = height // (layer.weight.numel() if layer.weight else 1)
    columns = [each.expand(row_shape) for each in (layer.labels, layer.weight) if each]
    indices = index_type(rows, student, teacher), index_type(row_dims, *columns)
    plan = records.Plan(
        views,
        edges,
        labels=layer.labels and column(layer.labels),
        weight=layer.weight and column(layer.weight),
        unreduced=unreduced and column(unreduced),
        size=(height, classes),
        programs=programs,
        losses=scratch.take(programs),
        scale=1 / repeats if reduction == "mean" else 1.0,
        ignore_index=request.options.ignore_index,
        guess=guess if student_grad or teacher_grad or learns else None,
        DIVERGENCE={0: records.FORWARD, 1: records.REVERSE}.get(beta, records.MIXED).value,
        ROWS=tile // cols,
        COLS=cols,
        LANES=lanes,
        PEELED=peeled,
        STAGES=settings.stages if classes > cols else 1,
        FITS=classes <= cols,
        REFINE=itemsize == 4 and request.dtype == torch.float32,
        INDEX=max(indices, key=lambda each: each.primitive_bitwidth),
    )
    task = Task(kernel.divergence, programs, plan, warps)
    return LayerPlan([task], Total(plan.losses, 1, programs), outputs)
