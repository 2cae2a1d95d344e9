"""Launches the losses that are symmetric in student and teacher.

Their kernels differentiate the student only. A teacher that needs a gradient gets it from a
second call with the roles swapped.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import torch
import triton.language as tl

from kdkernels.core.job import Options, Pair, Setup

from . import launch, planning
from .layout import Layout, View, allocate
from .planning import Request


class Tensors(NamedTuple):
    student: tl.tensor
    teacher: tl.tensor
    weight: tl.tensor = None
    grad: tl.tensor = None
    product: tl.tensor = None  # where the backward product goes; usually `grad`


class Outputs(NamedTuple):
    grad: Layout | None
    product: Layout | None = None  # if it is not the gradient


def row_tile(matrix: View, width: int, request: Request[Any, Any]) -> tuple[int, int]:
    """The tile for a kernel that sums along rows, long where memory is contiguous."""
    tile = request.settings.tile * 4 // request.dtype.itemsize
    cols = min(16 if matrix.ROW_VECTOR else 64 if width <= 128 else 256, tile)
    return tile // cols, cols


class Symmetric(Generic[Options]):
    """One call of a loss. A subclass gives the plan for a layer."""

    plan_layer: planning.PlanLayer[Pair[Layout], Options, Outputs]

    def __init__(self, layers: Sequence[Pair[torch.Tensor]], setup: Setup[Options]) -> None:
        self.layers, self.setup = layers, setup
        self.schedule = planning.schedule(type(self).plan_layer, layers, setup.options, setup)
        scratch = self.schedule.scratch
        self.scratch = layers[0].student.new_empty(scratch.size, dtype=scratch.dtype)

    def loss(self) -> torch.Tensor:
        self.prepare(None)
        setup = self.setup
        return launch.add_up(self.schedule.totals, self.scratch, setup.per_layer, setup.dtype)

    def prepare(self, upstream: torch.Tensor | None) -> None:
        size, dtype = self.schedule.parts.size, self.schedule.parts.dtype
        # Always a pointer, so that needing no parts compiles nothing anew.
        parts = self.scratch.new_empty(size, dtype=dtype) if size else self.scratch
        launch.run(self.schedule.forward, self.layers, self.scratch, parts=parts)

    def gradients(self, upstream: torch.Tensor) -> list[Pair[torch.Tensor | None]]:
        students = self._student_gradients(upstream)
        if not any([each.teacher.needs_grad for each in self.schedule.layers]):
            return [Pair(each, None) for each in students]
        swapped = [Pair(each.teacher, each.student, each.weight) for each in self.layers]
        needs = [Pair(each.teacher.needs_grad, False, False) for each in self.schedule.layers]
        flat = tuple([bool(needed) for each in needs for needed in each])
        mirror = type(self)(swapped, self.setup._replace(needs=flat))
        mirror.prepare(upstream)
        return list(map(Pair, students, mirror._student_gradients(upstream)))

    def _student_gradients(self, upstream: torch.Tensor) -> list[torch.Tensor | None]:
        tensors = []
        for layer, outputs in zip(self.layers, self.schedule.outputs, strict=True):
            grad = allocate(outputs.grad, layer.student)
            product = allocate(outputs.product, layer.student) if outputs.product else grad
            tensors.append(Tensors(*layer, grad, product))
        per_layer = self.setup.per_layer
        launch.run(
            self.schedule.backward, tensors, self.scratch, upstream=upstream, per_layer=per_layer
        )
        return [each.grad for each in tensors]
