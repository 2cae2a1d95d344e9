"""Loss and gradients in one pass, by guessing the upstream gradient.

Forward scales the gradients by the upstream gradient of the last such call, and each program
records the guess that it used. Backward runs the same compiled kernel: a program whose record
is right returns at once, and any other recomputes. A guess changes time, never a result.
"""

import functools
import zlib
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kdkernels.core.job import EXPECTED

from . import maths
from .launch import Launcher, Tensors
from .layout import cdiv
from .packing import Work
from .planning import Outputs

ENTRIES = tl.constexpr(1024)
GUESSING, UPSTREAM_KNOWN, BACKWARD = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Guess(NamedTuple):
    entry: int  # in the table, for the first layer
    records: int  # in the scratch: [program]


@functools.cache
def guess_table(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Each entry's guess and last upstream gradient. Never freed: CUDA graphs hold it."""
    return torch.ones(ENTRIES.value, 2, device=device, dtype=dtype)


def plan_guess(key: tuple[object, ...], records: int) -> Guess:
    """Leave sizes that change between steps out of `key`. Collisions cost time only."""
    return Guess(zlib.crc32(repr(key).encode()) % ENTRIES.value, records)


def share_out(items: int, programs: int) -> int:
    """The fewest programs that give none more items than `programs` would."""
    return cdiv(items, cdiv(items, max(programs, 1)))


class OnePass(Launcher[Outputs]):
    """A subclass sets `tensors` and `unreduced`, and hands over the gradients after `correct`."""

    tensors: Tensors
    unreduced: Tensor | None
    guesses: Tensor | None = None

    def loss(self) -> Tensor:
        expected, learning = EXPECTED.get(), any(self.setup.needs)
        if (
            learning
            and expected is not None
            and expected.dtype == self.setup.dtype
            and not self.setup.per_layer
        ):
            self.prepare(expected)
        else:
            self.guesses = guess_table(self.scratch.device, self.setup.dtype) if learning else None
            self._pass(GUESSING.value, self.scratch)  # any pointer of the upstream's type
        return self.total() if self.unreduced is None else self.unreduced

    def prepare(self, upstream: Tensor) -> None:
        # torch.compile comes this way, and its CUDA graphs let no allocation outlive the call.
        self.guesses = self.scratch.new_empty((ENTRIES.value, 2))
        self._pass(UPSTREAM_KNOWN.value, upstream)

    def correct(self, upstream: Tensor) -> None:
        self._pass(BACKWARD.value, upstream)

    def _pass(self, phase: int, upstream: Tensor) -> None:
        work = Work(self.scratch, None, upstream, self.guesses, phase)
        self.run(self.schedule.forward, self.tensors, work)


@triton.jit
def begin(program: tl.tensor, guess: Guess | None, work: Work) -> tl.tuple:
    """Return the upstream gradient, whether to compute, and whether to write gradients."""
    upstream = tl.zeros((), work.scratch.dtype.element_ty)
    compute, write = tl.full((), 1, tl.int1), tl.full((), 1, tl.int1)
    if guess is not None:
        entry = work.guesses + 2 * ((guess.entry + work.layer) % ENTRIES)
        record = work.scratch + guess.records + program
        known = work.phase != GUESSING
        upstream = tl.where(known, tl.load(work.upstream, mask=known), tl.load(entry))
        if work.phase == BACKWARD:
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
            write = known | (upstream == upstream)
    return upstream, compute, write


@triton.jit
def mean_scale(scale: tl.tensor, total_weight: tl.tensor) -> tl.tensor:
    """`scale`, over the total weight if there is one; 0 if nothing has weight."""
    if total_weight is not None:
        total = tl.load(total_weight)
        scale = tl.where(total == 0, 0.0, scale / total)
    return scale
