"""`python -m benchmarks.machine_code`: what the kernels compile to, on the benchmark shapes."""

import argparse
import math
from typing import NamedTuple

import torch
from tabulate import tabulate

from .cases import OURS, Case, step, suite
from .compile_only import SHARED_KIB, Launch, compile_only, loop_lengths


class Kernel(NamedTuple):
    name: str
    programs: int
    registers: int
    spill_bytes: int
    shared_kib: float
    load_bits: int
    store_bits: int
    tensor_cores: bool
    longest_loop: int  # instructions a thread, in an innermost loop that loads


def kernels(case: Case, target: str = "sm_90") -> list[Kernel]:
    """The distinct kernels of a case's forward and backward."""
    with compile_only(target) as launches:
        step(OURS["functional"][case.loss], case.inputs("meta"))
    return describe(launches)


def describe(launches: list[Launch]) -> list[Kernel]:
    return [
        Kernel(
            each.name,
            each.grid[0],
            each.code.registers,
            each.code.spill_bytes,
            each.kernel.metadata.shared / 1024,
            each.code.load_bits,
            each.code.store_bits,
            each.code.tensor_cores,
            max(loop_lengths(each.code), default=0),
        )
        for each in {id(each.kernel): each for each in launches}.values()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=SHARED_KIB, default="sm_90")
    parser.add_argument("--suite", choices=("main", "wide"), default="main")
    options = parser.parse_args()
    cases = suite(options.suite, torch.bfloat16, math.inf)
    rows = [(case.name, *kernel) for case in cases for kernel in kernels(case, options.target)]
    print(tabulate(rows, ("case", *Kernel._fields), tablefmt="github"))


if __name__ == "__main__":
    main()
