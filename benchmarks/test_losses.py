"""Each loss alone, forward plus backward, through each interface and beside each alternative."""

import functools
from collections.abc import Callable

import pytest
import torch

from . import timing
from .cases import Case, Layers, Loss, step
from .conftest import cases, in_turns


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    found = []
    for case in cases(metafunc.config):
        names = list(case.contenders(timing.DEVICE))
        if not metafunc.config.getoption("no_compile"):
            names += [f"{name} compile" for name in ("eager", "bmm") if name in names]
            names.append("ours functional compile")
        if metafunc.config.getoption("warm"):
            names = [name for name in names if name == "ours functional" or "compile" in name]
        elif timing.DEVICE == "cuda":
            rivals = [name for name in names if "compile" in name and "ours" not in name]
            names += [f"{name} graph" for name in ("ours functional", *rivals)]
        found += in_turns(metafunc.config, case, case.name, names)
    metafunc.parametrize(("case", "contender", "turn"), found)


@functools.lru_cache(maxsize=1)
def _inputs(case: Case) -> list[Layers]:
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.cuda.empty_cache()
    return [
        case.inputs(timing.DEVICE)
        for _ in range(timing.copies_past_the_cache(2 * case.map_bytes()))
    ]


@functools.cache
def _loss(case: Case, contender: str) -> Loss:
    loss = case.contenders(timing.DEVICE)[contender.removesuffix(" compile")]
    return torch.compile(loss, fullgraph=True, dynamic=False) if "compile" in contender else loss


def test_loss(case: Case, contender: str, measure: Callable[..., None]) -> None:
    copies, plain = _inputs(case), contender.removesuffix(" graph")
    loss = _loss(case, plain)
    measure(
        [functools.partial(step, loss, layers) for layers in copies],
        graph=contender != plain,
        level="loss",
        case=case.name,
        batch=case.sizes()[0][0],
        contender=contender,
        floor_bytes=case.subject.floor_maps * case.map_bytes(),
    )
