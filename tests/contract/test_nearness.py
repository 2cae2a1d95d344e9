"""The losses choose their form by how near the student is. Each choice is accurate."""

import pytest
import torch

import kdkernels
from kdkernels import functional, reference
from tests.support import DEVICE, assert_accurate, assert_near, features, learned, signed
from tools.traffic import count_traffic


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("noise", [3, 0.3, 0.03, 1e-3])
@pytest.mark.parametrize("trouble", ["none", "offset", "absent", "outlier", "rows"])
def test_kd_from_far_to_near(beta, noise, trouble, backend):
    teacher, mask = signed(12, 1400) * 3, signed(12) > -0.5
    student = teacher + noise * signed(12, 1400) + 5 * (trouble == "offset")
    if trouble == "absent":
        student[:, :40] = teacher[:, :40] = -torch.inf
    if trouble == "outlier":
        student[:, 0], teacher[:, 0] = -70, -90
    if trouble == "rows":
        student[~mask] = torch.nan
    assert_accurate("kd_loss", learned(student), learned(teacher), 2, beta=beta, weight=mask)


@pytest.mark.parametrize("shape", [(16, 10), (128, 10), (170, 100)])
@pytest.mark.parametrize("temperature", [3, 4])
@pytest.mark.parametrize("offset", [-100, 19])
def test_kd_on_logits_that_are_all_far_from_zero(shape, temperature, offset, backend):
    """As GPT-2's are. Dividing them by 3 rounds away more than the models differ by."""
    teacher = signed(*shape) + offset
    assert_accurate("kd_loss", learned(teacher + 0.2 * signed(*shape)), teacher, temperature)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_label_too_unlikely_for_float32(weighted, backend):
    student, labels = signed(3, 20), torch.arange(3, device=DEVICE)
    student[1, 1] = -98  # its probability is subnormal
    options = {"labels": labels, "weight": labels + 1.0 if weighted else None}
    assert_accurate("kd_loss", learned(student), signed(3, 20), **options)


@pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU looks")
@pytest.mark.parametrize("noise", [1, 0.01])
def test_masked_kd_takes_few_copies_of_the_logits(noise):
    teacher, mask = signed(16, 2000), signed(16) > 0
    student = learned(teacher + noise * signed(16, 2000))
    with count_traffic() as traffic:
        functional.kd_loss(student, teacher, weight=mask).backward()
    assert traffic.peak_bytes / student.nbytes < (4.1 if noise == 1 else 6.1)


@pytest.mark.parametrize("name", ["gram_loss", "nst_loss", "patch_gram_loss"])
@pytest.mark.parametrize("shape", [(2, 8, 20, 20), (2, 400, 2, 4), (2, 70, 8, 9)])
@pytest.mark.parametrize("gap", [0.3, 0.03, 3e-3])
@pytest.mark.parametrize("shuffled", [False, True])
def test_grams_from_far_to_near(name, shape, gap, shuffled, backend):
    """With the summed axis shuffled, the Grams agree while the features do not."""
    teacher = features(*shape)
    student = teacher * (1 + gap * signed(*shape))
    student = student.flip(3 if name == "gram_loss" else 1) if shuffled else student
    distance = gap / max(shape[1], shape[2] * shape[3]) ** 0.5
    assert_accurate(name, learned(student), teacher, distance=distance)


@pytest.mark.parametrize(
    ("name", "options", "shape", "bound"),
    [
        ("attention_transfer_loss", {}, (2, 16, 6, 6), 1e-5),
        ("attention_transfer_loss", {}, (2, 64, 48, 48), 1e-5),
        ("attention_transfer_loss", {"p": 4, "variant": "paper"}, (2, 64, 48, 48), 1e-5),
        ("nst_loss", {}, (2, 40, 64, 64), 2e-3),
        ("nst_loss", {}, (2, 8, 9, 9), 2e-3),
    ],
)
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
)
def test_a_compiled_graph_looks_too(name, options, shape, bound, backend):
    torch.compiler.reset()
    compiled = torch.compile(getattr(functional, name), fullgraph=True, backend=backend)
    teacher = features(*shape)
    for gap in (1, 1e-3):
        student = learned(teacher * (1 + gap * signed(*shape)))
        wide = learned(student.double())
        with kdkernels.backend("torch"):
            got = compiled(student, teacher, **options)
        want = getattr(reference, name)(wide, teacher.double(), **options)
        assert_near(got, want, bound)
        assert_near(torch.autograd.grad(got, student), torch.autograd.grad(want, wide), bound)


def test_one_near_sample_is_enough_to_refine_an_unsquared_distance(backend):
    teacher, gaps = features(2, 16, 6, 6), torch.tensor([1, 1e-4], device=DEVICE).view(2, 1, 1, 1)
    student = learned(teacher * (1 + gaps * signed(2, 16, 6, 6)))
    assert_accurate("attention_transfer_loss", student, teacher, variant="paper")


@pytest.mark.parametrize("expanded", [False, True])
def test_the_mean_under_a_weight_that_is_repeated_many_times(expanded):
    student, teacher = learned(signed(40_000, 2, 3)), signed(40_000, 2, 3)
    weight = torch.tensor([0.1, 0.7], device=DEVICE)
    weight = weight.expand(40_000, 2) if expanded else weight
    with kdkernels.backend("torch"):
        assert_accurate("kd_loss", student, teacher, dim=2, weight=weight)
        assert_accurate("vid_loss", student, 0.5, teacher, weight=weight[..., None])


@pytest.mark.parametrize("var_shape", [(4, 1, 1), (2, 1)])
def test_a_variance_that_many_small_weighted_maps_share(var_shape):
    student, teacher = learned(signed(40_000, 4, 2, 2)), signed(40_000, 4, 2, 2)
    raw_var, weight = learned(signed(*var_shape)), torch.full_like(teacher, 0.3)
    with kdkernels.backend("torch"):
        assert_accurate("vid_loss", student, raw_var, teacher, weight=weight)


@pytest.mark.sweep
def test_the_compiled_mean_under_many_equal_weights():
    student, teacher = signed(2, 50_000, 4, 2, 2)
    raw_var, weight = signed(4, 1, 1), torch.full_like(teacher, 0.3)
    with kdkernels.backend("torch"):
        got = torch.compile(functional.vid_loss)(student, raw_var, teacher, weight=weight)
    assert_near(got, reference.vid_loss(student.double(), raw_var.double(), teacher.double()))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(9, 37, 40, 41), (4, 32, 64, 64), (5, 3, 190, 190)])
def test_attention_over_many_channels_just_outside_its_refinement(shape, layout, compiled):
    teacher = features(*shape).contiguous(memory_format=layout)
    student = learned(teacher * (1 + 0.02 * signed(shape[0], 1, *shape[2:])))
    loss, wide = functional.attention_transfer_loss, learned(student.detach().double())
    torch.compiler.reset()
    with kdkernels.backend("torch"):
        got = (torch.compile(loss, backend="aot_eager") if compiled else loss)(student, teacher)
    want = reference.attention_transfer_loss(wide, teacher.double())
    assert_near([got, *torch.autograd.grad(got, student)], [want, *torch.autograd.grad(want, wide)])
