"""The same tests run the kernels on a GPU if there is one, and on the interpreter if not."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import pytest
from hypothesis import HealthCheck, settings

import kdkernels
from benchmarks import traffic
from kdkernels.kernels import one_pass
from tests.support import DEVICE

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("KDKERNELS_EXAMPLES", 20)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False
if DEVICE == "cpu":
    traffic.check_bounds()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE == "cpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and DEVICE != "cpu":
        pytest.skip("counts on the interpreter")


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    one_pass.guess_table.cache_clear()


@pytest.fixture
def poisoned(monkeypatch):
    """Fill the launchers' buffers with NaN, so that an unwritten element fails the test."""
    for name in ("new_empty", "new_empty_strided"):
        original = getattr(torch.Tensor, name)

        def allocate(*args, original=original, **kwargs):
            tensor = original(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        monkeypatch.setattr(torch.Tensor, name, allocate)


@pytest.fixture
def kernels(poisoned):
    with kdkernels.backend("triton"):
        yield


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    if request.param == "triton":
        request.getfixturevalue("poisoned")
    with kdkernels.backend(request.param):
        yield request.param
