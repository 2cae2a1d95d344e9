"""Logit distillation on the CPU: the bare formula, and float64 where that is not enough."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import host_can_read
from ..reference import kd
from ..reference.common import reduce, widen
from .layouts import kept


class _Divergence(torch.autograd.Function):
    """`scale` times the divergence: of each row, or of all together."""

    @staticmethod
    def forward(
        ctx: Any, student: Tensor, teacher: Tensor, setup: tuple[float, int, float, bool]
    ) -> Tensor:
        temperature, dim, scale, by_row = ctx.setup = setup
        r, q = (student / temperature).softmax(dim), (teacher / temperature).softmax(dim)
        excess = r - q
        terms = torch.div(q, r, out=r).log_().nan_to_num_(0, math.inf, 0).mul_(q)
        # The sum of r - q should be 0. What it is instead measures the softmaxes' rounding.
        drift = excess.sum(dim, keepdim=True)
        rows = terms.sum(dim, keepdim=True).add_(drift)
        by_teacher = terms.addcmul_(q, rows - drift, value=-1) if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(student, teacher, excess.addcmul_(q, drift, value=-1), by_teacher)
        return rows.squeeze(dim).clamp(min=0) * scale if by_row else rows.sum().mul_(scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        student, teacher, by_student, by_teacher = ctx.saved_tensors
        temperature, dim, scale, by_row = ctx.setup
        if torch.is_grad_enabled():
            _, pull_back = torch.func.vjp(
                lambda s, t: kd.divergence(s, t, temperature, dim), student, teacher
            )[:2]
            return *pull_back((upstream * scale).expand(student.select(dim, 0).shape)), None
        factor = (upstream.unsqueeze(dim) if by_row else upstream) * (scale / temperature)
        return by_student * factor, None if by_teacher is None else by_teacher * factor, None


def formula(student: Tensor, teacher: Tensor, *rest: Any) -> Tensor:
    if not (student.is_contiguous() and teacher.is_contiguous()):
        student, teacher = kept(student), kept(teacher)
    if not (host_can_read(student) and student.numel()):
        return kd.formula(student, teacher, *rest)
    student, teacher = widen(student, teacher)
    loss = _quickly(student, teacher, *rest)
    if loss is not None:
        return loss
    wide = student.double(), teacher.double()
    loss = _quickly(*wide, *rest)
    return (kd.formula(*wide, *rest) if loss is None else loss).to(student.dtype)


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
    scale, rows = kd_weight * temperature**2, student.numel() // student.shape[dim]
    if weight is None and reduction == "mean":
        loss = _Divergence.apply(student, teacher, (temperature, dim, scale / rows, False))
        typical = loss.item()
    else:
        losses, rows = _Divergence.apply(student, teacher, (temperature, dim, scale, True)), 1
        loss, typical = (
            reduce(losses, weight, reduction),
            reduce(losses.detach(), weight, "mean").item(),
        )
    # Each row is off by about one rounding, and a mean of many by less. Five digits must stay.
    least = torch.finfo(student.dtype).eps * 1e5 / min(math.sqrt(rows), 10)
    if not least * scale <= typical < math.inf:
        return None
    if labels is None:
        return loss
    logits = student.movedim(dim, -1).reshape(-1, student.shape[dim]) if dim != 1 else student
    flat = labels if dim == 1 else labels.reshape(-1)
    hard = F.cross_entropy(logits, flat, ignore_index=ignore_index, reduction="none")
    counted = labels != ignore_index
    hard = reduce(
        hard.view(labels.shape), counted if weight is None else counted * weight, reduction
    )
    return loss.add(hard, alpha=ce_weight) if math.isfinite(hard.detach().sum()) else None
