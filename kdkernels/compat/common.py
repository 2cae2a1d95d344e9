"""What the drop-ins share."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .. import functional
from ..core import backends
from ..losses.heads import pooled_alike
from ..losses.vid_heads import Layer, raw_variance, vid_with_heads

Layers = Sequence[Tensor]


def raw_variances(channels: int, variance: float, eps: float) -> nn.Parameter:
    return nn.Parameter(torch.full((channels,), raw_variance(variance, eps)))


def vid(head: nn.Module, raw_var: Tensor, student: Tensor, teacher: Tensor, eps: float) -> Tensor:
    return vid_with_heads([Layer(head, raw_var, student, teacher, size=None)], eps)


def summed_kd(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The peers' KD: classes on axis 1, a mean over the batch, and a sum over any other axis."""
    others = math.prod(student.shape[2:])
    return functional.kd_loss(student, teacher, temperature, dim=1, kd_weight=others)


def each_layer(
    loss: Callable[..., Tensor], students: Layers, teachers: Layers, *options: float
) -> list[Tensor]:
    """One loss for each layer. Only the kernels gain from taking the layers together."""
    if len(students) == len(teachers) and not (students and backends.uses_kernels(students[0])):
        return [loss(s, t, *options) for s, t in zip(students, teachers, strict=True)]
    return list(loss(students, teachers, *options, per_layer=True).unbind())


def pooled_layers(students: Layers, teachers: Layers) -> tuple[list[Tensor], list[Tensor]]:
    """Pool each pair alike. Extra layers stay, for the loss to refuse."""
    students, teachers = list(students), list(teachers)
    for k in range(min(len(students), len(teachers))):
        students[k], teachers[k] = pooled_alike(students[k], teachers[k])
    return students, teachers
