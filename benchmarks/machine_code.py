"""`python -m benchmarks.machine_code`: what the kernels compile to, on the benchmark shapes."""

import argparse
import math

import torch
from tabulate import tabulate

from tools.cards import CARDS
from tools.compile_only import compile_only
from tools.disassembly import Kernel, describe

from .cases import Case, ours, step, suite


def kernels(case: Case, target: str = "sm_90") -> list[Kernel]:
    """The distinct kernels of a case's forward and backward."""
    with compile_only(target) as launches:
        step(ours(case.loss), case.inputs("meta"))
    return describe(launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=CARDS, default="sm_90")
    parser.add_argument("--suite", choices=("main", "wide"), default="main")
    options = parser.parse_args()
    cases = suite(options.suite, torch.bfloat16, math.inf)
    rows = [(case.name, *kernel) for case in cases for kernel in kernels(case, options.target)]
    print(tabulate(rows, ("case", *Kernel._fields), tablefmt="github"))


if __name__ == "__main__":
    main()
