"""Launches the losses that are symmetric in student and teacher.

Their kernels differentiate the student only. A teacher that needs a gradient gets it from a
second call with the roles swapped.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple

import triton.language as tl
from torch import Tensor

from kdkernels.core.job import Options, Pair, Setup, by_layer

from .launch import Launcher
from .layout import Layout
from .packing import Work
from .planning import LayerPlan, Request


class Tensors(NamedTuple):
    student: tl.tensor
    teacher: tl.tensor
    weight: tl.tensor
    grad: tl.tensor
    product: tl.tensor  # where the backward product goes; usually `grad`


class Outputs(NamedTuple):
    grad: Layout | None
    product: Layout | None = None  # if it is not the gradient


class Symmetric(Launcher[Outputs], Generic[Options]):
    @staticmethod
    def plan_layer(request: Request[Pair[Layout], Options]) -> LayerPlan[Outputs]:
        raise NotImplementedError

    def __init__(self, layers: Sequence[Pair[Tensor]], setup: Setup[Options]) -> None:
        super().__init__(self.plan_layer, layers, setup)
        self.layers = layers

    def loss(self) -> Tensor:
        self.prepare(None)
        return self.total()

    def prepare(self, upstream: Tensor | None) -> None:
        size, dtype = self.schedule.parts.size, self.schedule.parts.dtype
        # Always a pointer, so that needing no parts compiles nothing anew.
        parts = self.scratch.new_empty(size, dtype=dtype) if size else self.scratch
        self.run(self.schedule.forward, self.layers, Work(self.scratch, parts))

    def gradients(self, upstream: Tensor) -> list[Pair[Tensor | None]]:
        students, needs = self._student_gradients(upstream), by_layer(Pair, self.setup.needs)
        if not any([each.teacher for each in needs]):
            return [Pair(each, None) for each in students]
        swapped = [Pair(each.teacher, each.student, each.weight) for each in self.layers]
        flat = tuple([needed for each in needs for needed in (each.teacher, False, False)])
        mirror = type(self)(swapped, self.setup._replace(needs=flat))
        mirror.prepare(upstream)
        return list(map(Pair, students, mirror._student_gradients(upstream)))

    def _student_gradients(self, upstream: Tensor) -> list[Tensor | None]:
        tensors = []
        for layer, outputs in zip(self.layers, self.schedule.outputs, strict=True):
            grad = outputs.grad.allocate(self.scratch) if outputs.grad else None
            product = outputs.product.allocate(self.scratch) if outputs.product else grad
            tensors.append(Tensors(*layer, grad, product))
        self.run(self.schedule.backward, tensors, Work(self.scratch, upstream=upstream))
        return [each.grad for each in tensors]
