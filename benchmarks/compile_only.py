"""Compile the kernels for a card that is not there, and describe the machine code.

Nothing runs, so use meta tensors. The process must not have TRITON_INTERPRET set.
This relies on Triton's internals; the tests cover 3.6 and 3.8.
"""

import functools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

import kdkernels
from kdkernels.kernels import tuning

# The shared memory that one program may use, in KiB.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}


@dataclass(frozen=True)
class Code:
    registers: int
    spill_bytes: int
    load_bits: int  # the widest access
    store_bits: int
    tensor_cores: bool
    opcodes: tuple[str, ...] = field(repr=False)
    assembly: str = field(repr=False)


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, ...]
    arguments: tuple[Any, ...] = field(repr=False)
    kernel: Any = field(repr=False)

    @functools.cached_property
    def code(self) -> Code:
        return _describe(self.kernel)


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

    def run(jit: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        kernel = jit_run(jit, *args, grid=grid, warmup=True, **options)
        launches.append(Launch(launch_name(args), grid, args, kernel))
        return kernel

    with (
        mock.patch.object(triton.runtime.driver, "_active", _Driver(target)),
        mock.patch.object(JITFunction, "run", run),
        tuning.force(tuning.Settings(shared_bytes=SHARED_KIB[target] * 1024)),
        kdkernels.backend("triton"),
    ):
        yield launches


def launch_name(arguments: tuple[Any, ...]) -> str:
    bodies = (step.body.fn for step in arguments[0])
    return "+".join(dict.fromkeys(f"{f.__module__.split('.')[-1]}.{f.__name__}" for f in bodies))


def _describe(kernel: Any) -> Code:
    if "cubin" in kernel.asm:
        assembly = _disassemble(kernel.asm["cubin"])
        opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([\w.]+)", assembly)
        registers, stack = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        assembly = kernel.asm["amdgcn"]
        opcodes = re.findall(r"^\s+([a-z]+_\w+)", assembly, re.MULTILINE)
        registers, stack = r"\.vgpr_count:\s+(\d+)", r"ScratchSize: (\d+)"
    return Code(
        registers=int(re.findall(registers, assembly)[0]),
        spill_bytes=int(re.findall(stack, assembly)[0]),
        load_bits=_widest(opcodes, ("LDG.", "LDGSTS", "global_load", "buffer_load")),
        store_bits=_widest(opcodes, ("STG.", "global_store", "buffer_store")),
        tensor_cores=any(re.match(r"[A-Z]+MMA|v_mfma", opcode) for opcode in opcodes),
        opcodes=tuple(opcodes),
        assembly=assembly,
    )


def _disassemble(cubin: bytes) -> str:
    tools = triton.knobs.nvidia
    commands = (
        (tools.cuobjdump.path, "--dump-resource-usage"),
        (tools.nvdisasm.path, "--print-code"),
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        runs = [
            subprocess.run([*each, file.name], capture_output=True, check=True) for each in commands
        ]
    return b"".join(run.stdout for run in runs).decode()


def _widest(opcodes: list[str], prefixes: tuple[str, ...]) -> int:
    return max((_bits(opcode) for opcode in opcodes if opcode.startswith(prefixes)), default=0)


def _bits(opcode: str) -> int:
    """The width of an access such as LDG.E.U16 or global_load_dwordx4."""
    if sass := re.search(r"\.[US]?(8|16|64|128|256)\b", opcode):
        return int(sass[1])
    if dwords := re.search(r"dwordx(\d)", opcode):
        return 32 * int(dwords[1])
    return 8 if "byte" in opcode else 16 if "short" in opcode else 32


def loop_lengths(code: Code) -> list[int]:
    """The instructions in each innermost SASS loop that loads from global memory."""
    lines = code.assembly.splitlines()
    labels = {line.strip(" :"): k for k, line in enumerate(lines) if line.startswith(".L_")}
    jumps = ((re.search(r"BRA.*\((\.L_\w+)\)", line), k) for k, line in enumerate(lines))
    loops = [(labels[jump[1]], k) for jump, k in jumps if jump and labels[jump[1]] < k]
    loops = [(a, b) for a, b in loops if any("LDG" in line for line in lines[a:b])]
    inner = [(a, b) for a, b in loops if not any(a < c and d < b for c, d in loops)]
    return [sum("/*" in line for line in lines[a : b + 1]) for a, b in inner]
