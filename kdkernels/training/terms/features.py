"""Terms on tapped layers."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import functional
from ...losses.heads import pooled_alike
from .. import distributed, masks
from ..schedules import Setting, current
from ..taps.tap import Layers
from .aligning import FeatureTerm, Sides, count, fitted, sliced
from .base import Batch, Term, stacked


def _columns(layers: Sequence[Sides]) -> tuple[list[Tensor], list[Tensor]]:
    return [each.student for each in layers], [each.teacher for each in layers]


def _over_real_positions(features: Tensor, mask: Tensor | None) -> Tensor:
    """Scale each sample, so that a mean of products over its positions is over the real ones."""
    if mask is None or mask.ndim < 3:
        return features
    real = mask.sum(list(range(2, mask.ndim)), keepdim=True).clamp(min=1)
    wide = torch.promote_types(features.dtype, torch.float32)
    return (features * (mask[0].numel() / real.to(wide)).sqrt()).to(features.dtype)


def _joined(losses: list[Tensor], per_layer: bool) -> Tensor:
    return torch.stack(losses) if per_layer else sum(losses[1:], losses[0])


@sliced
class Gram(FeatureTerm):
    same_channels = True

    @staticmethod
    def loss(layers: Sequence[Sides], setting: Any, **options: Any) -> Tensor:
        students = [_over_real_positions(each.student, each.own) for each in layers]
        teachers = [_over_real_positions(each.teacher, each.theirs) for each in layers]
        return functional.gram_loss(students, teachers, **options)


@sliced
class GramAttention(FeatureTerm):
    same_channels = True

    @staticmethod
    def loss(layers: Sequence[Sides], setting: Any, **options: Any) -> Tensor:
        return functional.gram_attention_loss(*_columns(layers), **options)


@sliced
class GaussianNLL(FeatureTerm):
    """A regression onto the teacher's features at variance 1: half their mean squared error."""

    same_channels = same_positions = takes_mask = True
    unit = "position"

    @staticmethod
    def loss(layers: Sequence[Sides], setting: Any, **options: Any) -> Tensor:
        weights = [each.own for each in layers]
        return functional.gaussian_nll_loss(*_columns(layers), 1.0, weight=weights, **options)


class AttentionTransfer(FeatureTerm):
    same_positions = True
    unit = "position"

    def __init__(self, layers: Layers, p: float = 2, **options: Any) -> None:
        super().__init__(layers, **options)
        self.p = p

    def setting(self) -> float:
        return self.p

    @staticmethod
    def loss(layers: Sequence[Sides], setting: Any, **options: Any) -> Tensor:
        return functional.attention_transfer_loss(*_columns(layers), setting, **options)


class NST(FeatureTerm):
    same_positions = True

    @staticmethod
    def loss(layers: Sequence[Sides], setting: Any, **options: Any) -> Tensor:
        return functional.nst_loss(*_columns(layers), **options)


class PatchGram(FeatureTerm):
    same_positions = takes_mask = True
    unit = "pair"

    @staticmethod
    def loss(layers: Sequence[Sides], setting: Any, **options: Any) -> Tensor:
        weights = [each.own for each in layers]
        return functional.patch_gram_loss(*_columns(layers), weight=weights, **options)


@sliced
class ChannelWise(FeatureTerm):
    """`kd_loss` with each channel's positions as its classes (Shu et al., 2021)."""

    same_channels = same_positions = True

    def __init__(self, layers: Layers, temperature: Setting = 4.0, **options: Any) -> None:
        super().__init__(layers, **options)
        self.temperature = temperature

    def setting(self) -> Tensor | float:
        return current(self.temperature)

    @staticmethod
    def loss(layers: Sequence[Sides], setting: Any, **options: Any) -> Tensor:
        losses = []
        for s, t, mask, _ in layers:
            if math.prod(t.shape[2:]) < 2:
                raise ValueError(f"ChannelWise needs several positions, not {tuple(t.shape[2:])}")
            s, t = [masks.absent(x, mask).flatten(2) for x in (s, t)]
            losses.append(functional.kd_loss(s, t, setting, dim=2))
        return _joined(losses, **options)


class Similarity(FeatureTerm):
    """Compares every pair of samples, across the ranks too."""

    applies_share = False
    divisors = Term.divisors

    def forward(self, batch: Batch) -> Tensor:
        layers = self.aligned(batch)
        (students, teachers), found = _columns(layers), self.counted(layers)
        samples, masked = len(teachers[0]), any([mask is not None for mask in found])
        if batch.across_ranks:
            students, teachers = (
                list(map(distributed.whole_batch, x)) for x in (students, teachers)
            )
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
        layers, losses = self.aligned(batch), []
        if len(layers) < 2:
            raise ValueError("FSP compares neighbouring layers: name two or more")
        for first, second in itertools.pairwise(layers):
            students = pooled_alike(first.student, second.student)
            teachers = pooled_alike(first.teacher, second.teacher)
            own = [_over_real_positions(x, fitted(first.own, x)) for x in students]
            theirs = [_over_real_positions(x, fitted(first.theirs, x)) for x in teachers]
            losses.append(functional.fsp_loss(own, theirs))
        loss = functools.partial(_joined, losses)
        return self.mean(batch, loss, self.counted(layers[:-1]), _columns(layers[:-1])[1])

    def divisors(self, batch: Batch) -> list[Tensor | int]:
        return super().divisors(batch)[:-1]
