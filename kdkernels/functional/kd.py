"""Distillation of logits at a temperature."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from ..portable.kd import formula
from ..reference.kd import GRAM_SHARE, LOGIT_SHARE
from .dispatch import dispatch
from .gram import gram_loss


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
    """`kd_weight * T**2 * KL(teacher, student)`, plus `ce_weight * cross_entropy` given labels.

    `dim` is the class axis. `weight` and `labels` have one value for each row of classes.
    The cross-entropy's mean is over the labelled rows.
    """
    hard = labels, kd_weight, ce_weight, ignore_index
    job = arguments.kd(student_logits, teacher_logits, temperature, dim, weight, reduction, *hard)
    return dispatch("kd", job, formula)


def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    student_features: Features,
    teacher_features: Features,
    T: float | Tensor = 3,
) -> Tensor:
    """`0.3 * kd_loss + 0.7 * gram_loss`, with one Gram matrix for each sample."""
    logits = kd_loss(student_logits, teacher_logits, T, kd_weight=LOGIT_SHARE)
    return logits.add(gram_loss(student_features, teacher_features), alpha=GRAM_SHARE)
