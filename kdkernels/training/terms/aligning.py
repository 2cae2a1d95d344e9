"""Brings two models' layers to the shapes that a loss takes, and leaves their padding out."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ...core import arguments, slicing
from ...losses import plain_heads
from ...losses.heads import Pointwise, Resize, masked, pooled_alike, predict, resized
from .. import masks
from ..schedules import Setting
from ..taps.tap import Layers
from .base import Batch, ChannelDim, Masks, Term, stacked

Unit = Literal["sample", "position", "pair"]


class Sides(NamedTuple):
    """One layer of each model as (N, C, ...), and their masks."""

    student: Tensor
    teacher: Tensor
    own: Tensor | None
    theirs: Tensor | None

    def joint(self) -> Tensor | None:
        """Where both have a real position, at the teacher's size."""
        return masks.both(fitted(self.own, self.teacher), self.theirs)


def fitted(mask: Tensor | None, features: Tensor) -> Tensor | None:
    if mask is None or mask.shape[2:] == features.shape[2:]:
        return mask
    return masks.fitted(mask, (len(features), *features.shape[2:]), pool=True).unsqueeze(1)


def count(mask: Tensor | None, shape: Sequence[int], unit: Unit) -> Tensor | int:
    """The real samples, elements or pairs of positions in features of this shape."""
    if mask is None:
        each = {"sample": 1, "position": math.prod(shape[1:]), "pair": math.prod(shape[2:]) ** 2}
        return shape[0] * each[unit]
    if unit == "position":
        total = mask.sum(dtype=torch.float32 if mask.is_floating_point() else None)
        return total * (math.prod(shape) // max(mask.numel(), 1))
    real = mask.reshape(len(mask), -1).sum(1)
    return (real != 0).sum() if unit == "sample" else real.square().sum()


class FeatureTerm(Term):
    """A subclass defines `loss`, on layers that `align` has prepared."""

    applies_share = reads_only_taps = True
    same_channels = False
    unit: Unit = "sample"  # of the loss's mean
    takes_mask = False  # or else the loss sees zeros at padding, and its mean is corrected

    def __init__(
        self,
        layers: Layers,
        *,
        weight: Setting = 1.0,
        channel_dim: ChannelDim = None,
        resize: Resize | None = None,
    ) -> None:
        super().__init__(layers, weight=weight, channel_dim=channel_dim)
        if not self.pairs:
            raise ValueError(f"{type(self).__name__} needs the name of at least one layer")
        if resize not in (None, "interpolate", "pool"):
            raise ValueError(f"unknown resize {resize!r}: choose 'interpolate' or 'pool'")
        self.resize = resize
        self.adapters = nn.ModuleDict()

    def build(self, batch: Batch) -> None:
        self.adapters.clear()
        for k, (student, teacher, _, _) in enumerate(self.paired(batch)):
            if self.same_channels and student.shape[1] != teacher.shape[1]:
                self.adapters[str(k)] = Pointwise(student.shape[1], teacher.shape[1])

    @staticmethod
    def loss(layers: Sequence[Sides], setting: Any, **options: Any) -> Tensor:
        raise NotImplementedError

    def setting(self) -> Tensor | float:
        """The loss's one number, if it has any."""
        return 0.0

    def forward(self, batch: Batch) -> Tensor:
        layers, sliced, whole = self.paired(batch), {}, []
        for k, layer in enumerate(layers):
            if (value := self._in_slices(k, layer)) is not None:
                sliced[k] = value
            else:
                whole.append(self._whole(k, layer))

        def together(per_layer: bool) -> Tensor:
            return self.loss(whole, self.setting(), per_layer=per_layer)

        loss = functools.partial(slicing.merged, sliced, len(layers), together)
        return self.mean(batch, loss, self.counted(layers), [each.teacher for each in layers])

    def paired(self, batch: Batch) -> list[Sides]:
        """The tapped layers, pooled if that was asked, and otherwise not copied."""
        layers = [
            Sides(*each)
            for each in zip(*self.features(batch), *self.feature_masks(batch), strict=True)
        ]
        for k, (s, t, own, theirs) in enumerate(layers):
            if self.same_positions and s.shape[2:] != t.shape[2:]:
                self._check_resizing(k, s, t)
                if self.resize == "pool":
                    s, t = pooled_alike(masked(s, own), masked(t, theirs))
                    layers[k] = Sides(s, t, fitted(own, s), fitted(theirs, t))
        return layers

    def _check_resizing(self, k: int, student: Tensor, teacher: Tensor) -> None:
        s, t = self.tapped[k]
        lines = student.ndim == teacher.ndim and (self.resize or (s.is_line and t.is_line))
        if 3 in (student.ndim, teacher.ndim) and not lines:
            raise ValueError(
                f"the student's {s.source.key!r} has the positions {tuple(student.shape[2:])}, and "
                f"the teacher's {t.source.key!r} {tuple(teacher.shape[2:])}. If tokens are "
                "patches, give their Tap prefix_tokens= and grid=. If they are evenly spaced in "
                "time, give the term resize='interpolate'. Gram terms need no common positions."
            )

    @classmethod
    def align(cls, layer: Sides, adapt: Callable[..., Tensor] | None) -> Sides:
        """`adapt(student, size, masks)` maps the channels, and leaves 0 at padding."""
        student, teacher, own, theirs = layer
        size = teacher.shape[2:] if cls.same_positions else None
        student = (
            adapt(student, size, (own, None)) if adapt is not None else resized(student, size, own)
        )
        if cls.same_positions:
            own = theirs = layer.joint()
        if not cls.takes_mask:
            student = masked(student, own) if adapt is None or cls.same_positions else student
            teacher = masked(teacher, theirs)
        return Sides(student, teacher, own, theirs)

    def aligned(self, batch: Batch) -> list[Sides]:
        return [self._whole(k, layer) for k, layer in enumerate(self.paired(batch))]

    def _whole(self, k: int, layer: Sides) -> Sides:
        adapted = str(k) in self.adapters
        return self.align(
            layer, functools.partial(predict, self.adapters[str(k)]) if adapted else None
        )

    def _in_slices(self, k: int, layer: Sides) -> Tensor | None:
        """A large layer's loss, with its adapter's output never whole."""
        student, teacher, name = layer.student, layer.teacher, type(self).__name__
        if (
            str(k) not in self.adapters
            or _SLICED.get(name) is not type(self)
            or len(student) != len(teacher)
        ):
            return None
        head = plain_heads.plain(self.adapters[str(k)], student, teacher)
        if not head or head.rows >= len(student) or not slicing.can_slice([*layer, *head.weights]):
            return None
        setting = self.setting()
        setting = setting if isinstance(setting, Tensor) else arguments.scalar(setting, student)
        total = slicing.total(name, (), layer, (setting, *head.weights), head.rows)
        divisor = count(layer.joint() if self.takes_mask else None, teacher.shape, self.unit)
        return total / stacked([divisor], total)[0].clamp(min=1)

    def counted(self, layers: Sequence[Sides]) -> Masks:
        """The masks that the means are over."""
        if self.same_positions:
            return [each.joint() for each in layers]
        return [each.own if each.theirs is None else each.theirs for each in layers]

    def mean(
        self, batch: Batch, loss: Callable[..., Tensor], found: Masks, teachers: list[Tensor]
    ) -> Tensor:
        """The sum over layers of `loss`, each a mean over what is real on all ranks."""
        unmasked = all([mask is None for mask in found])
        if batch.share is None and (unmasked or (self.takes_mask and not batch.across_ranks)):
            return loss(per_layer=False)
        losses, both = loss(per_layer=True), list(zip(found, teachers, strict=True))
        counts = stacked([count(mask, x.shape, self.unit) for mask, x in both], losses)
        if not self.takes_mask:
            wholes = stacked([count(None, x.shape, self.unit) for x in teachers], losses)
            losses = losses * wholes / counts.clamp(min=1)
        return (losses * batch.shares(counts)).sum()

    def divisors(self, batch: Batch) -> list[Tensor | int]:
        found = []
        for s, t in self.tapped:
            own, theirs = s.given_mask(batch.student_given), t.given_mask(batch.teacher_given)
            alike = own is None or theirs is None or own.shape == theirs.shape
            mask = masks.both(own, theirs) if alike else theirs
            found.append(batch.samples() if mask is None else count(mask, mask.shape, self.unit))
        return found


_SLICED: dict[str, type[FeatureTerm]] = {}


def sliced(kind: type[FeatureTerm]) -> Any:
    """Let this term, and no subclass of it, run its adapters in slices."""

    def recipe(numbers: object, *tensors: Any) -> Tensor:
        layer, (setting, *weights) = Sides(*tensors[:4]), tensors[4:]
        layers = [kind.align(layer, functools.partial(plain_heads.apply, "pointwise", weights))]
        if kind.takes_mask:
            return kind.loss(layers, setting, reduction="sum")
        return kind.loss(layers, setting, per_layer=False) * len(layer.teacher)

    _SLICED[kind.__name__] = kind
    slicing.register(kind.__name__, recipe)
    return kind
