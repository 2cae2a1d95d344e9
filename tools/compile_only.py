"""Compile the kernels for a card that is not there.

Nothing runs, so use meta tensors. The process must not have TRITON_INTERPRET set.
This relies on Triton's internals; the tests cover 3.6 and 3.9.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

import kdkernels

from .cards import planned_for


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, ...]
    kernel: Any = field(repr=False)


@dataclass(frozen=True)
class _Driver:
    """The part of a driver that compiling needs."""

    target: str

    def get_current_target(self) -> GPUTarget:
        if self.target.startswith("sm_"):
            return GPUTarget("cuda", int(self.target.removeprefix("sm_")), 32)
        return GPUTarget("hip", self.target, 64)

    def get_current_device(self) -> str:
        return self.target  # Triton caches for each device, so targets stay apart

    def get_current_stream(self, device: str) -> int:
        return 0


@contextmanager
def compile_only(target: str = "sm_90") -> Iterator[list[Launch]]:
    """Send the losses in the block to the kernels, and compile each launch for `target`."""
    launches: list[Launch] = []
    jit_run = JITFunction.run

    def run(jit: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        kernel = jit_run(jit, *args, grid=grid, warmup=True, **options)
        if not warmup:
            launches.append(Launch(kernel.name.removeprefix("kdkernels_"), grid, kernel))

    with (
        mock.patch.object(triton.runtime.driver, "_active", _Driver(target)),
        mock.patch.object(JITFunction, "run", run),
        planned_for(target),
        kdkernels.backend("triton"),
    ):
        yield launches


@contextmanager
def variants(target: str = "sm_90") -> Iterator[list[str]]:
    """Name each kernel that the block would compile in a new process, and compile none."""
    names: list[str] = []
    fresh_device = object()

    def record(jit: Any, key: str, signature: Any, device: Any, constants: Any, *_: Any) -> Any:
        named = {jit.arg_names[path[0]]: value for path, value in constants.items()}
        names.append(jit.repr(SimpleNamespace(constants=named)))
        kernel = jit.device_caches[device][0][key] = SimpleNamespace(name=names[-1])
        return kernel

    with (
        compile_only(target),
        mock.patch.object(_Driver, "get_current_device", lambda _: fresh_device),
        mock.patch.object(JITFunction, "_do_compile", record),
    ):
        yield names
