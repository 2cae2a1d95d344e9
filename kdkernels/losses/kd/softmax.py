"""A softmax at a temperature, for logits that the host can read."""

import math

import torch
from torch import Tensor

_MODERATE = 8  # scaled logits up to this size lose no more to rounding than a few probabilities do


def softmax(logits: Tensor, rate: float, dim: int) -> Tensor:
    """Of `logits * rate`. A large product is rounded only once its row's largest is taken off.

    torch's own is the quicker on few logits, and on short rows in memory, where `amax` is slow.
    It cannot take the largest off first, so it serves only where the product is exact.
    """
    size, classes, in_rows = logits.numel(), logits.shape[dim], logits.stride(dim) == 1
    short = in_rows and classes < 256
    quicker = size <= 512 or (in_rows and classes >= 16 and (short or size <= 2**16))
    own = quicker and math.frexp(rate)[0] == 0.5
    worth_a_look = short and size > (2**17 if own else 2**14)
    moderate = worth_a_look and _largest(logits, dim) * rate < _MODERATE
    if own and not moderate:
        scaled = logits if rate == 1 else logits * logits.new_full((), rate)
        if dim == logits.ndim - 1:
            return scaled.softmax(dim)
        return scaled.movedim(dim, -1).softmax(-1).movedim(-1, dim)
    factor = logits.new_full((), rate / math.log(2))
    powers = logits * factor if moderate else (logits - logits.amax(dim, keepdim=True)).mul_(factor)
    return powers.div_(powers.exp2_().sum(dim, keepdim=True))


def _largest(logits: Tensor, dim: int) -> float:
    low, high = torch.aminmax(logits.movedim(dim, -1))  # which would copy another order of axes
    return max(high.item(), -low.item())
