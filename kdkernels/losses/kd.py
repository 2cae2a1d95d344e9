"""Distillation of logits at a temperature (Hinton et al., 2015).

Throughout, r are the student's probabilities, q the teacher's, and u = log(r / q).
"""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core import arguments, backends
from ..core.arguments import Features
from ..core.job import Job, T
from ..core.layouts import with_grad_layout
from ..core.loss import Kernels, Loss
from ..core.maths import reduce, weighted
from .gram import gram_loss, gram_reference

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


def divergence(student: Tensor, teacher: Tensor, temperature: Tensor | float, dim: int) -> Tensor:
    """KL(teacher, student) of each row."""
    log_r, log_q = _log_probabilities(student, teacher, temperature, dim)
    q = log_q.exp()
    kl = (q * (log_q - log_r).masked_fill(q == 0, 0)).sum(dim)
    return kl - kl.detach().clamp(max=0)  # rounding can leave it just below 0


def formula(
    layer: Inputs[Tensor], options: Options, kl: Callable[..., Tensor] = divergence
) -> Tensor:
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


def _log_probabilities(
    student: Tensor, teacher: Tensor, temperature: Tensor | float, dim: int
) -> list[Tensor]:
    """`log_softmax(logits / T)` of both. A row that is -inf throughout on both sides is uniform."""
    absent = student.isneginf(), teacher.isneginf()
    empty = (absent[0] & absent[1]).all(dim, keepdim=True)
    return [
        (x.masked_fill(gone, 0) / temperature)
        .masked_fill(gone & ~empty, -math.inf)
        .log_softmax(dim)
        for x, gone in zip((student, teacher), absent, strict=True)
    ]


def _minus_log_probability(logits: Tensor, labels: Tensor, dim: int) -> Tensor:
    """NaN for a label that is no class."""
    if not logits.shape[dim]:
        return logits.sum(dim)
    index = labels.clamp(0, logits.shape[dim] - 1)
    picked = logits.log_softmax(dim).gather(dim, index)
    return (picked * torch.where(index == labels, -1, torch.nan)).squeeze(dim)


def _coefficients(layer: Inputs[Tensor], options: Options) -> list[Tensor | float]:
    held = layer.temperature
    held = held if held is None else torch.where(held > 0, held, torch.nan)
    numbers = options.temperature, options.kd_weight, options.ce_weight
    return [
        number if tensor is None else tensor.to(layer.student.dtype)
        for tensor, number in zip((held, layer.kd_weight, layer.ce_weight), numbers, strict=True)
    ]


def _precise_divergence(
    student: Tensor, teacher: Tensor, temperature: Tensor | float, dim: int
) -> Tensor:
    """`divergence` as the sum of q (exp(u) - 1 - u), which keeps its digits as r approaches q."""
    tops = [x.detach().amax(dim, keepdim=True).nan_to_num(neginf=0) for x in (student, teacher)]
    log_r, log_q = _log_probabilities(student - tops[0], teacher - tops[1], temperature, dim)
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
    series: Tensor | float = 0.0
    for coefficient in SERIES[: 14 if u.dtype == torch.float64 else 6][::-1]:
        series = series * u + coefficient
    shares = torch.where(near, q * u * u * series, r - q - q * plain)
    return shares.masked_fill(void & (q != 0), math.inf).sum(dim)


class _Divergence(torch.autograd.Function):
    """`scale` times the divergence: of each row, or of all together."""

    @staticmethod
    def forward(
        ctx: Any, student: Tensor, teacher: Tensor, setup: tuple[float, int, float, bool]
    ) -> Tensor:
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


