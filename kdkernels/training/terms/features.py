"""Terms on tapped layers, with the adapters and resizing that their losses need."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ... import functional
from ...losses.fsp import fsp_loss
from ...losses.heads import Pointwise, Resize, cast_for, pooled_alike, resized
from .. import distributed, masks
from ..schedules import Setting, current
from ..taps.tap import Layers
from .base import Batch, ChannelDim, Masks, Term, stacked

Unit = Literal["sample", "position", "pair"]


def count(mask: Tensor | None, shape: Sequence[int], unit: Unit) -> Tensor | int:
    """The real samples, elements or pairs of positions in features of this shape."""
    if mask is None:
        each = {"sample": 1, "position": math.prod(shape[1:]), "pair": math.prod(shape[2:]) ** 2}
        return shape[0] * each[unit]
    if unit == "position":
        return mask.sum(dtype=torch.float32 if mask.is_floating_point() else None) * (
            math.prod(shape) // max(mask.numel(), 1)
        )
    real = mask.reshape(len(mask), -1).sum(1)
    return (real != 0).sum() if unit == "sample" else real.square().sum()


class FeatureTerm(Term):
    """Brings the layers to the shapes that a subclass's loss takes, and leaves padding out."""

    applies_share = True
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
        for k, (student, teacher) in enumerate(zip(*self.unpadded(batch)[:2], strict=True)):
            if self.same_channels and student.shape[1] != teacher.shape[1]:
                self.adapters[str(k)] = Pointwise(student.shape[1], teacher.shape[1])

    def unpadded(self, batch: Batch) -> tuple[list[Tensor], list[Tensor], Masks, Masks]:
        """Both models' features and masks, pooled if that was asked. The student's padding is 0."""
        (students, teachers), (own, theirs) = self.features(batch), self.feature_masks(batch)
        for k, (s, t) in enumerate(zip(students, teachers, strict=True)):
            students[k] = masks.zeroed(s, own[k])
            if self.same_positions and s.shape[2:] != t.shape[2:]:
                self._check_resizing(k, s, t)
                if self.resize == "pool":
                    students[k], teachers[k] = pooled_alike(students[k], masks.zeroed(t, theirs[k]))
                    own[k], theirs[k] = (
                        _fitted(own[k], students[k]),
                        _fitted(theirs[k], teachers[k]),
                    )
        return students, teachers, own, theirs

    def _check_resizing(self, k: int, student: Tensor, teacher: Tensor) -> None:
        s, t = self.tapped[k]
        tokens = 3 in (student.ndim, teacher.ndim)
        if tokens and (
            student.ndim != teacher.ndim or not (self.resize or (s.is_line and t.is_line))
        ):
            raise ValueError(
                f"the student's {s.source.key!r} has the positions {tuple(student.shape[2:])}, and "
                f"the teacher's {t.source.key!r} {tuple(teacher.shape[2:])}. If tokens are "
                "patches, give their Tap prefix_tokens= and grid=. If they are evenly spaced in "
                "time, give the term resize='interpolate'. Gram terms need no common positions."
            )

    def joint_masks(self, batch: Batch, teachers: list[Tensor]) -> Masks:
        """Where both models have a real position, at the size of `teachers`."""
        both = zip(*self.feature_masks(batch), teachers, strict=True)
        return [masks.both(_fitted(own, x), _fitted(theirs, x)) for own, theirs, x in both]

    def aligned(self, batch: Batch) -> tuple[list[Tensor], list[Tensor], Masks, Masks]:
        students, teachers, own, theirs = self.unpadded(batch)
        for k, student in enumerate(students):
            if str(k) in self.adapters:
                student = self.adapters[str(k)](cast_for(student, self.adapters[str(k)]))
            if self.same_positions:
                student = resized(student, teachers[k].shape[2:], own[k])
                own[k] = theirs[k] = masks.both(_fitted(own[k], student), theirs[k])
                student = student if self.takes_mask else masks.zeroed(student, own[k])
            students[k] = student
            teachers[k] = teachers[k] if self.takes_mask else masks.zeroed(teachers[k], theirs[k])
        return students, teachers, own, theirs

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


def _fitted(mask: Tensor | None, features: Tensor) -> Tensor | None:
    if mask is None or mask.shape[2:] == features.shape[2:]:
        return mask
    return masks.fitted(mask, (len(features), *features.shape[2:]), pool=True).unsqueeze(1)


def _either(own: Masks, theirs: Masks) -> Masks:
    return [first if second is None else second for first, second in zip(own, theirs, strict=True)]


def _over_real_positions(features: Tensor, mask: Tensor | None) -> Tensor:
    """Scale each sample, so that a mean of products over its positions is over the real ones."""
    if mask is None or mask.ndim < 3:
        return features
    real = mask.sum(list(range(2, mask.ndim)), keepdim=True).clamp(min=1)
    wide = torch.promote_types(features.dtype, torch.float32)
    return (features * (mask[0].numel() / real.to(wide)).sqrt()).to(features.dtype)


