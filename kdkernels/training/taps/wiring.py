"""Runs one model with its taps."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...core import torch_private
from .. import hugging_face
from ..inputs import Conventions, Given
from . import hooks
from .layer import Source
from .tap import Tap


class Wiring:
    """All that is known about a model. It holds names and no modules, so a model can be swapped."""

    def __init__(self, model: nn.Module, role: str, taps: Iterable[Tap]) -> None:
        self.role, self.taps, self.prefix = role, list(taps), ""
        self.readers: list[hooks.Reader] = []
        self._adopt(model)

    def _adopt(self, model: nn.Module) -> None:
        core = hooks.unwrapped(model)[-1]
        for tap in self.taps:
            hooks.find(model, tap.name.partition(":")[0], self.role)
        self.rules, self.nests = Conventions(core), bool(hooks.nesting_encoders(core))
        named = [tap.mask for tap in self.taps if isinstance(tap.mask, str)]
        self.rules.mask_names = tuple(dict.fromkeys(named))
        roots = [tap.name.split(":")[1] for tap in self.taps if tap.name.startswith(":")]
        self.rules.flags = hugging_face.flags_for(core, roots)
        if self.role == "teacher":
            self.rules.flags |= hugging_face.without_cache(core, self.rules.names)

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        """Follow the old model into a wrapper, or else find its layers' names in the new one."""
        core = hooks.find(old, self.prefix, self.role) if self.prefix else hooks.unwrapped(old)[-1]
        inside = [name for name, x in hooks.unwrapped(new)[-1].named_modules() if x is core]
        if not inside:
            before = self.rules
            self._adopt(new)
            self.rules.shift_labels = before.shift_labels
            self.rules.needs_labels |= before.needs_labels
        self.prefix = inside[0] if inside else ""

    def read(self, sources: Iterable[Source]) -> None:
        by_module = defaultdict(list)
        for source in dict.fromkeys(sources):
            by_module[source.module, source.input].append(source)
        self.readers = [hooks.Reader(each, self.role) for each in by_module.values()]

    def run(
        self, model: nn.Module, given: Given, only_taps: bool = False
    ) -> tuple[Any, dict[str, Tensor]]:
        """Return the model's output, or None with `only_taps`, and the tapped tensors."""
        inner = torch_private.uncompiled(model)
        if inner is None or torch.compiler.is_compiling():
            return self._run(model if inner is None else inner, given, only_taps)
        # A graph that was compiled without the hooks would skip them.
        return torch_private.compiled_like(model, Wiring._run)(self, inner, given, only_taps)

    def _run(
        self, model: nn.Module, given: Given, only_taps: bool
    ) -> tuple[Any, dict[str, Tensor]]:
        attached, output = [], None
        for reader in self.readers:
            first = reader.sources[0]
            path = ".".join([each for each in (self.prefix, first.module) if each])
            module = hooks.descend(hooks.find(model, path, self.role), first.depth)
            attached.append(hooks.Hook(module, first.input, reader))
        both = list(zip(self.readers, attached, strict=True))
        # A compiler drops what is unused by itself.
        if only_taps and not torch.compiler.is_compiling():
            progress = [(hook.kept, reader.calls) for reader, hook in both]
            for hook in attached:
                hook.after = functools.partial(_stop_when_full, progress)
            with contextlib.suppress(_Full):
                hooks.run(model, (given.args, given.kwargs), attached, self.nests)
        else:
            output = hooks.run(model, (given.args, given.kwargs), attached, self.nests)
        found = [reader.features(hook) for reader, hook in both]
        if any([each is None for each in found]):
            return self._run(model, given, only_taps)  # this time with copies
        return None if only_taps else output, {
            key: x for each in found if each for key, x in each.items()
        }


class _Full(BaseException):
    """Ends a forward. It is no Exception, which a model might catch."""


def _stop_when_full(progress: list[tuple[list[Any], float]]) -> None:
    if all([len(kept) >= calls for kept, calls in progress]):
        raise _Full
