import pytest
import torch
import triton
import triton.language as tl

from kdkernels import functional
from kdkernels.kernels.runtime import one_pass, tuning
from tests.contract.losses import every_loss, gradients
from tests.support import assert_same_bits
from tools import quick_interpreter

pytestmark = pytest.mark.interpreter


@triton.jit
def _narrow(source, target):
    tl.store(target, tl.load(source).to(tl.bfloat16))


@triton.jit
def _read(source, LENGTH: tl.constexpr):
    tl.load(source + tl.arange(0, LENGTH))


def test_other_kernels_see_the_interpreter_as_it_ships(kernels):
    from triton.runtime.interpreter import InterpreterBuilder

    def narrowed():
        target = torch.empty(1, dtype=torch.bfloat16)
        _narrow[(1,)](torch.tensor([3.999]), target)
        return target.item()

    before, builder = narrowed(), dict(vars(InterpreterBuilder))
    functional.gram_loss(torch.ones(1, 2, 3).bfloat16(), torch.zeros(1, 2, 3).bfloat16())
    assert (narrowed(), dict(vars(InterpreterBuilder))) == (before, builder)
    assert InterpreterBuilder.cast_impl.__module__.startswith("triton.")


def test_the_bounds_check_catches_an_overrun():
    _read[(1,)](torch.ones(4), 4)
    with pytest.raises(Exception, match="out-of-bounds load"):
        _read[(1,)](torch.ones(3), 4)


@every_loss
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_shortcuts_change_no_bit(loss, dtype, kernels):
    arguments = loss.make(dtype)

    def results(on):
        quick_interpreter.turn(on)
        one_pass.guess_table.cache_clear()
        with tuning.force(loss.settings):
            value = loss(*arguments)
            return [value, *gradients(value, arguments, 3)]

    try:
        assert_same_bits(results(on=False), results(on=True))
    finally:
        quick_interpreter.turn(on=True)
