"""VID with its head, and whole training steps, where the loss is a small part of the time."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

from kdkernels import VIDLoss
from kdkernels.compat import repdistiller
from tools import peer_formulas as formulas

from . import steps
from .timing import DEVICE

Measure = Callable[..., None]
ON_GPU = DEVICE == "cuda"


@pytest.fixture(autouse=True)
def only_in_whole_suites(pytestconfig: pytest.Config) -> None:
    if pytestconfig.getoption("suite") in ("headline", "untuned"):
        pytest.skip("in the main suite")


@pytest.mark.parametrize(
    "contender", ["ours module", "ours module compile", "ours compat", "eager", "eager compile"]
)
@pytest.mark.parametrize(("channels", "side"), [(256, 56), (2048, 7)])
def test_vid_with_its_head(
    channels: int, side: int, contender: str, measure: Measure, pytestconfig: pytest.Config
) -> None:
    if "compile" in contender and pytestconfig.getoption("no_compile"):
        pytest.skip("--no-compile")
    batch = 1 if pytestconfig.getoption("suite") == "tiny" else 256 if ON_GPU else 4
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    student = torch.randn(
        batch, channels // 4, side, side, device=DEVICE, dtype=dtype
    ).requires_grad_()
    teacher = torch.randn(batch, channels, side, side, device=DEVICE, dtype=dtype)
    module: Any = VIDLoss(channels // 4, channels)
    if contender == "ours compat":
        module = repdistiller.VIDLoss(channels // 4, channels, channels)
    module.to(DEVICE)

    def by_hand(student: Tensor, teacher: Tensor) -> Tensor:
        return formulas.vid(module.head(student), module.raw_var.view(-1, 1, 1), teacher)

    loss = module if contender.startswith("ours") else by_hand
    loss = torch.compile(loss, dynamic=False) if "compile" in contender else loss

    def step() -> None:
        with steps.autocast():
            value = 0.5 * loss(student, teacher)
        torch.autograd.grad(value, [student, *module.parameters()])

    measure(
        [step], level="head", case=f"vid {channels}x{side}x{side}", batch=batch, contender=contender
    )


@pytest.mark.parametrize(
    "contender", ["ours Distiller", "ours Distiller compile", "eager", "eager compile"]
)
@pytest.mark.parametrize("recipe", [*steps.RECIPES, "causal-lm"])
def test_training_step(
    recipe: str, contender: str, measure: Measure, pytestconfig: pytest.Config
) -> None:
    size = pytestconfig.getoption("suite")
    if recipe not in (*steps.MAIN, "causal-lm") and size != "wide":
        pytest.skip("in the wide suite")
    if "compile" in contender and not pytestconfig.getoption("compile_steps"):
        pytest.skip("needs --compile-steps")
    language = recipe == "causal-lm"
    if language and size == "tiny":
        pytest.skip("its models are not tiny")
    pytest.importorskip("transformers" if language else "torchvision")
    batch, side = (2, 32) if size == "tiny" else steps.TOKENS if language else steps.SIZE
    case = f"{recipe}, {side} {'tokens' if language else 'px'}"
    step = steps.training_step(
        recipe, contender.startswith("ours"), "compile" in contender, batch, side
    )
    measure([step], level="step", case=case, batch=batch, contender=contender)
