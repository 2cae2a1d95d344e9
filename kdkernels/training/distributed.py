"""The collectives that make data-parallel gradients equal one process's."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ..core import torch_private
from . import items
from .taps.hooks import unwrapped

_averaged = WeakIdKeyDictionary()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def mean_over_ranks(value: Tensor) -> Tensor:
    total = value.detach().clone()
    dist.all_reduce(total)
    return total / world_size()


def has_shards(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on it. Importing its class would take a second."""
    return hasattr(type(module), "reshard")


def _sharded(model: nn.Module) -> list[Any]:
    return list(filter(has_shards, model.modules()))


def is_sharded(model: nn.Module) -> bool:
    return bool(_sharded(model))


def is_parallel(model: nn.Module) -> bool:
    """Whether FSDP or DDP averages the model's gradients by itself."""
    return any([isinstance(x, DistributedDataParallel) or has_shards(x) for x in unwrapped(model)])


def reshard(model: nn.Module) -> None:
    """After a forward, FSDP's root shows gathered copies of its parameters, which never train."""
    for module in _sharded(model):
        module.reshard()


def forget_root(model: nn.Module) -> None:
    """FSDP takes the first module that runs for its root, which the Distiller may yet become."""
    for module in _sharded(model):
        torch_private.forget_first_forward(module)


def average_outside(distiller: Any) -> None:
    """Keep the terms' parameters equal on all ranks, where only the student is wrapped."""
    if has_shards(distiller):
        return
    for parameter in distiller.terms.parameters():
        if parameter not in _averaged and type(parameter) is nn.Parameter:
            dist.broadcast(parameter.detach(), 0)
            _averaged[parameter] = parameter.requires_grad and parameter.register_hook(
                mean_over_ranks
            )


def reaching(loss: Tensor, output: Any) -> Tensor:
    """Add zeros that depend on the output, since its gradient starts FSDP's and DDP's work."""
    ends = [x.reshape(-1)[:0].sum() for _, x in items.tensors(output) if x.requires_grad]
    return sum([each.to(loss.dtype) for each in ends], loss)


def whole_batch(features: Tensor) -> Tensor:
    """Every rank's samples, with a gradient for this rank's own."""
    size = torch.full((), features.numel(), device=features.device)
    extremes = torch.stack([size, -size])
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    torch_private.assert_on_device(
        extremes.sum() == 0, "the ranks' features differ in shape: pad them alike"
    )
    own = features.contiguous()
    pieces = [torch.empty_like(own) for _ in range(world_size())]
    dist.all_gather(pieces, own.detach())
    pieces[dist.get_rank()] = own
    return torch.cat(pieces)
