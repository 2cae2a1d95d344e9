"""Attention transfer, with no temporary the size of the features for the usual power."""

from typing import Any

import torch
from torch import Tensor

from ..backends import host_can_read
from ..reference import attention
from ..reference.common import UNIT_FLOOR, widen
from .unit import unit

# Maps nearer than this leave float32 too few digits of their difference.
_NEAR = 0.03


class _SumOfSquares(torch.autograd.Function):
    """Over axis 1, with one pass in backward where autograd would take three."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        return (features * features).sum(1).reshape(len(features), -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (features,) = ctx.saved_tensors
        return features * (2 * upstream).reshape(len(features), 1, *features.shape[2:])


def formula(student: Tensor, teacher: Tensor, variant: str, p: float) -> Tensor:
    if not (host_can_read(student) and student.numel() and teacher.numel()):
        return attention.formula(student, teacher, variant, p)

    def unit_map(features: Tensor) -> Tensor:
        if p == 2:
            sums = _SumOfSquares.apply(features)
        else:
            sums = attention.energy(features, "zoo" if variant == "zoo" else "paper", p)
        if variant == "zoo":
            return unit(sums, attention.ZOO_FLOOR, add_floor=True)
        return unit(sums, UNIT_FLOOR * (features.shape[1] if variant == "code" else 1))

    wide_student, wide_teacher = widen(student, teacher)
    maps = unit_map(wide_student), unit_map(wide_teacher)
    if variant == "paper":
        distances = (maps[0] - maps[1]).square().sum(1)
        nearest, loss = distances.detach().min().item(), distances.sqrt().mean()
    else:
        loss = torch.nn.functional.mse_loss(*maps)
        nearest = loss.item() * maps[0].shape[1]
    if nearest > _NEAR**2:
        return loss
    return attention.formula(student.double(), teacher.double(), variant, p).to(loss.dtype)
