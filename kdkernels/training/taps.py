"""Reads named layers of an unmodified model during one forward."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..core import torch_private


def first_tensor(output: Any, key: str | None = None) -> Tensor:
    """A module's main result: the given item, or else the logits, or else the first tensor."""
    if key is not None:
        numbered = key.lstrip("-").isdigit()
        items: Any = list(output.values()) if numbered and isinstance(output, Mapping) else output
        try:
            output = items[int(key) if numbered else key]
        except (KeyError, IndexError, TypeError):
            offered = list(output) if isinstance(output, Mapping) else type(output).__name__
            raise ValueError(f"no item {key!r} in an output of {offered}") from None
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    if isinstance(output, list | tuple) and output:
        return first_tensor(output[0])
    raise TypeError(f"found no tensor in a {type(output).__name__} output; tap another layer")


class _Tap:
    """A forward hook for one module, which serves every name that points at it."""

    def __init__(self, names: list[str]) -> None:
        self.names = names
        self.outputs: list[list[Tensor]] = []
        self.had_gradient = True

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        keys = [name.partition(":")[2] or None for name in self.names]
        # A copy, since an in-place ReLU or += may follow.
        self.outputs.append([first_tensor(output, key).clone() for key in keys])
        self.had_gradient = torch.is_grad_enabled()


class Taps:
    """Names are those of `named_modules()`; `"name:item"` picks from a tuple or a mapping."""

    def __init__(self, model: nn.Module, role: str, names: Iterable[str]) -> None:
        known = dict(model.named_modules(remove_duplicate=False))
        by_module: dict[nn.Module, list[str]] = {}
        for name in dict.fromkeys(names):
            path = name.partition(":")[0]
            if path not in known:
                nearest = difflib.get_close_matches(path, known, n=5, cutoff=0)
                nearest = [each for each in known if each.endswith(f".{path}")][:3] + nearest
                raise ValueError(f"the {role} has no layer {path!r}; the nearest are {nearest[:5]}")
            by_module.setdefault(known[path], []).append(name)
        self.model, self.role, self.modules = model, role, list(by_module.items())
        # Given padding, these pass nested tensors between their layers in eval mode.
        encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoder)]
        self.nesting = [each for each in encoders if each.use_nested_tensor]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
        """Return the model's output and the tapped tensors. The hooks last only this long."""
        taps = [_Tap(names) for _, names in self.modules]
        modules = [module for module, _ in self.modules]
        own_hooks = list(map(torch_private.add_forward_hook, modules, taps))
        for encoder in self.nesting:
            encoder.use_nested_tensor = False
        try:
            output = self.model(*args, **kwargs)
        finally:
            for encoder in self.nesting:
                encoder.use_nested_tensor = True
            for module, hooks in zip(modules, own_hooks, strict=True):
                torch_private.restore_forward_hooks(module, hooks)
        features = {}
        for tap in taps:
            self._check(tap)
            features.update(dict(zip(tap.names, tap.outputs[0], strict=True)))
        return output, features

    def _check(self, tap: _Tap) -> None:
        layer = f"the {self.role}'s layer {tap.names[0]!r}"
        if not tap.outputs:
            raise RuntimeError(
                f"{layer} never ran. Tap a module that the model calls: a container such as "
                "ModuleList is never called, and layer drop skips layers. If the model is "
                "compiled, compile the Distiller instead."
            )
        if len(tap.outputs) > 1:
            raise RuntimeError(
                f"{layer} ran {len(tap.outputs)} times in one forward, so its output is ambiguous. "
                "Tap the block around it."
            )
        if torch.is_grad_enabled() and not tap.had_gradient:
            raise RuntimeError(
                f"{layer} ran inside a reentrant checkpoint or no_grad, where it has no gradient. "
                "Checkpoint with use_reentrant=False."
            )
