"""The small operations that the formulas are written in."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import backends

UNIT_FLOOR = 1e-12
_LONGEST_SUM = 2**12  # that one float32 accumulator may take


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def widest(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_mps else tensor.double()


def matrices(features: Tensor) -> Tensor:
    """(N, C, ...) as (N, C, P)."""
    return features.flatten(2) if features.ndim > 2 else features.unsqueeze(2)


def mean(values: Tensor) -> Tensor:
    """The mean, which for no values is 0."""
    return values.mean() if values.numel() else values.sum()


def root(squares: Tensor) -> Tensor:
    """The square root, with gradient 0 at 0."""
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def norm(vectors: Tensor) -> Tensor:
    """Along the last axis, which stays. The squares can neither overflow nor underflow."""
    if not vectors.numel():
        return vectors.sum(-1, keepdim=True)
    size = vectors.detach().abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return root((vectors / size).square().sum(-1, keepdim=True)) * size


def unit(vectors: Tensor, floor: float = UNIT_FLOOR, add_floor: bool = False) -> Tensor:
    """Scale the last axis to norm 1. A vector shorter than `floor` gets no gradient."""
    length = norm(vectors)
    scaled = vectors / (length + floor if add_floor else length.clamp(min=floor))
    return torch.where(length < floor, scaled.detach(), scaled)


def read(x: Tensor) -> Any:
    """One value as a number, if the host can read it. Arithmetic on that costs no operator."""
    return x if x.ndim or not backends.host_can_read(x) else x.item()


def held(value: Tensor | float, like: Tensor) -> Tensor:
    """The inverse of `read`. An operator takes longer to convert a number than this does."""
    if isinstance(value, float):
        fits = -3e38 < value < 3e38
        return like.new_full((), value) if fits else like.new_ones(()).mul_(value)
    return value


def sum_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`sum_to_size`, whose sums over several axes lose digits on a CPU once they are long."""
    while x.numel() > _LONGEST_SUM * math.prod(shape) and backends.host_can_read(x):
        sizes = (1,) * (x.ndim - len(shape)) + tuple(shape)
        x = x.sum(max(range(x.ndim), key=lambda axis: x.shape[axis] // sizes[axis]), keepdim=True)
    return x.sum_to_size(shape)


def weight_sums(weight: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Weights are often equal, so that the roundings of a long sum add up and do not cancel.

    A CPU takes such sums in compiled code, and over the pieces of a sliced or expanded tensor.
    """
    if weight.is_cpu and not backends.host_can_read(weight):
        return weight.double().sum_to_size(shape).to(dtype or weight.dtype)
    weight = weight.clone() if weight.is_cpu and not weight.is_contiguous() else weight
    return sum_to(weight, shape) if shape else weight.sum(dtype=dtype)


def divisor(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor | float:
    """The weights' sum, or infinity for 0: a mean over nothing is 0."""
    total = weight_sums(weight, (), dtype)
    if not total.requires_grad and backends.host_can_read(total):
        return total.item() or math.inf
    return total.masked_fill(total == 0, math.inf)


def reduce(losses: Tensor, weight: Tensor | None, reduction: str) -> Tensor:
    if weight is not None:
        weight = weight.to(losses.dtype)
        losses = losses * weight
    if reduction != "mean":
        return losses.sum() if reduction == "sum" else losses
    if weight is None:
        return mean(losses)
    return losses.sum() / (divisor(weight) * max(losses.numel() // max(weight.numel(), 1), 1))


def weighted(
    losses: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    weight: Tensor | None,
    reduction: str,
    summed_axis: int | None = None,
) -> Tensor:
    """Reduce `losses(*inputs)`. What has weight 0 is replaced first, so its NaN reaches nothing.

    `summed_axis` is an axis of the inputs that the losses lack.
    """
    if weight is not None:
        dropped = weight == 0
        if weight.requires_grad:  # its own gradient needs the loss wherever there is one
            dropped = dropped & ~losses(*inputs).detach().isfinite()
        if summed_axis is not None:
            dropped = dropped.expand(inputs[0].movedim(summed_axis, 0).shape[1:])
            dropped = dropped.unsqueeze(summed_axis)
        inputs = [torch.where(dropped, 1, each) for each in inputs]
    return reduce(losses(*inputs), weight, reduction)
