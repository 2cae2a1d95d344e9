"""`kd_loss` with its checks, and the modules and losses that are built on it."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ...core import Features, Job, arguments, backends
from ...core.job import Composite
from ...core.loss import reference_of
from ..gram import gram_loss
from . import lazy
from .described import LazyLogits, TopK, shape_of
from .forms import KD
from .inputs import COEFFICIENTS, Inputs, Number, Options, without_classes

LOGIT_SHARE, GRAM_SHARE = 0.3, 0.7


def class_axis(shape: Sequence[int], dim: int | None) -> int:
    if dim is None and len(shape) > 2:
        raise ValueError(
            f"logits of shape {tuple(shape)} need dim: -1 for tokens (N, L, K), "
            "or 1 for segmentation (N, K, H, W)"
        )
    dim = -1 if dim is None else int(dim)
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim={dim} is no axis of logits of shape {tuple(shape)}")
    return dim % len(shape)


def _coefficient(value: Any, name: str, logits: Tensor) -> tuple[Tensor | None, float]:
    """A value that may change at each step: as a tensor beside the logits, or else as a number."""
    above = 0 if name == "temperature" else -1e30
    value = value.item() if isinstance(value, np.generic) else value
    is_number = isinstance(value, arguments.NUMBERS)
    if not is_number:
        value = torch.as_tensor(value)
        if value.numel() != 1:
            raise ValueError(f"{name} must be one value, not of shape {tuple(value.shape)}")
    if (is_number or backends.host_can_read(value)) and not above < value < 1e30:
        raise ValueError(f"{name} must be finite{' and above 0' * (above == 0)}, not {value}")
    if not is_number:
        return value.reshape(()).to(logits.device, non_blocking=not logits.is_cpu), 1.0
    # As an option, a symbol would become a constant. Dynamo does not say which numbers are symbols.
    if isinstance(value, arguments.SYMBOLS) or is_dynamo_compiling():
        return arguments.scalar(value, logits), 1.0
    return None, float(value)


def _settle(
    like: Any, dim: int, ignore_index: int, reduction: str, beta: float, *numbers: Any
) -> tuple[Sequence[Tensor | None], Options]:
    """The three coefficients where they are tensors, and the options."""
    beta = arguments.number(beta, "beta")
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be from 0, for forward KL, to 1, for reverse KL, not {beta}")
    held, constants = zip(
        *[_coefficient(x, name, like) for x, name in zip(numbers, COEFFICIENTS, strict=True)],
        strict=True,
    )
    temperature, kd_weight, ce_weight = constants
    return held, Options(dim, int(ignore_index), reduction, temperature, kd_weight, ce_weight, beta)


_settle_constants = functools.lru_cache(maxsize=64)(functools.partial(_settle, None))
_CONSTANTS = frozenset((int, float, str))


def _checked_labels(labels: Tensor, shape: tuple[int, ...], dim: int, ignored: int) -> Tensor:
    rows, classes = without_classes(shape, dim), shape[dim]
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, not {type(labels).__name__}")
    if labels.is_floating_point() or labels.shape != rows:
        raise ValueError(
            f"labels are {labels.dtype} of shape {tuple(labels.shape)}; logits of shape "
            f"{tuple(shape)} need integer class indices of shape {tuple(rows)}"
        )
    labels = labels.long()
    if backends.host_can_read(labels) and labels.numel():
        low, high = torch.aminmax(labels)
        inside = low.item() >= 0 and high.item() < classes
        if not inside and (((labels < 0) | (labels >= classes)) & (labels != ignored)).any():
            raise ValueError(f"labels must be from 0 to {classes - 1}, or {ignored} for none")
    return labels


@KD.function
def kd_loss(
    student_logits: Tensor | LazyLogits,
    teacher_logits: Tensor | LazyLogits | TopK,
    temperature: Number = 4.0,
    *,
    beta: float = 0.0,
    dim: int | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    labels: Tensor | None = None,
    kd_weight: Number = 1.0,
    ce_weight: Number = 1.0,
    ignore_index: int = -100,
    binary: bool = False,
) -> Job[Inputs[Tensor], Options] | Composite:
    """`kd_weight * T**2 * divergence`, plus `ce_weight * cross_entropy` given labels.

    The divergence is KL(teacher, student) at `beta=0`, the reverse at 1, and a JSD between.
    `dim` is the class axis. `weight` and `labels` have one value for each row of classes.
    The cross-entropy's mean is over the labelled rows. With `binary`, each logit is a row of two.
    """
    student: Any = student_logits
    teacher: Any = teacher_logits
    dense = isinstance(student, Tensor) and isinstance(teacher, Tensor)
    if dense:
        student, teacher = arguments.floats(student, teacher, "student_logits", "teacher_logits")
        shape, like = student.shape, student
        if shape != teacher.shape:
            advice = "both need the same samples and classes; slice a padded vocabulary"
            raise arguments.mismatch("student_logits", student, "teacher_logits", teacher, advice)
    else:
        shape, like = shape_of(student, teacher, dim, binary)
        dim = -1
    if binary:
        if isinstance(weight, Tensor) and 0 < weight.ndim == len(shape) - 1:
            weight = weight.unsqueeze(class_axis(shape, dim))
        student, teacher = F.pad(student[..., None], (1, 0)), F.pad(teacher[..., None], (1, 0))
        shape, dim = student.shape, -1
    dim = class_axis(shape, dim)
    given = dim, ignore_index, reduction, beta, temperature, kd_weight, ce_weight
    if is_dynamo_compiling() or not _CONSTANTS.issuperset(map(type, given)):
        held, options = _settle(like, *given)
    else:
        held, options = _settle_constants(*given)
    if shape[dim] == 1:
        raise ValueError(
            f"logits of shape {tuple(shape)} have one class on axis {dim}, and its softmax is "
            "always 1. If each logit is a yes or no, pass binary=True."
        )
    if labels is not None:
        labels = arguments.same_device(
            like, _checked_labels(labels, shape, dim, options.ignore_index), "labels"
        )
    if weight is not None:
        if isinstance(weight, Tensor) and weight.ndim == len(shape) and weight.shape[dim] == 1:
            weight = weight.squeeze(dim)
        arguments.checked_weight(weight, without_classes(shape, dim), like)
    layer = Inputs(student, teacher, labels, weight, *held)
    job = arguments.reduced(Job([layer], options))
    return job if dense else lazy.composite(layer, options, shape, like)


def distillation_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    student_features: Features,
    teacher_features: Features,
    T: Number = 3,
) -> Tensor:
    """`0.3 * kd_loss + 0.7 * gram_loss`, with one Gram matrix for each sample."""
    logits = kd_loss(student_logits, teacher_logits, T, kd_weight=LOGIT_SHARE)
    return logits.add(gram_loss(student_features, teacher_features), alpha=GRAM_SHARE)


def distillation_reference(
    student_logits: Tensor,
    teacher_logits: Tensor,
    student_features: Features,
    teacher_features: Features,
    T: Number = 3,
) -> Tensor:
    logits = reference_of(kd_loss)(student_logits, teacher_logits, T)
    grams = reference_of(gram_loss)(student_features, teacher_features)
    return LOGIT_SHARE * logits + GRAM_SHARE * grams


class KDLoss(nn.Module):
    """See `functional.kd_loss`."""

    def __init__(
        self,
        temperature: Number = 4.0,
        *,
        beta: float = 0.0,
        dim: int | None = None,
        reduction: str = "mean",
        kd_weight: Number = 1.0,
        ce_weight: Number = 1.0,
        ignore_index: int = -100,
        binary: bool = False,
    ) -> None:
        super().__init__()
        self.beta, self.binary = beta, binary
        self.temperature, self.dim, self.reduction = temperature, dim, reduction
        self.kd_weight, self.ce_weight, self.ignore_index = kd_weight, ce_weight, ignore_index

    def forward(
        self,
        student_logits: Tensor | LazyLogits,
        teacher_logits: Tensor | LazyLogits | TopK,
        labels: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        return kd_loss(
            student_logits,
            teacher_logits,
            self.temperature,
            beta=self.beta,
            dim=self.dim,
            weight=weight,
            reduction=self.reduction,
            labels=labels,
            kd_weight=self.kd_weight,
            ce_weight=self.ce_weight,
            ignore_index=self.ignore_index,
            binary=self.binary,
        )


class DistillationLoss(nn.Module):
    """See `functional.distillation_loss`."""

    def __init__(self, T: float = 3) -> None:
        super().__init__()
        self.T = T

    def forward(
        self,
        student_logits: Tensor,
        teacher_logits: Tensor,
        student_features: Features,
        teacher_features: Features,
    ) -> Tensor:
        logits = student_logits, teacher_logits
        return distillation_loss(*logits, student_features, teacher_features, self.T)
