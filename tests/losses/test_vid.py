import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, strategies as st

import kdkernels
from kdkernels import reference
from kdkernels.functional import gaussian_nll_loss, packed_vid_loss, vid_loss
from kdkernels.kernels.runtime import tuning
from tests.support import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_accurate,
    assert_near,
    features,
    learned,
    signed,
)

TINY_TILES = tuning.Settings(multiprocessors=1, programs_per_multiprocessor=3, tile=64)


def test_the_formula_on_known_numbers(backend):
    mean, target = torch.tensor([[1.0, 2.0], [0.0, 4.0]], device=DEVICE)
    raw = torch.full((), math.log(math.e**1.5 - 1), device=DEVICE)  # a variance of 1.5 + 0.5
    assert vid_loss(mean, raw, target, floor=0.5).item() == pytest.approx(
        0.5 * (math.log(2) + 2.5 / 2)
    )


@given(data=st.data())
def test_any_variance_weight_layout_and_reduction(backend, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    shape = data.draw(st.lists(st.sampled_from([2, 3, 5, 8]), min_size=2, max_size=4))

    def arranged(x):
        return LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](x) if x.ndim > 1 else x

    def broadcast_shape():
        kept = [size if data.draw(st.booleans()) else 1 for size in shape]
        return kept[data.draw(st.sampled_from([0, 0, 1, len(shape)])) :]

    dtype = data.draw(st.sampled_from([torch.float64, torch.float32, torch.bfloat16]))
    mean, target = (arranged(signed(*shape, dtype=dtype) * 3) for _ in range(2))
    raw = arranged(signed(*broadcast_shape(), dtype=dtype))
    weights = arranged(signed(*broadcast_shape()).relu())
    options = {
        "weight": data.draw(st.sampled_from([None, weights, weights > 0])),
        "reduction": data.draw(st.sampled_from(["mean", "sum", "none"])),
    }
    with tuning.force(data.draw(st.sampled_from([TINY_TILES, tuning.Settings()]))):
        assert_accurate("vid_loss", learned(mean), learned(raw), learned(target), **options)


@pytest.mark.parametrize("shape", [(70, 6, 7, 7), (5, 16, 14, 14), (37, 3, 8, 8), (2, 300, 1, 1)])
@pytest.mark.parametrize(
    "layouts", [("contiguous",) * 2, ("channels_last",) * 2, ("contiguous", "channels_last")]
)
def test_a_variance_per_channel_over_many_bands_and_blocks(shape, layouts, kernels):
    mean, target = (LAYOUTS[layout](features(*shape)) for layout in layouts)
    with tuning.force(tuning.Settings(multiprocessors=1, tile=512)):
        assert_accurate("vid_loss", learned(mean), learned(signed(shape[1], 1, 1)), target)


@pytest.mark.parametrize("variance", [(4, 6, 5), (6, 1), ()])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_weight_zero_hides_nan(variance, reduction, backend):
    mean, raw, target = signed(4, 6, 5), signed(*variance), signed(4, 6, 5)
    mask = signed(4, 1, 5) > 0
    spoiled = [x.masked_fill(~mask, torch.nan) if x.ndim == 3 else x for x in (mean, raw, target)]
    assert_accurate("vid_loss", *map(learned, spoiled), weight=mask, reduction=reduction)
    kept = mask.expand_as(mean)
    want = reference.vid_loss(mean[kept], raw.expand_as(mean)[kept], target[kept])
    assert_near(vid_loss(*spoiled, weight=mask), want)


def test_all_masked_gives_zero(backend):
    inputs = [learned(signed(2, 3) * torch.nan) for _ in range(3)]
    loss = vid_loss(*inputs, weight=torch.zeros(2, 1, device=DEVICE))
    assert loss.item() == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, inputs))


def test_a_learned_weight_gets_its_gradient_where_it_is_zero_too(backend):
    mean, raw, target = (signed(3, 4) for _ in range(3))
    weight = learned(signed(3, 4).relu())
    losses = reference.vid_loss(mean, raw, target, reduction="none")
    want = torch.autograd.grad((losses * weight).sum() / weight.sum(), weight)
    assert_near(torch.autograd.grad(vid_loss(mean, raw, target, weight=weight), weight), want)


def test_uneven_micro_batches_add_up_to_the_batch(backend):
    mean, raw, target, mask = (
        learned(signed(5, 3, 4)),
        signed(3, 1),
        signed(5, 3, 4),
        signed(5, 1, 4) > 0,
    )
    share = mask / mask.expand_as(mean).sum()
    pieces = [
        vid_loss(mean[k], raw, target[k], weight=share[k], reduction="sum")
        for k in (slice(1), slice(1, 5))
    ]
    whole = vid_loss(mean, raw, target, weight=mask)
    assert_near(torch.autograd.grad(sum(pieces), mean), torch.autograd.grad(whole, mean))


@pytest.mark.parametrize("raw", [-1e4, -100, -30, -17, -1, 0, 17, 30, 89, 1e4])
@pytest.mark.parametrize("shape", [(2, 4), (4,)])
def test_extreme_raw_variance(raw, shape, backend):
    raw_var = torch.full(shape, float(raw), device=DEVICE, requires_grad=raw > -100)
    mean, target = learned(signed(2, 4) * 3), signed(2, 4)
    assert_accurate("vid_loss", mean, raw_var, target)
    raw_var.requires_grad_()
    assert torch.autograd.grad(vid_loss(mean, raw_var, target), raw_var)[0].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_packed_equals_its_halves(dtype, layout, backend):
    packed = learned(LAYOUTS[layout](signed(2, 10, 3, 3, dtype=dtype)))
    target = LAYOUTS[layout](features(2, 5, 3, 3, dtype=dtype))
    losses = packed_vid_loss(packed, target), vid_loss(*packed.chunk(2, 1), target)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, packed) for loss in losses))


