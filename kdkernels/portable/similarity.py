"""Similarity preservation, reading each sample as it lies in memory."""

import torch.nn.functional as F
from torch import Tensor

from ..reference import similarity
from ..reference.common import widen
from .products import gram
from .unit import unit


def _similarities(features: Tensor) -> Tensor:
    if features.ndim > 2 and features.stride(1) == 1:
        features = features.movedim(1, -1)
    return unit(gram(similarity.rows(features)))


def formula(student: Tensor, teacher: Tensor, mode: str) -> Tensor:
    student, teacher = map(_similarities, widen(student, teacher))
    return F.mse_loss(student, teacher) if student.numel() else (student - teacher).sum()
