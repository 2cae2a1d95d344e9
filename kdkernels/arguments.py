"""Checks each loss's arguments and puts them in the one form that every backend takes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import host_can_read

Features = Tensor | Sequence[Tensor]
Layer = tuple[Any, ...]  # tensors, or None for one that is left out


class Job(NamedTuple):
    """A layer's value is `formula(*layer, mode, *options)`."""

    layers: list[Layer]
    mode: str
    options: tuple[Any, ...] = ()
    per_layer: bool = False


def vid(
    mean: Features,
    raw_var: Any,
    target: Features,
    floor: float,
    weight: Any,
    reduction: str,
    per_layer: bool,
) -> Job:
    _check_floor(floor, "floor")
    layers = []
    for layer in _zip(mean=mean, target=target, shared={"raw_var": raw_var, "weight": weight}):
        own_mean, own_target, var, own_weight = layer
        if own_mean.shape != own_target.shape:
            raise _mismatch("mean", own_mean, "target", own_target, _ALIGN)
        var = _variance(var, own_mean, "raw_var")
        layers.append(_with_weight((own_mean, var, own_target), own_weight, own_mean.shape))
    return _reduced(layers, reduction, (True, floor, 0.0), per_layer)


def packed_vid(
    packed: Features, target: Features, floor: float, weight: Any, reduction: str, per_layer: bool
) -> Job:
    _check_floor(floor, "floor")
    layers = []
    for both, own_target, own_weight in _zip(
        packed=packed, target=target, shared={"weight": weight}
    ):
        shape = own_target.shape
        if len(shape) < 2 or both.shape != (shape[0], 2 * shape[1], *shape[2:]):
            advice = "packed needs twice the target's channels on axis 1, and its other sizes"
            raise _mismatch("packed", both, "target", own_target, advice)
        layers.append(_with_weight((both, None, own_target), own_weight, shape))
    return _reduced(layers, reduction, (True, floor, 0.0), per_layer)


def gaussian_nll(
    input: Features,
    target: Features,
    var: Any,
    full: bool,
    eps: float,
    weight: Any,
    reduction: str,
    per_layer: bool,
) -> Job:
    _check_floor(eps, "eps")
    layers = []
    for layer in _zip(input=input, target=target, shared={"var": var, "weight": weight}):
        mean, own_target, own_var, own_weight = layer
        if isinstance(own_var, Tensor):
            if own_var.shape == mean.shape[:-1] and mean.ndim:
                own_var = own_var.unsqueeze(-1)
            negative = (
                host_can_read(own_var) and own_var.numel() and own_var.detach().amin().item() < 0
            )
        else:
            negative = isinstance(own_var, int | float) and own_var < 0
        if negative:
            raise ValueError("var has a negative entry. For an unconstrained one, use vid_loss.")
        own_var = _variance(own_var, mean, "var")
        if mean.shape != own_target.shape:
            if not all(
                a == b or 1 in (a, b)
                for a, b in zip(mean.shape[::-1], own_target.shape[::-1], strict=False)
            ):
                raise _mismatch("input", mean, "target", own_target, "they must broadcast")
            mean, own_target = torch.broadcast_tensors(mean, own_target)
        layers.append(_with_weight((mean, own_var, own_target), own_weight, mean.shape))
    return _reduced(layers, reduction, (False, eps, math.log(2 * math.pi) * full), per_layer)


def kd(
    student: Tensor,
    teacher: Tensor,
    temperature: float | Tensor,
    dim: int | None,
    weight: Tensor | None,
    reduction: str,
    labels: Tensor | None,
    kd_weight: float,
    ce_weight: float,
    ignore_index: int,
) -> Job:
    if not (isinstance(student, Tensor) and isinstance(teacher, Tensor)):
        raise TypeError("kd_loss takes two tensors of logits. For a model output, pass `.logits`.")
    ((student, teacher),) = _zip(student_logits=student, teacher_logits=teacher)
    shape = student.shape
    if shape != teacher.shape:
        advice = "both need the same samples and classes; slice a padded vocabulary"
        raise _mismatch("student_logits", student, "teacher_logits", teacher, advice)
    dim = class_axis(shape, dim)
    rows = shape[:dim] + shape[dim + 1 :]
    if labels is not None:
        labels = _labels(labels, student, rows, shape[dim], ignore_index)
    if isinstance(weight, Tensor) and weight.ndim == len(shape) and weight.shape[dim] == 1:
        weight = weight.squeeze(dim)
    held, number = _temperature(temperature, student)
    layer = _with_weight((student, teacher, held, labels), weight, rows)
    return _reduced([layer], reduction, (dim, ignore_index, number, kd_weight, ce_weight), False)


