"""VID with the head that predicts the teacher's features."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..core import arguments, maths, slicing
from ..core.torch_private import KeepsFloat32
from . import plain_heads
from .heads import Masks, Size, VariationalFactor, pointwise_head, predict
from .vid import packed_vid_loss, vid_loss

DEFAULT_FLOOR = 0.01


class Layer(NamedTuple):
    head: nn.Module
    raw_var: Tensor | None  # for each channel. None: the head predicts it, after the means
    student: Tensor
    teacher: Tensor
    size: Size | None  # that the head's output is resized to
    weight: Tensor | None = None
    masks: Masks = (None, None)
    extra: Sequence[object] = ()  # further arguments of the head


def vid_with_heads(layers: Sequence[Layer], floor: float, per_layer: bool = False) -> Tensor:
    """Large layers with plain heads run in slices. The others share one call of the kernel."""
    sliced, whole = {}, []
    for k, layer in enumerate(layers):
        student, teacher, size = layer.student, layer.teacher, layer.size
        usual = (
            student.ndim == teacher.ndim > 1
            and student.shape[0] == teacher.shape[0]
            and not layer.extra
        )
        head = plain_heads.plain(layer.head, student, teacher) if usual else None
        tensors = student, teacher, layer.weight, layer.raw_var, *(head.weights if head else ())
        if head and head.rows < student.shape[0] and teacher.numel() and slicing.can_slice(tensors):
            sliced[k] = _in_slices(layer, head, floor)
        elif head and head.kind == "folded":
            whole.append(
                (layer, plain_heads.apply(head.kind, head.weights, student, size, layer.masks))
            )
        else:
            whole.append((layer, predict(layer.head, student, size, layer.masks, *layer.extra)))

    def together(per_layer: bool) -> Tensor:
        parts = [
            (x, isinstance(y.head, VariationalFactor), y.raw_var, y.teacher, y.weight)
            for y, x in whole
        ]
        return _score(parts, floor, per_layer=per_layer)

    return slicing.merged(sliced, len(layers), together, per_layer)


def _score(layers: Sequence[tuple[Any, ...]], floor: float, **options: Any) -> Tensor:
    """A layer is a prediction, whether it has twice the channels, `raw_var`, teacher and weight."""
    packed = layers[0][2] is None
    rows: list[tuple[Any, ...]] = []
    for x, doubled, raw_var, teacher, weight in layers:
        if packed:
            rows.append((x, teacher, weight))
        else:
            column = raw_var.view(-1, *(1,) * (teacher.ndim - 2))
            rows.append((x[:, : raw_var.shape[0]] if doubled else x, column, teacher, weight))
    *inputs, weights = zip(*rows, strict=True) if rows[1:] else rows[0]  # bare tensors are quicker
    loss: Any = packed_vid_loss if packed else vid_loss
    return loss(*inputs, floor=floor, weight=weights, **options)


def _in_slices(layer: Layer, head: plain_heads.Plain, floor: float) -> Tensor:
    teacher, count = layer.teacher, layer.teacher.numel()
    weight = arguments.checked_weight(layer.weight, teacher.shape, teacher)
    weight = weight if weight is None else weight[(None,) * (teacher.ndim - weight.ndim)]
    rowwise = layer.student, teacher, weight, *layer.masks
    numbers, shared = (floor, layer.size is not None), (layer.raw_var, *head.weights)
    total = slicing.total(f"vid {head.kind}", numbers, rowwise, shared, head.rows)
    if weight is None:
        return total / count
    return total / (maths.divisor(weight, total.dtype) * (count // weight.numel()))


def _slice(kind: str, numbers: Sequence[float], *tensors: Any) -> Tensor:
    (floor, resizes), (student, teacher, weight, own, joint, raw_var, *weights) = numbers, tensors
    size = teacher.shape[2:] if resizes else None
    # A CPU's convolutions reorder NCHW maps at both ends, and the weights for channels_last.
    if student.is_cpu and student.ndim == 4 and teacher.numel() > 4 * weights[-2].numel():
        student = student.contiguous(memory_format=torch.channels_last)
    prediction = plain_heads.apply(kind, weights, student, size, (own, joint))
    layer = prediction, kind != "pointwise", raw_var, teacher, weight
    return _score([layer], floor, reduction="sum")


for _kind in plain_heads.KINDS:
    slicing.register(f"vid {_kind}", functools.partial(_slice, _kind))


def raw_variance(variance: float, floor: float) -> float:
    """The value whose softplus, plus `floor`, is `variance`."""
    if not floor < variance < math.inf:
        raise ValueError(f"the initial variance {variance} must be finite, above the floor {floor}")
    return variance - floor + math.log(-math.expm1(floor - variance))


class VIDLoss(KeepsFloat32):
    """Predicts the teacher's features from the student's, and scores that by a Gaussian NLL.

    `variance` is learned for each `"channel"`, predicted for each `"element"`, or `"fixed"`.
    `head` maps (N, student_channels, ...) to the teacher's channels, or for `"element"` to
    twice as many, means first. By default it is three 1x1 layers.
    """

    raw_var: Tensor

    def __init__(
        self,
        student_channels: int,
        teacher_channels: int,
        hidden_channels: int | None = None,
        *,
        head: nn.Module | None = None,
        variance: Literal["channel", "element", "fixed"] | None = None,
        initial_variance: float = 5.0,
        floor: float = DEFAULT_FLOOR,
    ) -> None:
        super().__init__()
        variance = variance or ("element" if isinstance(head, VariationalFactor) else "channel")
        if variance not in ("channel", "element", "fixed"):
            raise ValueError(f"unknown variance {variance!r}: use 'channel', 'element' or 'fixed'")
        self.variance, self.floor = variance, floor
        start = torch.full((teacher_channels,), raw_variance(initial_variance, floor))
        if variance == "channel":
            self.raw_var = nn.Parameter(start)
        elif variance == "fixed":
            self.register_buffer("raw_var", start)
        if head is None:
            # A predicted variance starts from the bias, so that it too starts as asked.
            bias = torch.cat([torch.zeros_like(start), start]) if variance == "element" else None
            outputs = teacher_channels if bias is None else len(bias)
            hidden = hidden_channels or teacher_channels
            head = pointwise_head(student_channels, hidden, outputs, bias)
        self.head = head

    def forward(self, student: Tensor, teacher: Tensor, weight: Tensor | None = None) -> Tensor:
        return vid_with_heads([self.layer(student, teacher, weight)], self.floor)

    def layer(self, student: Tensor, teacher: Tensor, *rest: Any) -> Layer:
        raw_var = None if self.variance == "element" else self.raw_var
        return Layer(self.head, raw_var, student, teacher, teacher.shape[2:], *rest)
