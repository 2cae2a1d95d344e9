"""Variational information distillation: a Gaussian negative log-likelihood (Ahn et al., 2019)."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, T, Weight, arguments, backends, maths
from ..core.layouts import turned_like
from ..core.maths import at_least_float32, weighted
from ..core.portable import Result

Variance = Tensor | float | Sequence[Tensor | float]


class Inputs(NamedTuple, Generic[T]):
    mean: T
    var: T | None  # None: `mean` holds both along axis 1, means first
    target: T
    weight: T | None


class Options(NamedTuple):
    raw: bool  # the variance is softplus(var) + floor, and not var clamped at floor
    floor: float
    constant: float
    reduction: str


def variance(stored: Tensor, raw: bool, floor: float) -> Tensor:
    if raw:
        # Above the default threshold of 20, softplus is x only to nine digits.
        return F.softplus(stored, threshold=40) + floor
    # The clamp is straight-through, as in torch, and a negative variance becomes NaN.
    value = stored.detach()
    return torch.where(value < 0, torch.nan, value.clamp(min=floor)) + (stored - value)


def formula(layer: Inputs[Tensor], options: Options) -> Tensor:
    def nll(mean: Tensor, stored: Tensor, target: Tensor) -> Tensor:
        var = variance(stored, options.raw, options.floor)
        return 0.5 * (var.log() + (target - mean) ** 2 / var + options.constant)

    return weighted(nll, [*_halves(layer), layer.target], layer.weight, options.reduction)


def _halves(layer: Inputs[Tensor]) -> Sequence[Tensor]:
    return layer.mean.chunk(2, 1) if layer.var is None else (layer.mean, layer.var)


def portable(layer: Inputs[Tensor], options: Options, needs: Sequence[bool]) -> Result:
    if layer.weight is None or backends.host_can_read(layer.target):
        value, backward = _by_hand(layer, options, needs, guarded=False)
        if layer.weight is None or math.isfinite((value.sum() if value.ndim else value).item()):
            return value, backward
    return _by_hand(layer, options, needs, guarded=True)


def _softplus(raw: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """The variance and its slope. Once fused for a CPU, `exp` and `log` are the quicker way."""
    if not (raw.is_cpu and backends.is_traced(raw)):
        return variance(raw, True, floor), raw.sigmoid()
    e = raw.clamp(max=40).exp_()
    total = e + 1
    rounding = (total - 1).sub_(e)
    softplus = total.log().addcdiv_(rounding, total, value=-1)
    return softplus.clamp_(min=raw).add_(floor), e.div_(total)


def _weight_of_each(var: Tensor, weight: Tensor, repeats: int) -> Any:
    """The sum of the weights of the `repeats` elements that share each variance."""
    sizes = (1,) * weight.ndim + tuple(var.shape)
    both = zip(weight.shape, sizes[var.ndim :], strict=True)
    kept = [1 if other == 1 else own for own, other in both]
    sums = maths.read(maths.weight_sums(weight, kept if math.prod(kept) > 1 else ()))
    return sums * (repeats * math.prod(kept) // weight.numel())


def _shared_products(scaled: Tensor, difference: Tensor, var: Tensor) -> Tensor:
    """Summed over what shares a variance. Along memory, a norm does that with no temporary."""
    axes = tuple(range(2, scaled.ndim))
    if scaled is difference and backends.host_can_read(scaled) and scaled.numel() > 2**15 and axes:
        shared = math.prod(var.shape[-len(axes) :]) == 1
        if shared and scaled.is_contiguous() and 32 <= scaled.stride(1) <= 2**16:
            norms = torch.linalg.vector_norm(scaled, dim=axes, keepdim=True)
            return maths.sum_to(norms.square_(), var.shape)
    return maths.sum_to(scaled * difference, var.shape)


def _by_hand(layer: Inputs[Any], options: Options, needs: Any, guarded: bool) -> Result:
    """A shared variance is applied after the squared errors are summed.

    Only if `guarded` is what has weight 0 replaced, so that its NaN reaches nothing.
    """
    (mean, stored), (_, _, target, weight) = _halves(layer), layer
    raw, floor, constant, reduction = options
    turned, count, shape = turned_like(target, mean), target.numel(), stored.shape
    difference = mean - target if turned is None else torch.sub(mean, turned, out=turned)
    repeats = 1 if reduction == "none" else count // stored.numel()
    scaled = difference
    counts: Any = repeats
    if weight is not None:
        weight = weight.to(dtype=mean.dtype)
        counts = _weight_of_each(stored, weight, repeats) if repeats > 1 else weight
        if guarded:
            difference = difference.masked_fill_(weight == 0, 0)
            stored = torch.where(maths.held(counts, mean) == 0, 1, stored)
        scaled = difference * weight
        count = maths.divisor(weight) * (count // weight.numel()) if reduction == "mean" else 1
    var, slope = _softplus(stored, floor) if raw else (stored.clamp(min=floor), None)
    if not (raw or backends.host_can_read(stored)):  # or else it has been checked
        var.masked_fill_(stored < 0, math.nan)
    scale = 0.5 / count if reduction == "mean" else 0.5
    ratios = _shared_products(scaled, difference, var) if repeats > 1 else scaled * difference
    logs, inverse = var.log().add_(constant) if constant else var.log(), var.reciprocal_()
    ratios.mul_(inverse)
    if isinstance(counts, Tensor):
        value = ratios.addcmul(logs, counts)
    else:
        value = torch.add(ratios, logs, alpha=counts)

    def backward(upstream: Tensor) -> Any:
        _, var_needed, target_needed, _ = needs
        factor = inverse * maths.held(maths.read(upstream) * (2 * scale), mean)
        d_var: Any = None
        d_mean = scaled.mul_(factor)
        if var_needed or layer.var is None:
            d_var = torch.rsub(ratios, counts / 2, alpha=0.5).mul_(factor)
            d_var = d_var if slope is None else d_var.mul_(slope)
            d_var = d_var if d_var.shape == shape else maths.sum_to(d_var, shape)
        d_target = -d_mean if target_needed else None
        if layer.var is None:
            return torch.cat([d_mean, d_var], 1), None, d_target, None
        return d_mean, d_var, d_target, None

    return (value if reduction == "none" else value.sum()).mul_(maths.held(scale, mean)), backward


def _kernels() -> Kernels[Inputs[Tensor], Options]:
    from ..kernels.vid.plan import Call

    return Call


VID = Loss(
    "vid",
    Inputs,
    Options,
    formula,
    portable,
    _kernels,
    features=("mean", "var", "target"),
    one_pass=True,
)


def _options(raw: bool, floor: float, constant: float, reduction: str) -> Options:
    name = "floor" if raw else "eps"
    floor = arguments.number(floor, name)
    if not 0 <= floor < 1e30:
        raise ValueError(f"{name} must be finite and at least 0, not {floor}")
    return Options(raw, floor, constant, reduction)


def _layer(mean: Tensor, var: Any, target: Tensor, weight: Any, name: str) -> Inputs[Tensor]:
    if not isinstance(var, Tensor):
        if not (
            isinstance(var, arguments.NUMBERS) or (isinstance(var, np.ndarray) and var.ndim == 0)
        ):
            raise TypeError(f"{name} must be a tensor or a number, not {type(var).__name__}")
        var = arguments.scalar(var, mean)
    elif var.shape != mean.shape and not arguments.broadcasts(var.shape, mean.shape):
        advice = "it must broadcast to that: per element, per channel as (C, 1, 1), or a scalar"
        raise arguments.mismatch(name, var, "the mean", mean, advice)
    var = arguments.floating(arguments.same_device(mean, var, name), name)
    return Inputs(mean, var, target, arguments.checked_weight(weight, mean.shape, mean))


@VID.function
def vid_loss(
    mean: Features,
    raw_var: Variance,
    target: Features,
    *,
    floor: float = 1e-6,
    weight: Weight = None,
    reduction: str = "mean",
    per_layer: bool = False,
) -> Job[Inputs[Tensor], Options]:
    """`0.5 * (log v + (target - mean)**2 / v)`, with `v = softplus(raw_var) + floor`.

    `raw_var` and `weight` broadcast to `mean`. What has weight 0 adds nothing, even if NaN.
    """
    layers, shared = [], {"raw_var": raw_var, "weight": weight}
    for m, t, v, w in arguments.zip_layers(shared, mean=mean, target=target):
        if m.shape != t.shape:
            advice = "they must be equal: use VIDLoss, whose head maps and resizes the student"
            raise arguments.mismatch("mean", m, "target", t, advice)
        layers.append(_layer(m, v, t, w, "raw_var"))
    return arguments.reduced(Job(layers, _options(True, floor, 0.0, reduction), per_layer))


@VID.function
def packed_vid_loss(
    packed: Features,
    target: Features,
    *,
    floor: float = 1e-6,
    weight: Weight = None,
    reduction: str = "mean",
    per_layer: bool = False,
) -> Job[Inputs[Tensor], Options]:
    """`vid_loss(*packed.chunk(2, 1), target)`, with one packed gradient and no copy."""
    layers = []
    for both, t, w in arguments.zip_layers({"weight": weight}, packed=packed, target=target):
        if t.ndim < 2 or both.shape != (t.shape[0], 2 * t.shape[1], *t.shape[2:]):
            advice = "packed needs twice the target's channels on axis 1, and its other sizes"
            raise arguments.mismatch("packed", both, "target", t, advice)
        layers.append(Inputs(both, None, t, arguments.checked_weight(w, t.shape, t)))
    return arguments.reduced(Job(layers, _options(True, floor, 0.0, reduction), per_layer))


@VID.function
def gaussian_nll_loss(
    input: Features,
    target: Features,
    var: Variance,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
    *,
    weight: Weight = None,
    per_layer: bool = False,
) -> Job[Inputs[Tensor], Options]:
    """As `torch.nn.functional.gaussian_nll_loss`, for any `var` that broadcasts.

    A negative variance is an error on the CPU, and NaN on a GPU, which is never waited for.
    """
    layers, shared = [], {"var": var, "weight": weight}
    for m, t, v, w in arguments.zip_layers(shared, input=input, target=target):
        if arguments.is_seen_negative(v):
            raise ValueError("var has a negative entry. For an unconstrained one, use vid_loss.")
        if isinstance(v, Tensor) and m.ndim and v.shape == m.shape[:-1]:
            v = v.unsqueeze(-1)
        if m.shape != t.shape:
            sizes = zip(m.shape[::-1], t.shape[::-1], strict=False)
            if not all([a == b or a == 1 or b == 1 for a, b in sizes]):
                raise arguments.mismatch("input", m, "target", t, "they must broadcast")
            shape = torch.broadcast_shapes(m.shape, t.shape)
            # The copies' gradients can cancel, so they are added before any is rounded.
            m, t = [x if x.shape == shape else at_least_float32(x).expand(shape) for x in (m, t)]
        layers.append(_layer(m, v, t, w, "var"))
    options = _options(False, eps, math.log(math.tau) if full else 0.0, reduction)
    return arguments.reduced(Job(layers, options, per_layer))


class GaussianNLLLoss(nn.Module):
    """`torch.nn.GaussianNLLLoss`, fused. See `functional.gaussian_nll_loss`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__()
        self.full, self.eps, self.reduction = full, eps, reduction

    def forward(self, input: Features, target: Features, var: Variance) -> Tensor:
        return gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)
