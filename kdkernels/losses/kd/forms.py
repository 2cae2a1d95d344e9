"""The divergences between two tensors of logits: their inputs and their formula.

Throughout, r are the student's probabilities, q the teacher's, and u = log(r / q).
"""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import Kernels, Loss, T
from ...core.maths import weighted
from ...core.portable import Result
from . import portable as by_hand

Number = float | Tensor
COEFFICIENTS = "temperature", "kd_weight", "ce_weight"


class Inputs(NamedTuple, Generic[T]):
    student: T
    teacher: T
    labels: T | None = None
    weight: T | None = None
    # Each of these, if it is there, replaces the option of its name.
    temperature: T | None = None
    kd_weight: T | None = None
    ce_weight: T | None = None


class Options(NamedTuple):
    dim: int
    ignore_index: int
    reduction: str
    temperature: float
    kd_weight: float
    ce_weight: float
    beta: float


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


def coefficients(layer: Inputs[Tensor], options: Options) -> list[Number]:
    held = layer.temperature
    if held is None and layer.kd_weight is None and layer.ce_weight is None:
        return [options.temperature, options.kd_weight, options.ce_weight]
    held = held if held is None else torch.where(held > 0, held, torch.nan)
    tensors = held, layer.kd_weight, layer.ce_weight
    both = zip(tensors, (options.temperature, options.kd_weight, options.ce_weight), strict=True)
    return [number if x is None else x.to(layer.student.dtype) for x, number in both]


def portable(layer: Inputs[Tensor], options: Options, needs: Sequence[bool]) -> Result:
    return by_hand.portable(layer, options, needs, coefficients(layer, options))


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


def without_classes(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return shape[:dim] + shape[dim + 1 :]
