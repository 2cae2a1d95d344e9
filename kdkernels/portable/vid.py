"""The Gaussian NLL, with a shared variance applied after the squared errors are summed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import host_can_read
from ..reference import vid
from ..reference.common import widen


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
    if weight is not None or not count or reduction == "none":
        return vid.formula(mean, stored, target, weight, reduction, raw, floor, constant)
    if stored is None:
        mean, stored = mean.chunk(2, 1)
    mean, stored, target = widen(mean, stored, target)
    unclamped = not raw and host_can_read(stored) and stored.detach().amin().item() >= floor
    var = stored if unclamped else vid.variance(stored, raw, floor)
    # mse_loss takes fewer passes, but its gradient is always contiguous.
    squares = (
        F.mse_loss(mean, target, reduction="none")
        if mean.is_contiguous()
        else (mean - target).square()
    )
    repeats = count // var.numel()
    if repeats > 1:
        squares = squares.sum_to_size(var.shape)
    total = torch.add(squares / var, var.log(), alpha=repeats).sum()
    if constant:
        total = total + constant * count
    return total * (0.5 / count if reduction == "mean" else 0.5)
