"""`python -m benchmarks.cold_start FILE`: the seconds of a first step, with empty caches.

Each is timed in a new process, after its imports. Without a GPU, the kernels are compiled for
sm_90 and do not run, while torch.compile builds and runs for the CPU at a small batch.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from tools.compile_only import compile_only

from . import report, timing
from .cases import Case, step

CASES = [
    Case("gram-attention", "resnet50"),
    Case("vid-channel", "resnet50"),
    Case("gram", "resnet50"),
    Case("kd", "4096x30522"),
    Case("gram-attention", "bert"),
]


def first_step(case: Case, contender: str) -> float:
    on_gpu, ours = timing.DEVICE == "cuda", contender == "ours functional"
    case = replace(case, most_elements=math.inf if on_gpu or ours else 0)
    loss = case.contenders(timing.DEVICE)[contender.removesuffix(" compile")]
    layers = case.inputs("meta" if ours and not on_gpu else timing.DEVICE)
    step(lambda layers: layers[0][0].sum(), [layers[0][:1]])  # autograd's own first use
    with (
        tempfile.TemporaryDirectory() as caches,
        compile_only() if ours and not on_gpu else contextlib.nullcontext(),
    ):
        os.environ.update(TRITON_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches)
        timed = loss if ours else torch.compile(loss, fullgraph=True, dynamic=False)
        start = time.perf_counter()
        step(timed, layers)
        timing.synchronise()
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    done = {(row["case"], row["contender"]) for row in report.rows(file)[1:]}
    for case in CASES:
        for contender in ("ours functional", "eager compile"):
            if (case.name, contender) not in done:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds = process.submit(first_step, case, contender).result()
                timing.record(file, case=case.name, contender=contender, seconds=round(seconds, 2))
    print(report.cold_table(file))


if __name__ == "__main__":
    main()
