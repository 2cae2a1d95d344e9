"""The divergences in torch's operators, by the algebra of the kernel.

Here r are the student's probabilities, q the teacher's, and v = log(q / r). While the two are far
apart, their ratio gives v well enough. Nearer, v comes from the difference of the logits.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...core import backends
from ...core.portable import Result, WithBackward

if TYPE_CHECKING:
    from .forms import Inputs, Number, Options

# The Taylor series of (exp(u) - 1 - u) / u**2. Below NEAR, 6 terms fill float32 and 14 float64.
NEAR, SERIES = 0.5, tuple(1 / math.factorial(k) for k in range(2, 16))
_LANES = 16
_FEW = 2**14  # logits, for which a look ahead costs more than it can save
_Compared = tuple[Tensor, Tensor, Tensor]  # q, the gap r - q, and v


def _exact_ratio(logits: Sequence[Tensor], rate: Any, tops: Any, peaks: Any) -> Tensor:
    """v, from each side's largest logits and largest probabilities."""
    student, teacher = logits
    v = teacher - student
    part = v - teacher  # an offset between the models rounds v, and this finds by how much
    rounding = (teacher - (v - part)).sub_(student + part)
    rounding.masked_fill_(rounding != rounding, 0)  # Inductor does not vectorise isnan
    if not (backends.host_can_read(v) and math.isfinite(v.sum())):
        v.masked_fill_(student == teacher, 0)  # for a class that is -inf on both sides
    return v.sub_(tops[1] - tops[0]).add_(rounding).mul_(rate).add_((peaks[1] / peaks[0]).log_())


def _softmax_for(logits: Tensor, dim: int) -> Callable[[Tensor, int], Tensor]:
    """torch's is quickest along memory, unless the classes are too few to fill a vector."""
    if logits.shape[dim] >= _LANES:
        axis = logits.ndim - 1 if logits.stride(dim) == 1 else dim
    else:
        axis = 0 if dim == logits.ndim - 1 and logits.numel() > 32 * _LANES else dim
    if axis == dim:
        return torch.softmax
    return lambda x, dim: x.movedim(dim, axis).softmax(axis).movedim(axis, dim)


def _all_near(logits: Sequence[Tensor], q: Tensor, rate: float, dim: int) -> Tensor | None:
    """v but for a constant in each row, if the logits differ so little that it needs no r."""
    v = logits[1] - logits[0]
    low, high = [each.item() * rate for each in torch.aminmax(v)]
    if not low <= 0 <= high < low + NEAR:
        return None
    return torch.add((v * q).sum(dim, keepdim=True).mul_(-rate), v, alpha=rate, out=v)


def _guarded(logits: Sequence[Tensor], rate: Any, weight: Tensor | None, dim: int) -> _Compared:
    """For any logits, with no look at them."""
    logits = logits if weight is None else [torch.where(weight != 0, x, 0) for x in logits]
    tops = [x.amax(dim, keepdim=True).nan_to_num(math.nan, neginf=0) for x in logits]
    r, q = [((x - top) * rate).exp_() for x, top in zip(logits, tops, strict=True)]
    sums = [x.sum(dim, keepdim=True) for x in (r, q)]
    peaks = [1 / x.masked_fill((sums[0] == 0) & (sums[1] == 0), 1) for x in sums]
    q = q.mul_(peaks[1])
    return q, r.mul_(peaks[0]).sub_(q), _exact_ratio(logits, rate, tops, peaks)


def _linear(p: Tensor, y: Tensor) -> Tensor:
    """p y, which is 0 wherever p is."""
    finite = backends.host_can_read(y) and math.isfinite(y.sum())
    return p * y if finite else torch.where(p > 0, p * y, 0)


def _centred(slopes: Tensor, p: Tensor, dim: int) -> Tensor:
    """Slopes in the logits of a softmax sum to 0."""
    return slopes.addcmul_(p, slopes.sum(dim, keepdim=True), value=-1)


