"""The built-in heads as functions of their weights, which is what slicing and folding need.

A head is plain if it is exactly as it was built and has no hooks. It then treats samples apart.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core import backends, projection, slicing, torch_private
from .heads import (
    Halves,
    Masks,
    Pointwise,
    Size,
    VariationalFactor,
    cast_for,
    factor_hidden,
    masked,
    pointwise,
    resized,
)

Weights = Sequence[Any]  # each layer's weight, and its bias or None
KINDS = "pointwise", "factor", "folded"
_WIDEST = 32  # times the features. Activations are taken to be no more, to spare small heads a look
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d


class Plain(NamedTuple):
    kind: str
    weights: Weights  # in the dtype that the head computes in
    rows: int  # that a slice may have


def plain(head: nn.Module, student: Tensor, teacher: Tensor) -> Plain | None:
    """`head` for these features, or None if it must run as a module, or may as well."""
    size, samples = teacher.shape[2:], student.shape[0]
    most = _WIDEST * (student.numel() + teacher.numel()) // max(samples, 1)
    if type(head) is not VariationalFactor and slicing.rows_for(most, student) >= samples:
        return None
    layers: list[Any]
    kernels: Sequence[int | None]
    if type(head) is VariationalFactor:
        kind, layers, kernels = "factor", [head.align, head.conv1, head.conv2], [1, 3, 3]
    else:
        parts = list(head) if type(head) is nn.Sequential else [head]
        if not len(parts) % 2 or any([type(each) is not nn.ReLU for each in parts[1::2]]):
            return None
        kind, layers, kernels = "pointwise", parts[::2], [None] * (len(parts) // 2 + 1)
    usual = all([_is_usual(*pair) for pair in zip(layers, kernels, strict=True)])
    if not usual or any([torch_private.is_altered(each) for each in head.modules()]):
        return None
    weights: Weights = [x for layer in layers for x in _weights(layer)]
    if student.shape[1] != weights[0].shape[1] or (
        kind == "factor" and student.ndim != weights[0].ndim
    ):
        return None  # the module's own error says so best
    dtype = cast_for(student[:0], head).dtype
    if backends.is_autocast(student) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(student.device.type)
    elif dtype != weights[0].dtype:
        return None
    weights = [x if x is None else x.to(dtype) for x in weights]
    if kind == "factor" and _folding_pays(weights, student, size):
        kind, weights = "folded", _folded(weights)
    channels = [each.shape[0] for each in weights[2 * (kind == "folded") :: 2]]
    positions = max(math.prod(size), math.prod(student.shape[2:]))
    held = (sum(channels) + channels[-1] + max(channels)) * positions  # with their gradients
    return Plain(kind, weights, slicing.rows_for(held, weights[0], weights, positions))


def _weights(layer: Any) -> Weights:
    if type(layer) is Halves:
        joined = layer.joined()
        return joined["weight"], joined.get("bias")
    return layer.weight, layer.bias


def _is_usual(layer: Any, kernel: int | None) -> bool:
    layer = layer.layer if type(layer) is Halves else layer
    if type(layer) not in ((Pointwise,) if kernel is None else _CONVOLUTIONS):
        return False
    side = kernel or 1
    sizes = layer.kernel_size, layer.padding, layer.stride, layer.dilation
    wanted = [(each,) * len(layer.kernel_size) for each in (side, side // 2, 1, 1)]
    return list(sizes) == wanted and layer.groups == 1 and layer.padding_mode == "zeros"


def _folding_pays(weights: Weights, student: Tensor, size: Size) -> bool:
    """In multiplications: `align` and `conv1`, against the fold and one convolution."""
    (hidden, wide), narrow, taps = weights[2].shape[:2], student.shape[1], 3 ** len(size)
    own, resized = (len(student) * math.prod(each) for each in (student.shape[2:], size))
    apart = own * narrow * wide + resized * wide * hidden * taps
    return weights[1] is not None and (wide + resized) * (narrow + 1) * hidden * taps < apart


def _folded(weights: Weights) -> Weights:
    """`align` and `conv1` as one convolution, and `align`'s bias as one of a map of ones."""
    align, bias, conv1, *rest = weights
    taps = conv1.movedim(1, -1)
    return (
        (taps @ bias).unsqueeze(1),
        None,
        (taps @ align.flatten(1)).movedim(-1, 1).contiguous(),
        *rest,
    )


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](x, weight, bias, padding=weight.shape[2] // 2)


def apply(kind: str, weights: Weights, student: Tensor, size: Size | None, masks: Masks) -> Tensor:
    """What `heads.predict` gives for the head that these are the weights of."""
    x = masked(student, masks[0]).to(weights[0].dtype)
    pairs = list(zip(weights[::2], weights[1::2], strict=True))
    if kind == "pointwise":
        for weight, bias in pairs[:-1]:
            x = projection.relu_(pointwise(x, weight, bias))
        return resized(pointwise(x, *pairs[-1]), size, masks[0])
    if kind == "factor":
        align, conv1 = (functools.partial(_convolve, weight=w, bias=b) for w, b in pairs[:2])
        return _convolve(factor_hidden(align, conv1, x, size, masks), *pairs[2])
    # The ones meet the resizing, the mask and the zero padding just as the features do.
    x, ones = (
        masked(resized(each, size, masks[0]), masks[1]) for each in (x, torch.ones_like(x[:1, :1]))
    )
    hidden = _convolve(x, pairs[1][0], None).add_(_convolve(ones, pairs[0][0], pairs[1][1]))
    return _convolve(masked(projection.relu_(hidden), masks[1]), *pairs[2])
