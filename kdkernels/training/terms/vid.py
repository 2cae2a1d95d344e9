"""The VID term: a head and a variance for each layer, and one call of the kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...losses.heads import Halves, VariationalFactor, predict
from ...losses.vid import variance as variance_of
from ...losses.vid_heads import DEFAULT_FLOOR, Layer, VIDLoss, raw_variance, vid_with_heads
from ..taps.tap import Layers
from .aligning import FeatureTerm
from .base import Batch


class VID(FeatureTerm):
    """`VIDLoss` on each layer.

    `head` is `"pointwise"`, `"factor"` for a `VariationalFactor`, or a function from the input
    and output channels to a module, which is called on the features and `head_inputs(batch)`.
    """

    same_positions = takes_mask = True
    unit = "position"

    def __init__(
        self,
        layers: Layers,
        *,
        head: Literal["pointwise", "factor"] | Callable[[int, int], nn.Module] = "pointwise",
        variance: Literal["channel", "element", "fixed"] | None = None,
        hidden_channels: int | None = None,
        initial_variance: float = 5.0,
        floor: float = DEFAULT_FLOOR,
        head_inputs: Callable[[Batch], Sequence[Any]] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(layers, **options)
        if isinstance(head, nn.Module) or not (callable(head) or head in ("pointwise", "factor")):
            raise ValueError("head must be 'pointwise', 'factor' or a function that makes a module")
        self.reads_only_taps = self.reads_only_taps and head_inputs is None
        self.head, self.head_inputs, self.hidden_channels = head, head_inputs, hidden_channels
        self.variance = variance or ("element" if head == "factor" else "channel")
        self.initial_variance, self.floor = initial_variance, floor
        self.losses: Any = nn.ModuleList()

    def build(self, batch: Batch) -> None:
        self.losses = nn.ModuleList(
            self._layer_loss(x.student, x.teacher) for x in self.paired(batch)
        )

    def _layer_loss(self, student: Tensor, teacher: Tensor) -> VIDLoss:
        inputs, channels, packed = student.shape[1], teacher.shape[1], self.variance == "element"
        head: nn.Module | None = None
        if self.head == "factor":
            hidden = self.hidden_channels or 256
            head = VariationalFactor(inputs, channels, hidden, axes=teacher.ndim - 2)
        elif callable(self.head):
            head = self.head(inputs, channels * (1 + packed))
        options = {name: getattr(self, name) for name in ("variance", "initial_variance", "floor")}
        loss = VIDLoss(inputs, channels, self.hidden_channels, head=head, **options)
        if packed:
            _split_last_layer(loss, 2 * channels, raw_variance(self.initial_variance, self.floor))
        return loss

    def forward(self, batch: Batch) -> Tensor:
        layers = self._layers(batch)
        teachers = [each.teacher for each in layers]
        weights = self.element_weights(batch, teachers)
        layers = [x._replace(weight=weight) for x, weight in zip(layers, weights, strict=True)]
        return self.mean(
            batch, functools.partial(vid_with_heads, layers, self.floor), weights, teachers
        )

    def _layers(self, batch: Batch) -> list[Layer]:
        extra = self.head_inputs(batch) if self.head_inputs else ()
        both = zip(self.losses, self.paired(batch), strict=True)
        return [
            loss.layer(x.student, x.teacher, None, (x.own, x.joint()), extra) for loss, x in both
        ]

    def predictions(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """Each head's raw output, and the teacher's features that it predicts."""
        layers = self._layers(batch)
        predictions = [predict(x.head, x.student, x.size, x.masks, *x.extra) for x in layers]
        return predictions, [each.teacher for each in layers]

    def element_weights(self, batch: Batch, teachers: list[Tensor]) -> list[Tensor | None]:
        """Each layer's `weight`: the padding mask, unless a subclass says otherwise."""
        return [each.joint() for each in self.paired(batch)]

    def variance_parameters(self) -> list[nn.Parameter]:
        if self.variance == "channel":
            return [loss.raw_var for loss in self.losses]
        halves = [each for each in self.modules() if isinstance(each, Halves)]
        return [parameter for each in halves for parameter in each.variance.parameters()]

    def variance_range(self, batch: Batch) -> tuple[float, float]:
        if self.variance == "element":
            predictions, _ = self.predictions(batch)
            halves = [prediction.chunk(2, 1)[1] for prediction in predictions]
            both = zip(halves, [each.joint() for each in self.paired(batch)], strict=True)
            raw = [x if mask is None else x.masked_select(mask != 0) for x, mask in both]
        else:
            raw = [loss.raw_var for loss in self.losses]
        stored = torch.cat([each.detach().flatten().float() for each in raw])
        values = variance_of(stored, True, self.floor)
        return (values.min().item(), values.max().item()) if len(values) else (torch.nan, torch.nan)


def _split_last_layer(loss: VIDLoss, outputs: int, initial_raw: float) -> None:
    for name, layer in reversed(list(loss.head.named_modules(prefix="head"))):
        plain = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        if plain and layer.weight.shape[0] == outputs:
            loss.set_submodule(name, Halves(layer, initial_raw))
            return
    raise ValueError(
        f"for a variance per element, end the head with a Linear or a convolution of {outputs} "
        "outputs, so that the variance's half can have its own learning rate"
    )
