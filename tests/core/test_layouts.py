import pytest
import torch

from kdkernels.core.layouts import turned_like
from tests.support import LAYOUTS


@pytest.mark.parametrize("shape", [(3, 40, 19, 17), (1, 40, 999), (2, 9, 20, 1, 99)])
@pytest.mark.parametrize("order", [1, -1])
def test_turning_keeps_the_values_in_a_copy(shape, order):
    x, other = [
        LAYOUTS[name](torch.randn(shape)) for name in ("contiguous", "channels_last")[::order]
    ]
    turned = turned_like(x, other)
    assert torch.equal(turned, x)
    assert turned.data_ptr() != x.data_ptr()
    assert turned.stride()[1] == other.stride()[1]
    assert turned_like(other, other) is None


@pytest.mark.parametrize("shape", [(2, 1, 200, 200), (200, 200, 1, 1)])
def test_turning_one_channel_or_one_position_is_still_a_copy(shape):
    x = torch.randn(shape)
    other = torch.empty_strided(shape, (1, 1, 1, 1) if x.stride(1) > 1 else (2, 2, 2, 2))
    before, turned = x.clone(), turned_like(x, other)
    assert torch.equal(turned, x)
    turned.zero_()
    assert torch.equal(x, before)