def _kl(p: Tensor, gap: Tensor, y: Tensor, dim: int, series: bool) -> tuple[Tensor, Tensor]:
    """Return KL(p, m), given y = log(p / m) and gap = m - p. The series also refines the gap."""
    if not series:
        return torch.addcmul(gap, p, y).sum(dim, keepdim=True), gap
    small = y.clamp(-NEAR, NEAR)
    *rest, second, last = [y.new_full((), x) for x in SERIES[: 14 if y.itemsize == 8 else 6]]
    curved = torch.addcmul(second, small, last, value=-1)
    for coefficient in rest[::-1]:
        curved = torch.addcmul(coefficient, curved, small, value=-1)
    linear = p * small
    curved.mul_(small).mul_(linear)
    if backends.host_can_read(y) and max(-y.amin(), y.amax()) < NEAR:
        return curved.sum(dim, keepdim=True), curved.sub_(linear)
    near = small == y
    rows = torch.where(near, curved, gap + _linear(p, y)).sum(dim, keepdim=True)
    return rows, torch.where(near, curved.sub_(linear), gap)


def _divergence(
    found: _Compared, options: "Options", needs: Any, series: bool, summed: bool = False
) -> WithBackward[Any]:
    """Of each row. Backward takes a factor for each row, and leaves out that of the temperature."""
    (q, gap, v), dim, beta = found, options.dim, options.beta
    if summed and not beta:
        rows = torch.addcmul(gap, q, v).sum()
    elif series or not beta:
        rows, gap = _kl(q, gap, v, dim, series)
    if series:  # the gaps should sum to 0. What they sum to is the error of the two normalisers
        drift = gap.sum(dim, keepdim=True)
        excess = drift.log1p()
        rows = rows.add_(excess - drift).clamp_(min=0)
        gap, v = gap.addcmul_(q, drift, value=-1).mul_(1 / (1 + drift)), v + excess if beta else v
    if not beta:
        return rows, lambda factor: (
            (gap if series else _centred(gap, q, dim)).mul_(factor) if needs[0] else None,
            _centred(_linear(q, v), q, dim).mul_(factor) if needs[1] else None,
        )
    # With m = r (1 + beta (exp(v) - 1)). Past the limit, the 1 is lost in rounding.
    r, limit = (q + gap).clamp_(min=0), 60.0 if v.itemsize == 8 else 24.0
    bounded = v.clamp(max=limit)
    if series:
        mixed = bounded.expm1().mul_(beta).log1p_()
    else:
        mixed = bounded.exp().mul_(beta).add_(1 - beta).log_()
    own, theirs = (limit - v).clamp_(max=0).sub_(mixed), bounded.sub_(mixed)
    own_kl = _kl(r, gap * -beta, own, dim, series)[0]
    their_kl = _kl(q, gap * (1 - beta), theirs, dim, series)[0]
    return torch.lerp(own_kl, their_kl, beta).clamp_(min=0), lambda factor: (
        _centred(_linear(r, own), r, dim).mul_(factor * (1 - beta)) if needs[0] else None,
        _centred(_linear(q, theirs), q, dim).mul_(factor * beta) if needs[1] else None,
    )


