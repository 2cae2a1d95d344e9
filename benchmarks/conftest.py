"""Options of the benchmark suite, and the fixture that times a step."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch

from . import timing
from .cases import Case, suite


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--suite", choices=("tiny", "headline", "rest", "main", "untuned", "wide"), default="main"
    )
    parser.addoption("--results", type=Path, default=Path("runs/speed.jsonl"))
    parser.addoption("--no-compile", action="store_true", help="leave torch.compile out")
    parser.addoption("--compile-steps", action="store_true", help="which takes minutes for each")
    parser.addoption("--warm", action="store_true", help="compile everything, and time nothing")


def cases(config: pytest.Config) -> list[Case]:
    """A CPU runs float32, at batches of at most 2**21 elements a layer."""
    dtype, most = (torch.bfloat16, math.inf) if timing.DEVICE == "cuda" else (torch.float32, 2**21)
    return list(suite(config.getoption("suite"), dtype, most))


@pytest.fixture
def measure(benchmark: Any, pytestconfig: pytest.Config) -> Callable[..., None]:
    def run(steps: Sequence[timing.Step], graph: bool = False, **row: Any) -> None:
        if pytestconfig.getoption("warm"):
            steps[0]()
            torch.cuda.empty_cache()  # other processes are warming beside this one
            return
        timed = timing.round_of(steps, graph)
        if timing.DEVICE == "cpu":  # one short call is mostly noise
            steps = list(steps) * math.ceil(0.005 / timing.seconds(timed))
            timed = timing.round_of(steps) if len(steps) > 1 else timed
        rounds = min(max(int(0.3 / timing.seconds(timed)), 5), 30)
        benchmark.group = row["case"]
        benchmark.pedantic(timed, rounds=rounds)
        unseen = timing.DEVICE == "cpu" and "compile" in row["contender"]
        timing.record(
            pytestconfig.getoption("results"),
            **row,
            peak_bytes=None if graph or unseen else timing.peak_bytes(steps[0]),
            microseconds=[round(1e6 * each / len(steps), 1) for each in benchmark.stats.stats.data],
        )

    return run
