"""The Gram losses, through P x P matrices where the channels are many."""

import torch
from torch import Tensor

from ..reference import gram as reference
from ..reference.common import matrices, root, widen
from . import products


def formula(student: Tensor, teacher: Tensor, mode: str) -> Tensor:
    if not (student.numel() and teacher.numel()):
        return reference.formula(student, teacher, mode)
    student, teacher = map(matrices, widen(student, teacher))
    samples, channels = student.shape[:2]
    if mode == "plain":
        a, b = (1 / (channels * each.shape[2]) for each in (student, teacher))
        return products.squared_distance(student, teacher, a, b, 1 / (samples * channels**2))
    if products.is_thin(student, teacher):
        first, second, cross = products.inner_products(student, teacher)
        norms = root(first * second)
        cosine = cross / norms.masked_fill(norms == 0, 1)
        squares = (first != 0).double() + (second != 0) - 2 * cosine
        return root(squares.clamp(min=0)).mean().to(student.dtype)
    error = _normalised(products.gram(student)) - _normalised(products.gram(teacher))
    return root((error * error).sum((1, 2))).mean()


def _normalised(grams: Tensor) -> Tensor:
    squares = (grams * grams).sum((1, 2), keepdim=True)
    return grams * torch.rsqrt(squares + (squares == 0))
