"""Terms on tapped layers, with the adapters and resizing that their losses need."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import functional
from ...losses.fsp import pooled_fsp_losses
from ...losses.heads import Pointwise, Resize, cast_for, pooled_alike, resized
from .. import distributed
from ..schedules import Setting
from .base import Batch, ChannelDim, Layers, Term, feature_mask, unpadded


class FeatureTerm(Term):
    """Brings the layers to the shapes that a subclass's loss takes. Padding is set to 0."""

    same_channels = False
    same_positions = False

    def __init__(
        self,
        layers: Layers,
        *,
        weight: Setting = 1.0,
        channel_dim: ChannelDim = None,
        resize: Resize = "interpolate",
    ) -> None:
        super().__init__(layers, weight=weight, channel_dim=channel_dim)
        if not self.pairs:
            raise ValueError(f"{type(self).__name__} needs the name of at least one layer")
        if resize not in ("interpolate", "pool"):
            raise ValueError(f"unknown resize {resize!r}: choose 'interpolate' or 'pool'")
        self.resize = resize
        self.adapters = nn.ModuleDict()

    def build(self, batch: Batch) -> None:
        for k, (student, teacher) in enumerate(zip(*self.features(batch), strict=True)):
            if self.same_channels and student.shape[1] != teacher.shape[1]:
                self.adapters[str(k)] = Pointwise(student.shape[1], teacher.shape[1])

    def aligned(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        students, teachers = self.features(batch)
        for k in range(len(students)):
            student, teacher = unpadded(batch, students[k]), unpadded(batch, teachers[k])
            if str(k) in self.adapters:
                student = self.adapters[str(k)](cast_for(student, self.adapters[str(k)]))
            if self.same_positions and self.resize == "pool":
                student, teacher = pooled_alike(student, teacher)
            elif self.same_positions:
                student = resized(student, teacher.shape[2:])
            students[k], teachers[k] = student, teacher
        return students, teachers


class Gram(FeatureTerm):
    same_channels = True

    def forward(self, batch: Batch) -> Tensor:
        return functional.gram_loss(*self.aligned(batch))


class GramAttention(FeatureTerm):
    same_channels = True

    def forward(self, batch: Batch) -> Tensor:
        return functional.gram_attention_loss(*self.aligned(batch))


class GaussianNLL(FeatureTerm):
    """A regression onto the teacher's features at variance 1: half their mean squared error."""

    same_channels = same_positions = True

    def forward(self, batch: Batch) -> Tensor:
        students, teachers = self.aligned(batch)
        masks = [feature_mask(batch, teacher) for teacher in teachers]
        weights, reduction = layer_weights(batch, masks, teachers)
        options: Any = {"weight": weights, "reduction": reduction}
        return functional.gaussian_nll_loss(students, teachers, 1.0, **options)


class AttentionTransfer(FeatureTerm):
    same_positions = True

    def __init__(self, layers: Layers, p: float = 2, **options: Any) -> None:
        super().__init__(layers, **options)
        self.p = p

    def forward(self, batch: Batch) -> Tensor:
        return functional.attention_transfer_loss(*self.aligned(batch), self.p)


class NST(FeatureTerm):
    same_positions = True

    def forward(self, batch: Batch) -> Tensor:
        return functional.nst_loss(*self.aligned(batch))


class PatchGram(FeatureTerm):
    """Leaves padding out of its mean, which is over all the ranks' pairs of real positions."""

    same_positions = True

    def forward(self, batch: Batch) -> Tensor:
        students, teachers = self.aligned(batch)
        found = [feature_mask(batch, teacher) for teacher in teachers]
        masks = [None if mask is None else mask != 0 for mask in found]
        if not batch.across_ranks:
            return functional.patch_gram_loss(students, teachers, weight=masks)
        losses = functional.patch_gram_loss(students, teachers, weight=masks, per_layer=True)
        real = [
            (x.new_ones(()) if mask is None else mask).expand_as(x[:, :1]).flatten(1)
            for mask, x in zip(masks, teachers, strict=True)
        ]
        pairs = torch.stack([each.sum(1, dtype=losses.dtype).square().sum() for each in real])
        return (losses * pairs / distributed.mean_over_ranks(pairs).clamp(min=1e-12)).sum()


class Similarity(FeatureTerm):
    """Compares every pair of samples, across the ranks too."""

    def forward(self, batch: Batch) -> Tensor:
        students, teachers = self.aligned(batch)
        if not batch.across_ranks:
            return functional.similarity_loss(students, teachers)
        students, teachers = (list(map(distributed.whole_batch, x)) for x in (students, teachers))
        loss = functional.similarity_loss(students, teachers)
        # Each rank holds one part of this loss's gradient, and their mean must give the sum.
        return loss + (distributed.world_size() - 1) * (loss - loss.detach())


class FSP(FeatureTerm):
    """Each layer is pooled to the positions of its neighbour in the list."""

    same_channels = True

    def forward(self, batch: Batch) -> Tensor:
        students, teachers = self.aligned(batch)
        if len(students) < 2:
            raise ValueError("FSP compares neighbouring layers: name two or more")
        return torch.stack(pooled_fsp_losses(students, teachers)).sum()


def layer_weights(
    batch: Batch, weights: list[Tensor | None], teachers: list[Tensor]
) -> tuple[list[Tensor | None], str]:
    """The weights and the reduction that give each layer's weighted mean over all ranks."""
    if not batch.across_ranks or all(weight is None for weight in weights):
        return weights, "mean"
    shares = [x.new_ones(()) if w is None else w for w, x in zip(weights, teachers, strict=True)]
    return list(map(distributed.shares_of_mean, shares, map(Tensor.numel, teachers))), "sum"