class Gram(FeatureTerm):
    same_channels = True

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, own, theirs = self.aligned(batch)
        students = [_over_real_positions(x, m) for x, m in zip(students, own, strict=True)]
        teachers = [_over_real_positions(x, m) for x, m in zip(teachers, theirs, strict=True)]
        loss = functools.partial(functional.gram_loss, students, teachers)
        return self.mean(batch, loss, _either(own, theirs), teachers)


class GramAttention(FeatureTerm):
    same_channels = True

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, own, theirs = self.aligned(batch)
        loss = functools.partial(functional.gram_attention_loss, students, teachers)
        return self.mean(batch, loss, _either(own, theirs), teachers)


class GaussianNLL(FeatureTerm):
    """A regression onto the teacher's features at variance 1: half their mean squared error."""

    same_channels = same_positions = takes_mask = True
    unit = "position"

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, found, _ = self.aligned(batch)
        loss = functools.partial(
            functional.gaussian_nll_loss, students, teachers, 1.0, weight=found
        )
        return self.mean(batch, loss, found, teachers)


class AttentionTransfer(FeatureTerm):
    same_positions = True
    unit = "position"

    def __init__(self, layers: Layers, p: float = 2, **options: Any) -> None:
        super().__init__(layers, **options)
        self.p = p

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, found, _ = self.aligned(batch)
        loss = functools.partial(functional.attention_transfer_loss, students, teachers, self.p)
        return self.mean(batch, loss, found, teachers)


class NST(FeatureTerm):
    same_positions = True

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, found, _ = self.aligned(batch)
        loss = functools.partial(functional.nst_loss, students, teachers)
        return self.mean(batch, loss, found, teachers)


class PatchGram(FeatureTerm):
    same_positions = takes_mask = True
    unit = "pair"

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, found, _ = self.aligned(batch)
        loss = functools.partial(functional.patch_gram_loss, students, teachers, weight=found)
        return self.mean(batch, loss, found, teachers)


class ChannelWise(FeatureTerm):
    """`kd_loss` with each channel's positions as its classes (Shu et al., 2021)."""

    same_channels = same_positions = True

    def __init__(self, layers: Layers, temperature: Setting = 4.0, **options: Any) -> None:
        super().__init__(layers, **options)
        self.temperature = temperature

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, found, _ = self.aligned(batch)
        losses, temperature = [], current(self.temperature)
        for s, t, mask in zip(students, teachers, found, strict=True):
            if math.prod(t.shape[2:]) < 2:
                raise ValueError(
                    f"ChannelWise needs several positions, not the shape {tuple(t.shape)}"
                )
            s, t = [masks.absent(x, mask).flatten(2) for x in (s, t)]
            losses.append(functional.kd_loss(s, t, temperature, dim=2))
        return self.mean(batch, functools.partial(_joined, losses), found, teachers)


def _joined(losses: list[Tensor], per_layer: bool) -> Tensor:
    return torch.stack(losses) if per_layer else sum(losses[1:], losses[0])


class Similarity(FeatureTerm):
    """Compares every pair of samples, across the ranks too."""

    applies_share = False
    divisors = Term.divisors

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, own, theirs = self.aligned(batch)
        samples, found = len(teachers[0]), _either(own, theirs)
        if batch.across_ranks:
            students, teachers = (
                list(map(distributed.whole_batch, x)) for x in (students, teachers)
            )
        masked = any([mask is not None for mask in found])
        loss = functional.similarity_loss(students, teachers, per_layer=masked)
        if masked:
            real = stacked([count(mask, (samples,), "sample") for mask in found], loss)
            real = distributed.mean_over_ranks(real) if batch.across_ranks else real
            loss = (loss * (samples / real.clamp(min=1e-6)) ** 2).sum()
        # Each rank holds one part of this loss's gradient, and their mean must give the sum.
        others = distributed.world_size() - 1 if batch.across_ranks else 0
        return loss + others * (loss - loss.detach()) if others else loss


class FSP(FeatureTerm):
    """Each layer is pooled to the positions of its neighbour in the list."""

    same_channels = True

    def forward(self, batch: Batch) -> Tensor:
        students, teachers, own, theirs = self.aligned(batch)
        if len(students) < 2:
            raise ValueError("FSP compares neighbouring layers: name two or more")

        def neighbours(features: list[Tensor], found: Masks, k: int) -> list[Tensor]:
            pair = pooled_alike(features[k], features[k + 1])
            return [_over_real_positions(x, _fitted(found[k], x)) for x in pair]

        steps = range(len(students) - 1)
        losses = [
            fsp_loss(neighbours(students, own, k), neighbours(teachers, theirs, k)) for k in steps
        ]
        loss = functools.partial(_joined, losses)
        return self.mean(batch, loss, _either(own, theirs)[:-1], teachers[:-1])

    def divisors(self, batch: Batch) -> list[Tensor | int]:
        return super().divisors(batch)[:-1]
