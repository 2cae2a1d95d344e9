"""The divergences between two tensors of logits: their formula, and the loss's record.

Throughout, r are the student's probabilities, q the teacher's, and u = log(r / q).
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import Kernels, Loss
from ...core.maths import weighted
from .inputs import COEFFICIENTS, Inputs, Number, Options, coefficients, without_classes
from .portable import portable


def divergence(
    student: Tensor, teacher: Tensor, temperature: Number, dim: int, beta: float
) -> Tensor:
    """Of each row: KL(q, r) at beta 0, KL(r, q) at 1, and the generalised JSD between."""

    def kl(log_p: Tensor, log_m: Tensor) -> Tensor:
        p = log_p.exp()
        return (p * (log_p - log_m).masked_fill(p == 0, 0)).sum(dim)

    log_r = _log_softmax(student, teacher, temperature, dim)
    log_q = _log_softmax(teacher, student, temperature, dim)
    if beta in (0, 1):
        rows = kl(log_r, log_q) if beta else kl(log_q, log_r)
    else:
        lowest = torch.finfo(log_r.dtype).min  # at -inf, logaddexp has no gradient
        log_r, log_q = log_r.clamp(min=lowest), log_q.clamp(min=lowest)
        log_m = torch.logaddexp(log_q + math.log(beta), log_r + math.log1p(-beta))
        rows = beta * kl(log_q, log_m) + (1 - beta) * kl(log_r, log_m)
    return rows - rows.detach().clamp(max=0)  # rounding can leave it just below 0


def formula(layer: Inputs[Tensor], options: Options) -> Tensor:
    dim, reduction, weight = options.dim, options.reduction, layer.weight
    temperature, kd_weight, ce_weight = coefficients(layer, options)
    logits = layer.student, layer.teacher
    soft = weighted(
        lambda s, t: divergence(s, t, temperature, dim, options.beta),
        logits,
        weight,
        reduction,
        dim,
    )
    loss = kd_weight * temperature**2 * soft
    return loss if layer.labels is None else loss + ce_weight * cross_entropy(layer, options)


def cross_entropy(layer: Inputs[Any], options: Options) -> Tensor:
    dim, labels, weight = options.dim, layer.labels, layer.weight
    assert labels is not None
    labelled = labels != options.ignore_index
    weight = labelled if weight is None else labelled * weight
    inputs = (layer.student, labels.unsqueeze(dim))
    return weighted(
        lambda s, y: _minus_log_probability(s, y, dim), inputs, weight, options.reduction, dim
    )


def _log_softmax(logits: Tensor, other: Tensor, temperature: Number, dim: int) -> Tensor:
    """Of `logits / T`. A row that is -inf throughout, in the other model's too, is uniform."""
    absent = logits.isneginf()
    empty = (absent & other.isneginf()).all(dim, keepdim=True)
    scaled = logits.masked_fill(absent, 0) / temperature
    return scaled.masked_fill(absent & ~empty, -math.inf).log_softmax(dim)


def _minus_log_probability(logits: Tensor, labels: Tensor, dim: int) -> Tensor:
    """NaN for a label that is no class."""
    if not logits.shape[dim]:
        return logits.sum(dim)
    index = labels.clamp(0, logits.shape[dim] - 1)
    picked = logits.log_softmax(dim).gather(dim, index)
    return (picked * torch.where(index == labels, -1, torch.nan)).squeeze(dim)


def row_cross_entropy(logits: Tensor, labels: Tensor, dim: int, **options: Any) -> Tensor:
    """torch's cross-entropy of each row, on class indices or probabilities, along any axis."""
    rows = without_classes(logits.shape, dim)
    if dim != 1:
        logits = logits.movedim(dim, -1).reshape(-1, logits.shape[dim])
        soft = labels.is_floating_point()
        labels = labels.movedim(dim, -1).reshape(logits.shape) if soft else labels.reshape(-1)
    return F.cross_entropy(logits, labels, reduction="none", **options).view(rows)


def _kernels() -> Kernels[Inputs[Tensor], Options]:
    from ...kernels.kd.plan import Call

    return Call


KD = Loss(
    "kd",
    Inputs,
    Options,
    formula,
    portable,
    _kernels,
    coefficients=COEFFICIENTS,
    one_pass=True,
    formula_cancels=True,
)
