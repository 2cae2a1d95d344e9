"""Neuron selectivity transfer, with the squared inner product as its kernel."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from .common import evaluate, matrices, mean, products, unit, widen


def formula(student: Tensor, teacher: Tensor, mode: str) -> Tensor:
    def moments(features: Tensor) -> Tensor:
        channels = unit(matrices(features)).mT
        return products(channels, channels) / max(features.shape[1], 1)

    # Equal to K(s, s) + K(t, t) - 2 K(s, t), without that form's cancellation.
    student, teacher = (moments(each) for each in widen(student, teacher))
    return mean(((student - teacher) ** 2).sum((1, 2)))


def nst_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
    return evaluate(formula, arguments.nst(student, teacher, per_layer))
