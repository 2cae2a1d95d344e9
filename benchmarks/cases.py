"""What is measured: each loss on each group of shapes, and the contenders for it."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import kdkernels
from kdkernels import functional
from kdkernels.compat import repdistiller
from tools import peer_formulas as formulas

Shape = tuple[int, ...]
Layers = list[tuple[Tensor, ...]]
Loss = Callable[[Layers], Tensor]

RESNET50: list[Shape] = [
    (256, 256, 56, 56),
    (256, 512, 28, 28),
    (256, 1024, 14, 14),
    (256, 2048, 7, 7),
]
FEATURES: dict[str, list[Shape]] = {
    "cifar": [(64, 64, 32, 32), (64, 128, 16, 16), (64, 256, 8, 8)],
    "wrn": [(64, 32, 32, 32), (64, 64, 16, 16), (64, 128, 8, 8)],
    "resnet50": RESNET50,
    **{f"stage{k + 1}": [shape] for k, shape in enumerate(RESNET50)},
    "resnet34": [(256, 64, 56, 56), (256, 128, 28, 28), (256, 256, 14, 14), (256, 512, 7, 7)],
    "bert": [(32, 768, 128)] * 6,
    # No setting was chosen with these in view.
    "1x24x13x17": [(1, 24, 13, 17)],
    "7x96x13x17": [(7, 96, 13, 17)],
    "100x320x13x17": [(100, 320, 13, 17)],
    "7x1280x7x7": [(7, 1280, 7, 7)],
    "cifar-x10": [(640, 64, 32, 32)],
}
LOGITS: dict[str, list[Shape]] = {
    "64x100": [(64, 100)],
    "256x1000": [(256, 1000)],
    "4096x30522": [(4096, 30522)],
    "1024x262144": [(1024, 262144)],
    "segmentation": [(8, 19, 256, 256)],
    "7x1001": [(7, 1001)],
}
HEADLINE = [
    "vid-element resnet50",
    "vid-channel resnet50",
    "gram stage1",
    "gram stage4",
    "gram-attention resnet50",
    "kd 256x1000",
    "attention resnet50",
]
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "vid-element": formulas.vid,
    "vid-channel": formulas.vid,
    "gaussian-nll": formulas.gaussian_nll,
    "gram": formulas.gram,
    "gram-attention": formulas.gram_attention,
    "kd": formulas.kd,
    "attention": formulas.attention,
    "nst": formulas.nst,
    "similarity": formulas.similarity,
    "fsp": formulas.fsp,
}
LOSSES = list(_FORMULAS)


def _on_columns(loss: Callable[..., Any]) -> Loss:
    return lambda layers: loss(*zip(*layers, strict=True))


def _on_each(loss: Callable[..., Tensor]) -> Loss:
    def total(layers: Layers) -> Tensor:
        losses = [loss(*layer) for layer in layers]
        return sum(losses[1:], losses[0])

    return total


def _summed(loss: Callable[..., list[Tensor]]) -> Callable[..., Any]:
    return lambda *columns: functools.reduce(torch.add, loss(*columns))


def _paired(loss: Callable[..., Tensor]) -> Loss:
    return _on_each(lambda a, b, c, d: loss([a, b], [c, d]))


OURS: dict[str, dict[str, Loss]] = {
    "functional": {
        "vid-element": _on_columns(functional.vid_loss),
        "vid-channel": _on_columns(functional.vid_loss),
        "gaussian-nll": _on_columns(functional.gaussian_nll_loss),
        "gram": _on_columns(functional.gram_loss),
        "gram-attention": _on_columns(functional.gram_attention_loss),
        "kd": _on_each(functools.partial(functional.kd_loss, dim=1)),
        "attention": _on_columns(functional.attention_transfer_loss),
        "nst": _on_columns(functional.nst_loss),
        "similarity": _on_columns(functional.similarity_loss),
        "fsp": _paired(functional.fsp_loss),
    },
    "module": {
        "gaussian-nll": _on_columns(kdkernels.GaussianNLLLoss()),
        "gram": _on_columns(kdkernels.GramLoss()),
        "gram-attention": _on_columns(kdkernels.GramAttentionLoss()),
        "kd": _on_each(kdkernels.KDLoss(dim=1)),
        "attention": _on_columns(kdkernels.AttentionTransferLoss()),
        "nst": _on_columns(kdkernels.NSTLoss()),
        "similarity": _on_columns(kdkernels.SimilarityLoss()),
        "fsp": _paired(kdkernels.FSPLoss()),
    },
    "compat": {
        "kd": _on_each(repdistiller.DistillKL(4)),
        "attention": _on_columns(_summed(repdistiller.Attention())),
        "nst": _on_columns(_summed(repdistiller.NSTLoss())),
        "similarity": _on_columns(_summed(repdistiller.Similarity())),
        "fsp": _paired(_summed(repdistiller.FSP([], []))),
    },
}


@dataclass(frozen=True)
class Case:
    loss: str
    shapes: str
    dtype: torch.dtype = torch.bfloat16
    channels_last: bool = False
    most_elements: float = math.inf  # the batch shrinks until a layer is this small

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.loss} {self.shapes} {dtype}{' channels_last' * self.channels_last}"

    def sizes(self) -> list[Shape]:
        shapes = (LOGITS if self.loss == "kd" else FEATURES)[self.shapes]
        each = max(math.prod(shape[1:]) for shape in shapes)
        batch = int(min(shapes[0][0], max(self.most_elements / each, 2)))
        return [(batch, *shape[1:]) for shape in shapes]

    def map_bytes(self) -> int:
        return sum(map(math.prod, self.sizes())) * self.dtype.itemsize

    def floor_maps(self) -> int:
        """The fewest feature maps that forward plus backward can move."""
        fixed = {"vid-element": 5, "gaussian-nll": 5, "vid-channel": 3, "kd": 3, "fsp": 8}
        return fixed.get(self.loss, 4)

    def inputs(self, device: str) -> Layers:
        return [self._layer(shape, device) for shape in self.sizes()]

    def _layer(self, shape: Shape, device: str) -> tuple[Tensor, ...]:
        def signed() -> Tensor:
            tokens = self.channels_last or self.shapes == "bert"
            stored = (shape[0], *shape[2:], shape[1]) if tokens else shape
            x = torch.randn(stored, dtype=self.dtype, device=device)
            return x.movedim(-1, 1) if tokens else x

        if self.loss == "kd":
            return signed().mul_(3).requires_grad_(), signed().mul_(3)
        student, teacher = signed().relu_().requires_grad_(), signed().relu_()
        if self.loss == "vid-element":
            return student, signed().requires_grad_(), teacher
        if self.loss == "vid-channel":
            channels = (shape[1],) + (1,) * (len(shape) - 2)
            return (
                student,
                torch.randn(channels, dtype=self.dtype, device=device).requires_grad_(),
                teacher,
            )
        if self.loss == "gaussian-nll":
            return student, teacher, signed().abs_().add_(0.1).requires_grad_()
        if self.loss == "fsp":
            return student, signed().relu_().requires_grad_(), teacher, signed().relu_()
        return student, teacher

    def contenders(self, device: str) -> dict[str, Loss]:
        """Ours by interface, then the alternatives, none of them compiled yet."""
        found = {
            f"ours {name}": losses[self.loss]
            for name, losses in OURS.items()
            if self.loss in losses
        }
        # These peers broadcast a product of N x C x C x P, and hold about three at once.
        broadcast = max(math.prod(shape) * shape[1] for shape in self.sizes()) * self.dtype.itemsize
        if self.loss not in ("nst", "fsp") or broadcast <= {"cpu": 2**30, "cuda": 2**34}.get(
            device, math.inf
        ):
            found["eager"] = _on_each(_FORMULAS[self.loss])
        if self.loss in ("gram", "nst"):
            found["bmm"] = _on_each(getattr(formulas, f"{self.loss}_by_products"))
        if self.loss == "kd" and device == "cuda" and len(self.sizes()[0]) == 2:
            found |= _liger()
        return found


def _liger() -> dict[str, Loss]:
    if importlib.util.find_spec("liger_kernel") is None:
        return {}
    from liger_kernel.transformers import LigerJSD, LigerKLDIVLoss

    # Both take log-probabilities. At beta 0 the JSD is KL(teacher, student).
    losses = {
        "liger kl": LigerKLDIVLoss(reduction="batchmean", log_target=True),
        "liger jsd": LigerJSD(beta=0.0),
    }

    def scaled(loss: Callable[..., Tensor]) -> Loss:
        return _on_each(lambda s, t: 16 * loss((s / 4).log_softmax(1), (t / 4).log_softmax(1)))

    return {name: scaled(loss) for name, loss in losses.items()}


def suite(name: str, dtype: torch.dtype, most_elements: float) -> Iterator[Case]:
    """`"main"` has the usual shapes, and `"wide"` all, in both layouts and in float32 too."""
    if name in ("headline", "rest"):  # the two parts of the main suite
        cases = suite("main", dtype, most_elements)
        yield from (
            x for x in cases if (f"{x.loss} {x.shapes}" in HEADLINE) == (name == "headline")
        )
        return
    main = {"vid-element": ["cifar", "resnet50"], "vid-channel": ["cifar", "resnet50"]}
    main |= {
        "gram": ["cifar", "stage1", "stage2", "stage3", "stage4"],
        "gram-attention": ["cifar", "resnet50"],
    }
    main |= {"kd": ["256x1000", "4096x30522"], "attention": ["cifar", "resnet50"]}
    for loss in LOSSES:
        every = list(LOGITS if loss == "kd" else FEATURES)
        tiny = ["7x1001" if loss == "kd" else "1x24x13x17"]
        for shapes in {"main": main.get(loss, ["wrn"]), "wide": every, "tiny": tiny}[name]:
            case = Case(loss, shapes, dtype, most_elements=most_elements)
            yield case
            if name == "wide" and len(case.sizes()[0]) == 4 and not shapes.startswith("stage"):
                yield replace(case, channels_last=True)
            if name == "wide" and dtype != torch.float32:
                yield replace(case, dtype=torch.float32)


@functools.cache
def _loss_weight(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(shape, 0.5, dtype=dtype, device=device)


def step(loss: Loss, layers: Layers) -> tuple[Tensor, ...]:
    """Forward and backward, with an upstream gradient other than 1."""
    value, inputs = loss(layers), [x for layer in layers for x in layer if x.requires_grad]
    return torch.autograd.grad(value, inputs, _loss_weight(value.shape, value.dtype, value.device))
