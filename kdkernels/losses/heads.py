"""Layers that carry a student's features into the shape of a teacher's."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.backends import host_can_read, is_autocast
from ..core.torch_private import KeepsFloat32

Size = Sequence[int]
Masks = tuple[Tensor | None, Tensor | None]  # before and after resizing
Resize = Literal["interpolate", "pool"]
_INTERPOLATIONS = {1: "linear", 2: "bilinear", 3: "trilinear"}
_POOLS = {axes: getattr(F, f"adaptive_avg_pool{axes}d") for axes in _INTERPOLATIONS}


def resized(features: Tensor, size: Size | None, mask: Tensor | None = None) -> Tensor:
    """Interpolate the axes after the channels to `size`, from the positions that `mask` keeps."""
    if size is None or tuple(size) == tuple(features.shape[2:]):
        return features
    _check_axes(features, size)
    if mask is not None:
        kept = resized(mask.to(features.dtype), size)
        return resized(masked(features, mask), size) / kept.masked_fill(kept == 0, 1)
    return F.interpolate(features, tuple(size), mode=_INTERPOLATIONS[len(size)])


def pooled_alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Average both down to the smaller size along each axis after the channels."""
    if first.shape[2:] == second.shape[2:]:
        return first, second
    _check_axes(first, second.shape[2:])
    size = tuple(min(a, b) for a, b in zip(first.shape[2:], second.shape[2:], strict=True))
    first, second = [
        x if x.shape[2:] == size else _POOLS[len(size)](x, size) for x in (first, second)
    ]
    return first, second


def _check_axes(features: Tensor, size: Size) -> None:
    if len(size) != features.ndim - 2 or len(size) not in _POOLS:
        raise ValueError(
            f"cannot resize features of shape {tuple(features.shape)} to positions {tuple(size)}; "
            "both need the same number of axes after the channels, from one to three"
        )


class Pointwise(nn.Conv2d):
    """A 1x1 convolution over any number of axes after the channels, or none."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = False) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return pointwise(input, self.weight, self.bias)


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.ndim == 4:
        if not _products_are_quicker(x, weight):
            return F.conv2d(x, weight, bias)
        if x.stride(1) != 1:
            y = torch.bmm(weight.flatten(1).expand(x.shape[0], -1, -1), x.flatten(2))
            return (y if bias is None else y.add_(bias[:, None])).unflatten(2, x.shape[2:])
    return F.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def _products_are_quicker(x: Tensor, weight: Tensor) -> bool:
    """From two samples on, a CPU's convolution takes about 200 µs to set up."""
    if not (host_can_read(x) and x.shape[0] > 1 and x.dtype.itemsize > 2):
        return False
    outputs, inputs, _, _ = weight.shape
    return outputs * inputs <= 2**14 and 0 < x.numel() * outputs <= 2**22 and x.shape[1] == inputs


def pointwise_head(
    inputs: int, hidden: int, outputs: int, bias: Tensor | None = None
) -> nn.Sequential:
    """Three 1x1 layers. Only the last has a bias, and only if given its initial value."""
    layers = Pointwise(inputs, hidden), nn.ReLU(), Pointwise(hidden, hidden), nn.ReLU()
    last = Pointwise(hidden, outputs, bias is not None)
    if bias is not None:
        last.bias = nn.Parameter(bias)
    return nn.Sequential(*layers, last)


class VariationalFactor(nn.Module):
    """A head that gives a mean and a variance for each element of the teacher's features.

    `axes` is the number of axes after the channels: 2 for images, 1 for token sequences.
    """

    def __init__(
        self,
        student_channels: int,
        teacher_channels: int,
        hidden_channels: int = 256,
        *,
        axes: int = 2,
    ) -> None:
        super().__init__()
        if axes not in (1, 2, 3):
            raise ValueError(f"this head convolves 1 to 3 axes, not {axes}; use another")
        convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
        self.align = convolution(student_channels, teacher_channels, 1)
        self.conv1 = convolution(teacher_channels, hidden_channels, 3, padding=1)
        self.conv2 = convolution(hidden_channels, 2 * teacher_channels, 3, padding=1)

    def forward(self, s: Tensor, size: Size | None = None) -> tuple[Tensor, Tensor]:
        mu, raw = self.conv2(factor_hidden(self.align, self.conv1, s, size, (None, None))).chunk(
            2, 1
        )
        # In float16 the floor would be subnormal, and 1 / variance would overflow.
        return mu, F.softplus(raw.to(torch.promote_types(raw.dtype, torch.float32))) + 1e-6


def factor_hidden(
    align: Callable[[Tensor], Tensor],
    conv1: Callable[[Tensor], Tensor],
    s: Tensor,
    size: Size | None,
    masks: Masks,
) -> Tensor:
    """What `conv2` reads. Masked positions are 0, as beyond the edge, so no padding leaks."""
    aligned = masked(resized(align(s), size, masks[0]), masks[1])
    return masked(F.relu(conv1(aligned)), masks[1])


class _Variances(KeepsFloat32, nn.ParameterDict):
    pass


class Halves(nn.Module):
    """A layer that gives means and then variances, with separate parameters for the two."""

    def __init__(self, layer: nn.Module, initial_raw: float) -> None:
        super().__init__()
        self.layer, self.mean, self.variance = layer, nn.ParameterDict(), _Variances()
        for name, parameter in list(layer.named_parameters(recurse=False)):
            mean, variance = (half.clone() for half in parameter.detach().chunk(2))
            variance = variance.fill_(initial_raw) if name == "bias" else variance
            self.mean[name], self.variance[name] = nn.Parameter(mean), nn.Parameter(variance)
            setattr(layer, name, None)

    def joined(self) -> dict[str, Tensor]:
        return {
            name: torch.cat([x, self.variance[name].to(x.dtype)]) for name, x in self.mean.items()
        }

    def forward(self, input: Tensor) -> Tensor:
        return torch.func.functional_call(self.layer, self.joined(), (input,))


def masked(features: Tensor, mask: Tensor | None) -> Tensor:
    return features if mask is None else torch.where(mask, features, 0)


def predict(
    head: nn.Module, student: Tensor, size: Size | None, masks: Masks = (None, None), *extra: object
) -> Tensor:
    """Run a head and bring its output to `size`. A `VariationalFactor`'s stays packed and raw."""
    student = cast_for(masked(student, masks[0]), head)
    if isinstance(head, VariationalFactor):
        return head.conv2(factor_hidden(head.align, head.conv1, student, size, masks))
    return resized(head(student, *extra), size, masks[0])


def cast_for(features: Tensor, module: nn.Module) -> Tensor:
    """Cast features to the module's dtype, if one of the two has 16 bits and autocast is off."""
    dtype = next(module.parameters(), features).dtype
    half = min(features.dtype.itemsize, dtype.itemsize) == 2
    return features.to(dtype) if half and not is_autocast(features) else features
