"""Turns a model's mask into booleans that are true at a layer's real positions."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_HIDDEN = -5e3  # an additive mask has -1e4 or less at padding; a bias on positions is smaller
_POOLS = {1: F.adaptive_max_pool1d, 2: F.adaptive_max_pool2d, 3: F.adaptive_max_pool3d}


def real_positions(mask: Tensor, name: str) -> Tensor:
    """By the convention of an argument of that name. The device tells additive from 0/1."""
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"{name} is a {type(mask).__name__}, not a tensor: "
            "pass the padding as term_mask=, or term_mask=None if there is none"
        )
    inverted, attends = name.endswith("key_padding_mask"), "attention" in name or "attn" in name
    real = (mask == 0) if inverted else (mask != 0)
    if mask.dtype.is_signed and not inverted:
        additive = (mask < 0).any()
        if attends and mask.is_floating_point():
            additive = additive | ~real.any()  # no padding, which is likelier than nothing else
        real = (mask.float() > _HIDDEN).where(additive, real)
    return _attended(real) if attends and real.ndim > 2 else real


def _attended(mask: Tensor) -> Tensor:
    """Of (N, ..., queries, keys), the tokens that are seen and, if it is square, that see."""
    keys = mask.flatten(1, -2).any(1)
    return keys & mask.mT.flatten(1, -2).any(1) if mask.shape[-2] == mask.shape[-1] else keys


def is_attention(mask: Tensor, tokens: int) -> bool:
    return mask.ndim > 2 and mask.shape[-1] == tokens and mask.shape[-2] in (1, tokens)


def applies(mask: Tensor, position_axes: int) -> bool:
    """A mask on positions says nothing of a pooled vector, nor one on text of an image."""
    return mask.ndim == 1 or (position_axes > 0 and (mask.ndim > 2 or position_axes == 1))


def fitted(mask: Tensor, rows: Sequence[int], pool: bool = False) -> Tensor:
    """The mask in the shape (N, *positions). That of an image is pooled, or any with `pool`."""
    rows, given = tuple(rows), tuple(mask.shape)
    if mask.ndim == 1:
        mask = mask.view(-1, *(1,) * (len(rows) - 1)).expand(-1, *rows[1:])
    elif len(rows) == 2 and is_attention(mask, rows[1]):
        mask = _attended(mask)
    elif mask.ndim == len(rows) + 1 and mask.shape[1] == 1:
        mask = mask.squeeze(1)
    if mask.ndim == len(rows) and mask.shape[1:] != rows[1:] and (pool or len(rows) > 2):
        mask = _POOLS[len(rows) - 1](mask.unsqueeze(1).float(), rows[1:]).squeeze(1) != 0
    if mask.shape[1:] != rows[1:] or len(mask) not in (1, rows[0]):
        raise ValueError(
            f"the mask has shape {given} and a layer's positions {rows}. Name the argument that "
            "masks it with Tap(mask=), or give Tap(mask=None), or pass term_mask= of that shape."
        )
    return mask.expand(rows)


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def absent(logits: Tensor, mask: Tensor | None) -> Tensor:
    return logits if mask is None else torch.where(mask, logits, -torch.inf)
