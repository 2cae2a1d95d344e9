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


@pytest.mark.parametrize("before", [False, True])
def test_a_hook_runs_after_the_modules_own_until_it_is_removed(before):
    module, calls = torch.nn.Identity(), []
    module.register_forward_pre_hook(lambda *_: calls.append("own"))
    remove = torch_private.add_hook(module, lambda _, args, last: calls.append(last), before, -1)
    assert torch_private.has_hooks(module) != before
    module(input=1)
    remove()
    module(1)
    assert calls == ["own", {"input": 1} if before else 1, "own"]


def test_a_compiled_module_gives_up_its_model_and_its_options():
    model, graphs = torch.nn.ReLU(), []
    wrapper = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert (torch_private.uncompiled(wrapper), torch_private.uncompiled(model)) == (model, None)
    assert torch_private.compiled_like(wrapper, lambda x: x + 1)(torch.ones(())) == 2
    assert len(graphs) == 1


def test_only_a_modules_own_tensors_keep_float32():
    module = torch_private.KeepsFloat32()
    module.value, module.child = torch.nn.Parameter(torch.tensor(1.001)), torch.nn.Linear(1, 1)
    torch.nn.Sequential(module).bfloat16()
    assert (module.value, module.child.weight.dtype) == (torch.tensor(1.001), torch.bfloat16)
    assert module.double().value.dtype == torch.float64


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
