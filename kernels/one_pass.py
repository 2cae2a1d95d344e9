"""Loss and gradients in one pass, by guessing the upstream gradient.

Forward scales the gradients by the upstream gradient of the last such call, and each program
records the guess that it used. Backward runs the same compiled kernel: a program whose record
is right returns at once, and any other recomputes. A guess changes time, never a result.
"""

import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import launch, maths, tiles
from .layout import Buffer, exact, varying

SLOTS = 1024
GUESSING, TOLD, BACKWARD = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Guess(NamedTuple):
    slot: int
    upstream: int  # the layer's place in the upstream gradient
    records: int


class Work(NamedTuple):
    sums: Buffer
    table: Buffer
    upstream: Buffer
    phase: int
    numbers: Any  # the loss's own run-time floats


class Schedule(NamedTuple):
    launches: list[launch.Launch]
    totals: tuple[launch.Sum, ...]
    sums: int
    outputs: list[Any]  # what each layer allocates


@functools.cache
def guess_table(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Each slot's guess and last upstream gradient. Never freed: CUDA graphs hold it."""
    return torch.ones(SLOTS, 2, device=device, dtype=dtype)


def plan_guess(request: launch.Request, layer: int, channels: int, records: int) -> Guess:
    # Sizes that change between steps stay out of the key. Collisions cost time only.
    key = (len(request.layouts), request.needs, request.mode, layer, channels)
    slot = zlib.crc32(repr(key).encode()) % SLOTS
    return Guess(varying(slot), varying(layer * request.per_layer), records)


def share_out(items: int, programs: int) -> int:
    """The fewest programs that give none more items than `programs` would."""
    return triton.cdiv(items, triton.cdiv(items, max(programs, 1)))


class OnePass:
    """One call of a loss. A subclass fills `layers` and hands over its gradients."""

    def __init__(
        self,
        plan: Schedule,
        beside: torch.Tensor,
        needs: Sequence[bool],
        per_layer: bool,
        dtype: torch.dtype,
        numbers: Sequence[float],
    ) -> None:
        self.plan, self.guessing, self.per_layer = plan, any(needs), per_layer
        self.sums = beside.new_empty(plan.sums, dtype=dtype)
        self.table = self.sums  # unused until a method sets it
        self.numbers = tuple([exact(value) for value in numbers])
        self.layers: list[Any] = []

    def loss(self) -> torch.Tensor:
        if self.guessing:
            self.table = guess_table(self.sums.device, self.sums.dtype)
        self._launch(GUESSING.value, self.sums)
        if self.layers[0].unreduced is not None:
            return self.layers[0].unreduced
        return launch.finish(self.plan.totals, self.sums, self.per_layer)

    def prepare(self, upstream: torch.Tensor) -> None:
        # torch.compile comes this way, and its CUDA graphs let no allocation outlive the call.
        self.table = self.sums.new_empty((SLOTS, 2))
        self._launch(TOLD.value, upstream)

    def correct(self, upstream: torch.Tensor) -> None:
        self._launch(BACKWARD.value, upstream)

    def _launch(self, phase: int, upstream: torch.Tensor) -> None:
        work = Work(self.sums, self.table, upstream, varying(phase), self.numbers)
        launch.run(self.plan.launches, self.layers, work)


@triton.jit
def is_backward(work: Work) -> tl.tensor:
    return tiles.count(work.phase) == BACKWARD


@triton.jit
def begin(program: tl.tensor, guess: Guess, work: Work) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the upstream gradient, whether to compute, and whether to write gradients."""
    upstream = tl.zeros((), work.sums.dtype.element_ty)
    compute, write = True, True
    if guess is not None:
        entry = work.table + 2 * tiles.count(guess.slot)
        record = work.sums + guess.records + program
        guessing = tiles.count(work.phase) == GUESSING
        told = tl.load(work.upstream + tiles.count(guess.upstream), mask=~guessing)
        upstream = tl.where(guessing, tl.load(entry), told)
        if is_backward(work):
            used = tl.load(record)
            # The reciprocals tell 0 from -0.
            compute = (used != upstream) | (1 / used != 1 / upstream)
            if program == 0:
                # NaN stops forward from writing until the value has held for two calls.
                tl.store(entry, tl.where(tl.load(entry + 1) == upstream, upstream, maths.NAN))
                tl.store(entry + 1, upstream)
        else:
            # Another stream may be changing the table: all threads must use the record.
            tl.store(record, upstream)
            tl.debug_barrier()
            upstream = tl.load(record, volatile=True)
            write = ~guessing | (upstream == upstream)
    return upstream, compute, write


@triton.jit
def mean_scale(scale: tl.tuple, total_weight: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`scale`, over the total weight if there is one; 0 if nothing has weight."""
    result = tiles.number(scale, DTYPE)
    if total_weight is not None:
        total = tl.load(total_weight)
        result = tl.where(total == 0, 0.0, result / total)
    return result