def _job(
    student: Tensor,
    teacher: Tensor,
    temperature: float | Tensor,
    dim: int | None,
    weight: Tensor | None,
    reduction: str,
    labels: Tensor | None,
    kd_weight: float | Tensor,
    ce_weight: float | Tensor,
    ignore_index: int,
) -> Job[Inputs[Tensor], Options]:
    if not (isinstance(student, Tensor) and isinstance(teacher, Tensor)):
        raise TypeError("kd_loss takes two tensors of logits. For a model output, pass `.logits`.")
    ((student, teacher),) = arguments.zip_layers(student_logits=student, teacher_logits=teacher)
    shape = student.shape
    if shape != teacher.shape:
        advice = "both need the same samples and classes; slice a padded vocabulary"
        raise arguments.mismatch("student_logits", student, "teacher_logits", teacher, advice)
    dim, ignore_index = class_axis(shape, dim), int(ignore_index)
    if shape[dim] == 1:
        raise ValueError(
            f"logits of shape {tuple(shape)} have one class on axis {dim}, and its softmax is "
            f"always 1. For a binary logit x, pass torch.cat([x, torch.zeros_like(x)], {dim})."
        )
    if labels is not None:
        labels = _checked_labels(labels, student, dim, ignore_index)
    if weight is not None:
        if isinstance(weight, Tensor) and weight.ndim == len(shape) and weight.shape[dim] == 1:
            weight = weight.squeeze(dim)
        arguments.checked_weight(weight, without_classes(shape, dim), student)
    arguments.check_reduction(reduction)
    held_t, number_t = _coefficient(temperature, "temperature", student, above=0)
    held_kd, number_kd = _coefficient(kd_weight, "kd_weight", student)
    held_ce, number_ce = None, 1.0
    if labels is not None:
        held_ce, number_ce = _coefficient(ce_weight, "ce_weight", student)
    layer = Inputs(student, teacher, labels, weight, held_t, held_kd, held_ce)
    return Job([layer], Options(dim, ignore_index, reduction, number_t, number_kd, number_ce))


def _coefficient(
    value: Any, name: str, logits: Tensor, above: float = -1e30
) -> tuple[Tensor | None, float]:
    """A value that may change at each step: as a tensor beside the logits, or else as a number."""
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


def kd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    temperature: float | Tensor = 4.0,
    *,
    dim: int | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    labels: Tensor | None = None,
    kd_weight: float | Tensor = 1.0,
    ce_weight: float | Tensor = 1.0,
    ignore_index: int = -100,
) -> Tensor:
    """`kd_weight * T**2 * KL(teacher, student)`, plus `ce_weight * cross_entropy` given labels.

    `dim` is the class axis. `weight` and `labels` have one value for each row of classes.
    The cross-entropy's mean is over the labelled rows.
    """
    hard = labels, kd_weight, ce_weight, ignore_index
    return KD(_job(student_logits, teacher_logits, temperature, dim, weight, reduction, *hard))


def kd_reference(
    student_logits: Tensor,
    teacher_logits: Tensor,
    temperature: float | Tensor = 4.0,
    *,
    dim: int | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    labels: Tensor | None = None,
    kd_weight: float | Tensor = 1.0,
    ce_weight: float | Tensor = 1.0,
    ignore_index: int = -100,
) -> Tensor:
    hard = labels, kd_weight, ce_weight, ignore_index
    job = _job(student_logits, teacher_logits, temperature, dim, weight, reduction, *hard)
    return KD.reference(job)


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


def distillation_reference(
    student_logits: Tensor,
    teacher_logits: Tensor,
    student_features: Features,
    teacher_features: Features,
    T: float | Tensor = 3,
) -> Tensor:
    logits = kd_reference(student_logits, teacher_logits, T)
    return LOGIT_SHARE * logits + GRAM_SHARE * gram_reference(student_features, teacher_features)


class KDLoss(nn.Module):
    """See `functional.kd_loss`."""

    def __init__(
        self,
        temperature: float | Tensor = 4.0,
        *,
        dim: int | None = None,
        reduction: str = "mean",
        kd_weight: float | Tensor = 1.0,
        ce_weight: float | Tensor = 1.0,
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        self.temperature, self.dim, self.reduction = temperature, dim, reduction
        self.kd_weight, self.ce_weight, self.ignore_index = kd_weight, ce_weight, ignore_index

    def forward(
        self,
        student_logits: Tensor,
        teacher_logits: Tensor,
        labels: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        return kd_loss(
            student_logits,
            teacher_logits,
            self.temperature,
            dim=self.dim,
            weight=weight,
            reduction=self.reduction,
            labels=labels,
            kd_weight=self.kd_weight,
            ce_weight=self.ce_weight,
            ignore_index=self.ignore_index,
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
        return distillation_loss(
            student_logits, teacher_logits, student_features, teacher_features, self.T
        )
