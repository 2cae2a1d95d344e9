"""Similarity preservation: which samples of the batch resemble each other."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from ..portable.similarity import formula
from .dispatch import dispatch


def similarity_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
    """The mean squared difference of the batch's similarity matrices, with unit rows."""
    return dispatch("similarity", arguments.similarity(student, teacher, per_layer), formula)
