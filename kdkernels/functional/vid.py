"""The Gaussian negative log-likelihood of variational information distillation."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from ..portable.vid import formula
from ..reference.vid import Variance, Weight
from .dispatch import dispatch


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
    """`0.5 * (log v + (target - mean)**2 / v)`, with `v = softplus(raw_var) + floor`.

    `raw_var` and `weight` broadcast to `mean`. What has weight 0 adds nothing, even if NaN.
    """
    return dispatch(
        "vid", arguments.vid(mean, raw_var, target, floor, weight, reduction, per_layer), formula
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
    """`vid_loss(*packed.chunk(2, 1), target)`, with one packed gradient and no copy."""
    return dispatch(
        "vid", arguments.packed_vid(packed, target, floor, weight, reduction, per_layer), formula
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
    """As `torch.nn.functional.gaussian_nll_loss`, for any `var` that broadcasts.

    A negative variance is an error on the CPU, and NaN on a GPU, which is never waited for.
    """
    job = arguments.gaussian_nll(input, target, var, full, eps, weight, reduction, per_layer)
    return dispatch("vid", job, formula)
