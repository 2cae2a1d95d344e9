"""The Gaussian NLL, with a shared variance applied after the squared errors are summed."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import host_can_read
from ..reference import vid
from ..reference.common import reduce, widen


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
    count, readable = target.numel(), host_can_read(target)
    arguments = mean, stored, target, weight, reduction, raw, floor, constant
    if not count or (weight is not None and not readable):
        return vid.formula(*arguments)
    if stored is None:
        mean, stored = mean.chunk(2, 1)
    mean, stored, target = widen(mean, stored, target)
    unclamped = not raw and readable and stored.detach().amin().item() >= floor
    var = stored if unclamped else vid.variance(stored, raw, floor)
    # mse_loss takes fewer passes, but its gradient is always contiguous.
    squares = (
        F.mse_loss(mean, target, reduction="none")
        if mean.is_contiguous()
        else (mean - target).square()
    )
    summed = weight is None and reduction != "none"
    repeats = count // var.numel() if summed else 1
    ratios = (squares.sum_to_size(var.shape) if repeats > 1 else squares) / var
    losses = torch.add(ratios, var.log() + constant if constant else var.log(), alpha=repeats)
    if summed:
        return losses.sum() * (0.5 / count if reduction == "mean" else 0.5)
    loss = 0.5 * reduce(losses, weight, reduction)
    # Only if something is not finite does weight 0 need the reference's guards.
    return loss if weight is None or math.isfinite(loss.detach().sum()) else vid.formula(*arguments)
