"""Distillation of logits at a temperature."""

import torch
from torch import Tensor

from .. import arguments
from ..arguments import Features
from .common import dropped, evaluate, reduce, widen
from .gram import gram_loss

LOGIT_SHARE, GRAM_SHARE = 0.3, 0.7


def divergence(student: Tensor, teacher: Tensor, temperature: Tensor | float, dim: int) -> Tensor:
    """KL(teacher, student) of each row. A row that is -inf throughout on both sides gives 0."""
    empty = (student.isneginf() & teacher.isneginf()).all(dim, keepdim=True)

    def log_softmax(logits: Tensor) -> Tensor:
        absent = logits.isneginf()
        cooled = logits.masked_fill(absent, 0) / temperature
        return cooled.masked_fill(absent & ~empty, -torch.inf).log_softmax(dim)

    log_r, log_q = log_softmax(student), log_softmax(teacher)
    q = log_q.exp()
    kl = (q * (log_q - log_r).masked_fill(q == 0, 0)).sum(dim)
    return kl - kl.detach().clamp(max=0)  # rounding can leave it just below 0


def cross_entropy(logits: Tensor, labels: Tensor, dim: int) -> Tensor:
    """Of each row; NaN for a label that is no class."""
    if not logits.shape[dim]:
        return logits.sum(dim)
    index = labels.clamp(0, logits.shape[dim] - 1)
    picked = logits.log_softmax(dim).gather(dim, index.unsqueeze(dim)).squeeze(dim)
    return picked * torch.where(index == labels, -1, torch.nan)


def formula(
    student: Tensor,
    teacher: Tensor,
    held_temperature: Tensor | None,
    labels: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    dim: int,
    ignore_index: int,
    number: float,
    kd_weight: float,
    ce_weight: float,
) -> Tensor:
    student, teacher = widen(student, teacher)
    temperature: Tensor | float = number
    if held_temperature is not None:
        temperature = torch.where(held_temperature > 0, held_temperature, torch.nan).to(
            student.dtype
        )
    if weight is not None:
        weight = weight.expand(student.shape[:dim] + student.shape[dim + 1 :])
        drop = dropped(weight, lambda: divergence(student, teacher, temperature, dim))
        student, teacher = (x.masked_fill(drop.unsqueeze(dim), 0) for x in (student, teacher))
        labels = None if labels is None else labels.masked_fill(drop, ignore_index)
    soft = divergence(student, teacher, temperature, dim)
    loss = kd_weight * temperature**2 * reduce(soft, weight, reduction)
    if labels is None:
        return loss
    ignored = labels == ignore_index
    hard = cross_entropy(
        student.masked_fill(ignored.unsqueeze(dim), 0), labels.masked_fill(ignored, 0), dim
    )
    return loss + ce_weight * reduce(
        hard, ~ignored if weight is None else ~ignored * weight, reduction
    )


def kd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    temperature: float | Tensor = 4.0,
    *,
    dim: int | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    labels: Tensor | None = None,
    kd_weight: float = 1.0,
    ce_weight: float = 1.0,
    ignore_index: int = -100,
) -> Tensor:
    hard = labels, kd_weight, ce_weight, ignore_index
    job = arguments.kd(student_logits, teacher_logits, temperature, dim, weight, reduction, *hard)
    return evaluate(formula, job)


def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    student_features: Features,
    teacher_features: Features,
    T: float | Tensor = 3,
) -> Tensor:
    logits = kd_loss(student_logits, teacher_logits, T)
    return LOGIT_SHARE * logits + GRAM_SHARE * gram_loss(student_features, teacher_features)
