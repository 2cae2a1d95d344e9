"""Weights and temperatures that change as `Distiller.step` is called.

Their state is in buffers and changes on the device, so they are saved with the `Distiller`,
never wait for the GPU, and make torch.compile compile nothing anew.
"""

import math

import torch
from torch import Tensor

from ..core.torch_private import KeepsFloat32


class Schedule(KeepsFloat32):
    """A subclass sets `value` in `advance`. `steps` has been counted up by then."""

    value: Tensor
    steps: Tensor

    def __init__(self, initial: float) -> None:
        super().__init__()
        self.register_buffer("value", torch.tensor(float(initial)))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self) -> Tensor:
        return self.value.clone()  # backward may come after the next step

    def advance(self, task_loss: Tensor | None) -> None:
        raise NotImplementedError


class WarmupPlateau(Schedule):
    """Rises linearly to `peak` over `warmup` steps, then shrinks when the task loss stalls.

    It is multiplied by `factor` whenever that loss has not fallen for `patience` steps.
    """

    best: Tensor
    stalled: Tensor
    shrinks: Tensor

    def __init__(
        self, peak: float = 0.05, warmup: int = 5, factor: float = 0.9, patience: int = 3
    ) -> None:
        if warmup < 1 or patience < 1 or not 0 < factor <= 1:
            raise ValueError("warmup and patience must be at least 1, and factor in (0, 1]")
        super().__init__(peak / warmup)
        self.peak, self.warmup, self.factor, self.patience = peak, warmup, factor, patience
        self.register_buffer("best", torch.tensor(math.inf))
        self.register_buffer("stalled", torch.tensor(0))
        self.register_buffer("shrinks", torch.tensor(0))

    def advance(self, task_loss: Tensor | None) -> None:
        assert task_loss is not None  # `Distiller.step` checks, before anything has moved
        fell = task_loss < self.best
        self.best.copy_(torch.where(fell, task_loss, self.best))
        self.stalled.add_(1).mul_(~fell & (self.steps >= self.warmup))
        self.shrinks.add_(self.stalled == self.patience)
        self.stalled.remainder_(self.patience)
        risen = ((self.steps + 1) / self.warmup).clamp(max=1)
        self.value.copy_(self.peak * risen * self.factor**self.shrinks)


class Cosine(Schedule):
    """`peak * (1 + cos(pi * progress)) / 2` over `total` steps, but never below `minimum`."""

    def __init__(self, peak: float, total: int, minimum: float = 0.1) -> None:
        if total < 1 or not 0 < minimum <= peak:
            raise ValueError("total must be at least 1, and minimum above 0 and at most peak")
        super().__init__(peak)
        self.peak, self.total, self.minimum = peak, total, minimum

    def advance(self, task_loss: Tensor | None) -> None:
        progress = (self.steps / self.total).clamp(max=1)
        value = self.peak * (1 + torch.cos(math.pi * progress)) / 2
        self.value.copy_(value.clamp(min=self.minimum))


Setting = float | Schedule


def current(setting: Setting) -> float | Tensor:
    return setting() if isinstance(setting, Schedule) else setting
