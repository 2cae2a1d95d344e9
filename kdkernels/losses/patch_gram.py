"""The Gram anchoring of DINOv3: which positions of a sample resemble each other."""

import torch
from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, NoOptions, Pair, Weight, arguments, backends
from ..core.maths import matrices, unit
from ..core.portable import WithBackward, symmetric
from . import products, unit_vectors


def patches(features: Tensor, mask: Tensor | None) -> Tensor:
    """(N, C, ...) as (N, P, C), with 0 at the positions that the (N, P) mask leaves out."""
    vectors = matrices(features).mT
    return vectors if mask is None else torch.where(mask.unsqueeze(2), vectors, 0)


def real_pairs(layer: Pair[Tensor]) -> Tensor | int:
    """How many pairs of positions the mean is over, or 1 if there are none."""
    if layer.weight is None:
        return max(layer.student.shape[0] * layer.student.shape[2:].numel() ** 2, 1)
    return layer.weight.sum(1).square().sum().clamp(min=1)


def formula(layer: Pair[Tensor], options: NoOptions) -> Tensor:
    student = unit(patches(layer.student, layer.weight))
    teacher = unit(patches(layer.teacher, layer.weight))
    return ((student @ student.mT - teacher @ teacher.mT) ** 2).sum() / real_pairs(layer)


@symmetric
def portable(layer: Pair[Tensor], options: NoOptions) -> WithBackward[Tensor]:
    sides = [unit_vectors.unit(patches(x, layer.weight)) for x in (layer.student, layer.teacher)]
    (student, project), (teacher, _) = sides
    pairs = real_pairs(layer)
    scale = 1 / (pairs.to(student.dtype) if isinstance(pairs, Tensor) else pairs)
    value, backward = products.squared_distance(student, teacher, 1, 1, scale)
    return value, lambda upstream: project(backward(upstream)).mT.view(layer.student.shape)


def _kernels() -> Kernels[Pair[Tensor], NoOptions]:
    from ..kernels.gram.unit_vectors import PatchGramCall

    return PatchGramCall


PATCH_GRAM = Loss("patch_gram", Pair, NoOptions, formula, portable, _kernels, tensor_cores=True)


def _checked_mask(mask: Tensor, features: Tensor) -> Tensor:
    """As booleans of shape (N, P)."""
    positions = features.shape[:1] + features.shape[2:]
    if isinstance(mask, Tensor) and mask.ndim == features.ndim and mask.shape[1] == 1:
        mask = mask.squeeze(1)
    arguments.checked_weight(mask, positions, features)
    if mask.dtype != torch.bool and backends.host_can_read(mask) and (mask * (1 - mask)).any():
        raise ValueError("weight has an entry that is neither 0 nor 1; pass weight > 0")
    return (mask != 0).expand(positions).reshape(positions[0], features.shape[2:].numel())


@PATCH_GRAM.function
def patch_gram_loss(
    student: Features, teacher: Features, *, weight: Weight = None, per_layer: bool = False
) -> Job:
    """The mean squared difference of each sample's P x P cosines between its positions.

    `weight` is a 0/1 mask of shape (N, *positions) or (N, 1, *positions). The mean is then over
    the batch's pairs of real positions.
    """
    layers = []
    for s, t, mask in arguments.zip_layers({"weight": weight}, student=student, teacher=teacher):
        arguments.pairs(s, t, same_positions=True)
        layers.append(Pair(s, t, None if mask is None else _checked_mask(mask, s)))
    return Job(layers, NoOptions(), per_layer)


class PatchGramLoss(nn.Module):
    """See `functional.patch_gram_loss`."""

    def forward(
        self,
        student: Features,
        teacher: Features,
        *,
        weight: Weight = None,
        per_layer: bool = False,
    ) -> Tensor:
        return patch_gram_loss(student, teacher, weight=weight, per_layer=per_layer)
