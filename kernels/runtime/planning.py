"""Turns a call's shapes into launches, once for each set of shapes.

A loss plans each layer alone, as a list of tasks. Tasks at the same place in their lists share a
launch if they have the same body and form. Forms therefore add to the kernels that a run compiles,
where mixing them in a launch would multiply.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import triton

from kdkernels.core.job import Options, Setup, by_layer

from . import tuning
from .launch import Launch, Slot, Total
from .layout import Layout
from .packing import Aligned, Form, Numbers, pack

MOST_SLOTS = 12  # keeps a launch's arguments near 4 KiB

Layer = TypeVar("Layer")  # a loss's named inputs, each a `Layout`
Outputs = TypeVar("Outputs")


class Request(NamedTuple, Generic[Layer, Options]):
    """All that a plan depends on."""

    layers: tuple[Layer, ...]
    options: Options
    dtype: torch.dtype  # of the loss
    tf32: bool  # torch allows it for float32 products
    settings: tuning.Settings


class Arena:
    """Hands out ranges of one buffer, so that a call allocates once."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.size, self.dtype = Aligned(0), dtype

    def take(self, length: int) -> Aligned:
        start, self.size = self.size, Aligned.at_least(self.size + length)
        return start


class Buffers(NamedTuple):
    """A layer's working memory. Its plan may widen either dtype."""

    scratch: Arena  # lives until backward
    parts: Arena  # is freed after forward


class Task(NamedTuple):
    """`programs` calls of `body(program, plan, the layer's tensors, work)`."""

    body: triton.JITFunction
    programs: int
    plan: tuple[object, ...]
    warps: int = 4
    stages: int = 1
    phase: int = 0


class LayerPlan(NamedTuple, Generic[Outputs]):
    forward: Sequence[Task | None]  # None keeps later tasks in step with other layers'
    total: Total
    outputs: Outputs  # what a call allocates
    backward: Sequence[Task | None] = ()


class Schedule(NamedTuple, Generic[Layer, Outputs]):
    layers: Sequence[Layer]
    forward: list[Launch]
    backward: list[Launch]
    totals: Launch
    outputs: list[Outputs]
    scratch: Arena
    parts: Arena


PlanLayer = Callable[[Layer, Request[Layer, Options], Buffers], LayerPlan[Outputs]]


def schedule(
    plan_layer: PlanLayer[Layer, Options, Outputs],
    layers: Sequence[tuple[torch.Tensor | None, ...]],
    options: Options,
    setup: Setup[Any],
) -> Schedule[Layer, Outputs]:
    """The launches of a call. `options` are those that its plan depends on."""
    # The alignment is in the key so that the launches can keep their compiled kernels.
    layouts = [
        None if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16)
        for layer in layers
        for x in layer
    ]
    first: Any = layers[0]
    tensors = first.__class__, tuple(layouts), setup.needs, first[0].device
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return schedule_for(plan_layer, *tensors, options, setup.dtype, tf32, tuning.forced)


@functools.lru_cache(maxsize=256)
def schedule_for(
    plan_layer: PlanLayer[Any, Any, Any],
    inputs: Any,
    layouts: tuple[Any, ...],
    needs: tuple[bool, ...],
    device: torch.device,
    options: tuple[object, ...],
    dtype: torch.dtype,
    tf32: bool,
    forced: tuning.Settings | None,
) -> Schedule[Any, Any]:
    described = [
        each and Layout(tuple(each[0]), each[1], each[2], needed)
        for each, needed in zip(layouts, needs, strict=True)
    ]
    layers = by_layer(inputs, described)
    request = Request(tuple(layers), options, dtype, tf32, forced or tuning.settings_for(device))
    scratch, parts = Arena(dtype), Arena(dtype)
    planned, slots = {}, []
    for index, layer in enumerate(layers):
        if layer not in planned:
            buffers = Buffers(Arena(dtype), Arena(dtype))
            planned[layer] = plan_layer(layer, request, buffers), buffers
        own = planned[layer][1]
        slots.append(Slot(0, index, scratch.take(own.scratch.size), parts.take(own.parts.size)))
        for whole, part in zip((scratch, parts), own, strict=True):
            whole.dtype = max(whole.dtype, part.dtype, key=lambda each: each.itemsize)
    plans = [planned[layer][0] for layer in layers]
    totals = [
        pack(plan.total._replace(start=Aligned(slot.scratch + plan.total.start)))
        for plan, slot in zip(plans, slots, strict=True)
    ]
    return Schedule(
        layers,
        _launches([plan.forward for plan in plans], layers, slots),
        _launches([plan.backward for plan in plans], layers, slots),
        Launch(totals[0][0], tuple(numbers for _, numbers in totals), compiled=[]),
        [plan.outputs for plan in plans],
        scratch,
        parts,
    )


def _launches(
    tasks: Sequence[Sequence[Task | None]], layers: Sequence[Any], slots: Sequence[Slot]
) -> list[Launch]:
    """Merge the layers' tasks, keeping each layer's in order."""
    groups, packed = defaultdict(list), {}
    for own, layer, slot in zip(tasks, layers, slots, strict=True):
        pointers = tuple([each and (each.dtype, each.needs_grad) for each in layer])
        for place, task in enumerate(own):
            if task is not None:
                if id(task.plan) not in packed:
                    packed[id(task.plan)] = pack(task.plan)
                form, numbers = packed[id(task.plan)]
                key = place, id(task.body), form, pointers, task.warps, task.stages, task.phase
                groups[key].append((task, form, numbers, slot))
    # Spare slots are filled, so that how many layers share a launch compiles nothing anew.
    size, alike = min(len(layers), MOST_SLOTS), len(set(layers)) == 1
    return [
        _merge(group[start : start + size], size, alike)
        for _, group in sorted(groups.items(), key=lambda item: item[0][0])
        for start in range(0, len(group), size)
    ]


def _merge(group: list[tuple[Task, Form, Numbers, Slot]], size: int, alike: bool) -> Launch:
    programs, slots = 0, []
    for task, _, _, slot in group:
        slots.append(pack(Slot(programs, *slot[1:]))[1])
        programs += task.programs
    task, form, _, slot = group[-1]
    spare = size - len(group)
    slots += [pack(Slot(programs, *slot[1:]))[1]] * spare
    _, _, plans, filled = zip(*group, *[group[-1]] * spare, strict=True)
    return Launch(
        form,
        plans[:1] if alike else plans,
        compiled=[],
        body=task.body,
        programs=programs,
        layers=tuple([each.layer for each in filled]),
        slots=tuple(slots),
        warps=task.warps,
        stages=task.stages,
        phase=task.phase,
    )