def test_more_layers_than_one_launch_takes_with_mixed_forms(kernels):
    means = [learned(signed(2, 3, k + 1, dtype=DTYPES[k % 2])) for k in range(14)]
    raws = [learned(signed(3, 1) if k % 3 else signed(2, 3, k + 1)) for k in range(14)]
    assert_accurate("vid_loss", means, raws, [signed(*x.shape) for x in means], per_layer=True)


def test_a_tensor_passed_twice_and_a_number_as_variance(backend):
    x = learned(signed(3, 4))
    for create_graph in (False, True):
        got = torch.autograd.grad(vid_loss(x, x, 2 * x), x, create_graph=create_graph)
        assert_near(got, torch.autograd.grad(reference.vid_loss(x, x, 2 * x), x))
    assert_accurate("vid_loss", x, 0.3, signed(3, 4))


@pytest.mark.parametrize("variance", [(3, 4, 4), (3, 4), (3, 4, 1), (3, 1, 4), (1, 4, 4), None])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("full", "target_shape"), [(False, (3, 4, 4)), (True, (4, 1))])
def test_gaussian_nll_is_torchs(variance, reduction, full, target_shape, backend):
    inputs = [learned(signed(3, 4, 4)), learned(signed(*target_shape))]
    var = 0.7 if variance is None else learned(signed(*variance).relu())  # half below eps
    options = {"full": full, "eps": 0.1, "reduction": reduction}
    got, want = (
        nll(**options)(*inputs, var)
        for nll in (kdkernels.GaussianNLLLoss, torch.nn.GaussianNLLLoss)
    )
    inputs += [var] * (variance is not None)
    upstream = signed(*want.shape)
    assert_near(
        [got, *torch.autograd.grad(got, inputs, upstream)],
        [want, *torch.autograd.grad(want, inputs, upstream)],
    )


@pytest.mark.parametrize("side", [0, 1])
def test_a_broadcast_half_precision_input_is_rounded_after_its_sum(side, backend):
    spread = signed(64, 8, dtype=torch.bfloat16)
    pair = [torch.cat([spread, -spread]), learned(0.01 * signed(1, 8, dtype=torch.bfloat16))]
    assert_accurate("gaussian_nll_loss", pair[side], pair[1 - side], 0.7)


def test_gaussian_nll_takes_a_variance_per_channel(backend):
    mean, target, var = signed(2, 3, 4, 4), signed(2, 3, 4, 4), signed(1, 3, 1, 1).abs()
    assert_near(
        gaussian_nll_loss(mean, target, var), F.gaussian_nll_loss(mean, target, var.expand_as(mean))
    )


def test_a_negative_variance_is_never_clamped(backend, unreadable):
    mean, var = signed(2, 3), torch.tensor([1.0, -1e-9, 1.0], device=DEVICE)
    assert gaussian_nll_loss(mean, mean, var).isnan()


@pytest.mark.parametrize("name", ["triton", "torch"])
def test_unreduced_and_masked_under_torch_compile(name):
    torch.compiler.reset()
    inputs = [learned(LAYOUTS["channels_last"](signed(2, 3, 4, 5))), learned(signed(2, 1, 4, 5))]
    arguments = (*inputs, signed(2, 3, 4, 5))
    options = {"weight": signed(2, 1, 1, 5) > 0, "reduction": "none"}
    with kdkernels.backend(name):
        got = torch.compile(vid_loss, fullgraph=True, backend="aot_eager")(*arguments, **options)
    want = reference.vid_loss(*arguments, **options)
    assert_near(
        [got, *torch.autograd.grad(got.sum(), inputs)],
        [want, *torch.autograd.grad(want.sum(), inputs)],
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_shared_variance_may_be_nan_where_all_its_elements_are_masked(reduction, backend):
    mean, target, raw_var = learned(signed(3, 4, 5)), signed(3, 4, 5), signed(3, 1, 1)
    weight = signed(3, 1, 5).abs()
    weight[1], weight[0, 0, 2], raw_var[1], target[1] = 0, 0, torch.nan, torch.inf
    assert_accurate("vid_loss", mean, learned(raw_var), target, weight=weight, reduction=reduction)


@pytest.mark.parametrize("variance", [(), (40, 1, 1), (3, 1, 1, 1), (17,), (3, 40, 19, 17)])
@pytest.mark.parametrize("theirs", list(LAYOUTS))
@pytest.mark.parametrize("own", ["contiguous", "channels_last"])
def test_large_maps_in_two_layouts_on_the_portable_path(own, theirs, variance):
    mean, target = (LAYOUTS[name](signed(3, 40, 19, 17)) for name in (own, theirs))
    before, raw_var = target.clone(), torch.randn(variance, device=DEVICE)
    with kdkernels.backend("torch"):
        assert_accurate("vid_loss", learned(mean), learned(raw_var), learned(target))
    assert torch.equal(target, before)
