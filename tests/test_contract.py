"""What every loss promises, whatever a training loop does to it."""

import contextlib
import gc
import sys
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import CheckpointError, checkpoint

import kdkernels
from benchmarks.traffic import count_traffic, without_launches
from kdkernels import accuracy, autograd
from kdkernels.kernels import one_pass
from tests.contract import LOSSES, gradients, inputs, tensors
from tests.support import (
    DEVICE,
    DTYPES,
    HALVES,
    LAYOUTS,
    assert_accurate,
    assert_near,
    assert_same_bits,
    gram_distance,
    learned,
    signed,
)


def each(condition=lambda loss: True):
    chosen = {name: loss for name, loss in LOSSES.items() if condition(loss)}
    return pytest.mark.parametrize("loss", chosen.values(), ids=list(chosen))


every_loss, fused_losses = each(), each(lambda loss: loss.fused)


def wide(arguments):
    return tree_map(lambda x: x.detach().double().requires_grad_(x.requires_grad), arguments)


def true_gradients(loss, arguments, upstream=1.0):
    exact = wide(arguments)
    return gradients(loss.reference(*exact), exact, upstream)


def on_meta(arguments):
    return tree_map(lambda x: x.detach().to("meta").requires_grad_(x.requires_grad), arguments)


@every_loss
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_value_and_every_gradient(loss, dtype, backend):
    arguments = loss.make(dtype, teacher_learns=True)
    assert_accurate(loss.name, *arguments, **loss.options)
    assert loss(*arguments).dtype == torch.promote_types(dtype, torch.float32)


@every_loss
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradient_has_its_inputs_layout_and_dtype(loss, layout, backend):
    def arrange(x):
        return LAYOUTS[layout](x.detach()).requires_grad_(x.requires_grad) if x.ndim == 4 else x

    arguments = tree_map(arrange, loss.make())
    grads = gradients(loss(*arguments), arguments)
    assert_near(grads, true_gradients(loss, arguments))
    for grad, x in zip(grads, inputs(arguments), strict=True):
        strides = zip(x.shape, grad.stride(), torch.empty_like(x).stride(), strict=True)
        assert grad.dtype == x.dtype
        assert all(got == want for size, got, want in strides if size > 1)


@every_loss
@given(data=st.data())
def test_any_shape_strides_and_dtypes(loss, kernels, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    positions = data.draw(st.lists(st.sampled_from([2, 1, 3, 4, 7]), max_size=2))
    shape = data.draw(st.integers(2, 3)), data.draw(st.sampled_from([3, 8, 17, 40])), *positions
    student, teacher = (
        LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](
            signed(*shape, dtype=data.draw(st.sampled_from(DTYPES)))
        )
        for _ in range(2)
    )
    if loss.name in ("nst_loss", "attention_transfer_loss") and student[0, 0].numel() == 1:
        return  # identically 0, so a relative error means nothing
    gram_like = loss.name.startswith(("gram", "nst", "similarity"))
    distance = gram_distance(loss.name, student, teacher) if gram_like else 1
    arguments = loss.arguments(learned(student), teacher)
    assert_accurate(loss.name, *arguments, distance=distance, **loss.options)


@every_loss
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


@every_loss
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


@every_loss
def test_several_forwards_before_their_backwards(loss, kernels):
    calls = [loss.make() for _ in range(4)]
    values = [loss(*arguments) for arguments in calls]
    # By the third the table says 2, while each forward guessed 1.
    for value, arguments, upstream in zip(values, calls, (2, 2, 2, 1), strict=True):
        assert_near(
            gradients(value, arguments, upstream), true_gradients(loss, arguments, upstream)
        )


@every_loss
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


@fused_losses
@pytest.mark.parametrize("backends", [("triton", "torch"), ("torch", "triton")])
def test_a_backend_changed_under_a_checkpoint_is_an_error(loss, backends):
    arguments = loss.make()
    with kdkernels.backend(backends[0]):
        value = checkpoint(loss, *arguments, use_reentrant=False)
    with kdkernels.backend(backends[1]), pytest.raises(CheckpointError):
        value.backward()


@every_loss
def test_an_input_changed_after_forward_raises(loss, kernels):
    arguments = tree_map(torch.clone, loss.make())
    value = loss(*arguments)
    tensors(arguments)[0].mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        value.backward()


