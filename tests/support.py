"""Inputs and assertions that the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from kdkernels.cli import accuracy

ROOT = Path(__file__).parents[1]
CHILDREN = ROOT / "tests/children"  # goes on the path of each child process
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = [torch.bfloat16, torch.float16]
DTYPES = [torch.float32, *HALVES]


def signed(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def features(*shape, dtype=torch.float32):
    """Like a network's: non-negative, mostly zero, with channels of very unequal strength."""
    strength = torch.randn(shape[1], *(1,) * (len(shape) - 2)).mul(0.7).exp()
    return ((torch.randn(shape) - 0.3).relu() * strength).to(DEVICE, dtype)


def learned(tensor):
    return tensor.detach().requires_grad_()


def _sliced(x):
    return x.repeat_interleave(2, -1)[..., ::2]


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "reversed": lambda x: (
        x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1])
    ),
    "chunk": lambda x: torch.cat([x, x], 1).chunk(2, 1)[1],
    "sliced": _sliced,
    "cropped": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
}


def assert_accurate(name, *args, distance=1.0, **kwargs):
    """Hold a loss to the accuracy table. `distance` is that between float32 Grams."""
    tensors = [x for x in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(x)]
    bounds = max(accuracy.BOUNDS[x.dtype] for x in tensors if x.is_floating_point())
    if bounds == accuracy.BOUNDS[torch.float32]:
        bounds = accuracy.Errors(*[max(1e-5, 2e-6 / distance)] * 2)
    errors = accuracy.errors(name, *args, **kwargs)
    assert errors.within(bounds), f"{errors} is outside {bounds}"


def assert_near(got, want, bound=1e-5):
    got, want = ([x] if torch.is_tensor(x) else x for x in (got, want))
    for one, other in zip(got, want, strict=True):
        assert one.shape == other.shape
        assert accuracy.relative_error(one, other.double()) <= bound


def assert_same_bits(got, want):
    for one, other in zip(got, want, strict=True):
        as_bytes = [x.detach().contiguous().view(-1).view(torch.uint8) for x in (one, other)]
        assert torch.equal(*as_bytes)


def gram_distance(name, student, teacher):
    """The least relative distance between the matrices that a Gram-like loss compares."""

    def matrix(x):
        x = x.detach().double()
        x = x.flatten(1)[None] if name == "similarity_loss" else x.reshape(*x.shape[:2], -1)
        x = torch.nn.functional.normalize(x, dim=2).mT if name == "nst_loss" else x
        gram = x @ x.mT / x.shape[2]
        if name == "similarity_loss":
            gram = torch.nn.functional.normalize(gram, dim=2)
        gram = gram.flatten(1)
        return torch.nn.functional.normalize(gram) if name == "gram_attention_loss" else gram

    first, second = matrix(student), matrix(teacher)
    distances = (first - second).norm(dim=1) / torch.maximum(first.norm(dim=1), second.norm(dim=1))
    return max(distances.nan_to_num(1).min().item(), 1e-12)


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def python(*arguments, cwd, path=ROOT):
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("TRITON_INTERPRET", "PYTEST_"))
    }
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, [str(path), str(CHILDREN)]))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
