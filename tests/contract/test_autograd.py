"""Every loss keeps its gradients, whatever a training loop does to autograd."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointError, checkpoint

import kdkernels
from kdkernels.cli import accuracy
from tests.contract.losses import (
    each,
    every_loss,
    every_loss_and_head,
    gradients,
    inputs,
    one_form,
    one_form_and_heads,
    tensors,
    true_gradients,
    wide,
)
from tests.support import (
    DEVICE,
    LAYOUTS,
    assert_near,
    assert_same_bits,
)


@one_form_and_heads
def test_any_upstream_gradient_in_any_order(loss, kernels):
    arguments = loss.make()
    first = {}
    for upstream in (1.0, -2.5, -2.5, -2.5, 0.0, 0.0, -0.0, 1.0, 1.0, 1.0):
        grads = gradients(loss(*arguments), arguments, upstream)
        assert_near(grads, true_gradients(loss, arguments, upstream))
        assert_same_bits(grads, first.setdefault(str(upstream), grads))


@each(lambda loss: loss.layered)
def test_a_different_upstream_gradient_for_each_layer(loss, backend):
    layers = [loss.make(), loss.make(torch.float32, (2, 5, 7))]
    arguments, upstream = [list(column) for column in zip(*layers, strict=True)], [3.0, -0.5]
    want = [
        g for layer, u in zip(layers, upstream, strict=True) for g in true_gradients(loss, layer, u)
    ]
    for _ in range(3):
        values = loss(*arguments, per_layer=True)
        assert_near(gradients(values, layers, upstream), want)
    assert_near(values, torch.stack([loss.reference(*layer) for layer in layers]))
    assert_near(loss(*arguments), values.sum())
    expanded = gradients(loss(*arguments, per_layer=True).sum(), layers)
    assert_near(expanded, [g for layer in layers for g in true_gradients(loss, layer)])


@every_loss_and_head
def test_backward_twice_and_inputs_unchanged(loss, backend):
    arguments = loss.make()
    before = [x.clone() for x in tensors(arguments)]
    value = loss(*arguments)
    first = gradients(value, arguments, 1, retain_graph=True)
    kept = [grad.clone() for grad in first]
    second = gradients(value, arguments, 3, retain_graph=True)
    assert_same_bits(first, kept)
    for grad in first:
        grad.zero_()
    assert_same_bits(gradients(value, arguments, 1), kept)
    assert_near(second, true_gradients(loss, arguments, 3))
    assert_same_bits(tensors(arguments), before)


@one_form_and_heads
def test_several_forwards_before_their_backwards(loss, kernels):
    calls = [loss.make() for _ in range(4)]
    values = [loss(*arguments) for arguments in calls]
    # By the third the table says 2, while each forward guessed 1.
    for value, arguments, upstream in zip(values, calls, (2, 2, 2, 1), strict=True):
        assert_near(
            gradients(value, arguments, upstream), true_gradients(loss, arguments, upstream)
        )


@one_form_and_heads
@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "save_on_cpu"])
def test_checkpointing_and_offloading(loss, how, backend):
    arguments = tree_map(
        lambda x: LAYOUTS["sliced"](x.detach()).requires_grad_(x.requires_grad), loss.make()
    )
    if how == "save_on_cpu":
        with torch.autograd.graph.save_on_cpu():
            value = loss(*arguments)
    else:
        value = checkpoint(
            lambda *_: loss(*arguments), *tensors(arguments), use_reentrant=how == "reentrant"
        )
    (value * 3).backward()
    assert_near([x.grad for x in inputs(arguments)], true_gradients(loss, arguments, 3))


@one_form
@pytest.mark.parametrize("backends", [("triton", "torch"), ("torch", "triton")])
def test_a_backend_changed_under_a_checkpoint_is_an_error(loss, backends):
    arguments = loss.make()
    with kdkernels.backend(backends[0]):
        value = checkpoint(loss, *arguments, use_reentrant=False)
    with kdkernels.backend(backends[1]), pytest.raises(CheckpointError):
        value.backward()


@one_form_and_heads
def test_an_input_changed_after_forward_raises(loss, kernels):
    arguments = tree_map(torch.clone, loss.make())
    value = loss(*arguments)
    tensors(arguments)[0].mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        value.backward()


@every_loss
def test_gradscaler_saves_small_gradients_and_sees_overflow(loss, backend):
    arguments = loss.make(torch.float16)
    true = true_gradients(loss, arguments)
    weight = 1e-8 / true[0].abs().max().item()  # every gradient is 0 in float16 unscaled

    def scaled_step(weight):
        masters = [torch.nn.Parameter(x.detach().float()) for x in inputs(arguments)]
        halves = iter(master.half() for master in masters)
        value = loss(*tree_map(lambda x: next(halves) if x.requires_grad else x, arguments))
        scaler, optimizer = torch.amp.GradScaler(DEVICE), torch.optim.SGD(masters, 0)
        scaler.scale(value * weight).backward()
        scaler.step(optimizer)
        scaler.update()
        return masters[0].grad, scaler.get_scale()

    grad, scale = scaled_step(weight)
    assert scale == 65536
    assert_near(grad, true[0] * weight, accuracy.BOUNDS[torch.float16].gradient)
    assert scaled_step(weight * 1e9)[1] == 32768
    assert scaled_step(torch.inf)[1] == 32768


@one_form_and_heads
@pytest.mark.parametrize("name", ["reference", "triton", "torch"])
def test_first_and_second_derivatives(loss, name):
    arguments = loss.make(torch.float64, (2, *loss.shape[1:]), teacher_learns=True)
    function = loss.reference if name == "reference" else loss
    flat, structure = torch.utils._pytree.tree_flatten(arguments)

    def call(*flat):
        return function(*torch.utils._pytree.tree_unflatten(flat, structure))

    with contextlib.nullcontext() if name == "reference" else kdkernels.backend(name):
        assert torch.autograd.gradcheck(call, flat, fast_mode=True)
        assert torch.autograd.gradgradcheck(call, flat, fast_mode=True)


@every_loss_and_head
def test_a_gradient_penalty_beside_another_term(loss, backend):
    def penalty_gradient(function, arguments):
        x = tensors(arguments)[0]
        (slope,) = torch.autograd.grad(
            50 * function(*arguments) + (x * x).sum(), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), x)

    arguments = loss.make()
    assert_near(
        penalty_gradient(loss, arguments), penalty_gradient(loss.reference, wide(arguments))
    )


@one_form_and_heads
def test_torch_func_is_right_or_says_that_it_is_unsupported(loss):
    arguments = loss.make()
    first, *rest = tree_map(torch.detach, arguments)
    grad = torch.func.grad(loss)(first, *rest)
    assert_near(tensors(grad), true_gradients(loss, arguments)[: len(tensors(grad))])
    stacked = tree_map(lambda x: torch.stack([x, 2 * x]), first)
    want = [loss.reference(tree_map(lambda x, k=k: x[k], stacked), *rest) for k in range(2)]
    assert_near(torch.vmap(lambda x: loss(x, *rest))(stacked), torch.stack(want))
    with kdkernels.backend("triton"), pytest.raises(RuntimeError, match="unsupported"):
        torch.func.grad(loss)(first, *rest)
