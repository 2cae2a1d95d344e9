"""The divergences in torch's operators, by the algebra of the kernel.

Here r are the student's probabilities, q the teacher's, and v = log(q / r). While the two are far
apart, their ratio gives v well enough. Nearer, v comes from the difference of the logits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import backends, maths
from ...core.portable import Result, WithBackward
from .inputs import Inputs, Options, coefficients, without_classes
from .softmax import softmax

# The Taylor series of (exp(u) - 1 - u) / u**2. Below NEAR, 6 terms fill float32 and 14 float64.
NEAR, SERIES = 0.5, tuple(1 / math.factorial(k) for k in range(2, 16))
_FEW = 2**14  # logits, for which a look ahead costs more than it can save
_Compared = tuple[Tensor, Tensor, Tensor]  # q, the gap r - q, and v
_Rows = tuple[Tensor | None, Any]  # their weights, and `maths.divisor` of those


def _exact_ratio(logits: Sequence[Tensor], rate: Any, tops: Any, peaks: Any) -> Tensor:
    """v, from each side's largest logits and largest probabilities."""
    student, teacher = logits
    v = teacher - student
    part = v - teacher  # an offset between the models rounds v, and this finds by how much
    rounding = (teacher - (v - part)).sub_(student + part)
    rounding.masked_fill_(rounding != rounding, 0)  # Inductor vectorises no isnan or nan_to_num
    if not (backends.host_can_read(v) and math.isfinite(v.sum())):
        v.masked_fill_(student == teacher, 0)  # for a class that is -inf on both sides
    return v.sub_(tops[1] - tops[0]).add_(rounding).mul_(rate).add_((peaks[1] / peaks[0]).log_())


def _all_near(logits: Sequence[Tensor], q: Tensor, rate: float, dim: int) -> Tensor | None:
    """v but for a constant in each row, if the logits differ so little that it needs no r."""
    v = logits[1] - logits[0]
    low, high = [each.item() * rate for each in torch.aminmax(v)]
    if not low <= 0 <= high < low + NEAR:
        return None
    return torch.add((v * q).sum(dim, keepdim=True).mul_(-rate), v, alpha=rate, out=v)


def _guarded(logits: Sequence[Tensor], rate: Any, dim: int) -> _Compared:
    """For any logits, with no look at them."""
    tops = [x.amax(dim, keepdim=True).clamp_(min=torch.finfo(x.dtype).min) for x in logits]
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


