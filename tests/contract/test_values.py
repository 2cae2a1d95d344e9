"""Every loss's value and gradients are right, on any input."""

import pytest
import torch
from hypothesis import assume, given, strategies as st
from torch.utils._pytree import tree_map

from kdkernels.kernels.runtime import tuning
from tests.contract.losses import (
    each,
    every_loss,
    gradients,
    inputs,
    one_form,
    tensors,
    true_gradients,
)
from tests.support import (
    DEVICE,
    DTYPES,
    HALVES,
    LAYOUTS,
    assert_accurate,
    assert_near,
    assert_same_bits,
    learned,
    signed,
)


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


@one_form
@given(data=st.data())
def test_any_shape_strides_and_dtypes(loss, kernels, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    positions = data.draw(st.lists(st.sampled_from([2, 1, 3, 4, 7]), max_size=2))
    shape = data.draw(st.integers(2, 3)), data.draw(st.sampled_from([3, 8, 17, 40])), *positions
    student, teacher = (
        LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](
            signed(*each, dtype=data.draw(st.sampled_from(DTYPES)))
        )
        for each in (shape, loss.teacher_shape(shape))
    )
    assume(student[0, 0].numel() >= loss.least_positions)
    arguments, distance = loss.arguments(learned(student), teacher), loss.distance(student, teacher)
    # Small tiles bring the thin Gram form within these sizes.
    with tuning.force(tuning.Settings(2, gram_tile=data.draw(st.sampled_from([128, 16])))):
        assert_accurate(loss.name, *arguments, distance=distance, **loss.options)


@one_form
@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_changes_nothing(loss, dtype, backend):
    student, teacher = signed(*loss.shape, dtype=dtype), signed(*loss.shape)
    for arguments in (loss.arguments(learned(student), teacher), loss.make()):
        plain = loss(*arguments)
        with torch.autocast(DEVICE, dtype):
            cast = loss(*arguments)
        assert_same_bits([cast, *gradients(cast, arguments)], [plain, *gradients(plain, arguments)])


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
    arguments = loss.make(torch.float64, (shape[0], max(shape[1], loss.least_channels), *shape[2:]))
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
    if loss.shift and size > 1:
        student, teacher = student / 100 + loss.shift, teacher / 100 - loss.shift
    arguments = tree_map(torch.detach, loss.arguments(student, teacher))
    tensors(arguments)[0].requires_grad_()
    assert_accurate(loss.name, *arguments, **loss.options)


@every_loss
@pytest.mark.parametrize("side", [0, 1])
def test_nan_reaches_the_loss(loss, side, backend):
    pair = [signed(*loss.shape), signed(*loss.shape)]
    pair[side][-1, -1, -1, -1] = torch.nan
    assert loss(*loss.arguments(learned(pair[0]), pair[1])).isnan()


@one_form
@pytest.mark.interpreter
@pytest.mark.parametrize("axis", [0, 2])
def test_offsets_past_two_to_the_31(loss, axis, kernels):
    """The storage is never touched but for six slices. A longer stride would be a 64-bit one."""
    dense = loss.make(torch.bfloat16, (6, 6, 6, 2))
    first, apart = tensors(dense)[0], 2**29 - 2**20
    storage = torch.empty(5 * apart + first.numel(), dtype=torch.bfloat16)
    strides = [apart if dim == axis else stride for dim, stride in enumerate(first.stride())]
    far = learned(storage.as_strided(first.shape, strides).copy_(first))
    arguments = tree_map(lambda x: far if x is first else x, dense)
    assert_near(gradients(loss(*arguments), arguments), true_gradients(loss, dense), 8e-3)


@each(lambda loss: loss.scale_free)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(1e10, 1e10), (1e15, 1), (1e-5, 1e10)])
def test_features_whose_fourth_powers_leave_float32(loss, dtype, sizes, backend):
    student, teacher = ((signed(*loss.shape) * size).to(dtype) for size in sizes)
    assert_accurate(loss.name, *loss.arguments(learned(student), teacher), **loss.options)
