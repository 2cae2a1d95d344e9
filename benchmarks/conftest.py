"""Options of the benchmark suite, and the fixture that times a step."""

import math
from collections import defaultdict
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
    parser.addoption(
        "--turns",
        type=int,
        default=1,
        help="that a case's contenders take on a CPU, so that the machine's drift meets them all",
    )
    parser.addoption("--warm", action="store_true", help="compile everything, and time nothing")


def cases(config: pytest.Config) -> list[Case]:
    """A CPU runs float32, at batches of at most 2**21 elements a layer."""
    dtype, most = (torch.bfloat16, math.inf) if timing.DEVICE == "cuda" else (torch.float32, 2**21)
    return list(suite(config.getoption("suite"), dtype, most))


def _turns(config: pytest.Config) -> int:
    return config.getoption("turns") if timing.DEVICE == "cpu" else 1


def in_turns(
    config: pytest.Config, case: object, name: str, contenders: Sequence[str]
) -> list[Any]:
    """The parameters `case, contender, turn` of one case. Each turn starts one contender later."""
    turns, count = _turns(config), len(contenders)
    return [
        pytest.param(case, each, turn, id=f"{name}: {each}" + f", turn {turn + 1}" * (turns > 1))
        for turn in range(turns)
        for each in [contenders[(turn + k) % count] for k in range(count)]
    ]


_MICROSECONDS: dict[tuple[str, str], list[float]] = defaultdict(list)  # of the turns so far


@pytest.fixture
def measure(benchmark: Any, pytestconfig: pytest.Config, turn: int) -> Callable[..., None]:
    def run(steps: Sequence[timing.Step], graph: bool = False, **row: Any) -> None:
        if pytestconfig.getoption("warm"):
            steps[0]()
            torch.cuda.empty_cache()  # other processes are warming beside this one
            return
        turns, timed = _turns(pytestconfig), timing.round_of(steps, graph)
        seconds = timing.seconds(timed)
        if timing.DEVICE == "cpu" and seconds < 0.002:  # one short call is mostly noise
            repeats = math.ceil(0.002 / seconds)
            steps, seconds = list(steps) * repeats, seconds * repeats
            timed = timing.round_of(steps)
        benchmark.group = row["case"]
        benchmark.pedantic(timed, rounds=math.ceil(min(max(0.3 / seconds, 5), 30) / turns))
        times = _MICROSECONDS[row["case"], row["contender"]]
        times += [round(1e6 * each / len(steps), 1) for each in benchmark.stats.stats.data]
        if turn == turns - 1:
            unseen = graph or (timing.DEVICE == "cpu" and "compile" in row["contender"])
            peak = None if unseen else timing.peak_bytes(steps[0])
            path = pytestconfig.getoption("results")
            timing.record(path, **row, peak_bytes=peak, microseconds=times)

    return run
