"""Neuron selectivity transfer, with the squared inner product as its kernel."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from ..portable.nst import formula
from .dispatch import dispatch


def nst_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
    """The squared maximum mean discrepancy between unit channels, with kernel `(x . y)**2`."""
    return dispatch("nst", arguments.nst(student, teacher, per_layer), formula)
