"""Whole training steps, ours and by hand: ResNet-50 to ResNet-18, and GPT-2 to DistilGPT-2."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kdkernels import Distiller, terms
from tools import peer_formulas as formulas

from .timing import DEVICE, Step

SIZE = (256, 224) if DEVICE == "cuda" else (16, 224)  # the batch, and an image's side
TOKENS = (8, 1024) if DEVICE == "cuda" else (4, 256)
STAGES = ["layer1", "layer2", "layer3", "layer4"]
CHANNELS = [(64, 256), (128, 512), (256, 1024), (512, 2048)]


class Vid(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        first, second, third = (
            nn.Conv2d(x, outputs, 1, bias=False) for x in (inputs, outputs, outputs)
        )
        self.head = nn.Sequential(first, nn.ReLU(True), second, nn.ReLU(True), third)
        self.raw_var = nn.Parameter(torch.full((outputs, 1, 1), 5.0))

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return formulas.vid(self.head(student), self.raw_var, teacher, 0.01)


class Factor(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        align, conv1 = nn.Conv2d(inputs, outputs, 1), nn.Conv2d(outputs, 256, 3, padding=1)
        self.head = nn.Sequential(
            align, conv1, nn.ReLU(True), nn.Conv2d(256, 2 * outputs, 3, padding=1)
        )

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        mean, raw_var = self.head(student).chunk(2, 1)
        return formulas.vid(mean, raw_var, teacher, 0.01)


class Formula(nn.Module):
    def __init__(self, formula: Callable[..., Tensor], adapter: nn.Module) -> None:
        super().__init__()
        self.formula, self.adapter = formula, adapter

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        return self.formula(self.adapter(student), teacher)


def _adapted(formula: Callable[..., Tensor]) -> Callable[[int, int], nn.Module]:
    return lambda inputs, outputs: Formula(formula, nn.Conv2d(inputs, outputs, 1, bias=False))


def _direct(formula: Callable[..., Tensor]) -> Callable[[int, int], nn.Module]:
    return lambda inputs, outputs: Formula(formula, nn.Identity())


class Recipe(NamedTuple):
    """Each has cross-entropy too."""

    term: Callable[[], terms.Term]
    by_hand: Callable[[int, int], nn.Module] | None = None  # for each stage; None is KD
    stored: bool = False  # ours takes stored outputs, while the step by hand runs the teacher


RECIPES = {
    "vid": Recipe(lambda: terms.VID(STAGES), Vid),
    "vid-factor": Recipe(lambda: terms.VID(STAGES, head="factor"), Factor),
    "gram-attention": Recipe(
        lambda: terms.GramAttention(STAGES), _adapted(formulas.gram_attention)
    ),
    "kd": Recipe(terms.Logits),
    "kd-stored": Recipe(terms.Logits, stored=True),
    "gram": Recipe(lambda: terms.Gram(STAGES), _adapted(formulas.gram)),
    "hint": Recipe(lambda: terms.GaussianNLL(STAGES), _adapted(lambda s, t: F.mse_loss(s, t) / 2)),
    "attention": Recipe(lambda: terms.AttentionTransfer(STAGES), _direct(formulas.attention)),
    "similarity": Recipe(lambda: terms.Similarity(STAGES), _direct(formulas.similarity)),
}
MAIN = list(RECIPES)[:5]


def _stages(model: Any, images: Tensor) -> list[Tensor]:
    maps = [model.maxpool(model.relu(model.bn1(model.conv1(images))))]
    for name in STAGES:
        maps.append(getattr(model, name)(maps[-1]))
    return maps[1:]


def _logits(model: Any, last: Tensor) -> Tensor:
    return model.fc(model.avgpool(last).flatten(1))


class ByHand(nn.Module):
    def __init__(self, teacher: nn.Module | None, student: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher and teacher.requires_grad_(False).eval()
        self.losses = nn.ModuleList(
            [recipe.by_hand(*x) for x in CHANNELS] if recipe.by_hand else []
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad():
            targets = _stages(self.teacher, images) if self.teacher else []
            if targets and not self.losses:
                targets = [_logits(self.teacher, targets[-1])]
        maps = _stages(self.student, images)
        logits = _logits(self.student, maps[-1])
        loss = F.cross_entropy(logits, labels)
        if targets and not self.losses:
            return loss + formulas.kd(logits, targets[0])
        return sum(
            [each(s, t) for each, s, t in zip(self.losses, maps, targets, strict=False)], loss
        )


def build(
    name: str | None, ours: bool, images: Tensor, labels: Tensor
) -> tuple[nn.Module, Callable[[nn.Module], Tensor]]:
    """A recipe's module, or with no name the student's alone, and how to get a loss from it.

    The models take the images' device and dtype, and channels_last, which is the faster.
    """
    from torchvision import models  # which the benchmarks of single losses do without

    torch.manual_seed(0)
    like: Any = {
        "device": images.device,
        "dtype": images.dtype,
        "memory_format": torch.channels_last,
    }
    teacher, student = models.resnet50().to(**like), models.resnet18().to(**like)
    recipe = RECIPES[name or "kd"]
    if not (ours and name):
        by_hand = ByHand(teacher if name else None, student, recipe).to(**like)
        return by_hand, lambda module: module(images, labels)
    both = {"task": terms.CrossEntropy(), name: recipe.term()}
    distiller = Distiller(teacher, student, example_inputs=images[:1], terms=both).to(**like)
    extra = {"teacher_outputs": distiller.teacher_outputs(images)} if recipe.stored else {}
    return distiller, lambda module: module(images, labels=labels, **extra).loss


class LanguageByHand(nn.Module):
    def __init__(self, teacher: nn.Module, student: nn.Module) -> None:
        super().__init__()
        self.teacher, self.student = teacher.requires_grad_(False).eval(), student

    def forward(self, ids: Tensor) -> Tensor:
        with torch.no_grad():
            targets = self.teacher(ids, use_cache=False).logits[:, :-1].flatten(0, 1)
        logits = self.student(ids, use_cache=False).logits[:, :-1].flatten(0, 1)
        return formulas.kd(logits, targets, 2.0) + F.cross_entropy(logits, ids[:, 1:].flatten())


def _language(ours: bool, batch: int, length: int) -> tuple[nn.Module, Callable[..., Tensor]]:
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    made: Any = [GPT2LMHeadModel(GPT2Config(n_layer=layers)) for layers in (12, 6)]
    teacher, student = [each.to(DEVICE) for each in made]
    ids = torch.randint(50257, (batch, length), device=DEVICE)
    if not ours:
        return LanguageByHand(teacher, student), lambda module: module(ids)
    term = terms.CausalLM(2.0, ce_weight=1.0)
    distiller = Distiller(teacher, student, example_inputs=ids[:1, :8], terms={"lm": term})
    return distiller, lambda module: module(ids, labels=ids).loss


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def training_step(name: str, ours: bool, compiled: bool, batch: int, side: int) -> Step:
    """For `"causal-lm"`, `side` is the number of tokens."""
    if name == "causal-lm":
        module, loss = _language(ours, batch, side)
    else:
        images = torch.randn(batch, side, side, 3, device=DEVICE).movedim(3, 1)
        module, loss = build(name, ours, images, torch.randint(1000, (batch,), device=DEVICE))
    optimizer = torch.optim.SGD([x for x in module.parameters() if x.requires_grad], 1e-6, 0.9)
    called: Any = torch.compile(module, dynamic=False) if compiled else module

    def step() -> None:
        with autocast():
            value = loss(called)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
