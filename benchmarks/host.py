"""`python -m benchmarks.host`: the Python between a call and its launches, in microseconds.

The tensors are small and on the CPU. The launches are first stubbed, and then go through Triton's
own launcher to a driver that does nothing.
"""

import statistics
import time
from contextlib import AbstractContextManager
from typing import Any

import torch
from tabulate import tabulate

import kdkernels
from kdkernels.kernels.runtime.planning import schedule_for
from tools.cards import planned_for
from tools.emulator import emulate
from tools.traffic import without_launches

from . import timing
from .cases import SUBJECTS, Case, ours


def microseconds(case: Case, stub: AbstractContextManager[Any]) -> tuple[float, float]:
    """The median forward and backward, the latter with autograd's own engine."""
    layers, loss = case.inputs("cpu"), ours(case.loss)
    inputs, upstream = [x for layer in layers for x in layer if x.requires_grad], torch.tensor(0.5)
    forward, backward = [], []
    with stub, planned_for("sm_90"), kdkernels.backend("triton"):
        for _ in range(1000):
            start = time.perf_counter()
            value = loss(layers)
            middle = time.perf_counter()
            torch.autograd.grad(value, inputs, upstream)
            forward.append(middle - start)
            backward.append(time.perf_counter() - middle)
    return statistics.median(forward) * 1e6, statistics.median(backward) * 1e6


def planning(case: Case) -> float:
    """The median time that a call takes longer when its shapes are new."""
    layers, loss, extra = case.inputs("meta"), ours(case.loss), []
    with without_launches():
        for _ in range(200):
            schedule_for.cache_clear()
            new, known = (timing.seconds(lambda: loss(layers)) for _ in range(2))
            extra.append(new - known)
    return statistics.median(extra) * 1e6


def main() -> None:
    rows = []
    for loss in [name for name, subject in SUBJECTS.items() if subject.main]:
        if loss != "fsp":
            case = Case(loss, "64x100" if loss == "kd" else "resnet34", most_elements=0)
            stubbed = microseconds(case, without_launches())
            found = microseconds(case, emulate(execute=False))
            rows.append((loss, len(case.sizes()), *stubbed, *found, planning(case)))
    headers = (
        "loss",
        "layers",
        "forward",
        "backward",
        "forward with Triton's",
        "backward with Triton's",
        "new shapes",
    )
    print(tabulate(rows, headers, tablefmt="github", floatfmt=".0f"))


if __name__ == "__main__":
    main()
