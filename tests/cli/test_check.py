import sys

import pytest
import torch

from kdkernels import __main__ as command_line
from kdkernels.cli import accuracy, check
from tests.support import DEVICE, DTYPES, assert_accurate

NAMES = [f"{name} {detail}" for name, detail, _ in check.cases(torch.float32, torch.device("cpu"))]


@pytest.mark.parametrize("dtype", DTYPES[1:2] if DEVICE == "cpu" else DTYPES, ids=str)
@pytest.mark.parametrize("index", range(len(NAMES)), ids=NAMES)
def test_case(index, dtype, kernels):
    name, _, arguments = list(check.cases(dtype, torch.device(DEVICE)))[index]
    assert_accurate(name, *arguments)


def test_check_holds_where_tf32_is_allowed(monkeypatch, capsys):
    cases = check.cases
    monkeypatch.setattr(check, "cases", lambda *a: [x for x in cases(*a) if "simil" in x[0]])
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert check.run(torch.device(DEVICE))
    assert "3 of 3 within bounds" in capsys.readouterr().out
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("error", [1e-2, float("inf")])
def test_check_fails_when_a_kernel_is_out_of_bounds(error, monkeypatch, capsys):
    monkeypatch.setattr(
        accuracy, "errors", lambda name, *_: accuracy.Errors(0, error if name == "kd_loss" else 0)
    )
    monkeypatch.setattr(sys, "argv", ["kdkernels", "check"])
    assert command_line.main() == 1
    assert capsys.readouterr().out.count("OUT OF BOUNDS") == 6


def test_the_error_measure_sees_nan_and_a_wrong_zero():
    one = torch.ones(2, dtype=torch.float64)
    assert accuracy.relative_error(one * torch.nan, one) > 1
    assert accuracy.relative_error(one, one * 0) > 1
    assert accuracy.relative_error(one * 1.5, one) == 0.5
