"""Reads a compiled kernel's machine code: registers, spills, load widths and loops."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from .compile_only import Launch


class Kernel(NamedTuple):
    name: str
    programs: int
    registers: int
    spill_bytes: int
    shared_kib: float
    load_bits: int  # the widest access
    store_bits: int
    tensor_cores: bool
    instructions: int
    longest_loop: int  # instructions a thread, in an innermost loop that loads


def describe(launches: list[Launch]) -> list[Kernel]:
    """The distinct kernels among the launches."""
    return [_describe(each) for each in {id(each.kernel): each for each in launches}.values()]


def _describe(launch: Launch) -> Kernel:
    kernel = launch.kernel
    if "cubin" in kernel.asm:
        assembly = _disassemble(kernel.asm["cubin"])
        opcodes = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([\w.]+)", assembly)
        registers, stack = r"REG:(\d+)", r"STACK:(\d+)"
    else:
        assembly = kernel.asm["amdgcn"]
        opcodes = re.findall(r"^\s+([a-z]+_\w+)", assembly, re.MULTILINE)
        registers, stack = r"\.vgpr_count:\s+(\d+)", r"ScratchSize: (\d+)"
    return Kernel(
        name=launch.name,
        programs=launch.grid[0],
        shared_kib=kernel.metadata.shared / 1024,
        registers=int(re.findall(registers, assembly)[0]),
        spill_bytes=int(re.findall(stack, assembly)[0]),
        load_bits=_widest(opcodes, ("LDG.", "LDGSTS", "global_load", "buffer_load")),
        store_bits=_widest(opcodes, ("STG.", "global_store", "buffer_store")),
        tensor_cores=any(re.match(r"[A-Z]+MMA|v_mfma", opcode) for opcode in opcodes),
        instructions=len(opcodes),
        longest_loop=max(_loop_lengths(assembly), default=0),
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


def _loop_lengths(assembly: str) -> list[int]:
    """The instructions in each innermost SASS loop that loads from global memory."""
    lines = assembly.splitlines()
    labels = {line.strip(" :"): k for k, line in enumerate(lines) if line.startswith(".L_")}
    jumps = ((re.search(r"BRA.*\((\.L_\w+)\)", line), k) for k, line in enumerate(lines))
    loops = [(labels[jump[1]], k) for jump, k in jumps if jump and labels[jump[1]] < k]
    loops = [(a, b) for a, b in loops if any("LDG" in line for line in lines[a:b])]
    inner = [(a, b) for a, b in loops if not any(a < c and d < b for c, d in loops)]
    return [sum("/*" in line for line in lines[a : b + 1]) for a, b in inner]
