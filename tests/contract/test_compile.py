"""Every loss compiles to one graph."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_map

import kdkernels
from kdkernels.core import operators
from kdkernels.kernels.runtime import one_pass
from tests.contract.losses import (
    gradients,
    one_form,
    one_form_and_heads,
    true_gradients,
    wide,
)
from tests.support import (
    LAYOUTS,
    assert_near,
    learned,
    signed,
)


@one_form_and_heads
@pytest.mark.parametrize(
    ("name", "dynamic", "compiler"),
    [
        ("triton", False, "aot_eager"),
        ("triton", True, "aot_eager"),
        ("torch", True, "aot_eager"),
        pytest.param("triton", True, "inductor", marks=pytest.mark.sweep),
        pytest.param("torch", False, "inductor", marks=pytest.mark.sweep),
    ],
)
def test_compiles_to_one_graph(loss, name, dynamic, compiler):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *a: loss(*a) * 3, fullgraph=True, dynamic=dynamic, backend=compiler
    )
    with kdkernels.backend(name):
        for call, batch in enumerate((5, 7) if dynamic else (5,)):
            arguments = loss.make(shape=(batch, *loss.shape[1:]))
            with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
                value = compiled(*arguments)
            assert_near(value, 3 * loss.reference(*wide(arguments)))
            assert_near(gradients(value, arguments), true_gradients(loss, arguments, 3))
    # Under mode="reduce-overhead", nothing that a compiled call allocates may outlive it.
    assert one_pass.guess_table.cache_info().currsize == 0


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("gram_attention_loss", (40, 2, 2), {}),
        ("nst_loss", (2, 5, 5), {}),
        ("attention_transfer_loss", (3, 4, 4), {"p": 3, "variant": "paper"}),
        ("kd_loss", (3, 4), {"dim": 1, "weight": True, "labels": True}),
        ("vid_loss", (3, 4), {"weight": True}),
    ],
)
def test_no_branch_of_a_portable_form_fixes_the_batch(name, shape, options):
    torch.compiler.reset()
    function = getattr(kdkernels.functional, name)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for call, batch in enumerate((7, 9)):
        student, teacher = learned(signed(batch, *shape)), signed(batch, *shape)
        mask = signed(batch, 1, *shape[1:]) > 0
        drawn = {"weight": mask, "labels": mask[:, 0].long()}
        given = {key: drawn.get(key, value) for key, value in options.items()}
        both = (student, signed(3, 1), teacher) if name == "vid_loss" else (student, teacher)
        stance = torch.compiler.set_stance("fail_on_recompile" if call else "default")
        with stance, kdkernels.backend("torch"):
            got = compiled(*both, **given)
        want = getattr(kdkernels.reference, name)(*wide(both), **given)
        assert_near(got, want)
        got.backward()


@one_form
def test_opcheck(loss):
    function = getattr(kdkernels.functional, loss.name)
    record = inspect.getclosurevars(function).nonlocals["finish"].__self__
    made = loss.make(shape=(2, *loss.shape[1:]))
    arguments = tree_map(lambda x: learned(LAYOUTS["channels_last"](x)), made)
    job = inspect.unwrap(function)(*arguments, **loss.options)
    given, present = operators.compact(job.layers[0])
    rest = False, torch.float32, *job.options
    forward = torch.library.opcheck(record.operator, (given, present, present, *rest))
    needs = [k == 0 for k in range(len(present))]
    backward = torch.library.opcheck(
        record.gradient_operator,
        (signed(), None, [x.detach() for x in given], present, needs, *rest),
        test_utils=("test_schema", "test_faketensor"),
    )
    assert {*forward.values(), *backward.values()} == {"SUCCESS"}