@every_loss
@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_changes_nothing(loss, dtype, backend):
    student, teacher = signed(*loss.shape, dtype=dtype), signed(*loss.shape)
    for arguments in (loss.arguments(learned(student), teacher), loss.make()):
        plain = loss(*arguments)
        with torch.autocast(DEVICE, dtype):
            cast = loss(*arguments)
        assert_same_bits([cast, *gradients(cast, arguments)], [plain, *gradients(plain, arguments)])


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


@every_loss
@pytest.mark.parametrize("name", ["triton", "torch"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(loss, name, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *a: loss(*a) * 3, fullgraph=True, dynamic=dynamic, backend="aot_eager"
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


@fused_losses
def test_opcheck(loss, monkeypatch):
    calls = []
    with monkeypatch.context() as patch, kdkernels.backend("triton"):
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        patch.setattr(autograd, "loss_op", lambda *call: calls.append(call))
        loss(
            *tree_map(
                lambda x: learned(LAYOUTS["channels_last"](x)),
                loss.make(shape=(2, *loss.shape[1:])),
            )
        )
    given, present, *setup = calls[0]
    assert set(torch.library.opcheck(autograd.loss_op, calls[0]).values()) == {"SUCCESS"}
    needs = [k == 0 for k in range(len(present))]
    backward = (signed(), [x.detach() for x in given], present, needs, *setup)
    checks = "test_schema", "test_faketensor"
    assert set(
        torch.library.opcheck(autograd.gradients_op, backward, test_utils=checks).values()
    ) == {"SUCCESS"}


@every_loss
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


@every_loss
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


@every_loss
def test_torch_func_is_right_or_says_that_it_is_unsupported(loss):
    arguments = loss.make()
    first, *rest = tree_map(torch.detach, arguments)
    grad = torch.func.grad(loss)(first, *rest)
    assert_near(tensors(grad), true_gradients(loss, arguments)[: len(tensors(grad))])
    stacked = tree_map(lambda x: torch.stack([x, 2 * x]), first)
    want = [loss.reference(tree_map(lambda x, k=k: x[k], stacked), *rest) for k in range(2)]
    assert_near(torch.vmap(lambda x: loss(x, *rest))(stacked), torch.stack(want))
    if loss.fused:
        with kdkernels.backend("triton"), pytest.raises(RuntimeError, match="unsupported"):
            torch.func.grad(loss)(first, *rest)


@fused_losses
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_work_without_grad_mode(loss, mode):
    arguments = on_meta(loss.make(shape=(256, 64, 64, 64)))
    with count_traffic() as traffic, without_launches(traffic), mode():
        assert not loss(*arguments).requires_grad
    assert traffic.peak_bytes < tensors(arguments)[0].nbytes / 2
    small = loss.make()
    with kdkernels.backend("triton"), mode():
        assert_near(loss(*small), loss.reference(*small))


@fused_losses
def test_the_host_reads_nothing_and_launches_under_the_inputs_device(loss, monkeypatch):
    """Reading a meta tensor's value raises."""
    arguments, guarded = on_meta(loss.make()), []

    @contextlib.contextmanager
    def guard(tensor):
        before = traffic.launches
        yield
        guarded.extend([tensor.device.type] * (traffic.launches - before))

    monkeypatch.setattr(torch.cuda, "device_of", guard)
    with without_launches() as traffic:
        gradients(loss(*arguments), arguments)
    assert guarded == ["meta"] * traffic.launches != []


@every_loss
def test_mixed_devices_are_refused(loss):
    student, teacher = signed(*loss.shape), signed(*loss.shape).to("meta")
    with pytest.raises(ValueError, match=r"on meta.*\.to\(\)"):
        loss(*loss.arguments(student, teacher))


@every_loss
@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 0, 3)])
def test_nothing_to_compare_gives_zero(loss, shape, backend):
    arguments = loss.make(shape=shape)
    value = loss(*arguments)
    assert value.item() == 0
    assert not any(grad.any() for grad in gradients(value, arguments))


@every_loss
@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 1, 1), (2, 1, 3, 3), (1, 5, 1, 1)])
def test_one_element_or_channel(loss, shape, backend):
    arguments = loss.make(torch.float64, shape)
    got, want = loss(*arguments), loss.reference(*arguments)
    torch.testing.assert_close(got, want, rtol=1e-9, atol=1e-7)
    for grad, true in zip(gradients(got, arguments), gradients(want, arguments), strict=True):
        # At a distance of 0 the unsquared norm has any unit gradient, times a factor of 0.
        torch.testing.assert_close(grad, true, rtol=1e-7, atol=1e-7)


