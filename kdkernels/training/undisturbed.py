"""Runs models to look at them, and leaves no trace of it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from . import distributed


def sample(model: nn.Module) -> Tensor:
    """A tensor with the model's device and dtype."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        return tensor
    return torch.empty(0)


@contextmanager
def modes_kept(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        model.train(modes[0][1])  # a model's own `train` may do more than set the flags
        for module, training in modes:
            module.training = training


@contextmanager
def undisturbed(model: nn.Module, teacher: nn.Module | None) -> Iterator[None]:
    """The model works on copies of its buffers. Its modes and the random state are restored."""
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    copies = [buffer.clone() for _, _, buffer in buffers]
    for (module, name, _), copy in zip(buffers, copies, strict=True):
        setattr(module, name, copy)
    devices = list(
        {sample(x).device for x in (model, teacher) if x is not None} - {torch.device("cpu")}
    )
    kind = devices[0].type if devices else "cuda"
    try:
        with modes_kept(model), torch.random.fork_rng(devices, device_type=kind):
            yield
    finally:
        for (module, name, buffer), copy in zip(buffers, copies, strict=True):
            now = getattr(module, name, copy)
            # A cache that has grown stays, since the module may have noted its length.
            if now is copy or now is None or now.shape == buffer.shape:
                setattr(module, name, buffer)
        distributed.reshard(model)
