"""VID with its head, and whole training steps, where the loss is a small part of the time."""

import functools
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from kdkernels import VIDLoss
from kdkernels.compat import repdistiller
from tools import peer_formulas as formulas

from . import steps
from .conftest import in_turns
from .timing import DEVICE, Step

Measure = Callable[..., None]
ON_GPU = DEVICE == "cuda"


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config, suite = metafunc.config, metafunc.config.getoption("suite")
    cases: dict[str, object]
    if metafunc.function is test_vid_with_its_head:
        shapes = [(56, 10), (288, 15), (160, 72)] if suite == "untuned" else [(256, 56), (2048, 7)]
        cases = {f"vid {channels}x{side}x{side}": (channels, side) for channels, side in shapes}
        names, compiled = (
            ["ours module", "ours compat", "eager"],
            not config.getoption("no_compile"),
        )
    else:
        recipes = {"wide": [*steps.RECIPES], "untuned": []}.get(suite, [*steps.MAIN])
        cases = {x: x for x in recipes + ["causal-lm"] * (suite not in ("tiny", "untuned"))}
        names, compiled = ["ours Distiller", "eager"], config.getoption("compile_steps")
    names += [f"{names[0]} compile", "eager compile"] * compiled
    found = [x for name, case in cases.items() for x in in_turns(config, case, name, names)]
    metafunc.parametrize(("case", "contender", "turn"), [] if suite == "headline" else found)


@functools.lru_cache(maxsize=1)
def _built(case: object) -> Callable[..., Step]:
    """Builds each contender of a case once. A GPU has no room to hold them all."""
    torch.compiler.reset()
    return functools.lru_cache(maxsize=1 if ON_GPU else None)(lambda build, *rest: build(*rest))


def _head_step(contender: str, batch: int, channels: int, side: int) -> Step:
    like: Any = {"device": DEVICE, "dtype": torch.bfloat16 if ON_GPU else torch.float32}
    student = torch.randn(batch, channels // 4, side, side, **like).requires_grad_()
    teacher = torch.randn(batch, channels, side, side, **like)
    module: Any = VIDLoss(channels // 4, channels)
    if contender == "ours compat":
        module = repdistiller.VIDLoss(channels // 4, channels, channels)
    module.to(DEVICE)
    if not contender.startswith("ours"):  # the peers' layers
        for k, layer in list(enumerate(module.head))[::2]:
            module.head[k] = nn.Conv2d(layer.in_channels, channels, 1, bias=False, device=DEVICE)

    def by_hand(student: Tensor, teacher: Tensor) -> Tensor:
        return formulas.vid(module.head(student), module.raw_var.view(-1, 1, 1), teacher)

    loss = module if contender.startswith("ours") else by_hand
    if "compile" in contender:  # both as functions, since torch's wrapper of a module takes 30 µs
        loss = torch.compile(lambda s, t, inner=loss: inner(s, t), dynamic=False)

    def step() -> None:
        with steps.autocast():
            value = 0.5 * loss(student, teacher)
        torch.autograd.grad(value, [student, *module.parameters()])

    return step


def test_vid_with_its_head(
    case: tuple[int, int], contender: str, measure: Measure, pytestconfig: pytest.Config
) -> None:
    batch = 1 if pytestconfig.getoption("suite") == "tiny" else 256 if ON_GPU else 4
    step, name = _built(case)(_head_step, contender, batch, *case), "vid {0}x{1}x{1}".format(*case)
    measure([step], level="head", case=name, batch=batch, contender=contender)


def test_training_step(
    case: str, contender: str, measure: Measure, pytestconfig: pytest.Config
) -> None:
    language, tiny = case == "causal-lm", pytestconfig.getoption("suite") == "tiny"
    pytest.importorskip("transformers" if language else "torchvision")
    batch, side = (2, 32) if tiny else steps.TOKENS if language else steps.SIZE
    ours, compiled = contender.startswith("ours"), "compile" in contender
    step = _built(case)(steps.training_step, case, ours, compiled, batch, side)
    name = f"{case}, {side} {'tokens' if language else 'px'}"
    measure([step], level="step", case=name, batch=batch, contender=contender)
