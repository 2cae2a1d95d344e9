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

from kdkernels.core.job import Layer, Options, Setup, by_layer

from . import tuning
from .layout import Layout
from .packing import Aligned, Form, Numbers, pack
from .totals import Total, Totals, add_up

MOST_SLOTS = 12  # keeps a launch's arguments near 4 KiB
Outputs = TypeVar("Outputs")


class Arena:
    """Hands out ranges of one buffer, so that a call allocates once."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.size, self.dtype = Aligned(0), dtype

    def take(self, length: int) -> Aligned:
        start, self.size = self.size, Aligned.at_least(self.size + length)
        return start

    def hold(self, other: "Arena") -> Aligned:
        self.dtype = max(self.dtype, other.dtype, key=lambda each: each.itemsize)
        return self.take(other.size)


class Request(NamedTuple, Generic[Layer, Options]):
    """All that a layer's plan depends on. A layer is the loss's named inputs, as layouts."""

    layer: Layer
    layers: Sequence[Layer]  # of the whole call
    options: Options
    dtype: torch.dtype  # of the loss
    tf32: bool  # torch allows it for float32 products
    settings: tuning.Settings
    scratch: Arena  # lives until backward. The plan may widen its dtype
    parts: Arena  # likewise, but is freed after forward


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


class Slot(NamedTuple):
    """A layer's place in a launch, and in the call's buffers."""

    first_program: int = 0
    layer: int = 0
    upstream: int = 0
    scratch: Aligned = Aligned(0)
    parts: Aligned = Aligned(0)


class Launch(NamedTuple):
    task: Task  # with the programs of all the layers
    form: Form
    plans: tuple[Numbers, ...]  # only one if all the layers are alike
    slots: tuple[Numbers, ...]
    layers: tuple[int, ...]
    compiled: list[Callable[..., None]]  # the kernel on its grid, once it has run


class Schedule(NamedTuple, Generic[Outputs]):
    forward: list[Launch]
    backward: list[Launch]
    add_up: list[Launch]
    outputs: Sequence[Outputs]
    scratch: Arena
    parts: Arena


PlanLayer = Callable[[Request[Layer, Options]], LayerPlan[Outputs]]


@functools.lru_cache(maxsize=256)
def schedule_for(
    plan_layer: PlanLayer[Layer, Options, Outputs],
    inputs: type[Layer],
    layouts: tuple[Any, ...],
    setup: Setup[Options],
    machine: tuple[torch.device, bool, tuning.Settings | None],
) -> Schedule[Outputs]:
    """`layouts` has a tensor's shape, strides and dtype, or None, for each of `setup.needs`."""
    (device, tf32, forced), dtype = machine, setup.dtype
    both = zip(layouts, setup.needs, strict=True)
    layers = by_layer(inputs, [x and Layout(tuple(x[0]), x[1], x[2], need) for x, need in both])
    shared = layers, setup.options, dtype, tf32, forced or tuning.settings_for(device)
    requests = {each: Request(each, *shared, Arena(dtype), Arena(dtype)) for each in set(layers)}
    planned = {layer: plan_layer(request) for layer, request in requests.items()}
    scratch, parts, plans = Arena(dtype), Arena(dtype), [planned[each] for each in layers]
    slots = [
        Slot(0, k, k * bool(setup.per_layer), scratch.hold(own.scratch), parts.hold(own.parts))
        for k, own in enumerate(map(requests.__getitem__, layers))
    ]
    totals = [
        plan.total._replace(start=Aligned(slot.scratch + plan.total.start))
        for plan, slot in zip(plans, slots, strict=True)
    ]
    last = [Task(add_up, 1, Totals(tuple(totals), int(setup.per_layer)))]
    forward, _, outputs, backward = zip(*plans, strict=True)
    passes = _launches(forward, layers, slots), _launches(backward, layers, slots)
    return Schedule(*passes, _launches([last], [()], [Slot()]), outputs, scratch, parts)


def _launches(
    tasks: Sequence[Sequence[Task | None]], layers: Sequence[tuple[Any, ...]], slots: list[Slot]
) -> list[Launch]:
    """Merge the layers' tasks, keeping each layer's in order."""
    groups = defaultdict(list)
    plans = {id(task.plan): task.plan for own in tasks for task in own if task}
    packed = {key: pack(plan) for key, plan in plans.items()}
    for own, layer, slot in zip(tasks, layers, slots, strict=True):
        pointers = tuple([each and (each.dtype, each.needs_grad) for each in layer])
        for place, task in enumerate(own):
            if task is not None:
                form, numbers = packed[id(task.plan)]
                key = place, id(task.body), form, pointers, task.warps, task.stages, task.phase
                groups[key].append((task, form, numbers, slot))
    size, alike = min(len(layers), MOST_SLOTS), len(set(layers)) == 1
    return [
        _merge(group[start : start + size], size, alike)
        for _, group in sorted(groups.items(), key=lambda item: item[0][0])
        for start in range(0, len(group), size)
    ]


def _merge(group: list[tuple[Task, Form, Numbers, Slot]], size: int, alike: bool) -> Launch:
    # Spare slots get no programs. With them, how many layers share a launch compiles nothing anew.
    tasks, forms, plans, slots = zip(*group, *[group[-1]] * (size - len(group)), strict=True)
    programs, encoded = 0, []
    for k, slot in enumerate(slots):
        encoded.append(pack(Slot(programs, *slot[1:]))[1])
        programs += tasks[k].programs if k < len(group) else 0
    task, layers = tasks[0]._replace(programs=programs), tuple([each.layer for each in slots])
    return Launch(task, forms[0], plans[:1] if alike else plans, tuple(encoded), layers, [])
