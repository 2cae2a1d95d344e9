"""`python -m benchmarks.counted_steps`: a step's peak memory and arithmetic, by hand and ours.

They are counted on meta tensors, at batch 256 in bfloat16. With `--process`, each step runs in a
CPU process of its own instead, at that batch in float32, and its peak resident memory is read.
"""

import argparse
import contextlib
import json
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.utils.flop_counter import FlopCounterMode

from tools.traffic import count_traffic, without_launches

from . import steps

RECIPES = "vid", "vid-factor", "gram-attention"


def _inputs(batch: int, device: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    images = torch.randn(batch, 224, 224, 3, device=device, dtype=dtype).movedim(3, 1)
    return images, torch.zeros(batch, dtype=torch.long, device=device)


def counted(name: str | None, ours: bool, batch: int = 256) -> dict[str, float]:
    module, loss = steps.build(name, ours, *_inputs(batch, "meta", torch.bfloat16))
    with (
        FlopCounterMode(display=False) as flops,
        count_traffic() as traffic,
        without_launches(traffic) if ours else contextlib.nullcontext(),
    ):
        loss(module).backward()
    return {"gib": traffic.peak_bytes / 2**30, "gflop": flops.get_total_flops() / batch / 1e9}


def _resident(name: str | None, ours: bool, batch: int) -> dict[str, float]:
    module, loss = steps.build(name, ours, *_inputs(batch, "cpu", torch.float32))
    loss(module).backward()
    return {"gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def resident(name: str | None, ours: bool, batch: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_resident, name, ours, batch).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--process", type=int, nargs="+", metavar="BATCH")
    options, rows = parser.parse_args(), []
    measure = resident if options.process else counted
    for batch in options.process or [256]:
        alone = measure(None, False, batch)
        for name in RECIPES:
            sides = {"by hand": measure(name, False, batch), "ours": measure(name, True, batch)}
            rows.append({"recipe": name, "batch": batch, "alone": alone, **sides})
    json.dump(rows, sys.stdout, indent=1)


if __name__ == "__main__":
    main()
