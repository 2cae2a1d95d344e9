"""Every private name of torch that the package uses. None has a public equivalent in torch 2.11."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]

Hook = Callable[..., object]
without_dynamo = torch._disable_dynamo  # `torch.compiler.disable` would import it, and so Triton
TRACERS = FakeTensor, FunctionalTensor
assert_on_device = torch._assert_async


def saved_tensors_are_hooked() -> bool:
    """As under activation checkpointing or `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def transformed() -> bool:
    """Whether a `torch.func` transform or a forward-mode derivative is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def add_hook(module: nn.Module, hook: Hook, before: bool, key: object) -> Callable[[], None]:
    """Return what removes it. `register_forward_hook`'s new key would recompile at every step."""
    entries: dict[str, object] = {"_forward_hooks": hook}
    if before:
        entries = {"_forward_pre_hooks": hook, "_forward_pre_hooks_with_kwargs": True}
    own = {name: getattr(module, name) for name in entries}
    compiling = torch.compiler.is_compiling()  # it sees a new dict, and not a change to the old
    for name, entry in reversed(entries.items()):
        if compiling:
            setattr(module, name, OrderedDict({**own[name], key: entry}))
        else:
            own[name][key] = entry

    def remove() -> None:
        for name, hooks in own.items():
            if compiling:
                setattr(module, name, hooks)
            else:
                del hooks[key]

    return remove


def has_hooks(module: nn.Module) -> bool:
    return len(module._forward_hooks) > 0


def is_altered(module: nn.Module) -> bool:
    """Whether it has hooks or a `forward` of its own. A profiler's global hooks are none."""
    forward = module._forward_pre_hooks, module._forward_hooks
    backward = module._backward_pre_hooks, module._backward_hooks
    return any([len(each) > 0 for each in (*forward, *backward)]) or "forward" in module.__dict__


def autograd_restored() -> AbstractContextManager[None]:
    """Inside an operator, autograd is switched off below the level of `enable_grad`."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def version(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def uncompiled(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` has wrapped, if this is its wrapper."""
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def compiled_like(wrapper: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with the options that the wrapper was made with."""
    return wrapper.dynamo_ctx(function)


def forget_first_forward(sharded: Any) -> None:
    state = sharded._get_fsdp_state()
    state._is_root, state._state_ctx = None, type(state._state_ctx)()


class KeepsFloat32(nn.Module):
    """Its own parameters and buffers are not cast to 16 bits, where small steps round to none."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            narrowed = changed.dtype.itemsize < min(tensor.dtype.itemsize, 4)
            return tensor.to(changed.device, torch.float32) if narrowed else changed

        for child in self.children() if recurse else ():
            child._apply(fn)
        return nn.Module._apply(self, keep, recurse=False)


class Converting(nn.Module):
    """A module that can act around `to`, `cuda`, `half` and the like, also on a parent."""

    def _convert(self, tensors: Callable[[], object]) -> None:
        """Call `tensors` to convert the parameters and buffers."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert(lambda: nn.Module._apply(self, fn, recurse))
        return self
