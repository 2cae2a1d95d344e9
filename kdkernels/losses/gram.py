"""Losses on the channels' Gram matrices: plain, and normalised as Gram attention."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, Pair, arguments, backends
from ..core.maths import matrices, mean, norm, root
from . import products


class Options(NamedTuple):
    normalised: bool


def gram(features: Tensor) -> Tensor:
    rows = matrices(features)
    return rows @ rows.mT / max(rows.shape[1] * rows.shape[2], 1)


def normalised(grams: Tensor) -> Tensor:
    """Each matrix over its Frobenius norm. A matrix of zeros stays so."""
    size = norm(grams.flatten(1)).unsqueeze(2)
    return grams / size.masked_fill(size == 0, 1)


def formula(layer: Pair[Tensor], options: Options) -> Tensor:
    student, teacher = gram(layer.student), gram(layer.teacher)
    if not options.normalised:
        return mean((student - teacher) ** 2)
    return mean(norm((normalised(student) - normalised(teacher)).flatten(1)))


def portable(layer: Pair[Tensor], options: Options) -> Tensor:
    """Through P x P matrices where the channels are many."""
    student, teacher = matrices(layer.student), matrices(layer.teacher)
    samples, channels = student.shape[:2]
    if not options.normalised:
        a, b = [1 / (channels * each.shape[2]) for each in (student, teacher)]
        return products.squared_distance(student, teacher, a, b, 1 / (samples * channels**2))
    if products.is_thin(student, teacher):
        first, second, cross = products.inner_products(student, teacher)
        norms = root(first * second)
        cosine = cross / norms.masked_fill(norms == 0, 1)
        squares = (first != 0).double() + (second != 0) - 2 * cosine
        return root(squares.clamp(min=0)).mean().to(student.dtype)
    error = _unit_gram(student) - _unit_gram(teacher)
    return root((error * error).sum((1, 2))).mean()


def _unit_gram(rows: Tensor) -> Tensor:
    grams = products.gram(rows)
    if backends.host_can_read(grams):
        squares = (grams * grams).sum((1, 2), keepdim=True)
        least, most = torch.aminmax(squares.detach())
        if 1e-16 < least.item() and most.item() < 1e16:  # backward takes their power -3/2
            return grams * torch.rsqrt(squares)
    return normalised(grams)


def _kernels() -> Kernels[Pair[Tensor], Options]:
    from ..kernels.gram.channels import Call

    return Call


GRAM = Loss("gram", Pair, Options, formula, portable, _kernels, tensor_cores=True)


def same_channels(student: Features, teacher: Features) -> list[Pair[Tensor]]:
    layers = arguments.pairs(student, teacher)
    for s, t, _ in layers:
        if s.shape[1] != t.shape[1]:
            advice = "the channels (axis 1) must agree: map the student's with a 1x1 convolution"
            raise arguments.mismatch("student", s, "teacher", t, advice)
    return layers


@GRAM.function
def gram_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Job:
    """`mse_loss(G(student), G(teacher))`, with `G = F @ F.T / (C * P)` for each sample."""
    return Job(same_channels(student, teacher), Options(normalised=False), per_layer)


@GRAM.function
def gram_attention_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Job:
    """The batch mean of `norm(G_s / norm(G_s) - G_t / norm(G_t))`, in Frobenius norms."""
    return Job(same_channels(student, teacher), Options(normalised=True), per_layer)


class GramLoss(nn.Module):
    """See `functional.gram_loss`."""

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return gram_loss(student, teacher, per_layer=per_layer)


class GramAttentionLoss(nn.Module):
    """See `functional.gram_attention_loss`."""

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return gram_attention_loss(student, teacher, per_layer=per_layer)