def _kl(p: Tensor, gap: Tensor, y: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return KL(p, m) and a refined gap, given y = log(p / m) and gap = m - p."""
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


def _mixture(found: _Compared, beta: float, series: bool) -> tuple[Tensor, Tensor, Tensor]:
    """r, log(r / m) and log(q / m), with m = r (1 + beta (exp(v) - 1)). It overwrites v."""
    q, gap, v = found
    limit = 60.0 if v.itemsize == 8 else 24.0  # past which the 1 is lost in rounding
    bounded = v.clamp(max=limit)
    if series:
        mixed = bounded.expm1().mul_(beta).log1p_()
    else:
        mixed = bounded.exp().mul_(beta).add_(1 - beta).log_()
    own = v.sub_(limit).clamp_(min=0).add_(mixed).neg_()
    return (q + gap).clamp_(min=0), own, bounded.sub_(mixed)


def _far(found: _Compared, options: Options, needs: Any) -> WithBackward[Any]:
    """Each row's divergence. It overwrites v, which may be NaN or -inf where q is 0.

    Backward takes a factor for each row, and leaves out that of the temperature.
    """
    (q, gap, v), dim, beta = found, options.dim, options.beta
    if beta:  # the gaps of the two KLs cancel
        r, own, theirs = _mixture((q, gap, v.nan_to_num_(0, math.inf, -80)), beta, series=False)
        own, theirs = own.mul_(r).mul_(1 - beta), theirs.mul_(q).mul_(beta)
        sums = own.sum(dim, keepdim=True)
        rows = theirs.sum(dim, keepdim=True).add_(sums).clamp_(min=0)
    else:
        r, own, theirs, sums = q, gap, v.mul_(q), gap.sum(dim, keepdim=True)
        rows = theirs.nansum(dim, keepdim=True).add_(sums)  # NaN in the logits reaches the sums
    theirs = theirs.nan_to_num_(0) if needs[1] else q
    return rows, lambda factor: (
        own.addcmul_(r, sums, value=-1).mul_(factor) if needs[0] else None,
        _centred(theirs, q, dim).mul_(factor) if needs[1] else None,
    )


def _near(found: _Compared, options: Options, needs: Any) -> WithBackward[Any]:
    """Each row's divergence, by the series where the two sides are close. See `_far`."""
    (q, gap, v), dim, beta = found, options.dim, options.beta
    rows, gap = _kl(q, gap, v, dim)
    # The gaps should sum to 0. What they sum to is the error of the two normalisers.
    drift = gap.sum(dim, keepdim=True)
    excess = drift.log1p()
    gap = gap.addcmul_(q, drift, value=-1).mul_(1 / (1 + drift))
    if not beta:
        return rows.add_(excess - drift).clamp_(min=0), lambda factor: (
            gap.mul_(factor) if needs[0] else None,
            _centred(_linear(q, v), q, dim).mul_(factor) if needs[1] else None,
        )
    r, own, theirs = _mixture((q, gap, v + excess), beta, series=True)
    own_kl, their_kl = _kl(r, gap * -beta, own, dim)[0], _kl(q, gap * (1 - beta), theirs, dim)[0]
    return torch.lerp(own_kl, their_kl, beta).clamp_(min=0), lambda factor: (
        _centred(_linear(r, own), r, dim).mul_(factor * (1 - beta)) if needs[0] else None,
        _centred(_linear(q, theirs), q, dim).mul_(factor * beta) if needs[1] else None,
    )


def _reduced(rows: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    rows = rows if weight is None else rows * weight
    return rows.sum() if options.reduction != "none" else rows


def _by_series(found: _Compared, weight: Any, options: Options, needs: Any) -> WithBackward[Any]:
    rows, backward = _near(found, options, needs)
    return _reduced(rows, weight, options), backward


def _unseen(
    logits: Sequence[Tensor], rate: Any, weight: Any, options: Options, needs: Any
) -> WithBackward[Any]:
    """A row of weight 0 may hold NaN, which must reach nothing."""
    rows, backward = _near(_guarded(logits, rate, options.dim), options, needs)
    if weight is None:
        return _reduced(rows, weight, options), backward
    return _reduced(rows.masked_fill_(weight == 0, 0), weight, options), lambda factor: [
        x if x is None else x.masked_fill_(weight == 0, 0) for x in backward(factor)
    ]


def _soft(
    logits: Sequence[Tensor], rate: Any, rows: _Rows, options: Options, needs: Any
) -> tuple[Any, Callable[[Tensor], Any]]:
    """The rows' weighted divergences, added up unless the reduction is "none". See `maths.read`."""
    if options.beta > 0.5:  # the mixture is then nearer to the student
        mirror = options._replace(beta=1 - options.beta)
        total, mirrored = _soft(logits[::-1], rate, rows, mirror, needs[1::-1])
        return total, lambda factor: mirrored(factor)[::-1]

    (student, teacher), (weight, mass), dim = logits, rows, options.dim
    if not backends.host_can_read(student):
        return _unseen(logits, rate, weight, options, needs)
    rate = float(rate)
    q = softmax(teacher, rate, dim)
    if q.numel() > _FEW and (near := _all_near(logits, q, rate, dim)) is not None:
        return _by_series((q, near, near), weight, options, needs)
    r = softmax(student, rate, dim)
    v = (q / r).log_()
    found, apart = (q, r.sub_(q), v), options.reduction == "none"
    total, backward = _far(found, options, needs)
    total = _reduced(total, weight, options)
    count = mass if weight is None else mass / (weight.amax().item() or 1)
    seen = (total.sum() if apart else total).item()
    # Each row is off by about one rounding, and a mean of many by less. Five digits must stay.
    typical = seen / mass * (1 if apart else min(count**0.5, 10))
    if not math.isfinite(typical):
        return _unseen(logits, rate, weight, options, needs)
    if typical > (1.2e-2 if q.itemsize == 4 else 2.2e-11):
        return total if apart else seen, backward
    tops = [x.amax(dim, keepdim=True) for x in logits]
    peaks = [x.amax(dim, keepdim=True) for x in (torch.add(q, found[1], out=v), q)]
    exact = _exact_ratio(logits, rate, tops, peaks)
    return _by_series((q, found[1], exact), weight, options, needs)


def _labels_share(
    logits: Tensor, index: Tensor, weight: Tensor | None, dim: int
) -> tuple[Tensor, Callable[[], Tensor]]:
    """The labels' log-probabilities, and a way to all the probabilities. No NaN has weight 0."""
    if backends.host_can_read(logits):
        p = softmax(logits, 1, dim)
        if (picked := p.gather(dim, index)).amin().item() > 1e-30:
            return picked.log_(), lambda: p
    log_p = logits.log_softmax(dim)
    if weight is None:
        return log_p.gather(dim, index), log_p.exp_
    picked = log_p.gather(dim, index).masked_fill_(weight == 0, 0)
    return picked, lambda: log_p.exp_().masked_fill_(weight == 0, 0)


def _cross_entropy(
    logits: Tensor, labels: Tensor, rows: _Rows, options: Options, scale: Any
) -> tuple[Any, Callable[[Any, Tensor], Tensor]]:
    """The loss, which is NaN for a label that is no class. Backward adds to a gradient."""
    dim, last, index, (weight, mass) = options.dim, logits.shape[options.dim] - 1, labels, rows
    if not _all_count(labels, last, options.ignore_index):
        labelled, index = labels != options.ignore_index, labels.clamp(0, last)
        weight = labelled.to(logits.dtype) if weight is None else labelled * weight
        mass = maths.divisor(weight)
        weight = torch.where((index == labels) | (weight == 0), weight, math.nan)
    scale = scale / mass if options.reduction == "mean" else scale
    picked, probabilities = _labels_share(logits, index, weight, dim)

    def backward(upstream: Any, grad: Tensor) -> Tensor:
        p = probabilities()
        if backends.is_traced(p):  # a comparison fuses, and a scatter does not
            classes = torch.arange(last + 1, device=p.device).view(-1, *(1,) * (p.ndim - dim - 1))
            p = torch.where(classes == index, p - 1, p)
        else:
            p.scatter_(dim, index, -1, reduce="add")
        return grad.addcmul_(p, _factor(upstream * scale, weight, p))

    return maths.read(_reduced(picked, weight, options)) * -scale, backward


def _all_count(labels: Tensor, last: int, ignored: int) -> bool:
    if not backends.host_can_read(labels):
        return False
    low, high = map(Tensor.item, torch.aminmax(labels))
    return low >= 0 and high <= last and not low <= ignored <= high


def _factor(common: Any, weight: Tensor | None, like: Tensor) -> Tensor:
    return maths.held(common, like) if weight is None else weight * maths.held(common, like)


def portable(layer: Inputs[Tensor], options: Options, needs: Any) -> Result:
    student, teacher, labels, weight, _, _, _ = layer
    temperature, kd_weight, ce_weight = coefficients(layer, options)
    dim, unreduced, hard = options.dim, options.reduction == "none", None
    if weight is not None:
        shape = without_classes(student.shape, dim)
        weight = weight if weight.shape == shape else weight.expand(shape)
        weight = weight.to(dtype=student.dtype).unsqueeze(dim)
    mass = student.numel() // student.shape[dim] if weight is None else maths.divisor(weight)
    scale = kd_weight * temperature / (mass if options.reduction == "mean" else 1)
    losses, soft = _soft((student, teacher), 1 / temperature, (weight, mass), options, needs)
    losses = losses * (scale * temperature)
    if labels is not None:
        part, hard = _cross_entropy(
            student, labels.unsqueeze(dim), (weight, mass), options, ce_weight
        )
        losses += part

    def backward(upstream: Tensor) -> Any:
        upstream = upstream.unsqueeze(dim) if unreduced else maths.read(upstream)
        own, theirs = soft(_factor(upstream * scale, weight, student))
        own = hard(upstream, own) if hard is not None and needs[0] else own
        return own, theirs, None, None, None, None, None

    return losses.squeeze(dim) if unreduced else maths.held(losses, student), backward
