"""The Gaussian negative log-likelihood of variational information distillation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import arguments
from ..arguments import Features
from .common import dropped, evaluate, reduce, widen

Variance = Tensor | float | Sequence[Tensor | float]
Weight = Tensor | Sequence[Tensor | None] | None


def variance(stored: Tensor, raw: bool, floor: float) -> Tensor:
    if raw:
        # Above the default threshold of 20, softplus is x only to nine digits.
        return F.softplus(stored, threshold=40) + floor
    # The clamp is straight-through, as in torch, and a negative variance becomes NaN.
    value = stored.detach()
    return torch.where(value < 0, torch.nan, value.clamp(min=floor)) + (stored - value)


def formula(
    mean: Tensor,
    stored: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    raw: bool,
    floor: float,
    constant: float,
) -> Tensor:
    def losses(mean: Tensor, stored: Tensor, target: Tensor) -> Tensor:
        var = variance(stored, raw, floor)
        return 0.5 * (var.log() + (target - mean) ** 2 / var + constant)

    if stored is None:
        mean, stored = mean.chunk(2, 1) if mean.shape[1] else (mean, mean)
    inputs = widen(mean, stored, target)
    if weight is not None:
        drop = dropped(weight, lambda: losses(*inputs))
        inputs = [torch.where(drop, 1, each) for each in inputs]
    return reduce(losses(*inputs), weight, reduction)


def vid_loss(
    mean: Features,
    raw_var: Variance,
    target: Features,
    *,
    floor: float = 1e-6,
    weight: Weight = None,
    reduction: str = "mean",
    per_layer: bool = False,
) -> Tensor:
    return evaluate(
        formula, arguments.vid(mean, raw_var, target, floor, weight, reduction, per_layer)
    )


def packed_vid_loss(
    packed: Features,
    target: Features,
    *,
    floor: float = 1e-6,
    weight: Weight = None,
    reduction: str = "mean",
    per_layer: bool = False,
) -> Tensor:
    return evaluate(
        formula, arguments.packed_vid(packed, target, floor, weight, reduction, per_layer)
    )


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
) -> Tensor:
    job = arguments.gaussian_nll(input, target, var, full, eps, weight, reduction, per_layer)
    return evaluate(formula, job)
