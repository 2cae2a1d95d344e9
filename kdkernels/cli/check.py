"""`python -m kdkernels check`: are the kernels right on this machine?"""

import contextlib
import importlib
import platform
from collections.abc import Iterator
from typing import Any

import torch
from tabulate import tabulate
from tqdm import tqdm

from .. import __version__
from ..core import backends
from . import accuracy


def environment(device: torch.device) -> dict[str, str]:
    """What a bug report or a benchmark result must name."""
    triton = importlib.import_module("triton").__version__ if backends.HAS_TRITON else "none"
    return {
        "kdkernels": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }


def cases(dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, str, list[Any]]]:
    """The name of a function, what sets the case apart, and its arguments."""
    generator = torch.Generator().manual_seed(0)

    def signed(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype).requires_grad_()

    def pair(*shape: int) -> list[torch.Tensor]:
        return [signed(*shape).detach().relu().requires_grad_(), signed(*shape).detach().relu()]

    student, teacher = pair(4, 32, 7, 7)
    yield "vid_loss", "per element", [student, signed(4, 32, 7, 7), teacher]
    yield "vid_loss", "per channel", [student, signed(32, 1, 1), teacher]
    yield "packed_vid_loss", "", [signed(4, 64, 7, 7), teacher]
    yield "gaussian_nll_loss", "", [student, teacher, (teacher + 0.5).requires_grad_()]
    yield "kd_loss", "100 classes", [signed(16, 100), signed(16, 100).detach()]
    yield "kd_loss", "30,522 classes", [signed(2, 30522), signed(2, 30522).detach()]
    for name in ("gram_loss", "gram_attention_loss", "nst_loss", "patch_gram_loss"):
        yield name, "many positions", pair(1, 24, 20, 18)
        yield name, "many channels", pair(1, 272, 7, 7)
    yield "gram_loss", "a split sum", pair(2, 24, 36, 36)
    deep = pair(1, 264, 4, 4)[0]
    yield "gram_loss", "positions swapped", [deep, 1.1 * deep.detach().flip(2, 3)]
    yield "attention_transfer_loss", "", [student, teacher]
    yield "similarity_loss", "", pair(16, 8, 6, 6)
    next_student, next_teacher = pair(4, 72, 7, 7)
    yield "fsp_loss", "", [[student, next_student], [teacher, next_teacher]]


@accuracy.full_precision()
def run(device: torch.device) -> bool:
    """Print each loss's error against float64, and return whether all are in bounds."""
    backend = "Triton kernels" if device.type == "cuda" else "Triton kernels on the CPU interpreter"
    backend = backend if backends.HAS_TRITON else "portable path (Triton is not installed)"
    print(tabulate([*environment(device).items(), ("backend", backend)], tablefmt="plain"))
    dtypes = torch.float32, torch.bfloat16, torch.float16
    chosen = [(dtype, *case) for dtype in dtypes for case in cases(dtype, device)]
    rows, failures = [], 0
    with backends.backend("triton") if backends.HAS_TRITON else contextlib.nullcontext():
        for dtype, name, detail, arguments in tqdm(chosen, leave=False, disable=None):
            errors = accuracy.errors(name, *arguments)
            good = errors.within(accuracy.BOUNDS[dtype])
            failures += not good
            verdict = "ok" if good else "OUT OF BOUNDS"
            rows.append((name, detail, str(dtype).removeprefix("torch."), *errors, verdict))
    headers = "loss", "case", "dtype", "loss error", "gradient error", ""
    print(f"\n{tabulate(rows, headers, floatfmt='.1e')}\n")
    print(f"{len(rows) - failures} of {len(rows)} within bounds")
    return not failures
