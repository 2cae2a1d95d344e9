"""Launches the losses that are symmetric in student and teacher.

Their kernels differentiate the student only. A teacher that needs a gradient gets it from a
second call with the roles swapped.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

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
    other: Layout | None = None  # a second output: backward's product, or another gradient


class Symmetric(Launcher[Outputs], Generic[Options]):
    ROLES: tuple[tuple[str, str], ...] = (("student", "teacher"),)  # the inputs that can swap

    @staticmethod
    def plan_layer(request: Request[Any, Options]) -> LayerPlan[Outputs]:
        raise NotImplementedError

    def __init__(self, layers: Sequence[Any], setup: Setup[Options]) -> None:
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

    def gradients(self, upstream: Tensor) -> Sequence[Any]:
        grads = self.student_gradients(upstream)
        if sum(self.setup.needs) == sum([x is not None for layer in grads for x in layer]):
            return grads
        wanted = map(self._swapped, by_layer(type(self.layers[0]), self.setup.needs))
        unwanted = {teacher: False for _, teacher in self.ROLES}
        needs = tuple([need for layer in wanted for need in layer._replace(**unwanted)])
        mirror = type(self)(list(map(self._swapped, self.layers)), self.setup._replace(needs=needs))
        mirror.prepare(upstream)
        both = zip(grads, mirror.student_gradients(upstream), strict=True)
        return [own._replace(**{t: getattr(x, s) for s, t in self.ROLES}) for own, x in both]

    def _swapped(self, layer: Any) -> Any:
        names = [*self.ROLES, *[pair[::-1] for pair in self.ROLES]]
        return layer._replace(**{one: getattr(layer, other) for one, other in names})

    def student_gradients(self, upstream: Tensor) -> Sequence[Any]:
        tensors = []
        for layer, outputs in zip(self.layers, self.schedule.outputs, strict=True):
            grad = outputs.grad.allocate(self.scratch) if outputs.grad else None
            product = outputs.other.allocate(self.scratch) if outputs.other else grad
            tensors.append(Tensors._make([*layer, grad, product]))
        self.run(self.schedule.backward, tensors, Work(self.scratch, upstream=upstream))
        return [Pair(each.grad, None) for each in tensors]
