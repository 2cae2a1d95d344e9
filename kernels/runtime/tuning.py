"""Launch settings, chosen by rule from the card. Nothing autotunes.

The values come from the compiled code (registers, shared memory), not from timings.
`make validate` sweeps them on a GPU.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton

INTERPRETED = triton.knobs.runtime.interpret


class Settings(NamedTuple):
    multiprocessors: int = 132  # an H100's; also used where there is no card to ask
    shared_bytes: int = 227 * 1024
    programs_per_multiprocessor: int = 16
    tile: int = 2048  # elements in one step of a memory-bound kernel
    warps: int = 4
    stages: int = 1  # tiles in flight in such a kernel's loop
    class_tile: int = 4096  # the longest row of logits that stays in registers
    long_row_tile: int = 8192  # 16-bit logits in one step over a longer one
    long_row_warps: int = 16
    gram_tile: int = 128  # side of a Gram tile for 16-bit operands
    gram_stages: int = 3
    few_samples: int = 32  # fewer do not average a rounding error out of a Gram loss
    split_above: int = 1024  # a shorter sum is not worth the launch that adds its parts

    @property
    def programs(self) -> int:
        return self.multiprocessors * self.programs_per_multiprocessor


forced: Settings | None = None


@contextmanager
def force(settings: Settings) -> Iterator[None]:
    """Use these settings in the block, to sweep them or to reach a branch in a test."""
    global forced
    previous, forced = forced, settings
    try:
        yield
    finally:
        forced = previous


@functools.cache
def settings_for(device: torch.device) -> Settings:
    if device.type == "cuda":
        card = triton.runtime.driver.active.utils.get_device_properties(device.index)
        return Settings(card["multiprocessor_count"], card["max_shared_mem"])
    if device.type == "meta" or INTERPRETED:  # the interpreter runs one program at a time
        return Settings() if device.type == "meta" else Settings(4, programs_per_multiprocessor=2)
    raise RuntimeError(
        f"the Triton kernels cannot run on {device}. Move the tensors to a GPU, leave "
        "backend('triton'), or set TRITON_INTERPRET=1 before Python starts."
    )
