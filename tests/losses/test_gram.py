"""The Gram engine, through the four losses on it."""

import pytest
import torch

import kdkernels
from kdkernels import functional, reference
from kdkernels.cli import accuracy
from kdkernels.kernels.runtime import tuning
from tests.support import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    assert_accurate,
    assert_near,
    features,
    gram_distance,
    learned,
    signed,
)

GRAMS = ["gram_loss", "gram_attention_loss"]
# Small tiles reach every branch at sizes that the interpreter can run.
TILED = tuning.Settings(gram_tile=16, multiprocessors=1, few_samples=0)
SPLIT = tuning.Settings(
    gram_tile=16, multiprocessors=16, split_above=16, programs_per_multiprocessor=1
)


def check(name, student, teacher):
    assert_accurate(name, learned(student), teacher, distance=gram_distance(name, student, teacher))


def test_the_formulas_on_known_numbers(backend):
    student = torch.tensor([[[1.0, 2.0], [0.0, 2.0]]], device=DEVICE)  # G = [[5, 4], [4, 4]] / 4
    teacher = torch.tensor([[[2.0], [0.0]]], device=DEVICE)  # G = [[4, 0], [0, 0]] / 2
    assert functional.gram_loss(student, teacher).item() == pytest.approx((0.75**2 + 3) / 4)
    assert functional.gram_attention_loss(student, teacher).item() == pytest.approx(
        (2 - 10 / 73**0.5) ** 0.5
    )


@pytest.mark.parametrize("name", [*GRAMS, "nst_loss"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", [TILED, SPLIT], ids=["tiled", "split"])
@pytest.mark.parametrize(
    "shape", [(2, 21, 35), (1, 75, 18), (2, 50, 5)], ids=["direct", "thin", "one-tile"]
)
def test_every_form(name, dtype, settings, shape, kernels):
    pair = [features(*shape, dtype=dtype) for _ in range(2)]
    with tuning.force(settings):
        check(name, *(x.mT if name == "nst_loss" else x for x in pair))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", [TILED, SPLIT], ids=["tiled", "split"])
def test_similarity_over_several_tiles(dtype, settings, kernels):
    with tuning.force(settings):
        check("similarity_loss", features(19, 3, 15, dtype=dtype), features(19, 20, dtype=dtype))


@pytest.mark.parametrize("name", GRAMS)
@pytest.mark.parametrize("shapes", [((5, 6), (3, 4)), ((2, 2), (3, 3)), ((3, 3), (1, 2))])
@pytest.mark.parametrize("dtypes", [DTYPES[:1] * 2, DTYPES[1:2] * 2, DTYPES[1::-1], DTYPES[1:]])
def test_other_positions_and_dtypes_in_the_teacher(name, shapes, dtypes, backend):
    pair = [features(2, 40, *shape, dtype=d) for shape, d in zip(shapes, dtypes, strict=True)]
    with tuning.force(tuning.Settings(2, gram_tile=16)):
        check(name, *pair)


def _hard_pairs(shape):
    x, noise = features(*shape), signed(*shape)
    return {
        "near": (x * (1 + 1e-2 * noise), x),
        "nearer": (x * (1 + 1e-3 * noise), x),
        "positions reversed": (x.flip(2) * (1 + 0.03 * noise), x),
        "positions reversed, with noise": (noise.flip(2) + 0.6 * signed(*shape), noise),
        "faint student": (0.01 * noise, x),
        "faint teacher": (x, 0.01 * noise),
        "large mean": (noise + 10, signed(*shape) + 10),
        "one huge element": (
            x.index_put((torch.tensor(0),) * 3, signed() + 3),
            x.index_put((torch.tensor(0),) * 3, signed() + 777),
        ),
        "faint and near": (1e-3 * x * (1 + 1e-2 * noise), 1e-3 * x),
        "opposite and huge": (
            6e4 * noise.clamp(-1, 1),
            -3e4 * noise.clamp(-1, 1) * (1 + 0.1 * signed(*shape).clamp(-1, 1)),
        ),
    }


@pytest.mark.parametrize("name", GRAMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 24, 200), (1, 128, 30)], ids=["direct", "thin"])
@pytest.mark.parametrize("pair", list(_hard_pairs((1, 2, 2))))
def test_features_that_cancel(name, dtype, shape, pair, backend):
    with tuning.force(tuning.Settings(1, gram_tile=32 if shape[1] > shape[2] else 128)):
        check(name, *(x.to(dtype) for x in _hard_pairs(shape)[pair]))


