import pytest
import torch

from kdkernels.kernels import tuning
from tests.support import DTYPES, LAYOUTS, assert_accurate, features, learned, signed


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
