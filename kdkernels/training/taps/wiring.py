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
from . import hooks, last_layer
from .layer import Source
from .tap import Tap


class Wiring:
    """All that is known about a model. It holds names and no modules, so a model can be swapped."""

    def __init__(self, model: nn.Module, role: str, taps: Iterable[Tap]) -> None:
        self.role, self.taps, self.prefix = role, list(taps), ""
        self.readers: list[hooks.Reader] = []
        self.last_layer: last_layer.LastLayer | None = None  # if no term reads the logits
        self.needs_logits = False  # in one form or the other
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

    def predict_tokens(self, model: nn.Module) -> None:
        self.rules.predicts_tokens = True
        self.rules.flags |= hugging_face.without_cache(hooks.unwrapped(model)[-1], self.rules.names)

    def replace(self, old: nn.Module, new: nn.Module) -> None:
        """Follow the old model into a wrapper, or else find its layers' names in the new one."""
        core = hooks.find(old, self.prefix, self.role) if self.prefix else hooks.unwrapped(old)[-1]
        inside = [name for name, x in hooks.unwrapped(new)[-1].named_modules() if x is core]
        if not inside:
            before = self.rules
            self._adopt(new)
            self.rules.shift_labels = before.shift_labels
            self.rules.predicts_tokens = before.predicts_tokens
            self.last_layer = None  # what this model does after it is not known
            self.rules.needs_labels |= before.needs_labels
        self.prefix = inside[0] if inside else ""

    def read(self, sources: Iterable[Source]) -> None:
        by_module = defaultdict(list)
        for source in dict.fromkeys(sources):
            by_module[source.module, source.input].append(source)
        self.readers = [hooks.Reader(each, self.role) for each in by_module.values()]

    def skip(self, layer: last_layer.LastLayer | None) -> None:
        """Unless a tap reads that layer, or an item of the output that follows from it."""
        sources = [each for reader in self.readers for each in reader.sources]
        roots = [each.items for each in sources if not (each.module or each.input)]
        earlier = all(items and items[0] in ("hidden_states", "attentions") for items in roots)
        tapped = layer is not None and any(each.module == layer.path for each in sources)
        self.needs_logits = layer is not None
        self.last_layer = layer if earlier and not tapped else None

    def run(
        self, model: nn.Module, given: Given, sparing: bool = False, stops: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """Return the model's output and the tapped tensors.

        `sparing` lets it skip the last layer. With `stops` too, it may end after the last tap.
        """
        inner = torch_private.uncompiled(model)
        if inner is None or torch.compiler.is_compiling():
            return self._run(model if inner is None else inner, given, sparing, stops)
        # A graph that was compiled without the hooks would skip them.
        return torch_private.compiled_like(model, Wiring._run)(self, inner, given, sparing, stops)

    def _module(self, model: nn.Module, path: str) -> nn.Module:
        return hooks.find(model, ".".join([x for x in (self.prefix, path) if x]), self.role)

    def _run(
        self, model: nn.Module, given: Given, sparing: bool, stops: bool
    ) -> tuple[Any, dict[str, Any]]:
        attached, output, calls = [], None, [reader.calls for reader in self.readers]
        for reader in self.readers:
            first = reader.sources[0]
            module = hooks.descend(self._module(model, first.module), first.depth)
            attached.append(hooks.Hook(module, first.input, reader))
        last = self.last_layer if sparing else None
        if last and last_layer.is_plain(module := self._module(model, last.path)):
            attached.append(hooks.Hook(module, True, _first_input))
            attached[-1].empties, calls = True, [*calls, 1]
        else:
            last, stops = None, stops and not self.needs_logits
        # A compiler drops what is unused by itself.
        if stops and not torch.compiler.is_compiling():
            progress = list(zip([hook.kept for hook in attached], calls, strict=True))
            for hook in attached:
                hook.after = functools.partial(_stop_when_full, progress)
            with contextlib.suppress(_Full):
                hooks.run(model, (given.args, given.kwargs), attached, self.nests)
        else:
            output = hooks.run(model, (given.args, given.kwargs), attached, self.nests)
        found = [
            reader.features(hook) for reader, hook in zip(self.readers, attached, strict=False)
        ]
        if any([each is None for each in found]):
            return self._run(model, given, sparing, stops)  # this time with copies
        features: dict[str, Any] = {key: x for each in found if each for key, x in each.items()}
        if last:
            hooks.check_calls(last.path, 0, 1, len(attached[-1].kept), self.role)
            features[last_layer.KEY] = last.describe(attached[-1].module, attached[-1].kept[0])
        return None if stops else output, features


def _first_input(seen: dict[str, Tensor], call: int) -> Tensor:
    return seen["0"]


class _Full(BaseException):
    """Ends a forward. It is no Exception, which a model might catch."""


def _stop_when_full(progress: list[tuple[list[Any], float]]) -> None:
    if all([len(kept) >= calls for kept, calls in progress]):
        raise _Full
