"""Attention transfer: where in the image the features are strong."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from .common import evaluate, matrices, mean, root, unit, widen

ZOO_FLOOR = 1e-6


def energy(features: Tensor, variant: str, p: float) -> Tensor:
    """(N, C, ...) as a map (N, P)."""
    powers = matrices(features.abs() if variant == "zoo" else features).pow(p).sum(1)
    return powers / max(features.shape[1], 1) if variant == "code" else powers


def distance(student: Tensor, teacher: Tensor, variant: str) -> Tensor:
    if variant == "zoo":
        return mean((unit(student, ZOO_FLOOR, True) - unit(teacher, ZOO_FLOOR, True)) ** 2)
    squares = (unit(student) - unit(teacher)) ** 2
    return mean(root(squares.sum(1)) if variant == "paper" else squares)


def formula(student: Tensor, teacher: Tensor, variant: str, p: float) -> Tensor:
    student, teacher = (energy(each, variant, p) for each in widen(student, teacher))
    return distance(student, teacher, variant)


def attention_transfer_loss(
    student: Features,
    teacher: Features,
    p: float = 2,
    *,
    variant: str = "code",
    per_layer: bool = False,
) -> Tensor:
    return evaluate(formula, arguments.attention(student, teacher, p, variant, per_layer))
