"""Losses on the channels' Gram matrices."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from .common import evaluate, matrices, mean, products, root, widen


def gram(features: Tensor) -> Tensor:
    rows = matrices(features)
    return products(rows, rows) / max(rows.shape[1] * rows.shape[2], 1)


def normalised(grams: Tensor) -> Tensor:
    norm = root(grams.square().sum((1, 2), keepdim=True))
    return grams / norm.masked_fill(norm == 0, 1)


def formula(student: Tensor, teacher: Tensor, mode: str) -> Tensor:
    student, teacher = (gram(each) for each in widen(student, teacher))
    if mode == "plain":
        return mean((student - teacher) ** 2)
    return mean(root(((normalised(student) - normalised(teacher)) ** 2).sum((1, 2))))


def gram_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
    return evaluate(formula, arguments.gram(student, teacher, "plain", per_layer))


def gram_attention_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
    return evaluate(formula, arguments.gram(student, teacher, "normalised", per_layer))
