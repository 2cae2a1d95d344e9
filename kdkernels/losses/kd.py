"""Distillation of logits at a temperature (Hinton et al., 2015).

Throughout, r are the student's probabilities, q the teacher's, and u = log(r / q).
"""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, T, arguments, backends
from ..core.layouts import with_grad_layout
from ..core.loss import reference_of
from ..core.maths import reduce, weighted
from .gram import gram_loss

Number = float | Tensor
LOGIT_SHARE, GRAM_SHARE = 0.3, 0.7
# The Taylor series of (exp(u) - 1 - u) / u**2. Below NEAR, 6 terms fill float32 and 14 float64.
NEAR, SERIES = 0.5, tuple(1 / math.factorial(k) for k in range(2, 16))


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


def divergence(student: Tensor, teacher: Tensor, temperature: Number, dim: int) -> Tensor:
    """KL(teacher, student) of each row."""
    log_r = _log_softmax(student, teacher, temperature, dim)
    log_q = _log_softmax(teacher, student, temperature, dim)
    q = log_q.exp()
    kl = (q * (log_q - log_r).masked_fill(q == 0, 0)).sum(dim)
    return kl - kl.detach().clamp(max=0)  # rounding can leave it just below 0


def formula(layer: Inputs[Tensor], options: Options, kl: Callable = divergence) -> Tensor:
    dim, reduction, weight = options.dim, options.reduction, layer.weight
    temperature, kd_weight, ce_weight = _coefficients(layer, options)
    logits = layer.student, layer.teacher
    soft = weighted(lambda s, t: kl(s, t, temperature, dim), logits, weight, reduction, dim)
    loss = kd_weight * temperature**2 * soft
    if layer.labels is None:
        return loss
    labelled = layer.labels != options.ignore_index
    weight = labelled if weight is None else labelled * weight
    inputs = layer.student, layer.labels.unsqueeze(dim)
    hard = weighted(lambda s, y: _minus_log_probability(s, y, dim), inputs, weight, reduction, dim)
    return loss + ce_weight * hard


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


def _coefficients(layer: Inputs[Tensor], options: Options) -> list[Number]:
    held = layer.temperature
    held = held if held is None else torch.where(held > 0, held, torch.nan)
    tensors = held, layer.kd_weight, layer.ce_weight
    both = zip(tensors, (options.temperature, options.kd_weight, options.ce_weight), strict=True)
    return [number if x is None else x.to(layer.student.dtype) for x, number in both]


def _precise_divergence(student: Tensor, teacher: Tensor, temperature: Number, dim: int) -> Tensor:
    """`divergence` as the sum of q (exp(u) - 1 - u), which keeps its digits as r approaches q."""
    tops = [x.detach().amax(dim, keepdim=True).nan_to_num(neginf=0) for x in (student, teacher)]
    log_r = _log_softmax(student - tops[0], teacher, temperature, dim)
    log_q = _log_softmax(teacher - tops[1], student, temperature, dim)
    r, q = log_r.exp(), log_q.exp()
    void = (q == 0) | log_r.isneginf()
    plain = log_r.masked_fill(void, 0) - log_q.masked_fill(void, 0)
    # The value of u comes from the logits' exact difference, and its derivatives from `plain`.
    gap = (student - teacher).nan_to_num(0) - (tops[0] - tops[1])
    u = gap / temperature + (log_r.amax(dim, keepdim=True) - log_q.amax(dim, keepdim=True))
    near = (u.abs() < NEAR) & ~void
    # r - q should sum to 0. What it sums to instead is the error of the two normalisers.
    u = u - torch.where(near, q * u.expm1(), r - q).sum(dim, keepdim=True).log1p()
    u = torch.where(near, u.detach() + (plain - plain.detach()), 0)
    series: Number = 0.0
    for coefficient in SERIES[: 14 if u.dtype == torch.float64 else 6][::-1]:
        series = series * u + coefficient
    shares = torch.where(near, q * u * u * series, r - q - q * plain)
    return shares.masked_fill(void & (q != 0), math.inf).sum(dim)


