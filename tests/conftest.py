"""The same tests run the kernels on a GPU if there is one, and on the interpreter if not.

With KDKERNELS_EMULATE=sm_90 they run that card's compiled code on the emulator. The choice is
made here, for the whole process, because Triton reads TRITON_INTERPRET when it is imported.
"""

import atexit
import contextlib
import functools
import gc
import os

# Spare the collections and page faults. The variables reach the workers and every other child,
# where they make glibc keep freed memory.
gc.set_threshold(100_000)
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**28))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**29))
os.environ["OMP_NUM_THREADS"] = "1"  # idle threads of torch's and of NumPy's would spin

EMULATED = os.environ.get("KDKERNELS_EMULATE")
if EMULATED:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the emulator takes the driver's place

import torch

INTERPRETED = not (EMULATED or torch.cuda.is_available())
os.environ["TRITON_INTERPRET"] = str(int(INTERPRETED))

import pytest
from hypothesis import HealthCheck, settings

import kdkernels
from kdkernels.cli import accuracy
from kdkernels.core import backends, slicing
from kdkernels.kernels.runtime import one_pass
from kdkernels.losses.kd import lazy
from tests.support import CHILDREN
from tools import emulator, quick_interpreter, traffic

if INTERPRETED:
    quick_interpreter.turn(on=True)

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
torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True

_UNMET = {
    "gpu": not torch.cuda.is_available(),
    "interpreter": not INTERPRETED,
    "compiled": INTERPRETED,
    "emulator": not EMULATED,
}


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # A worker has reported by then, and taking torch's modules apart would take seconds.
        atexit.register(os._exit, 0)


def pytest_runtest_setup(item):
    for marker, unmet in _UNMET.items():
        if unmet and item.get_closest_marker(marker):
            pytest.skip(f"needs {marker}")


def _with_room(function):
    return function()


# CPython maps its stack in chunks of 16 KiB, anew each time that a call crosses a chunk's end.
# A frame just over 512 KiB gets a chunk of 1 MiB, and the calls above it fit in the rest.
_with_room.__code__ = _with_room.__code__.replace(co_stacksize=2**16)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    item.runtest = functools.partial(_with_room, item.runtest)


@pytest.fixture(autouse=True)
def launches():
    """Fresh state for each test. On the emulator, the launches that the test has made."""
    torch.manual_seed(0)
    one_pass.guess_table.cache_clear()
    checked = traffic.check_bounds() if INTERPRETED else contextlib.nullcontext()
    with accuracy.full_precision(), emulator.card(EMULATED) if EMULATED else checked as made:
        yield made


@pytest.fixture(autouse=True, scope="session")
def quick_children():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(CHILDREN), prepend=os.pathsep)
        yield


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


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(slicing, "rows_for", lambda *_: 2)
    monkeypatch.setattr(lazy, "LEAST_ROWS", {"cpu": 19, "other": 19})


@pytest.fixture
def unreadable(monkeypatch):
    """As on a GPU, on MPS and under torch.compile: the host may not look at a value."""
    monkeypatch.setattr(backends, "host_can_read", lambda tensor: False)


@pytest.fixture(params=["triton"] if EMULATED else ["triton", "torch", "torch-unreadable"])
def backend(request):
    name, _, unreadable = request.param.partition("-")
    if name == "triton" or unreadable:
        request.getfixturevalue(unreadable or "poisoned")
    with kdkernels.backend(name):
        yield name
