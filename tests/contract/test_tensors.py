"""Every loss takes the tensors and the cards that users have."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map

import kdkernels
from tests.contract.losses import (
    gradients,
    inputs,
    on_meta,
    one_form,
    one_form_and_heads,
    remade,
    tensors,
    true_gradients,
)
from tests.support import (
    DEVICE,
    assert_near,
    signed,
)
from tools.cards import planned_for
from tools.traffic import without_launches


@one_form
def test_mixed_devices_are_refused(loss):
    student, teacher = signed(*loss.shape), signed(*loss.shape).to("meta")
    with pytest.raises(ValueError, match=r"on meta.*\.to\(\)"):
        loss(*loss.arguments(student, teacher))


@one_form_and_heads
def test_a_teacher_made_under_inference_mode(loss, backend):
    arguments = loss.make()
    with torch.inference_mode():
        frozen = tree_map(lambda x: x if x.requires_grad else x.clone(), arguments)
    value, true = loss(*frozen), loss.reference(*frozen)
    with torch.inference_mode():  # as when a teacher reuses its buffers
        for x in tensors(frozen):
            x if x.requires_grad else x.zero_()
    for each_value in (value, true):
        assert_near(gradients(each_value, frozen), true_gradients(loss, arguments))


@one_form
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_fake_tensors_launch_nothing(loss, name):
    mode = FakeTensorMode()
    arguments = tree_map(mode.from_tensor, loss.make())
    with without_launches() as traffic, kdkernels.backend(name), mode:
        value = loss(*arguments)
        grads = gradients(value, arguments)
    assert (traffic.launches, value.shape, value.dtype) == (0, (), torch.float32)
    assert [grad.shape for grad in grads] == [x.shape for x in inputs(arguments)]


@one_form
def test_tensors_whose_collective_is_still_running(loss, backend):
    """Tensor parallelism hands these out. They have no memory of their own."""
    arguments = loss.make()
    pending = remade(AsyncCollectiveTensor, arguments)
    assert_near(gradients(loss(*pending), pending), true_gradients(loss, arguments))
    upstream = AsyncCollectiveTensor(torch.tensor(3.0, device=DEVICE))
    grads = torch.autograd.grad(loss(*arguments), inputs(arguments), upstream)
    assert_near(grads, true_gradients(loss, arguments, 3))


@one_form
def test_below_sm_80_the_products_go_to_cublas(loss):
    arguments = on_meta(loss.make())
    with planned_for("sm_75"), without_launches() as traffic:
        gradients(loss(*arguments), arguments)
    assert (traffic.launches == 0) == loss.products