class _Divergence(torch.autograd.Function):
    """`scale` times the divergence: of each row, or of all together."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, setup: tuple[Any, ...]) -> Tensor:
        temperature, dim, scale, by_row = ctx.setup = setup
        r, q = (student / temperature).softmax(dim), (teacher / temperature).softmax(dim)
        prob_diff = r - q
        terms = torch.div(q, r, out=r).log_().nan_to_num_(0, math.inf, 0).mul_(q)
        drift = prob_diff.sum(dim, keepdim=True)  # the softmaxes' rounding
        rows = terms.sum(dim, keepdim=True).add_(drift)
        d_teacher = terms.addcmul_(q, rows - drift, value=-1) if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(student, teacher, prob_diff.addcmul_(q, drift, value=-1), d_teacher)
        return rows.squeeze(dim).clamp(min=0) * scale if by_row else rows.sum().mul_(scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        student, teacher, d_student, d_teacher = ctx.saved_tensors
        temperature, dim, scale, by_row = ctx.setup
        if torch.is_grad_enabled():
            vjp = torch.func.vjp(lambda s, t: divergence(s, t, temperature, dim), student, teacher)
            return *vjp[1]((upstream * scale).expand(student.select(dim, 0).shape)), None
        factor = (upstream.unsqueeze(dim) if by_row else upstream) * (scale / temperature)
        return d_student * factor, None if d_teacher is None else d_teacher * factor, None


def portable(layer: Inputs[Tensor], options: Options) -> Tensor:
    """On a CPU, the bare softmaxes if the result shows that they were enough."""
    student, teacher = layer.student, layer.teacher
    if not (student.is_contiguous() and teacher.is_contiguous()):
        layer = Inputs(with_grad_layout(student), with_grad_layout(teacher), *layer[2:])
    if backends.host_can_read(student):
        loss = _bare_loss(layer, options)
        if loss is None and student.dtype != torch.float64:
            wide = layer._replace(student=layer.student.double(), teacher=layer.teacher.double())
            return portable(wide, options).to(student.dtype)
        if loss is not None:
            return loss
    return formula(layer, options, _precise_divergence)


def _bare_loss(layer: Inputs[Tensor], options: Options) -> Tensor | None:
    """The loss, or None if it is not finite or not accurate, or a coefficient is learned."""
    student, teacher, labels, weight = layer.student, layer.teacher, layer.labels, layer.weight
    dim, reduction, coefficients = options.dim, options.reduction, _coefficients(layer, options)
    if any([isinstance(each, Tensor) and each.requires_grad for each in coefficients]):
        return None
    temperature, kd_weight, ce_weight = map(float, coefficients)
    scale, rows = kd_weight * temperature**2, student.numel() // student.shape[dim]
    if weight is None and reduction == "mean":
        loss = _Divergence.apply(student, teacher, (temperature, dim, scale / rows, False))
        typical = loss.item()
    else:
        losses, rows = _Divergence.apply(student, teacher, (temperature, dim, scale, True)), 1
        loss = reduce(losses, weight, reduction)
        typical = reduce(losses.detach(), weight, "mean").item()
    # Each row is off by about one rounding, and a mean of many by less. Five digits must stay.
    least = torch.finfo(student.dtype).eps * 1e5 / min(math.sqrt(rows), 10)
    if not least * abs(scale) <= abs(typical) < math.inf:
        return None
    if labels is None:
        return loss
    hard = row_cross_entropy(student, labels, dim, ignore_index=options.ignore_index)
    labelled = labels != options.ignore_index
    hard = reduce(hard, labelled if weight is None else labelled * weight, reduction)
    return loss.add(hard, alpha=ce_weight) if math.isfinite(hard.detach().sum()) else None


def row_cross_entropy(logits: Tensor, labels: Tensor, dim: int, **options: Any) -> Tensor:
    """torch's cross-entropy of each row, on class indices or probabilities, along any axis."""
    rows = without_classes(logits.shape, dim)
    if dim != 1:
        logits = logits.movedim(dim, -1).reshape(-1, logits.shape[dim])
        soft = labels.is_floating_point()
        labels = labels.movedim(dim, -1).reshape(logits.shape) if soft else labels.reshape(-1)
    return F.cross_entropy(logits, labels, reduction="none", **options).view(rows)


def _kernels() -> Kernels[Inputs[Tensor], Options]:
    from ..kernels.kd.plan import Call

    return Call


KD = Loss("kd", Inputs, Options, formula, portable, _kernels)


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


