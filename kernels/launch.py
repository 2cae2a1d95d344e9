"""One launch for all layers.

A loss plans each layer as a list of tasks. The k-th tasks of all layers share a launch, in
which each has its own range of programs and its own specialised copy of its body.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl

from . import tiles, tuning
from .layout import Layout, cdiv, varying

MOST_TASKS = 12  # keeps a launch's arguments under 4 KiB, and its compile time bearable

Tensors = Sequence[torch.Tensor | None]
Planned = TypeVar("Planned")


class Request(NamedTuple):
    """All that a plan depends on."""

    layouts: tuple[Any, ...]  # of every layer's tensors in turn
    needs: tuple[bool, ...]  # which of them get a gradient
    mode: str
    per_layer: bool
    options: tuple[Any, ...]
    dtype: torch.dtype  # of the loss
    settings: tuning.Settings


def planner(plan: Callable[[Request], Planned]) -> Callable[..., Planned]:
    """Cache `plan`. The result is called with the tensors and the rest of a `Request`."""

    @functools.lru_cache(maxsize=128)
    def cached(layouts: Any, device: torch.device, forced: Any, *request: Any) -> Planned:
        if not (device.type in ("cuda", "meta") or triton.knobs.runtime.interpret or forced):
            raise RuntimeError(
                f"the Triton kernels cannot run on {device}. Move the tensors to a GPU, leave "
                "backend('triton'), or set TRITON_INTERPRET=1 before Python starts."
            )
        described = tuple(each and Layout(tuple(each[0]), *each[1:]) for each in layouts)
        return plan(Request._make((described, *request, forced or tuning.settings_for(device))))

    def lookup(tensors: Sequence[Any], *request: Any) -> Planned:
        layouts = [None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]
        return cached(tuple(layouts), tensors[0].device, tuning.forced, *request)

    return lookup


class Arena:
    """Hands out aligned ranges of one buffer, so that a call allocates once."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, length: int) -> int:
        start, self.size = self.size, self.size + cdiv(length, 16) * 16
        return start


class Task(NamedTuple):
    """`programs` calls of `body(program, plan, the layer's tensors, work)`."""

    body: triton.JITFunction
    programs: int
    plan: Any
    warps: int = 4
    stages: int = 1
    large: bool = False  # worth a launch whose registers suit this body alone
    beside_previous: bool = False  # does not wait for the layer's previous task


class _Step(NamedTuple):
    body: triton.JITFunction
    first: int
    stop: int
    plan: Any


class Launch(NamedTuple):
    layers: tuple[int, ...]
    steps: tuple[_Step, ...]
    programs: int
    warps: int
    stages: int


def schedule(layers: Sequence[Sequence[Task]]) -> list[Launch]:
    """Merge the layers' tasks into launches, keeping each layer's in order."""
    groups = defaultdict(list)
    for layer, tasks in enumerate(layers):
        position = 0
        for task in tasks:
            position += not task.beside_previous
            kind = task.body if task.large else None
            groups[position, kind, task.warps, task.stages].append((layer, task))
    return [
        _merge(group[start : start + MOST_TASKS])
        for _, group in sorted(groups.items(), key=lambda item: item[0][0])
        for start in range(0, len(group), MOST_TASKS)
    ]


def _merge(group: list[tuple[int, Task]]) -> Launch:
    layers, tasks = zip(*group, strict=True)
    edges = [0, *itertools.accumulate(task.programs for task in tasks)]
    steps = tuple(
        _Step(task.body, varying(first), varying(stop), task.plan)
        for task, (first, stop) in zip(tasks, itertools.pairwise(edges), strict=True)
    )
    return Launch(layers, steps, edges[-1], tasks[0].warps, tasks[0].stages)


def run(launches: Sequence[Launch], tensors: Sequence[Any], work: Any) -> None:
    """Launch on `work.sums`'s device, with `tensors[k]` for layer k."""
    with torch.cuda.device_of(work.sums):
        for layers, steps, programs, warps, stages in launches:
            # Contracting a * s - b * t would keep equal inputs from cancelling exactly.
            _kd_layers[(programs,)](
                steps,
                tuple([tensors[layer] for layer in layers]),
                work,
                len(steps),
                num_warps=warps,
                num_stages=stages,
                enable_fp_fusion=False,
            )


@triton.jit
def _kd_layers(steps: tl.tuple, tensors: tl.tuple, work: tl.tuple, STEPS: tl.constexpr) -> None:
    # Assigning a plan to a name would turn its constants into run-time values.
    program = tl.program_id(0)
    for i in tl.static_range(STEPS):
        first = tiles.count(steps[i].first)
        if (program >= first) & (program < tiles.count(steps[i].stop)):
            steps[i].body(program - first, steps[i].plan, tensors[i], work)


class Sum(NamedTuple):
    """A layer's loss is `body(sums + start, rows, width)`."""

    body: triton.JITFunction
    start: int
    rows: int
    width: int


def plain_sum(start: int, length: int) -> Sum:
    return Sum(_sum_all, start, varying(1), varying(length))


def sum_of_roots(start: int, rows: int, width: int) -> Sum:
    """The mean over rows of the square root of each row's sum."""
    return Sum(_mean_root, start, varying(rows), varying(width))


def finish(layers: tuple[Sum, ...], sums: torch.Tensor, per_layer: bool) -> torch.Tensor:
    """Add the programs' partial sums in a fixed order, so that every run agrees."""
    loss = sums.new_empty((len(layers),) if per_layer else ())
    with torch.cuda.device_of(sums):
        _kd_finish[(1,)](layers, sums, loss, len(layers), per_layer)
    return loss


@triton.jit
def _kd_finish(
    layers: tl.tuple,
    sums: tl.tensor,
    loss: tl.tensor,
    LAYERS: tl.constexpr,
    PER_LAYER: tl.constexpr,
) -> None:
    result = tl.zeros((), sums.dtype.element_ty)
    for i in tl.static_range(LAYERS):
        rows, width = tiles.count(layers[i].rows), tiles.count(layers[i].width)
        value = layers[i].body(sums + layers[i].start, rows, width)
        result += value
        if PER_LAYER:
            tl.store(loss + i, value)
    if not PER_LAYER:
        tl.store(loss, result)


@triton.jit
def _sum_all(pointer: tl.tensor, rows: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tiles.total(pointer, rows * width, 1024)


@triton.jit
def _mean_root(pointer: tl.tensor, rows: tl.tensor, width: tl.tensor) -> tl.tensor:
    roots = tl.zeros((128,), pointer.dtype.element_ty)
    for top in range(0, rows, 128):
        row = (top + tl.arange(0, 128))[:, None].to(tl.int64)
        squares = tl.zeros((128, 8), pointer.dtype.element_ty)
        for left in range(0, width, 8):
            col = left + tl.arange(0, 8)[None, :]
            inside = (row < rows) & (col < width)
            squares += tl.load(pointer + row * width + col, mask=inside, other=0.0)
        roots += tl.sqrt(tl.sum(squares, 1))
    return tl.sum(roots) / rows
