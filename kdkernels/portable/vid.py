"""The Gaussian NLL, with a shared variance applied after the squared errors are summed."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import host_can_read
from ..reference import vid
from ..reference.common import reduce, widen


class _Elementwise(torch.autograd.Function):
    """The summed loss with a variance per element, in half of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, var: Tensor, target: Tensor, scale: float) -> Tensor:
        difference = mean - target
        pull = difference / var
        ctx.save_for_backward(mean, var, target, pull)
        ctx.scale = scale
        return var.log().addcmul_(difference, pull).sum() * scale

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (mean, var, target, pull), factor = ctx.saved_tensors, upstream * ctx.scale
        if torch.is_grad_enabled():
            pull = (mean - target) / var
            by_var = (1 / var - pull * pull) * factor
        else:
            by_var = var.reciprocal().addcmul_(pull, pull, value=-1).mul_(factor)
        by_mean = pull * (2 * factor)
        return by_mean, by_var, -by_mean if ctx.needs_input_grad[2] else None, None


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
    count = target.numel()
    arguments = mean, stored, target, weight, reduction, raw, floor, constant
    if not count or (weight is not None and not host_can_read(target)):
        return vid.formula(*arguments)
    if stored is None:
        mean, stored = mean.chunk(2, 1)
    mean, stored, target = widen(mean, stored, target)
    unclamped = not raw and host_can_read(stored) and stored.detach().amin().item() >= floor
    var = stored if unclamped else vid.variance(stored, raw, floor)
    summed = weight is None and reduction != "none"
    scale = 0.5 / count if reduction == "mean" else 0.5
    if summed and var.shape == target.shape and host_can_read(target):
        loss = _Elementwise.apply(mean, var, target, scale)
        return loss + constant * count * scale if constant else loss
    # mse_loss takes fewer passes, but its gradient is always contiguous.
    squares = (
        F.mse_loss(mean, target, reduction="none")
        if mean.is_contiguous()
        else (mean - target).square()
    )
    repeats = count // var.numel() if summed else 1
    ratios = (squares.sum_to_size(var.shape) if repeats > 1 else squares) / var
    losses = torch.add(ratios, var.log() + constant if constant else var.log(), alpha=repeats)
    if summed:
        return losses.sum() * scale
    loss = 0.5 * reduce(losses, weight, reduction)
    # Only if something is not finite does weight 0 need the reference's guards.
    return loss if weight is None or math.isfinite(loss.detach().sum()) else vid.formula(*arguments)
