"""The VID term: a head and a variance for each layer, and one call of the kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ...core.torch_private import KeepsFloat32
from ...losses.heads import VariationalFactor, predict
from ...losses.vid import DEFAULT_FLOOR, VIDLoss, raw_variance, variance as variance_of
from ..taps.tap import Layers
from .base import Batch
from .features import FeatureTerm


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
        self.head, self.head_inputs, self.hidden_channels = head, head_inputs, hidden_channels
        self.variance = variance or ("element" if head == "factor" else "channel")
        self.initial_variance, self.floor = initial_variance, floor
        self.losses: Any = nn.ModuleList()

    def build(self, batch: Batch) -> None:
        self.losses = nn.ModuleList(map(self._layer_loss, *self.unpadded(batch)[:2]))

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
        predictions, teachers = self.predictions(batch)
        weights = self.element_weights(batch, teachers)
        loss = functools.partial(VIDLoss.score, list(self.losses), predictions, teachers, weights)
        return self.mean(batch, loss, weights, teachers)

    def predictions(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """Each head's raw output, and the teacher's features that it predicts."""
        students, teachers, own, _ = self.unpadded(batch)
        extra, joint = (
            self.head_inputs(batch) if self.head_inputs else (),
            self.joint_masks(batch, teachers),
        )
        for k, loss in enumerate(self.losses):
            size, both = teachers[k].shape[2:], (own[k], joint[k])
            students[k] = predict(loss.head, students[k], size, both, *extra)
        return students, teachers

    def element_weights(self, batch: Batch, teachers: list[Tensor]) -> list[Tensor | None]:
        """Each layer's `weight`: the padding mask, unless a subclass says otherwise."""
        return self.joint_masks(batch, teachers)

    def variance_parameters(self) -> list[nn.Parameter]:
        if self.variance == "channel":
            return [loss.raw_var for loss in self.losses]
        halves = [each for each in self.modules() if isinstance(each, _Halves)]
        return [parameter for each in halves for parameter in each.variance.parameters()]

    def variance_range(self, batch: Batch) -> tuple[float, float]:
        if self.variance == "element":
            predictions, teachers = self.predictions(batch)
            halves = [prediction.chunk(2, 1)[1] for prediction in predictions]
            both = zip(halves, self.joint_masks(batch, teachers), strict=True)
            raw = [x if mask is None else x.masked_select(mask != 0) for x, mask in both]
        else:
            raw = [loss.raw_var for loss in self.losses]
        stored = torch.cat([each.detach().flatten().float() for each in raw])
        values = variance_of(stored, True, self.floor)
        return (values.min().item(), values.max().item()) if len(values) else (torch.nan, torch.nan)


class _Variances(KeepsFloat32, nn.ParameterDict):
    pass


class _Halves(nn.Module):
    """A layer that gives means and then variances, with separate parameters for the two."""

    def __init__(self, layer: nn.Module, initial_raw: float) -> None:
        super().__init__()
        self.layer, self.mean, self.variance = layer, nn.ParameterDict(), _Variances()
        for name, parameter in list(layer.named_parameters(recurse=False)):
            mean, variance = (half.clone() for half in parameter.detach().chunk(2))
            variance = variance.fill_(initial_raw) if name == "bias" else variance
            self.mean[name], self.variance[name] = nn.Parameter(mean), nn.Parameter(variance)
            setattr(layer, name, None)

    def forward(self, input: Tensor) -> Tensor:
        joined = {
            name: torch.cat([x, self.variance[name].to(x.dtype)]) for name, x in self.mean.items()
        }
        return torch.func.functional_call(self.layer, joined, (input,))


def _split_last_layer(loss: VIDLoss, outputs: int, initial_raw: float) -> None:
    for name, layer in reversed(list(loss.head.named_modules(prefix="head"))):
        plain = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        if plain and layer.weight.shape[0] == outputs:
            loss.set_submodule(name, _Halves(layer, initial_raw))
            return
    raise ValueError(
        f"for a variance per element, end the head with a Linear or a convolution of {outputs} "
        "outputs, so that the variance's half can have its own learning rate"
    )