def _rows(
    logits: Sequence[Tensor], rate: Any, weight: Any, options: "Options", needs: Any
) -> WithBackward[Any]:
    """Each row's divergence, or only their sum where no more is needed."""
    if options.beta > 0.5:  # the mixture is then nearer to the student
        mirror = options._replace(beta=1 - options.beta)
        rows, mirrored = _rows(logits[::-1], rate, weight, mirror, needs[::-1])
        return rows, lambda factor: mirrored(factor)[::-1]
    (student, teacher), dim, typical = logits, options.dim, math.nan
    apart = options.reduction == "none"
    if backends.host_can_read(student):
        rate, size = float(rate), student.numel()
        factor = student.new_full((), rate)  # torch would convert a number at each use
        softmax = _softmax_for(student, dim)
        q = softmax(teacher if rate == 1 else teacher * factor, dim)
        if size > _FEW and (near := _all_near(logits, q, rate, dim)) is not None:
            return _divergence((q, near, near), options, needs, series=True)
        r = softmax(student if rate == 1 else student * factor, dim)
        v = (q / r).log_().nan_to_num_(0, math.inf, -80)
        gap, summed = r.sub_(q), weight is None and not apart
        rows, backward = _divergence((q, gap, v), options, needs, False, summed)
        if weight is None:
            total, count = (rows.sum() if rows.ndim else rows).item(), size // student.shape[dim]
        else:
            shares = weight / weight.amax()
            total, count = (rows * shares).sum().item(), shares.sum().item()
        # Each row is off by about one rounding, and a mean of many by less. Five digits must stay.
        typical = total / count * (1 if apart else min(count**0.5, 10))
    if not math.isfinite(typical):
        return _divergence(_guarded(logits, rate, weight, dim), options, needs, series=True)
    if typical > (1.2e-2 if rows.itemsize == 4 else 2.2e-11):
        return rows, backward
    tops = [x.amax(dim, keepdim=True) for x in logits]
    peaks = [x.amax(dim, keepdim=True) for x in (torch.add(q, gap, out=v), q)]
    return _divergence((q, gap, _exact_ratio(logits, rate, tops, peaks)), options, needs, True)


def _cross_entropy(
    logits: Tensor, labels: Tensor, weight: Tensor, dim: int
) -> WithBackward[Tensor]:
    """Of each row, weighted. It is NaN for a label that is no class."""
    index, log_p = labels.clamp(0, logits.shape[dim] - 1), logits.log_softmax(dim)
    weight = weight.masked_fill((index != labels) & (weight != 0), math.nan)

    def backward(upstream: Tensor) -> Tensor:
        factor = weight * upstream
        grad = log_p.exp_().mul_(factor).scatter_add_(dim, index, -factor)
        return grad.masked_fill_(weight == 0, 0)

    return torch.where(weight == 0, 0, log_p.gather(dim, index) * -weight), backward


def _shares(weight: Tensor, reduction: str) -> Tensor:
    total = weight.sum() if reduction == "mean" else None
    return weight if total is None else weight / total.masked_fill(total == 0, 1)


def portable(
    layer: "Inputs[Tensor]", options: "Options", needs: Any, numbers: "list[Number]"
) -> Result:
    student, teacher, dim, reduction = layer.student, layer.teacher, options.dim, options.reduction
    (temperature, kd_weight, ce_weight), weight, labels = numbers, layer.weight, layer.labels
    scale, hard = kd_weight * temperature, None
    if weight is not None:
        weight = weight.to(student.dtype).expand(student.select(dim, 0).shape).unsqueeze(dim)
        scale = scale * _shares(weight, reduction)
    elif reduction == "mean":
        scale = scale * (student.shape[dim] / student.numel())
    rows, soft = _rows((student, teacher), 1 / temperature, weight, options, needs[:2])
    unreduced = reduction == "none"
    losses = rows * (scale * temperature)
    losses = losses.sum() if losses.ndim and not unreduced else losses
    if labels is not None:
        labelled = (labels != options.ignore_index).to(student.dtype).unsqueeze(dim)
        shares = _shares(labelled if weight is None else labelled * weight, reduction) * ce_weight
        entropy, hard = _cross_entropy(student, labels.unsqueeze(dim), shares, dim)
        losses = losses + (entropy if unreduced else entropy.sum())

    def backward(upstream: Tensor) -> Any:
        upstream = upstream.unsqueeze(dim) if unreduced else upstream
        own, theirs = soft(upstream * scale)
        own = own.add_(hard(upstream)) if hard is not None and needs[0] else own
        return own, theirs, None, None, None, None, None

    return losses.squeeze(dim) if unreduced else losses, backward
