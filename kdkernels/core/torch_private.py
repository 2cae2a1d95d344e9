"""Every private name of torch that the package uses. None has a public equivalent in torch 2.11."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

Hooks = dict[int, Callable[..., object]]
assert_on_device = torch._assert_async


def saved_tensors_are_hooked() -> bool:
    """As under activation checkpointing or `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def transformed() -> bool:
    """Whether a `torch.func` transform or a forward-mode derivative is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def add_forward_hook(module: nn.Module, hook: Callable[..., object]) -> Hooks:
    """Return the hooks to restore. `register_forward_hook` would recompile at every step."""
    own = module._forward_hooks
    module._forward_hooks = OrderedDict({**own, -1: hook})
    return own


def restore_forward_hooks(module: nn.Module, hooks: Hooks) -> None:
    module._forward_hooks = hooks


class Converting(nn.Module):
    """A module that can act around `to`, `cuda`, `half` and the like, also on a parent."""

    def _convert(self, tensors: Callable[[], object]) -> None:
        """Call `tensors` to convert the parameters and buffers."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._convert(lambda: nn.Module._apply(self, fn, recurse))
        return self
