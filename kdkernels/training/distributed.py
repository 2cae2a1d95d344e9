"""The collectives that make data-parallel gradients equal one process's."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.maths import at_least_float32
from ..core.torch_private import assert_on_device


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def mean_over_ranks(value: Tensor) -> Tensor:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total / world_size()


def shares_of_mean(weight: Tensor, elements: int) -> Tensor:
    """Weights under which the ranks' sums average to the weighted mean over all of them.

    `weight` broadcasts to `elements` elements.
    """
    weight = at_least_float32(weight)
    total = mean_over_ranks(weight.sum() * (elements // max(weight.numel(), 1)))
    return weight / total.masked_fill(total == 0, 1)


def whole_batch(features: Tensor) -> Tensor:
    """Every rank's samples, with a gradient for this rank's own."""
    size = torch.full((), features.numel(), device=features.device)
    extremes = torch.stack([size, -size])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    assert_on_device(extremes.sum() == 0, "the ranks' features differ in shape: pad them alike")
    own = features.contiguous()
    pieces = [torch.empty_like(own) for _ in range(world_size())]
    dist.all_gather(pieces, own.detach())
    pieces[dist.get_rank()] = own
    return torch.cat(pieces)
