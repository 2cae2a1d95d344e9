"""Losses on the channels' Gram matrices."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from ..portable.gram import formula
from .dispatch import dispatch


def gram_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
    """`mse_loss(G(student), G(teacher))`, with `G = F @ F.T / (C * P)` for each sample."""
    return dispatch("gram", arguments.gram(student, teacher, "plain", per_layer), formula)


def gram_attention_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
    """The batch mean of `norm(G_s / norm(G_s) - G_t / norm(G_t))`, in Frobenius norms."""
    return dispatch("gram", arguments.gram(student, teacher, "normalised", per_layer), formula)
