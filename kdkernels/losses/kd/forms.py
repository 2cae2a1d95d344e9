"""The divergences between two tensors of logits: their formula and their portable forms.

Throughout, r are the student's probabilities, q the teacher's, and u = log(r / q).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import Kernels, Loss, T, backends
from ...core.layouts import with_grad_layout
from ...core.maths import reduce, weighted

Number = float | Tensor
COEFFICIENTS = "temperature", "kd_weight", "ce_weight"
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


def formula(layer: Inputs[Tensor], options: Options, kl: Callable = divergence) -> Tensor:
    dim, reduction, weight = options.dim, options.reduction, layer.weight
    temperature, kd_weight, ce_weight = coefficients(layer, options)
    logits = layer.student, layer.teacher
    soft = weighted(
        lambda s, t: kl(s, t, temperature, dim, options.beta), logits, weight, reduction, dim
    )
    loss = kd_weight * temperature**2 * soft
    return loss if layer.labels is None else loss + ce_weight * cross_entropy(layer, options)


def cross_entropy(layer: Inputs[Any], options: Options) -> Tensor:
    dim, labels, weight = options.dim, layer.labels, layer.weight
    assert labels is not None
    labelled = labels != options.ignore_index
    weight, inputs = (
        labelled if weight is None else labelled * weight,
        (layer.student, labels.unsqueeze(dim)),
    )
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
    held = held if held is None else torch.where(held > 0, held, torch.nan)
    tensors = held, layer.kd_weight, layer.ce_weight
    both = zip(tensors, (options.temperature, options.kd_weight, options.ce_weight), strict=True)
    return [number if x is None else x.to(layer.student.dtype) for x, number in both]


def _precise_divergence(
    student: Tensor, teacher: Tensor, temperature: Number, dim: int, beta: float
) -> Tensor:
    """`divergence` in sums of p (exp(x) - 1 - x), which keep their digits as r approaches q."""
    if beta > 0.5:  # the mixture is then nearer to the teacher
        return _precise_divergence(teacher, student, temperature, dim, 1 - beta)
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
    if not beta:
        shares = torch.where(near, q * _remainder(u), r - q - q * plain)
        return shares.masked_fill(void & (q != 0), math.inf).sum(dim)
    # With m = r (1 + beta (exp(-u) - 1)), this is log(m / r). Adding u gives log(m / q).
    x = (beta * (-u).expm1()).log1p()
    close = (1 - beta) * r * _remainder(x) + beta * q * _remainder(x + u)
    lowest = torch.finfo(r.dtype).min
    log_r, log_q = log_r.clamp(min=lowest), log_q.clamp(min=lowest)
    log_m = torch.logaddexp(log_q + math.log(beta), log_r + math.log1p(-beta))
    apart = beta * q * (log_q - log_m).masked_fill(q == 0, 0) + (1 - beta) * r * (
        log_r - log_m
    ).masked_fill(r == 0, 0)
    return torch.where(near, close, apart).sum(dim)


def _remainder(x: Tensor) -> Tensor:
    """exp(x) - 1 - x, for x below NEAR."""
    series: Number = 0.0
    for coefficient in SERIES[: 14 if x.dtype == torch.float64 else 6][::-1]:
        series = series * x + coefficient
    return x * x * series


def _bare_kl(p: Tensor, m: Tensor, dim: int, needs: Sequence[bool]) -> tuple[Any, Any, Tensor]:
    """The slopes of KL(p, m) in each side's logits, if needed, and its value. Overwrites m."""
    gap = m - p
    terms = torch.div(p, m, out=m).log_().nan_to_num_(0, math.inf, 0).mul_(p)
    drift, rows = gap.sum(dim, keepdim=True), terms.sum(dim, keepdim=True)  # the first is rounding
    d_p = terms.addcmul_(p, rows, value=-1) if needs[0] else None
    return d_p, gap.addcmul_(p, drift, value=-1) if needs[1] else None, rows + drift


class _Divergence(torch.autograd.Function):
    """`scale` times the divergence: of each row, or of all together."""

    @staticmethod
    def forward(ctx: Any, student: Tensor, teacher: Tensor, setup: tuple[Any, ...]) -> Tensor:
        (temperature, dim, beta, scale, by_row), ctx.setup = setup, setup
        r, q = [
            (x if temperature == 1 else x / temperature).softmax(dim) for x in (student, teacher)
        ]
        needs = ctx.needs_input_grad[:2]
        if beta == 0:
            d_teacher, d_student, rows = _bare_kl(q, r, dim, needs[::-1])
        elif beta == 1:
            d_student, d_teacher, rows = _bare_kl(r, q, dim, needs)
        else:
            m = torch.lerp(r, q, beta)
            d_student, _, own = _bare_kl(r, m.clone(), dim, (needs[0], False))
            d_teacher, _, theirs = _bare_kl(q, m, dim, (needs[1], False))
            rows = torch.lerp(own, theirs, beta)
        ctx.save_for_backward(student, teacher, d_student, d_teacher)
        return rows.squeeze(dim).clamp(min=0) * scale if by_row else rows.sum().mul_(scale)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        student, teacher, *slopes = ctx.saved_tensors
        temperature, dim, beta, scale, by_row = ctx.setup
        if torch.is_grad_enabled():
            vjp = torch.func.vjp(
                lambda s, t: divergence(s, t, temperature, dim, beta), student, teacher
            )
            return *vjp[1]((upstream * scale).expand(student.select(dim, 0).shape)), None
        factor = (upstream.unsqueeze(dim) if by_row else upstream) * (scale / temperature)
        factors = (factor * (1 - beta), factor * beta) if 0 < beta < 1 else (factor, factor)
        return *[x if x is None else x * y for x, y in zip(slopes, factors, strict=True)], None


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
    dim, reduction, numbers = options.dim, options.reduction, coefficients(layer, options)
    if any([isinstance(each, Tensor) and each.requires_grad for each in numbers]):
        return None
    temperature, kd_weight, ce_weight = map(float, numbers)
    scale, rows = kd_weight * temperature**2, student.numel() // student.shape[dim]
    if weight is None and reduction == "mean":
        loss = _Divergence.apply(
            student, teacher, (temperature, dim, options.beta, scale / rows, False)
        )
        typical = loss.item()
    else:
        losses, rows = (
            _Divergence.apply(student, teacher, (temperature, dim, options.beta, scale, True)),
            1,
        )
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
    from ...kernels.kd.plan import Call

    return Call


KD = Loss(
    "kd", Inputs, Options, formula, portable, _kernels, coefficients=COEFFICIENTS, one_pass=True
)


def without_classes(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return shape[:dim] + shape[dim + 1 :]