def without_classes(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return shape[:dim] + shape[dim + 1 :]


def _coefficient(value: Any, name: str, logits: Tensor) -> tuple[Tensor | None, float]:
    """A value that may change at each step: as a tensor beside the logits, or else as a number."""
    above = 0 if name == "temperature" else -1e30
    value = value.item() if isinstance(value, np.generic) else value
    is_number = type(value) is float or isinstance(value, Real)
    if not is_number:
        value = torch.as_tensor(value)
        if value.numel() != 1:
            raise ValueError(f"{name} must be one value, not of shape {tuple(value.shape)}")
    if (is_number or backends.host_can_read(value)) and not above < value < 1e30:
        raise ValueError(f"{name} must be finite{' and above 0' * (above == 0)}, not {value}")
    if not is_number:
        return value.reshape(()).to(logits.device, non_blocking=not logits.is_cpu), 1.0
    # An operator's numbers are constants to torch.compile.
    if torch.compiler.is_compiling():
        return arguments.scalar(value, logits), 1.0
    return None, float(value)


def _checked_labels(labels: Tensor, logits: Tensor, dim: int, ignored: int) -> Tensor:
    rows, classes = without_classes(logits.shape, dim), logits.shape[dim]
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, not {type(labels).__name__}")
    if labels.is_floating_point() or labels.shape != rows:
        raise ValueError(
            f"labels are {labels.dtype} of shape {tuple(labels.shape)}; logits of shape "
            f"{tuple(logits.shape)} need integer class indices of shape {tuple(rows)}"
        )
    labels = arguments.same_device(logits, labels, "labels").long()
    if backends.host_can_read(labels) and labels.numel():
        low, high = torch.aminmax(labels)
        inside = int(low) >= 0 and int(high) < classes
        if not inside and (((labels < 0) | (labels >= classes)) & (labels != ignored)).any():
            raise ValueError(f"labels must be from 0 to {classes - 1}, or {ignored} for none")
    return labels


@KD.function
def kd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    temperature: Number = 4.0,
    *,
    dim: int | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    labels: Tensor | None = None,
    kd_weight: Number = 1.0,
    ce_weight: Number = 1.0,
    ignore_index: int = -100,
    binary: bool = False,
) -> Job[Inputs[Tensor], Options]:
    """`kd_weight * T**2 * KL(teacher, student)`, plus `ce_weight * cross_entropy` given labels.

    `dim` is the class axis. `weight` and `labels` have one value for each row of classes.
    The cross-entropy's mean is over the labelled rows. With `binary`, each logit is a row of two.
    """
    if not (isinstance(student_logits, Tensor) and isinstance(teacher_logits, Tensor)):
        raise TypeError("kd_loss takes two tensors of logits. For a model output, pass `.logits`.")
    logits = {"student_logits": student_logits, "teacher_logits": teacher_logits}
    ((student, teacher),) = arguments.zip_layers(None, **logits)
    shape = student.shape
    if shape != teacher.shape:
        advice = "both need the same samples and classes; slice a padded vocabulary"
        raise arguments.mismatch("student_logits", student, "teacher_logits", teacher, advice)
    if binary:
        if isinstance(weight, Tensor) and 0 < weight.ndim == len(shape) - 1:
            weight = weight.unsqueeze(class_axis(shape, dim))
        student, teacher = F.pad(student[..., None], (1, 0)), F.pad(teacher[..., None], (1, 0))
        shape, dim = student.shape, -1
    dim, ignore_index = class_axis(shape, dim), int(ignore_index)
    if shape[dim] == 1:
        raise ValueError(
            f"logits of shape {tuple(shape)} have one class on axis {dim}, and its softmax is "
            "always 1. If each logit is a yes or no, pass binary=True."
        )
    if labels is not None:
        labels = _checked_labels(labels, student, dim, ignore_index)
    if weight is not None:
        if isinstance(weight, Tensor) and weight.ndim == len(shape) and weight.shape[dim] == 1:
            weight = weight.squeeze(dim)
        arguments.checked_weight(weight, without_classes(shape, dim), student)
    held_t, number_t = _coefficient(temperature, "temperature", student)
    held_kd, number_kd = _coefficient(kd_weight, "kd_weight", student)
    held_ce, number_ce = _coefficient(ce_weight, "ce_weight", student)
    layer = Inputs(student, teacher, labels, weight, held_t, held_kd, held_ce)
    options = Options(dim, ignore_index, reduction, number_t, number_kd, number_ce)
    return arguments.reduced(Job([layer], options))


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
        dim: int | None = None,
        reduction: str = "mean",
        kd_weight: Number = 1.0,
        ce_weight: Number = 1.0,
        ignore_index: int = -100,
        binary: bool = False,
    ) -> None:
        super().__init__()
        self.binary = binary
        self.temperature, self.dim, self.reduction = temperature, dim, reduction
        self.kd_weight, self.ce_weight, self.ignore_index = kd_weight, ce_weight, ignore_index

    def forward(
        self,
        student_logits: Tensor,
        teacher_logits: Tensor,
        labels: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        names = "temperature", "dim", "reduction", "kd_weight", "ce_weight", "ignore_index"
        options = {name: getattr(self, name) for name in names}
        return kd_loss(
            student_logits,
            teacher_logits,
            labels=labels,
            weight=weight,
            binary=self.binary,
            **options,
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
