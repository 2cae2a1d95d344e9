"""Each private name of torch still does what the package relies on."""

import re

import pytest
import torch
from torch.autograd import forward_ad

from kdkernels.core import torch_private
from tests.support import ROOT


def test_no_other_file_uses_one():
    files = [*ROOT.glob("kernels/**/*.py"), *ROOT.glob("kdkernels/**/*.py")]
    private = re.compile(r"\b(torch|nn|dist|forward_ad|module)(\.\w+)*\._[a-zA-Z]|def _apply\(")
    assert {file.name for file in files if private.search(file.read_text())} == {"torch_private.py"}


def test_saved_tensor_hooks_are_seen():
    with torch.autograd.graph.save_on_cpu():
        assert torch_private.saved_tensors_are_hooked()
    assert not torch_private.saved_tensors_are_hooked()


def test_transforms_are_seen():
    assert torch.vmap(lambda x: x * torch_private.transformed())(torch.ones(1)) == 1
    with forward_ad.dual_level():
        assert torch_private.transformed()
    assert not torch_private.transformed()


def test_a_hook_runs_after_the_modules_own_until_it_is_restored():
    module, calls = torch.nn.Identity(), []
    module.register_forward_hook(lambda *_: calls.append("own"))
    hooks = torch_private.add_forward_hook(module, lambda *_: calls.append("added"))
    module(1)
    torch_private.restore_forward_hooks(module, hooks)
    module(1)
    assert calls == ["own", "added", "own"]


def test_a_parents_conversion_is_seen():
    class Watching(torch_private.Converting):
        def _convert(self, tensors):
            self.seen = [self.value.dtype]
            tensors()
            self.seen.append(self.value.dtype)

    child = Watching()
    child.register_buffer("value", torch.ones(1))
    torch.nn.Sequential(child).double()
    assert child.seen == [torch.float32, torch.float64]


def test_an_assertion_on_the_device():
    torch_private.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="the cause"):
        torch_private.assert_on_device(torch.tensor(False), "the cause")


def test_trees():
    tree = torch_private.tree_map_only(int, str, {"a": [1, None], "b": (2.0,)})
    assert torch_private.tree_leaves(tree) == ["1", None, 2.0]
