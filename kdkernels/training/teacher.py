"""Runs the teacher: frozen, in eval mode, and on its own copy of the inputs."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ..core.torch_private import tree_map_only
from . import distributed
from .inputs import MASK_ARGUMENTS, Arguments, Given, Inputs, unpack
from .taps.tap import Tap
from .taps.wiring import Wiring
from .undisturbed import modes_kept, sample


class Teacher:
    """No module, so that the teacher stays out of the Distiller's parameters and state."""

    def __init__(self, model: nn.Module, taps: list[Tap]) -> None:
        self.model, self.wiring = model, Wiring(model, "teacher", taps)
        self.shares_modules = self.is_sharded = False

    def freeze(self, student: nn.Module) -> None:
        """What the student has too stays as the student needs it."""
        shared = set(student.parameters())
        for parameter in self.model.parameters():
            if parameter not in shared and parameter.requires_grad:
                parameter.requires_grad_(False)
        self.shares_modules = not set(self.model.modules()).isdisjoint(student.modules())
        self.is_sharded = distributed.is_sharded(self.model)
        if not self.shares_modules:
            self.model.eval()

    def given(
        self,
        arguments: Arguments,
        own_inputs: Inputs | None,
        labels: Any,
        mask: Any,
        term_mask: Any,
    ) -> Given:
        """Its part of a call: the student's arguments, unless it has its own."""
        args, own = (arguments[0], dict(arguments[1])) if own_inputs is None else unpack(own_inputs)
        if own_inputs is not None and any([name in own for name in MASK_ARGUMENTS]):
            mask, term_mask = None, ...  # the call's masks are those of the student's tokens
        keywords = own.pop("labels", labels), own.pop("mask", mask), own.pop("term_mask", term_mask)
        return self.wiring.rules.sort((args, own), *keywords, scored=False)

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

    def run(
        self, given: Given, student_dtype: torch.dtype, only_taps: bool
    ) -> tuple[Any, dict[str, Tensor]]:
        stops = only_taps and not self.is_sharded  # FSDP must see its forward end
        with modes_kept(self.model) if self.shares_modules else contextlib.nullcontext():
            if self.model.training or self.shares_modules:
                self.model.eval()
            with torch.no_grad():
                return self.wiring.run(
                    self.model, self.fitted(given, student_dtype), only_taps, stops
                )
