"""What is measured: each loss on each group of shapes, and the contenders for it."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
    "1x24x13x17": [(1, 24, 13, 17)],
    "7x96x13x17": [(7, 96, 13, 17)],
    "3x56x15x14": [(3, 56, 15, 14)],
    "40x184x17x19": [(40, 184, 17, 19)],
    "three-odd": [(6, 24, 38, 38), (6, 40, 19, 19), (6, 112, 10, 10)],
    "7x1280x7x7": [(7, 1280, 7, 7)],
    "cifar-x10": [(640, 64, 32, 32)],
}
LOGITS: dict[str, list[Shape]] = {
    "32x10": [(32, 10)],
    "128x10": [(128, 10)],
    "64x100": [(64, 100)],
    "256x1000": [(256, 1000)],
    "4096x30522": [(4096, 30522)],
    "1024x262144": [(1024, 262144)],
    "segmentation": [(8, 19, 256, 256)],
    "7x1001": [(7, 1001)],
    "40x555": [(40, 555)],
    "150x9001": [(150, 9001)],
    "2x33x60x52": [(2, 33, 60, 52)],
}
TINY = "1x24x13x17", "32x10", "128x10", "64x100", "7x1001"
# No setting was chosen with these in view. Replace any that one is tuned on.
UNTUNED = "3x56x15x14", "40x184x17x19", "three-odd", "40x555", "150x9001", "2x33x60x52"
HEADLINE = {
    "vid-element resnet50": "VID, a variance per element",
    "vid-channel resnet50": "VID, a variance per channel",
    "gram stage1": "Gram, 256 x 56 x 56",
    "gram stage4": "Gram, 2048 x 7 x 7",
    "gram-attention resnet50": "Gram attention",
    "kd 256x1000": "logit KD, 1,000 classes",
    "attention resnet50": "attention transfer",
}


def _on_columns(loss: Callable[..., Any]) -> Loss:
    """A single layer is passed as bare tensors, as a user would."""
    return lambda layers: loss(*zip(*layers, strict=True)) if layers[1:] else loss(*layers[0])


def _on_each(loss: Callable[..., Tensor]) -> Loss:
    def total(layers: Layers) -> Tensor:
        losses = [loss(*layer) for layer in layers]
        return sum(losses[1:], losses[0])

    return total


def _summed(loss: Callable[..., list[Tensor]]) -> Callable[..., Any]:
    """For a drop-in that takes lists and returns one."""

    def total(student: Any, teacher: Any) -> Tensor:
        lists = ([student], [teacher]) if isinstance(student, Tensor) else (student, teacher)
        return functools.reduce(torch.add, loss(*lists))

    return total


def _paired(loss: Callable[..., Tensor]) -> Loss:
    return _on_each(lambda a, b, c, d: loss([a, b], [c, d]))


Draw = Callable[..., Tensor]  # normal values of the layer's shape and layout, or of a given shape


def _features(draw: Draw) -> tuple[Tensor, ...]:
    return draw().relu_().requires_grad_(), draw().relu_()


def _logits(draw: Draw) -> tuple[Tensor, ...]:
    return draw().mul_(3).requires_grad_(), draw().mul_(3)


def _raw_variance_per_element(draw: Draw) -> tuple[Tensor, ...]:
    student, teacher = _features(draw)
    return student, draw().requires_grad_(), teacher


def _raw_variance_per_channel(draw: Draw) -> tuple[Tensor, ...]:
    student, teacher = _features(draw)
    return student, draw(student.shape[1], *(1,) * (student.ndim - 2)).requires_grad_(), teacher


def _with_variance(draw: Draw) -> tuple[Tensor, ...]:
    return *_features(draw), draw().abs_().add_(0.1).requires_grad_()


def _with_labels(draw: Draw) -> tuple[Tensor, ...]:
    student, teacher = _logits(draw)
    return student, teacher, teacher.argmax(1)


def _with_mask(draw: Draw) -> tuple[Tensor, ...]:
    student, *rest = _raw_variance_per_channel(draw)
    return student, *rest, draw(student.shape[0], 1, *student.shape[2:]) > -0.5


def _neighbours(draw: Draw) -> tuple[Tensor, ...]:
    (student, teacher), (next_student, next_teacher) = _features(draw), _features(draw)
    return student, next_student, teacher, next_teacher


class Subject(NamedTuple):
    """All that the benchmarks know about one loss."""

    function: Callable[..., Tensor]
    formula: Callable[..., Tensor]  # the peers', for one layer
    module: Callable[..., Tensor] | None = None
    compat: Callable[..., Tensor] | None = None
    by_products: Callable[..., Tensor] | None = None  # a rival that is written with bmm
    over_layers: Callable[[Callable[..., Tensor]], Loss] = _on_columns
    layer: Callable[[Draw], tuple[Tensor, ...]] = _features
    shapes: dict[str, list[Shape]] = FEATURES
    main: tuple[str, ...] = ("wrn",)  # its shapes in the main suite
    floor_maps: int = 4  # the fewest that forward plus backward can move
    # The elements of the formula's largest temporary, if that can pass the memory there is.
    temporary: Callable[[Shape], int] = lambda shape: 0
    counted_batch: int = 2  # the least at which its traffic for each sample is the full batch's


def _broadcast_product(shape: Shape) -> int:
    return math.prod(shape) * shape[1]


_BOTH = "cifar", "resnet50"
SUBJECTS = {
    "vid-element": Subject(
        functional.vid_loss, formulas.vid, layer=_raw_variance_per_element, main=_BOTH, floor_maps=5
    ),
    "vid-channel": Subject(
        functional.vid_loss,
        formulas.vid,
        layer=_raw_variance_per_channel,
        main=_BOTH,
        floor_maps=3,
        counted_batch=32,
    ),
    "gaussian-nll": Subject(
        functional.gaussian_nll_loss,
        formulas.gaussian_nll,
        kdkernels.GaussianNLLLoss(),
        layer=_with_variance,
        floor_maps=5,
    ),
    "gram": Subject(
        functional.gram_loss,
        formulas.gram,
        kdkernels.GramLoss(),
        by_products=formulas.gram_by_products,
        main=("cifar", "stage1", "stage2", "stage3", "stage4"),
    ),
    "gram-attention": Subject(
        functional.gram_attention_loss,
        formulas.gram_attention,
        kdkernels.GramAttentionLoss(),
        main=_BOTH,
    ),
    "kd": Subject(
        functools.partial(functional.kd_loss, dim=1),
        formulas.kd,
        kdkernels.KDLoss(dim=1),
        repdistiller.DistillKL(4),
        over_layers=_on_each,
        layer=_logits,
        shapes=LOGITS,
        main=("256x1000", "4096x30522"),
        floor_maps=3,
        counted_batch=16,
    ),
    "attention": Subject(
        functional.attention_transfer_loss,
        formulas.attention,
        kdkernels.AttentionTransferLoss(),
        _summed(repdistiller.Attention()),
        main=_BOTH,
    ),
    "nst": Subject(
        functional.nst_loss,
        formulas.nst,
        kdkernels.NSTLoss(),
        _summed(repdistiller.NSTLoss()),
        by_products=formulas.nst_by_products,
        temporary=_broadcast_product,
    ),
    "patch-gram": Subject(
        functional.patch_gram_loss,
        formulas.patch_gram,
        kdkernels.PatchGramLoss(),
        main=("stage3",),
        temporary=lambda shape: shape[0] * math.prod(shape[2:]) ** 2,
    ),
    "similarity": Subject(
        functional.similarity_loss,
        formulas.similarity,
        kdkernels.SimilarityLoss(),
        _summed(repdistiller.Similarity()),
        counted_batch=64,
    ),
    "fsp": Subject(
        functional.fsp_loss,
        formulas.fsp,
        kdkernels.FSPLoss(),
        _summed(repdistiller.FSP([], [])),
        by_products=formulas.fsp_by_products,
        over_layers=_paired,
        layer=_neighbours,
        floor_maps=8,
        temporary=_broadcast_product,
    ),
    # Options that take another way through the code. They are in no main suite.
    "vid-masked": Subject(
        lambda mean, raw_var, target, mask: functional.vid_loss(mean, raw_var, target, weight=mask),
        formulas.masked_vid,
        layer=_with_mask,
        main=(),
        floor_maps=3,
    ),
    "kd-labels": Subject(
        lambda student, teacher, labels: functional.kd_loss(student, teacher, dim=1, labels=labels),
        formulas.kd_with_labels,
        over_layers=_on_each,
        layer=_with_labels,
        shapes=LOGITS,
        main=(),
        floor_maps=3,
    ),
    "attention-paper": Subject(
        functools.partial(functional.attention_transfer_loss, variant="paper"),
        formulas.paper_attention,
        main=(),
    ),
}


def ours(loss: str) -> Loss:
    return SUBJECTS[loss].over_layers(SUBJECTS[loss].function)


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

    @property
    def subject(self) -> Subject:
        return SUBJECTS[self.loss]

    def sizes(self) -> list[Shape]:
        shapes = self.subject.shapes[self.shapes]
        each = max(math.prod(shape[1:]) for shape in shapes)
        batch = int(min(shapes[0][0], max(self.most_elements / each, 2)))
        return [(batch, *shape[1:]) for shape in shapes]

    def map_bytes(self) -> int:
        return sum(map(math.prod, self.sizes())) * self.dtype.itemsize

    def inputs(self, device: str) -> Layers:
        def draw(shape: Shape, *own: int) -> Tensor:
            tokens = not own and (self.channels_last or self.shapes == "bert")
            stored = (shape[0], *shape[2:], shape[1]) if tokens else own or shape
            x = torch.randn(stored, dtype=self.dtype, device=device)
            return x.movedim(-1, 1) if tokens else x

        return [self.subject.layer(functools.partial(draw, shape)) for shape in self.sizes()]

    def contenders(self, device: str) -> dict[str, Loss]:
        """Ours by interface, then the alternatives, none of them compiled yet."""
        subject = self.subject
        own = {"functional": subject.function, "module": subject.module, "compat": subject.compat}
        found = {f"ours {name}": subject.over_layers(each) for name, each in own.items() if each}
        # Eager holds about three of its largest temporary at once.
        temporary = max(map(subject.temporary, self.sizes())) * self.dtype.itemsize
        if temporary <= {"cpu": 2**30, "cuda": 2**34}.get(device, math.inf):
            found["eager"] = _on_each(subject.formula)
        if subject.by_products:
            found["bmm"] = _on_each(subject.by_products)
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
    for loss, subject in SUBJECTS.items():
        chosen = {"main": subject.main, "tiny": TINY, "untuned": UNTUNED}
        for shapes in [x for x in chosen.get(name, subject.shapes) if x in subject.shapes]:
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
