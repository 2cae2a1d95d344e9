"""Losses on the channels' Gram matrices: plain, and normalised as Gram attention."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, Pair, arguments
from ..core.maths import matrices, mean, norm
from ..core.portable import WithBackward, symmetric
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


@symmetric
def portable(layer: Pair[Tensor], options: Options) -> WithBackward[Tensor]:
    """Through P x P matrices where the channels are many."""
    student, teacher = matrices(layer.student), matrices(layer.teacher)
    (samples, channels, own), theirs = student.shape, teacher.shape[2]
    if not options.normalised:
        a, b, scale = 1 / (channels * own), 1 / (channels * theirs), 1 / (samples * channels**2)
        value, backward = products.squared_distance(student, teacher, a, b, scale)
    else:
        thin = products.is_thin(student, teacher, in_float64=True)
        value, backward = (_thin if thin else _direct)(student, teacher)
    return value, lambda upstream: backward(upstream).view(layer.student.shape)


def _reciprocal(x: Tensor) -> Tensor:
    """0 at 0, so that a Gram of zeros stays so, and a distance of 0 has no gradient."""
    return x.reciprocal().nan_to_num_(math.nan, 0)


def _unit_gram(rows: Tensor) -> tuple[Tensor, Tensor]:
    grams = products.product(rows, rows)
    largest = grams.flatten(1)[:, :: rows.shape[1] + 1].amax(1).view(-1, 1, 1)
    shrink = _reciprocal(largest)
    scale = _reciprocal(products.sum_of_squares(grams.mul_(shrink)).sqrt_())
    return grams.mul_(scale), scale * shrink


def _direct(student: Tensor, teacher: Tensor) -> WithBackward[Tensor]:
    (units, a), theirs = _unit_gram(student), _unit_gram(teacher)[0]
    error = theirs.neg_().add_(units)
    distances = products.sum_of_squares(error).sqrt_()

    def backward(upstream: Tensor) -> Tensor:
        along = (error * units).sum((1, 2), keepdim=True)
        factor = _reciprocal(distances).mul_(a).mul_(upstream * (2 / student.shape[0]))
        return products.times(error.addcmul_(units, along, value=-1).mul_(factor), student, student)

    return distances.mean(), backward


def _thin(student: Tensor, teacher: Tensor) -> WithBackward[Tensor]:
    ss, tt, ts = products.column_products(student, teacher, torch.float64)
    first, second, cross = [products.sum_of_squares(x) for x in (ss, tt, ts)]
    both = _reciprocal((first * second).sqrt())
    cosine = (cross / (first * second).sqrt()).masked_fill_(both == 0, 0)
    distances = (first.sign() + second.sign() - 2 * cosine).clamp_(min=0).sqrt_()

    def backward(upstream: Tensor) -> Tensor:
        factor = _reciprocal(distances) * (upstream * (2 / student.shape[0]))
        own = ss.mul_(factor * cosine * _reciprocal(first))
        return products.thin_gradient(student, teacher, own, ts.mul_(factor * both))

    return distances.mean().to(student.dtype), backward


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
