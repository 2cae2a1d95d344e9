"""The checks that several losses make of their arguments."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from . import backends
from .job import Job, Layer, Pair

Features = Tensor | Sequence[Tensor]
Weight = Tensor | Sequence[Tensor | None] | None

POOL_ADVICE = "the positions must agree: pool the larger with adaptive_avg_pool2d"
SYMBOLS: Any = torch.SymFloat, torch.SymInt  # numbers that change between calls of a compiled graph
NUMBERS: Any = float, int, *SYMBOLS, Real
_LISTS = list, tuple, torch.nn.ParameterList
_FLOATS = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64))


def mismatch(name: str, tensor: Tensor, other_name: str, other: Tensor, advice: str) -> ValueError:
    shapes = f"{name} has shape {tuple(tensor.shape)} and {other_name} {tuple(other.shape)}"
    return ValueError(f"{shapes}; {advice}")


def zip_layers(shared: dict[str, Any] | None = None, **features: object) -> list[tuple[Any, ...]]:
    """Pair up two lists of layers. A `shared` argument that is no list goes with every layer."""
    (name, first), (other_name, second) = features.items()
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        rest = shared.values() if shared else ()
        if not (rest and any([isinstance(each, _LISTS) for each in rest])):
            return [(*floats(first, second, name, other_name), *rest)]
    columns: list[Any] = [each if isinstance(each, _LISTS) else (each,) for each in (first, second)]
    count = len(columns[0])
    if shared:
        columns += [x if isinstance(x, _LISTS) else (x,) * count for x in shared.values()]
    for column, column_name in zip(columns, [*features, *(shared or ())], strict=True):
        if len(column) != count or not count:
            raise ValueError(
                f"{name} has {count} layers, {_shapes(columns[0])}, and {column_name} "
                f"{len(column)}, {_shapes(column)}; pass lists of equal length, not empty"
            )
    layers = list(zip(*columns, strict=True))
    for index, layer in enumerate(layers):
        student, teacher = layer[:2]
        if not (isinstance(student, Tensor) and isinstance(teacher, Tensor)):
            kinds = f"got {type(student).__name__} and {type(teacher).__name__}"
            raise TypeError(f"{name} and {other_name} must be tensors or lists of them: {kinds}")
        same_device(columns[0][0], student, name)
        layers[index] = *floats(student, teacher, name, other_name), *layer[2:]
    return layers


def floats(first: Tensor, second: Tensor, name: str, other_name: str) -> tuple[Tensor, Tensor]:
    """Both in floating point, and on one device."""
    if first.dtype in _FLOATS and second.dtype in _FLOATS and first.device == second.device:
        return first, second
    return floating(first, name), floating(same_device(first, second, other_name), other_name)


def _shapes(layers: Iterable[object]) -> list[tuple[int, ...]]:
    return [tuple(getattr(layer, "shape", ())) for layer in layers]


def floating(tensor: Tensor, name: str) -> Tensor:
    if tensor.dtype in _FLOATS:
        return tensor
    if tensor.is_complex():
        raise TypeError(f"{name} is complex; pass real values, as from torch.view_as_real")
    return tensor.float()


def same_device(first: Tensor, tensor: Tensor, name: str) -> Tensor:
    if tensor.device == first.device:
        return tensor
    raise ValueError(f"{name} is on {tensor.device}, not on {first.device}; move it with .to()")


def pairs(
    student: Features, teacher: Features, least_axes: int = 2, same_positions: bool = False
) -> list[Pair[Tensor]]:
    layers = []
    for s, t in zip_layers(student=student, teacher=teacher):
        if s.ndim < least_axes or t.ndim < least_axes or s.shape[0] != t.shape[0]:
            raise mismatch("student", s, "teacher", t, "both must be (N, C, ...) with one N")
        if same_positions and s.shape[2:] != t.shape[2:]:
            raise mismatch("student", s, "teacher", t, POOL_ADVICE)
        layers.append(Pair(s, t, None))
    return layers


def broadcasts(shape: Sequence[int], onto: Sequence[int]) -> bool:
    """Several times as quick as `torch.broadcast_shapes`."""
    sizes = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all([own == 1 or own == other for own, other in sizes])


def number(value: Any, name: str) -> float:
    """A Python float from any one value, such as NumPy's."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} cannot be learned; pass a number")
    return float(value)


def scalar(value: Any, like: Tensor) -> Tensor:
    # A product keeps the value symbolic under torch.compile, where torch.full would fix it.
    one = like.new_ones((), dtype=torch.promote_types(like.dtype, torch.float32))
    return one * (value if isinstance(value, NUMBERS) else torch.as_tensor(value))


def is_seen_negative(x: Any) -> bool:
    """Whether a number or a tensor has a negative entry, where the host can look at once."""
    if not isinstance(x, Tensor):
        return isinstance(x, NUMBERS) and x < 0
    visible = backends.host_can_read(x) and x.dtype != torch.bool and x.numel() > 0
    return visible and x.detach().amin().item() < 0


def checked_weight(weight: Tensor | None, shape: Sequence[int], like: Tensor) -> Tensor | None:
    if weight is None:
        return None
    if not isinstance(weight, Tensor):
        raise TypeError("weight must be a tensor; to scale the whole loss, multiply it")
    if not broadcasts(weight.shape, shape):
        raise ValueError(
            f"weight has shape {tuple(weight.shape)} and must broadcast to {tuple(shape)}; "
            "add the missing axes, as in mask[:, None]"
        )
    if is_seen_negative(same_device(like, weight, "weight")):
        raise ValueError("weight has a negative entry; pass a mask or weights of at least 0")
    return weight


def reduced(job: Job[Layer, Any]) -> Job[Layer, Any]:
    """Check the option `reduction`."""
    reduction = job.options.reduction
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"unknown reduction {reduction!r}: choose 'mean', 'sum' or 'none'")
    if reduction == "none" and (len(job.layers) > 1 or job.per_layer):
        raise ValueError("reduction='none' takes one layer and no per_layer; call it for each")
    return job
