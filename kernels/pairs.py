"""Launches the losses whose layers are (student, teacher), and symmetric in the two.

Their kernels differentiate the first argument only. A teacher that needs a gradient gets it
from a second call with the roles swapped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from . import launch
from .layout import Buffer, Layout, View, power_of_two, varying


class Tensors(NamedTuple):
    student: torch.Tensor
    teacher: torch.Tensor
    grad: torch.Tensor | None
    product: torch.Tensor | None  # where the backward product goes; usually `grad`


class Work(NamedTuple):
    sums: Buffer  # kept for backward
    parts: Buffer  # freed after forward
    upstream: Buffer


class Layer(NamedTuple):
    """What a loss is given to plan one layer."""

    student: Layout
    teacher: Layout
    needs_grad: bool
    upstream: int
    request: launch.Request
    sums: launch.Arena
    parts: launch.Arena


class Tasks(NamedTuple):
    forward: list[launch.Task]
    total: launch.Sum
    backward: list[launch.Task]
    product: Layout | None = None  # if it is not the gradient
    parts_dtype: torch.dtype = torch.float32  # at least


class _Schedule(NamedTuple):
    forward: list[launch.Launch]
    totals: tuple[launch.Sum, ...]
    backward: list[launch.Launch]
    outputs: list[tuple[Layout | None, Layout | None]]
    sums: int
    parts: int
    parts_dtype: torch.dtype


def planner(plan_layer: Callable[[Layer], Tasks]) -> Any:
    """Turn a loss's plan for one layer into the `plan` of its `Call`."""

    def plan(request: launch.Request) -> _Schedule:
        sums, parts, layouts = launch.Arena(), launch.Arena(), request.layouts
        forward, totals, backward, outputs, parts_dtype = [], [], [], [], request.dtype
        for k, needed in enumerate(request.needs[::2]):
            student, teacher, upstream = *layouts[2 * k : 2 * k + 2], k * request.per_layer
            layer = Layer(student, teacher, needed, varying(upstream), request, sums, parts)
            tasks = plan_layer(layer)
            forward.append(tasks.forward)
            totals.append(tasks.total)
            backward.append(tasks.backward if needed else [])
            outputs.append((student.dense(), tasks.product) if needed else (None, None))
            parts_dtype = torch.promote_types(parts_dtype, tasks.parts_dtype)
        launches = launch.schedule(forward), tuple(totals), launch.schedule(backward)
        return _Schedule(*launches, outputs, sums.size, parts.size, parts_dtype)

    return staticmethod(launch.planner(plan))


def row_tile(matrix: View, width: int, request: launch.Request) -> tuple[int, int]:
    """The tile for a kernel that sums along rows, long where memory is contiguous."""
    tile = request.settings.tile * 4 // request.dtype.itemsize
    cols = min(power_of_two(width), 16 if matrix.rows_adjacent() else 256, tile)
    return tile // cols, cols


class Call:
    plan: Any

    def __init__(
        self,
        tensors: Any,
        needs: tuple[bool, ...],
        mode: str,
        per_layer: bool,
        options: tuple[Any, ...],
        dtype: torch.dtype,
    ) -> None:
        self.tensors, self.needs, self.per_layer = tensors, needs, per_layer
        self.request = mode, per_layer, options, dtype
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.schedule = self.plan(tensors, needs, mode, per_layer, (tf32, *options), dtype)
        self.sums = tensors[0].new_empty(self.schedule.sums, dtype=dtype)
        self.pairs = list(zip(tensors[::2], tensors[1::2], strict=True))

    def loss(self) -> torch.Tensor:
        self.prepare(None)
        return launch.finish(self.schedule.totals, self.sums, self.per_layer)

    def prepare(self, upstream: torch.Tensor | None) -> None:
        parts = None
        if self.schedule.parts:
            parts = self.sums.new_empty(self.schedule.parts, dtype=self.schedule.parts_dtype)
        layers = [Tensors(student, teacher, None, None) for student, teacher in self.pairs]
        launch.run(self.schedule.forward, layers, Work(self.sums, parts, None))

    def gradients(self, upstream: torch.Tensor) -> list[torch.Tensor | None]:
        grads: list[torch.Tensor | None] = [None] * len(self.tensors)
        grads[::2] = self._student_gradients(upstream)
        if any(self.needs[1::2]):
            swapped = [tensor for pair in self.pairs for tensor in reversed(pair)]
            needs = tuple(each for needed in self.needs[1::2] for each in (needed, False))
            mirror = type(self)(swapped, needs, *self.request)
            mirror.prepare(upstream)
            grads[1::2] = mirror._student_gradients(upstream)
        return grads

    def _student_gradients(self, upstream: torch.Tensor) -> list[torch.Tensor | None]:
        layers = []
        for (student, teacher), (own, other) in zip(self.pairs, self.schedule.outputs, strict=True):
            grad = own and own.allocate(student)
            layers.append(
                Tensors(student, teacher, grad, other.allocate(student) if other else grad)
            )
        launch.run(self.schedule.backward, layers, Work(self.sums, None, upstream))
        return [layer.grad for layer in layers]