@every_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_all_zero_samples(loss, dtype, backend):
    student, teacher = (signed(4, *loss.shape[1:], dtype=dtype) for _ in range(2))
    student[:2], teacher[1:3] = 0, 0
    assert_accurate(loss.name, *loss.arguments(learned(student), learned(teacher)), **loss.options)


@each(lambda loss: loss.zero_at_teacher)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_student_equal_to_its_teacher(loss, dtype, backend):
    teacher = signed(*loss.shape, dtype=dtype)
    arguments = loss.arguments(learned(teacher.clone()), teacher)
    value = loss(*arguments)
    assert value.item() == 0
    assert all(grad.abs().max().item() < 1e-12 for grad in gradients(value, arguments))


@every_loss
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("size", [1e4, 1e-3])
def test_large_and_small_features_in_half_precision(loss, dtype, size, backend):
    student, teacher = ((signed(*loss.shape).clamp(-1, 1) * size).to(dtype) for _ in range(2))
    if loss.name == "kd_loss" and size > 1:
        student, teacher = student / 100 + 9000, teacher / 100 - 9000
    arguments = tree_map(torch.detach, loss.arguments(student, teacher))
    tensors(arguments)[0].requires_grad_()
    assert_accurate(loss.name, *arguments, **loss.options)


@every_loss
@pytest.mark.parametrize("side", [0, 1])
def test_nan_reaches_the_loss(loss, side, backend):
    pair = [signed(*loss.shape), signed(*loss.shape)]
    pair[side][-1, -1, -1, -1] = torch.nan
    assert loss(*loss.arguments(learned(pair[0]), pair[1])).isnan()


@fused_losses
@pytest.mark.interpreter
def test_offsets_past_two_to_the_31(loss, kernels):
    """The storage is never touched but for three samples, 2**30 elements apart."""
    dense = loss.make(torch.bfloat16, (3, *loss.shape[1:]))
    first = dense[0]
    storage = torch.empty(2**31 + first[0].numel(), dtype=torch.bfloat16)
    far = learned(storage.as_strided(first.shape, (2**30, *first.stride()[1:])).copy_(first))
    arguments = (far, *dense[1:])
    assert_near(gradients(loss(*arguments), arguments), true_gradients(loss, dense), 8e-3)


@fused_losses
def test_many_samples_stay_on_the_grids_first_axis(loss):
    shape = (70_000, *loss.shape[1:])
    arguments = on_meta(loss.make(shape=shape))
    with without_launches() as traffic:  # which accepts a grid of one axis only
        gradients(loss(*arguments), arguments)
    assert 132 <= max(traffic.grids) < 2**31


@fused_losses
def test_memory_grows_neither_with_steps_nor_with_shapes(loss):
    def held_after(batches):
        for batch in batches:
            arguments = tree_map(
                lambda x, n=batch: (
                    x.new_empty(n, *x.shape[1:], requires_grad=x.requires_grad)
                    if x.ndim == 4
                    else x
                ),
                template,
            )
            gradients(loss(*arguments), arguments)
        stub.grids.clear()
        gc.collect()
        sys._clear_type_cache()  # Python's own, bounded, keeps the names that torch looks up
        return tracemalloc.get_traced_memory()[0]

    template = loss.make()
    if loss.name == "gaussian_nll_loss":
        template = on_meta(template)  # an empty variance may be negative
    with without_launches() as stub:
        tracemalloc.start()
        try:
            filled = held_after(range(300, 700))  # the bounded cache of plans is full
            assert held_after([300] * 1000) - filled < 50_000
            assert held_after(range(700, 900)) - filled < 50_000
        finally:
            tracemalloc.stop()


@fused_losses
def test_a_finished_step_holds_no_tensor(loss, kernels):
    arguments = loss.make()
    gradients(loss(*arguments), arguments)
    gc.disable()  # a cycle would keep feature maps alive until a collection
    try:
        with count_traffic() as traffic, without_launches(traffic):
            gradients(loss(*arguments), arguments)
            one_step = traffic.peak_bytes
            for _ in range(5):
                loss(*arguments)
                gradients(loss(*arguments), arguments)
    finally:
        gc.enable()
    assert traffic.peak_bytes == one_step