def class_axis(shape: Sequence[int], dim: int | None) -> int:
    if dim is None and len(shape) > 2:
        raise ValueError(
            f"logits of shape {tuple(shape)} need dim: -1 for tokens (N, L, K), "
            "or 1 for segmentation (N, K, H, W)"
        )
    dim = -1 if dim is None else dim
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim={dim} is no axis of logits of shape {tuple(shape)}")
    return dim % len(shape)


def gram(student: Features, teacher: Features, mode: str, per_layer: bool) -> Job:
    layers = _features(student, teacher, least_axes=2)
    for s, t in layers:
        if s.shape[1] != t.shape[1]:
            advice = "the channels (axis 1) must agree: map the student's with a 1x1 convolution"
            raise _mismatch("student", s, "teacher", t, advice)
    return Job(layers, mode, (), per_layer)


def attention(student: Features, teacher: Features, p: float, variant: str, per_layer: bool) -> Job:
    if not 1 <= p <= 64:
        raise ValueError(f"p must be from 1 to 64, not {p}. Below 1 the gradient at 0 is infinite.")
    if variant not in ("code", "paper", "zoo"):
        raise ValueError(f"unknown variant {variant!r}: choose 'code', 'paper' or 'zoo'")
    return Job(_same_positions(student, teacher), variant, (p,), per_layer)


def nst(student: Features, teacher: Features, per_layer: bool) -> Job:
    return Job(_same_positions(student, teacher), "", (), per_layer)


def similarity(student: Features, teacher: Features, per_layer: bool) -> Job:
    return Job(_features(student, teacher, least_axes=1), "", (), per_layer)


def fsp(student: Sequence[Tensor], teacher: Sequence[Tensor], per_layer: bool) -> Job:
    maps = gram(student, teacher, "", False).layers
    if len(maps) < 2:
        raise ValueError("fsp_loss compares neighbouring layers: pass lists of two or more")
    layers = [(*maps[k], *maps[k + 1]) for k in range(len(maps) - 1)]
    for layer in layers:
        for first, second in (layer[::2], layer[1::2]):
            if first.shape[2:] != second.shape[2:] or first.shape[0] != second.shape[0]:
                raise _mismatch("one layer", first, "the next", second, _POOL)
    return Job(layers, "", (), per_layer)


_ALIGN = "they must be equal: use VIDLoss, whose head maps and resizes the student"
_POOL = "the positions must agree: pool the larger with adaptive_avg_pool2d"


def _mismatch(name: str, tensor: Tensor, other_name: str, other: Tensor, advice: str) -> ValueError:
    shapes = f"{name} has shape {tuple(tensor.shape)} and {other_name} {tuple(other.shape)}"
    return ValueError(f"{shapes}; {advice}")


def _zip(shared: dict[str, Any] | None = None, **features: Any) -> list[Layer]:
    """Pair up lists of layers. A `shared` argument that is no list goes with every layer."""
    (name, first), (other_name, second) = features.items()
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        rest = shared.values() if shared else ()
        usual = first.dtype in _FLOATS and second.dtype in _FLOATS and first.device == second.device
        if usual and not any([isinstance(each, _LISTS) for each in rest]):
            return [(first, second, *rest)]
    columns = [each if isinstance(each, _LISTS) else (each,) for each in (first, second)]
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
            kinds = f"{type(student).__name__} and {type(teacher).__name__}"
            raise TypeError(
                f"{name} and {other_name} must be tensors or lists of them, not {kinds}"
            )
        _same_device(columns[0][0], student, name)
        _same_device(student, teacher, other_name)
        if student.dtype not in _FLOATS or teacher.dtype not in _FLOATS:
            layers[index] = (_floating(student, name), _floating(teacher, other_name), *layer[2:])
    return layers


_LISTS = list, tuple, torch.nn.ParameterList
_FLOATS = frozenset((torch.float32, torch.bfloat16, torch.float16, torch.float64))


def _floating(tensor: Tensor, name: str) -> Tensor:
    if tensor.is_complex():
        raise TypeError(f"{name} is complex; pass real values, as from torch.view_as_real")
    return tensor if tensor.dtype in _FLOATS else tensor.float()


def _shapes(layers: Iterable[Any]) -> list[tuple[int, ...]]:
    return [tuple(getattr(layer, "shape", ())) for layer in layers]


def _same_device(first: Tensor, tensor: Tensor, name: str) -> Tensor:
    if tensor.device == first.device:
        return tensor
    raise ValueError(f"{name} is on {tensor.device}, not on {first.device}; move it with .to()")