@pytest.mark.parametrize("name", GRAMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("settings", [TILED, SPLIT], ids=["tiled", "split"])
def test_only_some_samples_take_the_exact_form(name, dtype, settings, kernels):
    teacher = features(2, 36, 8)
    student = torch.stack([features(1, 36, 8)[0], teacher[1].flip(1) * (1 + 0.02 * signed(36, 8))])
    with tuning.force(settings):
        check(name, student.to(dtype), teacher.to(dtype))
        # The far sample hides the other's error in a batch.
        check(name, student[1:].to(dtype), teacher[1:].to(dtype))


@pytest.mark.parametrize("name", [*GRAMS, "nst_loss", "similarity_loss", "attention_transfer_loss"])
def test_tokens_as_a_transposed_view_beside_contiguous_features(name, backend):
    check(name, LAYOUTS["channels_last"](features(3, 32, 8)), features(3, 32, 8))


@pytest.mark.parametrize("shape", [(2, 6, 9), (2, 260, 3)])
def test_an_all_zero_sample_gets_no_gradient(shape, backend):
    student, teacher = signed(*shape), signed(*shape)
    student[0] = 0
    loss = functional.gram_attention_loss(student.requires_grad_(), teacher)
    (grad,) = torch.autograd.grad(loss, student)
    assert not grad[0].any()
    assert_near(loss, (1 + reference.gram_attention_loss(student[1:], teacher[1:])) / 2)


def test_tf32_only_for_float32_and_when_torch_allows_it(kernels):
    student, teacher = learned(features(2, 16, 40)), features(2, 16, 40)
    assert accuracy.errors("gram_loss", student, teacher).loss < 1e-5
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert 1e-5 < accuracy.errors("gram_loss", student, teacher).loss < 1e-2
    near = learned((teacher * (1 + 0.03 * signed(2, 16, 40))).half())
    assert_accurate("nst_loss", near, teacher.half())


@pytest.mark.parametrize("size", [1e-8, 1e-14])
@pytest.mark.parametrize("shape", [(2, 6, 12), (1, 260, 4)], ids=["direct", "thin"])
def test_gram_attention_on_faint_features(size, shape, backend):
    check("gram_attention_loss", features(*shape) * size, features(*shape) * size)


@pytest.mark.parametrize("name", ["similarity_loss", "gram_loss", "gram_attention_loss"])
@pytest.mark.parametrize("shape", [(2, 16, 512, 512), (2, 2, 1025, 1025), (2, 2, 256, 256)])
def test_portable_sums_over_millions_of_positions(name, shape):
    with kdkernels.backend("torch"):
        check(name, signed(*shape).relu(), signed(*shape).abs())


def test_nst_is_the_discrepancy_of_its_kernel(backend):
    student, teacher = features(2, 5, 3, 4), features(2, 7, 3, 4)
    s, t = (torch.nn.functional.normalize(x.flatten(2).double(), dim=2) for x in (student, teacher))
    want = sum(
        sign * (x @ y.mT).square().mean() for sign, x, y in ((1, s, s), (1, t, t), (-2, s, t))
    )
    assert_near(functional.nst_loss(student, teacher), want)


@pytest.mark.parametrize("name", ["nst_loss", "similarity_loss", "attention_transfer_loss"])
def test_no_gradient_through_a_vector_under_the_floor(name, backend):
    student = features(3, 4, 5) + 0.1
    student[0] *= 1e-15 if name != "attention_transfer_loss" else 1e-7
    teacher = features(3, 4, 5) + 0.1
    assert_accurate(name, learned(student), teacher)
    (grad,) = torch.autograd.grad(
        getattr(functional, name)(student.requires_grad_(), teacher), student
    )
    assert grad.abs().max() < 1
