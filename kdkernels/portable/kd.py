"""Logit distillation on the CPU: the bare formula, and float64 where that is not enough."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import host_can_read
from ..reference import kd
from ..reference.common import reduce, widen
from .layouts import kept

# Below this divergence float32 keeps fewer than five digits of it.
_NEAR = 2e-3


class _Divergence(torch.autograd.Function):
    """Of each row. The sum of r - q is 0, but takes out the rounding of both softmaxes."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, temperature: float, dim: int) -> Tensor:
        r, q = (student / temperature).softmax(dim), (teacher / temperature).softmax(dim)
        excess = r - q
        log_ratio = torch.div(q, r, out=r).log_().nan_to_num_(0, torch.inf, 0)
        ctx.save_for_backward(student, teacher, excess)
        ctx.temperature, ctx.dim = temperature, dim
        return torch.addcmul(excess, q, log_ratio, out=r).sum(dim)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        student, teacher, excess = ctx.saved_tensors
        if torch.is_grad_enabled():
            r, q = ((each / ctx.temperature).softmax(ctx.dim) for each in (student, teacher))
            excess = r - q
        return excess * (upstream / ctx.temperature).unsqueeze(ctx.dim), None, None, None


def formula(student: Tensor, teacher: Tensor, *rest: Any) -> Tensor:
    if not student.is_contiguous():
        student, teacher = kept(student), kept(teacher)
    if not host_can_read(student):
        return kd.formula(student, teacher, *rest)
    student, teacher = widen(student, teacher)
    loss = (
        _quickly(student, teacher, *rest) if student.numel() and not teacher.requires_grad else None
    )
    if loss is None:
        return kd.formula(student.double(), teacher.double(), *rest).to(student.dtype)
    return loss


def _quickly(
    student: Tensor,
    teacher: Tensor,
    held_temperature: Tensor | None,
    labels: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    dim: int,
    ignore_index: int,
    temperature: float,
    kd_weight: float,
    ce_weight: float,
) -> Tensor | None:
    """The loss, or None if it is not finite or not accurate."""
    if held_temperature is not None:
        if held_temperature.requires_grad:
            return None
        temperature = held_temperature.item()
    rows = _Divergence.apply(student, teacher, temperature, dim)
    if reduction == "none":
        rows = rows - rows.detach().clamp(max=0)
    soft = reduce(rows, weight, reduction)
    typical = soft if reduction == "mean" else reduce(rows.detach(), weight, "mean")
    if not _NEAR < typical.item() < torch.inf:
        return None
    loss = soft * (kd_weight * temperature**2)
    if labels is None:
        return loss
    logits = student.movedim(dim, -1).reshape(-1, student.shape[dim]) if dim != 1 else student
    flat = labels if dim == 1 else labels.reshape(-1)
    hard = F.cross_entropy(logits, flat, ignore_index=ignore_index, reduction="none")
    counted = labels != ignore_index
    hard = reduce(
        hard.view(labels.shape), counted if weight is None else counted * weight, reduction
    )
    return loss.add(hard, alpha=ce_weight) if hard.detach().isfinite().all() else None