def _features(student: Features, teacher: Features, least_axes: int) -> list[Layer]:
    layers = _zip(student=student, teacher=teacher)
    for s, t in layers:
        if s.ndim < least_axes or t.ndim < least_axes or s.shape[0] != t.shape[0]:
            raise _mismatch("student", s, "teacher", t, "both must be (N, C, ...) with one N")
    return layers


def _same_positions(student: Features, teacher: Features) -> list[Layer]:
    layers = _features(student, teacher, least_axes=2)
    for s, t in layers:
        if s.shape[2:] != t.shape[2:]:
            raise _mismatch("student", s, "teacher", t, _POOL)
    return layers


def _broadcasts(shape: torch.Size, onto: Sequence[int]) -> bool:
    if len(shape) > len(onto):
        return False
    for own, other in zip(reversed(shape), reversed(onto), strict=False):
        if own != 1 and own != other:
            return False
    return True


def _scalar(value: float, beside: Tensor) -> Tensor:
    # A product keeps the value symbolic under torch.compile, where torch.full would fix it.
    return beside.new_ones((), dtype=torch.promote_types(beside.dtype, torch.float32)) * value


def _check_floor(floor: float, name: str) -> None:
    if not 0 <= floor < 1e30:
        raise ValueError(f"{name} must be finite and at least 0, not {floor}")


def _variance(var: Any, mean: Tensor, name: str) -> Tensor:
    if not isinstance(var, Tensor):
        if isinstance(var, int | float):
            return _scalar(var, mean)
        raise TypeError(f"{name} must be a tensor or a number, not {type(var).__name__}")
    if var.shape != mean.shape and not _broadcasts(var.shape, mean.shape):
        advice = "it must broadcast to that: per element, per channel as (C, 1, 1), or a scalar"
        raise _mismatch(name, var, "the mean", mean, advice)
    return _floating(_same_device(mean, var, name), name)


def _with_weight(layer: Layer, weight: Tensor | None, shape: Sequence[int]) -> Layer:
    if weight is not None:
        if not isinstance(weight, Tensor):
            raise TypeError("weight must be a tensor; to scale the whole loss, multiply it")
        if not _broadcasts(weight.shape, shape):
            raise ValueError(
                f"weight has shape {tuple(weight.shape)} and must broadcast to {tuple(shape)}; "
                "add the missing axes, as in mask[:, None]"
            )
        _same_device(layer[0], weight, "weight")
        signed = weight.dtype != torch.bool and weight.numel() and host_can_read(weight)
        if signed and weight.detach().amin().item() < 0:
            raise ValueError("weight has a negative entry; pass a mask or weights of at least 0")
    return (*layer, weight)


def _reduced(layers: list[Layer], reduction: str, options: tuple[Any, ...], per_layer: bool) -> Job:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"unknown reduction {reduction!r}: choose 'mean', 'sum' or 'none'")
    if reduction == "none" and (len(layers) > 1 or per_layer):
        raise ValueError("reduction='none' takes one layer and no per_layer; call it for each")
    return Job(layers, reduction, options, per_layer)


def _temperature(temperature: float | Tensor, logits: Tensor) -> tuple[Tensor | None, float]:
    """Return it as a tensor on the logits' device, or as None and a number."""
    if isinstance(temperature, Tensor) and temperature.numel() != 1:
        raise ValueError(f"temperature must be one value, not of shape {tuple(temperature.shape)}")
    readable = not isinstance(temperature, Tensor) or host_can_read(temperature)
    if readable and not 0 < temperature < 1e30:
        raise ValueError(f"temperature must be finite and above 0, not {temperature}")
    if isinstance(temperature, Tensor):
        return temperature.reshape(()).to(logits.device, non_blocking=not logits.is_cpu), 1.0
    if torch.compiler.is_compiling():
        return _scalar(temperature, logits), 1.0
    return None, float(temperature)


def _labels(
    labels: Tensor, logits: Tensor, rows: Sequence[int], classes: int, ignored: int
) -> Tensor:
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, not {type(labels).__name__}")
    if labels.is_floating_point() or labels.shape != rows:
        raise ValueError(
            f"labels are {labels.dtype} of shape {tuple(labels.shape)}; logits of shape "
            f"{tuple(logits.shape)} need integer class indices of shape {tuple(rows)}"
        )
    labels = _same_device(logits, labels, "labels").long()
    if host_can_read(labels) and labels.numel():
        low, high = torch.aminmax(labels)
        inside = int(low) >= 0 and int(high) < classes
        if not inside and (((labels < 0) | (labels >= classes)) & (labels != ignored)).any():
            raise ValueError(f"labels must be from 0 to {classes - 1}, or {ignored} for none")
    return labels
