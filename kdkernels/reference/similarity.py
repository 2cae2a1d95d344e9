"""Similarity preservation: which samples of the batch resemble each other."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from .common import evaluate, mean, products, unit, widen


def rows(features: Tensor) -> Tensor:
    return features.flatten(1) if features.ndim > 1 else features.unsqueeze(1)


def formula(student: Tensor, teacher: Tensor, mode: str) -> Tensor:
    student, teacher = (unit(products(rows(x), rows(x))) for x in widen(student, teacher))
    return mean((student - teacher) ** 2)


def similarity_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
    return evaluate(formula, arguments.similarity(student, teacher, per_layer))
