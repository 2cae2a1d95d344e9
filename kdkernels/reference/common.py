"""Pieces that the references share."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import Job

Formula = Callable[..., Tensor]
UNIT_FLOOR = 1e-12


def evaluate(formula: Formula, job: Job) -> Tensor:
    losses = [formula(*layer, job.mode, *job.options) for layer in job.layers]
    if job.per_layer:
        return torch.stack(losses)
    return losses[0] if len(losses) == 1 else sum(losses[1:], losses[0])


def widen(*tensors: Tensor) -> list[Tensor]:
    """Cast to float32, or to float64 if any of them is."""
    dtypes = [tensor.dtype for tensor in tensors]
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    return [x if own == dtype else x.to(dtype) for x, own in zip(tensors, dtypes, strict=True)]


def matrices(features: Tensor) -> Tensor:
    """(N, C, ...) as (N, C, P)."""
    return features.flatten(2) if features.ndim > 2 else features.unsqueeze(2)


def products(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT` in their own dtype, under autocast too."""
    if not torch._C._is_any_autocast_enabled():
        return left @ right.mT
    with torch.autocast(left.device.type, enabled=False):
        return left @ right.mT


def mean(values: Tensor) -> Tensor:
    """The mean, which for no values is 0."""
    return values.mean() if values.numel() else values.sum()


def root(squares: Tensor) -> Tensor:
    """The square root, with gradient 0 at 0."""
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def unit(vectors: Tensor, floor: float = UNIT_FLOOR, add_floor: bool = False) -> Tensor:
    """Scale the last axis to norm 1. A vector shorter than `floor` gets no gradient."""
    norm = root(vectors.square().sum(-1, keepdim=True))
    scaled = vectors / (norm + floor if add_floor else norm.clamp(min=floor))
    return torch.where(norm < floor, scaled.detach(), scaled)


def dropped(weight: Tensor, unmasked_losses: Callable[[], Tensor]) -> Tensor:
    """Where the inputs must be replaced, so that NaN under weight 0 reaches no gradient."""
    if not weight.requires_grad:
        return weight == 0
    # The weight's own gradient needs the loss wherever there is one.
    return (weight == 0) & ~unmasked_losses().detach().isfinite()


def reduce(losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    if weight is not None:
        weight = weight.to(losses.dtype)
        losses = losses * weight
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if weight is None:
        return mean(losses)
    total = weight.sum() * (losses.numel() // max(weight.numel(), 1))
    return losses.sum() / total.masked_fill(total == 0, torch.inf)
