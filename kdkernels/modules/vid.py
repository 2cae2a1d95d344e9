"""Variational information distillation: the loss with its head and its variance."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from .. import functional
from ..arguments import Features
from ..reference.vid import Variance, Weight
from .heads import VariationalFactor, pointwise_head, predict

DEFAULT_FLOOR = 0.01


def raw_variance(variance: float, floor: float) -> float:
    """The value whose softplus, plus `floor`, is `variance`."""
    if not floor < variance < math.inf:
        raise ValueError(
            f"the initial variance {variance} must be finite and above the floor {floor}"
        )
    return variance - floor + math.log(-math.expm1(floor - variance))


class VIDLoss(nn.Module):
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
            raise ValueError(
                f"unknown variance {variance!r}: choose 'channel', 'element' or 'fixed'"
            )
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
            head = pointwise_head(
                student_channels, hidden_channels or teacher_channels, outputs, bias
            )
        self.head = head

    def forward(self, student: Tensor, teacher: Tensor, weight: Tensor | None = None) -> Tensor:
        return self.score(
            [self], [predict(self.head, student, teacher.shape[2:])], [teacher], weight
        )

    @staticmethod
    def score(
        losses: Sequence["VIDLoss"],
        predictions: Sequence[Tensor],
        teachers: Sequence[Tensor],
        weight: Weight = None,
        reduction: str = "mean",
    ) -> Tensor:
        """The sum over layers whose modules share a kind of variance and a floor, in one call."""
        floor = losses[0].floor
        if losses[0].variance == "element":
            return functional.packed_vid_loss(
                predictions, teachers, floor=floor, weight=weight, reduction=reduction
            )
        means, raw_vars = [], []
        for loss, mean, teacher in zip(losses, predictions, teachers, strict=True):
            channels = len(loss.raw_var)
            means.append(mean[:, :channels] if isinstance(loss.head, VariationalFactor) else mean)
            raw_vars.append(loss.raw_var.view(channels, *(1,) * (teacher.ndim - 2)))
        return functional.vid_loss(
            means, raw_vars, teachers, floor=floor, weight=weight, reduction=reduction
        )


class GaussianNLLLoss(nn.Module):
    """`torch.nn.GaussianNLLLoss`, fused. See `functional.gaussian_nll_loss`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__()
        self.full, self.eps, self.reduction = full, eps, reduction

    def forward(self, input: Features, target: Features, var: Variance) -> Tensor:
        return functional.gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)
