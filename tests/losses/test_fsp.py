"""The flow between layers, whose products are rectangles."""

import pytest
import torch

from kdkernels import functional
from kdkernels.kernels.runtime import tuning
from tests.support import DEVICE, DTYPES, LAYOUTS, assert_accurate, features, learned

F32, BF16, F16 = DTYPES
SMALL_TILES = tuning.Settings(multiprocessors=1, gram_tile=16)
SPLIT = tuning.Settings(multiprocessors=24, gram_tile=16, split_above=16)


def test_the_formula_on_known_numbers(backend):
    first = torch.tensor([[[1.0, 2.0]]], device=DEVICE)
    second = torch.tensor([[[3.0, 4.0], [0.0, 1.0]]], device=DEVICE)
    loss = functional.fsp_loss([first, second], [0 * first, second])
    assert loss.item() == pytest.approx((5.5**2 + 1**2) / 2)


@pytest.mark.parametrize("settings", [SMALL_TILES, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize(("channels", "dtype"), [((35, 5), F32), ((5, 35), BF16), ((18, 20), F16)])
def test_several_tiles_either_way(channels, dtype, settings, kernels):
    students = [learned(features(2, c, 4, 5, dtype=dtype)) for c in channels]
    teachers = [LAYOUTS["channels_last"](features(2, c, 6, 6, dtype=dtype)) for c in channels]
    with tuning.force(settings):
        assert_accurate("fsp_loss", students, teachers)


@pytest.mark.parametrize("learns", ["1000", "0100", "0001", "0110"])
def test_any_of_the_four_may_learn_in_any_dtype(learns, kernels):
    dtypes = torch.bfloat16, torch.float32, torch.float16, torch.bfloat16
    maps = [
        features(2, c, 7, dtype=dtype).requires_grad_(flag == "1")
        for c, dtype, flag in zip((3, 5, 3, 5), dtypes, learns, strict=True)
    ]
    assert_accurate("fsp_loss", maps[:2], maps[2:])
