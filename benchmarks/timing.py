"""Runs a step so that its time means something, and records the result."""

import functools
import json
import math
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from kdkernels.cli import check
from kdkernels.core.operators import source_digest
from tools.traffic import count_traffic

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Step = Callable[[], Any]

# On an AMD EPYC with torch 2.16, `log1p` and `expm1` take 20 times as long until a process has
# once called `pow`. That would slow the alternatives' softplus, and not ours.
torch.ones(2**20).pow(4)


def synchronise() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def copies_past_the_cache(input_bytes: int) -> int:
    """How many sets of inputs to take in turn, so that none is still in a GPU's L2."""
    if DEVICE == "cpu":
        return 1
    cache = torch.cuda.get_device_properties().L2_cache_size
    return min(max(math.ceil(3 * cache / input_bytes), 4 if input_bytes < 2**30 else 1), 256)


def round_of(steps: Sequence[Step], graph: bool = False) -> Step:
    """Warm the steps up, and return a function that runs them all and waits for the device."""

    def run() -> None:
        for step in steps:
            step()

    if graph:
        captured, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            round_of(steps)
        with torch.cuda.graph(captured, stream=stream):
            run()
        return round_of([captured.replay])
    for _ in range(3 if DEVICE == "cuda" else 1):  # compiles, and lets the kernels' guess settle
        steps[0]()
    synchronise()
    return lambda: (run(), synchronise())  # type: ignore[func-returns-value]


def seconds(run: Step) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def peak_bytes(step: Step) -> int:
    if DEVICE == "cpu":
        with count_traffic() as traffic:
            step()
        return traffic.peak_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@functools.cache
def machine() -> dict[str, Any]:
    """The hardware, the versions, the commit, and the bytes a second that a copy moves."""
    source = torch.ones(2**28 if DEVICE == "cuda" else 2**26, device=DEVICE)
    target = torch.empty_like(source)
    copy = round_of([lambda: target.copy_(source)] * 4)
    found: dict[str, Any] = dict(check.environment(torch.device(DEVICE)))
    if DEVICE == "cpu":
        found["device"] = (
            f"{cpuinfo.get_cpu_info()['brand_raw']} CPU, {torch.get_num_threads()} threads"
        )
    bandwidth = 8 * source.nbytes / min(seconds(copy) for _ in range(3))
    commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null")
    return found | {
        "commit": commit,
        "source": source_digest(),
        "copy_bytes_per_second": round(bandwidth),
    }


def record(path: Path, **row: Any) -> None:
    """Append one JSON line, after one for the machine. A run that is cut short keeps its rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [row] if path.exists() else [machine(), row]
    with path.open("a") as file:
        file.writelines(json.dumps(each) + "\n" for each in rows)
