"""Neuron selectivity transfer, through the smaller of the two kinds of product."""

from torch import Tensor

from ..reference import nst
from ..reference.common import matrices, widen
from .products import squared_distance
from .unit import unit


def formula(student: Tensor, teacher: Tensor, mode: str) -> Tensor:
    if not (student.numel() and teacher.numel()):
        return nst.formula(student, teacher, mode)
    student, teacher = (unit(matrices(each)).mT for each in widen(student, teacher))
    a, b = 1 / student.shape[2], 1 / teacher.shape[2]
    return squared_distance(student, teacher, a, b, 1 / student.shape[0])
