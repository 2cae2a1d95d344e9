"""Runs the teacher: frozen, in eval mode, and on its own copy of the inputs."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ..core.torch_private import tree_map_only
from .inputs import Given
from .taps.wiring import Wiring
from .undisturbed import modes_kept, sample


class Teacher:
    """No module, so that the teacher stays out of the Distiller's parameters and state."""

    def __init__(self, model: nn.Module, wiring: Wiring) -> None:
        self.model, self.wiring, self.shares_modules = model, wiring, False

    def freeze(self, student: nn.Module) -> None:
        """What the student has too stays as the student needs it."""
        shared = set(student.parameters())
        for parameter in self.model.parameters():
            if parameter not in shared and parameter.requires_grad:
                parameter.requires_grad_(False)
        self.shares_modules = not set(self.model.modules()).isdisjoint(student.modules())
        if not self.shares_modules:
            self.model.eval()

    def fitted(self, given: Given, student_dtype: torch.dtype) -> Given:
        """Copies, since either model may change its input in place."""
        own = sample(self.model)

        def fit(x: Tensor) -> Tensor:
            # FSDP's policy casts the inputs to 16 bits before they come here.
            narrower = x.is_floating_point() and x.dtype.itemsize < own.dtype.itemsize
            cast = own.is_floating_point() and (x.dtype == student_dtype or narrower)
            return x.to(own.device, own.dtype if cast else x.dtype, copy=True)

        args, kwargs = tree_map_only(Tensor, fit, (given.args, given.kwargs))
        return given._replace(args=args, kwargs=kwargs)

    def run(self, given: Given, student_dtype: torch.dtype) -> tuple[Any, dict[str, Tensor]]:
        with modes_kept(self.model) if self.shares_modules else contextlib.nullcontext():
            if self.model.training or self.shares_modules:
                self.model.eval()
            with torch.no_grad():
                return self.wiring.run(self.model, self.fitted(given, student_dtype))
