import pytest
import torch

from kdkernels.functional import attention_transfer_loss
from kdkernels.kernels.runtime import tuning
from tests.support import DEVICE, DTYPES, LAYOUTS, assert_accurate, features, learned, signed


@pytest.mark.parametrize("variant", ["code", "paper", "zoo"])
@pytest.mark.parametrize("p", [1, 2, 3, 2.5])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_powers_and_variants(variant, p, dtype, backend):
    make = signed if variant == "zoo" or p % 1 == 0 else features
    student, teacher = make(3, 5, 4, 3, dtype=dtype), make(3, 9, 4, 3, dtype=dtype)
    student[0, 0] = 0
    assert_accurate(
        "attention_transfer_loss", learned(student), learned(teacher), p, variant=variant
    )


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("shape", [(2, 300, 3), (2, 3, 300)])
def test_split_channels_and_long_maps(layout, shape, kernels):
    student, teacher = (LAYOUTS[layout](features(*shape)) for _ in range(2))
    with tuning.force(tuning.Settings(tile=64)):
        assert_accurate("attention_transfer_loss", learned(student), teacher)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("noise", [0.3, 0.1, 1e-2, 1e-3])
def test_nearly_equal_maps(dtype, noise, backend):
    teacher = features(2, 32, 6, 6)
    student = teacher * (1 + noise * signed(2, 32, 6, 6))
    assert_accurate("attention_transfer_loss", learned(student.to(dtype)), teacher.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("p", "outlier"), [(4, 1e5), (4, 1e12), (16, 1e5)])
@pytest.mark.parametrize("side", [0, 1])
def test_an_outlier_whose_power_leaves_float32(p, outlier, dtype, side, backend):
    pair = [features(3, 4, 5, 5), features(3, 4, 5, 5)]
    pair[side][0, 0, 0, 0] = outlier
    student, teacher = (x.to(dtype) for x in pair)
    assert_accurate("attention_transfer_loss", learned(student), teacher, p)


def test_a_map_whose_squares_leave_float64(backend):
    student, teacher = torch.tensor([[[[1e3, 1.0]]], [[[1.0, 1e3]]]], device=DEVICE)
    assert attention_transfer_loss(student, teacher, 64).item() == pytest.approx(1)


def test_the_formula_on_known_numbers(backend):
    student = torch.tensor([[[3**0.5, 2.0]]], device=DEVICE)  # a map of (3, 4) / 5
    teacher = torch.tensor([[[1.0, 0.0], [2.0, 0.0]]], device=DEVICE)  # (1, 0)
    assert attention_transfer_loss(student, teacher).item() == pytest.approx((0.16 + 0.64) / 2)
