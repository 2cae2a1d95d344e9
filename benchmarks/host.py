"""`python -m benchmarks.host`: the Python between a call and its launches, in microseconds.

The launches are stubbed, and the tensors are small and on the CPU.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate
from triton.runtime import JITFunction

from kdkernels.kernels import tuning

from .cases import LOSSES, OURS, Case
from .compile_only import compile_only
from .traffic import without_launches


def microseconds(case: Case, stub: AbstractContextManager[Any]) -> tuple[float, float]:
    """The median forward and backward, the latter with autograd's own engine."""
    layers, loss = case.inputs("cpu"), OURS["functional"][case.loss]
    inputs, upstream = [x for layer in layers for x in layer if x.requires_grad], torch.tensor(0.5)
    forward, backward = [], []
    with stub, tuning.force(tuning.Settings()):
        for _ in range(1000):
            start = time.perf_counter()
            value = loss(layers)
            middle = time.perf_counter()
            torch.autograd.grad(value, inputs, upstream)
            forward.append(middle - start)
            backward.append(time.perf_counter() - middle)
    return statistics.median(forward) * 1e6, statistics.median(backward) * 1e6


@contextmanager
def up_to_the_driver() -> Iterator[None]:
    """Also count Triton's own Python, which finds the compiled kernel for the arguments."""
    run = JITFunction.run

    def find(jit: Any, *args: Any, warmup: bool, **options: Any) -> Any:
        return run(jit, *args, warmup=True, **options)

    with compile_only(), mock.patch.object(JITFunction, "run", find):
        yield


def main() -> None:
    rows = []
    for loss in LOSSES:
        if loss != "fsp":
            case = Case(loss, "64x100" if loss == "kd" else "resnet34", most_elements=0)
            stubbed, found = (
                microseconds(case, without_launches()),
                microseconds(case, up_to_the_driver()),
            )
            rows.append((loss, len(case.sizes()), *stubbed, *found))
    headers = (
        "loss",
        "layers",
        "forward",
        "backward",
        "forward with Triton's",
        "backward with Triton's",
    )
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
