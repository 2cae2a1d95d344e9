"""Each loss alone, forward plus backward, through each interface and beside each alternative."""

import functools
from collections.abc import Callable

import pytest
import torch

from . import timing
from .cases import Case, Layers, step
from .conftest import cases


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    found = []
    for case in cases(metafunc.config):
        names = list(case.contenders(timing.DEVICE))
        if not metafunc.config.getoption("no_compile"):
            # Where eager's product does not fit, the compiled rival is the form with bmm.
            names += [f"{name} compile" for name in ("eager", "bmm") if name in names][
                : 1 + (case.loss == "nst")
            ]
            names.append("ours functional compile")
        if metafunc.config.getoption("warm"):
            names = [name for name in names if name == "ours functional" or "compile" in name]
        elif timing.DEVICE == "cuda":
            rivals = [name for name in names if "compile" in name and "ours" not in name]
            names += [f"{name} graph" for name in ("ours functional", *rivals)]
        found += [pytest.param(case, name, id=f"{case.name}: {name}") for name in names]
    metafunc.parametrize(("case", "contender"), found)


@functools.lru_cache(maxsize=1)
def _inputs(case: Case) -> list[Layers]:
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.cuda.empty_cache()
    return [
        case.inputs(timing.DEVICE)
        for _ in range(timing.copies_past_the_cache(2 * case.map_bytes()))
    ]


def test_loss(case: Case, contender: str, measure: Callable[..., None]) -> None:
    copies, plain = _inputs(case), contender.removesuffix(" graph")
    loss = case.contenders(timing.DEVICE)[plain.removesuffix(" compile")]
    if plain.endswith(" compile"):
        loss = torch.compile(loss, fullgraph=True, dynamic=False)
    measure(
        [functools.partial(step, loss, layers) for layers in copies],
        graph=contender != plain,
        level="loss",
        case=case.name,
        batch=case.sizes()[0][0],
        contender=contender,
        floor_bytes=case.subject.floor_maps * case.map_bytes(),
    )
