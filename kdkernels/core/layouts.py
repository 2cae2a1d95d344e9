"""Gives a gradient its input's layout, as the kernels do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .backends import is_eager


def all_usual(layer: Sequence[Tensor | None]) -> bool:
    """Whether all are contiguous, or all channels_last. The formulas keep those by themselves."""
    strided = [x for x in layer if x is not None and not x.is_contiguous()] if is_eager() else []
    maps = [x for x in layer if x is not None and x.ndim == 4] if strided else []
    last = all([x.is_contiguous(memory_format=torch.channels_last) for x in maps])
    return last and all([x.ndim == 4 for x in strided])


def with_grad_layout(tensor: Tensor) -> Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled() and is_eager()):
        return tensor
    # Only the strides are wanted; the memory is never touched.
    view, strides = tensor.view_as(tensor), torch.empty_like(tensor).stride()

    def restride(grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.stride() == strides:
            return grad
        return grad.new_empty_strided(grad.shape, strides).copy_(grad)

    view.register_hook(restride)
    return view
