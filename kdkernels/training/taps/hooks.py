"""Reads tensors from the layers of an unmodified model during one forward."""

import difflib
import math
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...core import torch_private
from .. import hugging_face, items
from ..inputs import Arguments
from .layer import Source

_NESTING = threading.RLock()


def unwrapped(model: nn.Module) -> list[nn.Module]:
    """The model, and then what is inside each wrapper of torch.compile, DDP or peft."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return [model, *unwrapped(model.module)]
    inner = torch_private.uncompiled(model)
    inner = hugging_face.base_model(model) if inner is None else inner
    return [model] if inner is None else [model, *unwrapped(inner)]


def _child(module: Any, path: str) -> nn.Module | None:
    for name in path.split(".") if path else ():
        module = getattr(module, name, None)
    return module if isinstance(module, nn.Module) else None


def find(model: nn.Module, path: str, role: str) -> nn.Module:
    """Names may leave wrappers out. They are looked up at each call, as a layer may be replaced."""
    for root in unwrapped(model)[:: -1 if path else 1]:
        if (module := _child(root, path)) is not None:
            return module
    known = [name for name, _ in unwrapped(model)[-1].named_modules(remove_duplicate=False)]
    nearest = [each for each in known if each.endswith(f".{path}")][:3]
    nearest += difflib.get_close_matches(path, known, n=5, cutoff=0)
    raise ValueError(f"the {role} has no layer {path!r}; the nearest are {nearest[:5]}")


class Hook:
    """Calls `keep` on a module's input or output, in the thread that made it."""

    def __init__(self, module: nn.Module, input: bool, keep: Callable[[Any, int], Any]) -> None:
        self.module, self.input, self.keep, self.thread = module, input, keep, _thread()
        self.kept: list[Any] = []
        self.had_gradient = True
        self.empties = False  # the module then runs on no positions
        self.after: Callable[[], None] | None = None

    def __call__(self, module: nn.Module, args: Any, last: Any) -> Any:
        """`last` is the keywords before a forward, and the output after it."""
        if torch.compiler.is_compiling() or self.thread == _thread():
            seen = {str(k): x for k, x in enumerate(args)} | last if self.input else last
            self.kept.append(self.keep(seen, len(self.kept)))
            self.had_gradient = self.had_gradient and torch.is_grad_enabled()
            if self.after and not torch.compiler.is_compiling():
                self.after()
            if self.empties:
                return (args[0][..., :0, :],), last
        return None


def _thread() -> int:
    return 0 if torch.compiler.is_compiling() else threading.get_ident()


def run(model: nn.Module, arguments: Arguments, hooks: Sequence[Hook], nests: bool) -> Any:
    """Call the model. The hooks last only this long."""
    if nests and not torch.compiler.is_compiling():
        with _NESTING:
            return _run(model, arguments, hooks, nests)
    return _run(model, arguments, hooks, nests)


def _run(model: nn.Module, arguments: Arguments, hooks: Sequence[Hook], nests: bool) -> Any:
    encoders = nesting_encoders(model) if nests else []
    removals = [
        torch_private.add_hook(x.module, x, x.input, -1 - k - 1024 * x.thread)
        for k, x in enumerate(hooks)
    ]
    for encoder in encoders:
        encoder.use_nested_tensor = False
    try:
        return model(*arguments[0], **arguments[1])
    finally:
        for encoder in encoders:
            encoder.use_nested_tensor = True
        for remove in reversed(removals):
            remove()


def nesting_encoders(model: nn.Module) -> list[nn.TransformerEncoder]:
    """Given padding, these pass nested tensors between their layers in eval mode."""
    encoders = [each for each in model.modules() if isinstance(each, nn.TransformerEncoder)]
    return [each for each in encoders if each.use_nested_tensor]


def depth_of(module: nn.Module, uses: Counter[nn.Module]) -> int:
    """How far down the last layers of a Sequential can stand for it.

    Checkpointing in timm, and `checkpoint_sequential`, run its layers and never call it.
    """
    last = descend(module, 1)
    return 0 if last is module or uses[last] > 1 else 1 + depth_of(last, uses)


def descend(module: Any, depth: int) -> nn.Module:
    for _ in range(depth):
        plain = type(module).forward is nn.Sequential.forward and len(module)
        module = module[-1] if plain and not torch_private.has_hooks(module) else module
    return module


class Reader:
    """Takes the tensors of some sources from one module."""

    def __init__(self, sources: Sequence[Source], role: str) -> None:
        self.sources, self.role, self.copies_all = sources, role, False
        last = [math.inf if each.call < 0 else each.calls or each.call + 1 for each in sources]
        self.calls = max(last)  # after which it has all

    def __call__(self, seen: Any, call: int) -> list[tuple[Tensor, int | None] | None]:
        wanted = [each.call < 0 or each.call == call for each in self.sources]
        both = zip(self.sources, wanted, strict=True)
        return [self._kept(self._tensor(seen, x), x) if want else None for x, want in both]

    def _kept(self, tensor: Tensor, source: Source) -> tuple[Tensor, int | None]:
        """A copy, or the tensor and its version. The compiler drops a copy that it can spare."""
        if (
            torch.compiler.is_compiling()
            or source.changes
            or self.copies_all
            or tensor.is_inference()
        ):
            return tensor.clone(), None
        return tensor, torch_private.version(tensor)

    def _tensor(self, seen: Any, source: Source) -> Tensor:
        """In eval mode a detector's head puts its training output inside another."""
        inner = items.children(seen).values() if source.items else ()
        picked = [items.pick(each, source.items) for each in (seen, *inner)]
        picked += [items.main_feature(picked[0])]
        found = [x for x in picked if isinstance(x, Tensor) and x.ndim == len(source.shape)]
        for x in found:
            if x.shape[source.channel_dim :][:1] == source.shape[source.channel_dim :][:1]:
                return x
        if found:
            return found[0]
        raise ValueError(
            f"the {self.role}'s layer {source.key!r} had {len(source.shape)} axes in the example, "
            f"and now gives {items.describe(seen)}"
        )

    def features(self, hook: Hook) -> dict[str, Tensor] | None:
        """None if the model changed one in a way that the example did not show."""
        for source in self.sources:
            check_calls(source.key, source.call, source.calls, len(hook.kept), self.role)
        if torch.is_grad_enabled() and not hook.had_gradient:
            raise RuntimeError(
                f"the {self.role}'s layer {self.sources[0].key!r} ran inside a reentrant "
                "checkpoint or no_grad, with no gradient. Checkpoint with use_reentrant=False."
            )
        kept = {each.key: hook.kept[each.call][k] for k, each in enumerate(self.sources)}
        if any([v is not None and v != torch_private.version(x) for x, v in kept.values()]):
            self.copies_all = True
            return None
        return {key: x for key, (x, _) in kept.items()}


def check_calls(key: str, call: int, expected: int | None, calls: int, role: str) -> None:
    layer = f"the {role}'s layer {key!r}"
    if not calls:
        raise RuntimeError(
            f"{layer} never ran. Tap a module that the model calls: a container such as "
            "ModuleList is never called, and layer drop skips layers. If a part of the model is "
            "compiled, compile all of it or the Distiller instead."
        )
    if not -calls <= call < calls or (expected is not None and calls != expected):
        raise RuntimeError(
            f"{layer} ran {calls} times in one forward. Say which is meant, with "
            f"Tap(call=) from 0 to {calls - 1}, or tap the block around it."
        )
