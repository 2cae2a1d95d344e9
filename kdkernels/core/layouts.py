"""Copies of a tensor in the memory order of another."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import backends

_FEW = 2**15  # elements, below which a plain copy is the quicker


def laid_out_as(grad: Any, tensor: Tensor) -> Any:
    """With the strides that `empty_like` promises. None stays so."""
    if grad is None or grad.stride() == tensor.stride():
        return grad
    promised = torch.empty_like(tensor)
    return grad if grad.stride() == promised.stride() else promised.copy_(grad)


def turned_like(x: Tensor, other: Tensor) -> Tensor | None:
    """`x` with its channels first or last as `other` has them, if a CPU has a quick way there.

    An operator on two layouts takes up to 20 times as long as on one. Of torch's operators, only
    `channel_shuffle` transposes a batch of matrices with vector instructions.
    """
    if not backends.host_can_read(x) or x.numel() < _FEW or x.ndim < 3 or x.dtype != torch.float32:
        return None
    to_last = other.stride(1) == 1
    source = x if to_last else x.movedim(1, -1)
    if (x.stride(1) == 1) == to_last or not source.is_contiguous():
        return None
    samples, channels, *positions = x.shape
    pixels = source.view(samples, 1, 1, -1).permute(0, 3, 1, 2)  # a sample is one pixel's channels
    turned = F.channel_shuffle(pixels, channels if to_last else pixels.shape[1] // channels)
    return turned.view(samples, *positions, -1).movedim(-1, 1) if to_last else turned.view(x.shape)
