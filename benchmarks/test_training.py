"""VID with its head, and whole training steps, where the loss is a small part of the time."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from kdkernels import Distiller, VIDLoss, reference, terms
from kdkernels.compat import repdistiller
from tools import peer_formulas as formulas

from .timing import DEVICE

Measure = Callable[..., None]
ON_GPU = DEVICE == "cuda"
STAGES = ["layer3", "layer4"]


@pytest.fixture(autouse=True)
def after_the_headline(pytestconfig: pytest.Config) -> None:
    if pytestconfig.getoption("suite") == "headline":
        pytest.skip("in the main suite")


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=ON_GPU)


@pytest.mark.parametrize("contender", ["ours module", "ours compat", "eager", "eager compile"])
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

    loss = {"eager": by_hand, "eager compile": torch.compile(by_hand, dynamic=False)}.get(
        contender, module
    )

    def step() -> None:
        with autocast():
            value = 0.5 * loss(student, teacher)
        torch.autograd.grad(value, [student, *module.parameters()])

    measure(
        [step], level="head", case=f"vid {channels}x{side}x{side}", batch=batch, contender=contender
    )


def _vid(term: Any, students: list[Tensor], teachers: list[Tensor]) -> Tensor:
    means = [each.head(x) for each, x in zip(term.losses, students, strict=True)]
    return reference.vid_loss(
        means, [each.raw_var.view(-1, 1, 1) for each in term.losses], teachers, floor=term.floor
    )


def _fsp(term: Any, *sides: list[Tensor]) -> Tensor:
    return reference.fsp_loss(*([F.adaptive_avg_pool2d(a, b.shape[-1]), b] for a, b in sides))


TERMS: dict[str, tuple[Callable[..., terms.Term], Callable[..., Tensor]]] = {
    "vid": (terms.VID, _vid),
    "gram": (terms.Gram, lambda _, s, t: reference.gram_loss(s, t)),
    "gram-attention": (terms.GramAttention, lambda _, s, t: reference.gram_attention_loss(s, t)),
    "gaussian-nll": (terms.GaussianNLL, lambda _, s, t: reference.gaussian_nll_loss(s, t, 1.0)),
    "attention": (terms.AttentionTransfer, lambda _, s, t: reference.attention_transfer_loss(s, t)),
    "nst": (terms.NST, lambda _, s, t: reference.nst_loss(s, t)),
    "similarity": (terms.Similarity, lambda _, s, t: reference.similarity_loss(s, t)),
    "fsp": (terms.FSP, _fsp),
}


def _stages(model: Any, images: Tensor) -> tuple[list[Tensor], Tensor]:
    stem = model.maxpool(model.relu(model.bn1(model.conv1(images))))
    third = model.layer3(model.layer2(model.layer1(stem)))
    fourth = model.layer4(third)
    return [third, fourth], model.fc(model.avgpool(fourth).flatten(1))


@pytest.mark.parametrize("contender", ["ours Distiller", "eager"])
@pytest.mark.parametrize("names", ["vid+gram-attention", *TERMS])
def test_training_step(
    names: str, contender: str, measure: Measure, pytestconfig: pytest.Config
) -> None:
    """ResNet-34 to ResNet-18: cross-entropy, KD and the named terms, by hand with `reference`."""
    size = pytestconfig.getoption("suite")
    if "+" not in names and size != "wide":
        pytest.skip("in the wide suite")
    batch, side = (2, 32) if size == "tiny" else (256, 224) if ON_GPU else (8, 112)
    models = pytest.importorskip("torchvision.models")
    torch.manual_seed(0)
    teacher, student = (make().to(DEVICE) for make in (models.resnet34, models.resnet18))
    images = torch.randn(batch, 3, side, side, device=DEVICE)
    labels = torch.randint(1000, (batch,), device=DEVICE)
    chosen = {name: TERMS[name][0](STAGES, weight=0.05) for name in names.split("+")}
    outputs = {"task": terms.CrossEntropy(), "kd": terms.Logits(3, weight=0.3)}
    distiller = Distiller(teacher, student, example_inputs=images[:1], terms=outputs | chosen)
    optimizer = torch.optim.SGD(distiller.param_groups(1e-6), momentum=0.9)

    def by_hand() -> Tensor:
        with torch.no_grad():
            targets, teacher_logits = _stages(teacher, images)
        maps, logits = _stages(student, images)
        loss = F.cross_entropy(logits, labels) + 0.3 * reference.kd_loss(logits, teacher_logits, 3)
        return loss + 0.05 * sum(
            TERMS[name][1](term, maps, targets) for name, term in chosen.items()
        )

    def step() -> None:
        optimizer.zero_grad()
        with autocast():
            loss = by_hand() if contender == "eager" else distiller(images, labels=labels).loss
        loss.backward()
        optimizer.step()

    measure(
        [step],
        level="step",
        case=f"resnet34 to 18, {side} px, {names}",
        batch=batch,
        contender=contender,
    )
