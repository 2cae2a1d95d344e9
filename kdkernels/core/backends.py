"""The choice between the Triton kernels and the portable path."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch.compiler import is_dynamo_compiling

from .torch_private import TRACERS, transformed

HAS_TRITON = importlib.util.find_spec("triton") is not None

# A subclass may have no memory behind it, as a DTensor or a FakeTensor has none.
PLAIN = torch.Tensor, torch.nn.Parameter

# Not a ContextVar, which torch.compile cannot trace on torch 2.11.
forced: str | None = None


@contextmanager
def backend(name: Literal["triton", "torch"]) -> Iterator[None]:
    """Force the Triton kernels or the portable path, for the whole process, in a block."""
    global forced
    if name not in ("triton", "torch"):
        raise ValueError(f"unknown backend {name!r}: choose 'triton' or 'torch'")
    if name == "triton" and not HAS_TRITON:
        raise RuntimeError("backend('triton') needs Triton: pip install triton")
    previous, forced = forced, name
    try:
        yield
    finally:
        forced = previous


def uses_kernels(tensor: torch.Tensor) -> bool:
    if forced is None:
        return tensor.is_cuda and HAS_TRITON and not transformed()
    if forced == "triton" and transformed():
        raise RuntimeError(
            "torch.func transforms and forward-mode derivatives are unsupported by the Triton "
            "kernels. Leave backend('triton'), and the portable path serves them."
        )
    return forced == "triton"


def capability(device: torch.device) -> tuple[int, int]:
    """Below (8, 0) Triton uses no tensor cores. Without a card, kernels are planned for an H100."""
    real = device.type == "cuda" and torch.cuda.is_initialized()  # a fake tensor needs no card
    return torch.cuda.get_device_capability(device) if real else (9, 0)


def is_autocast(tensor: torch.Tensor) -> bool:
    device = "cpu" if tensor.is_cpu else tensor.device.type  # which takes a microsecond
    return device != "meta" and torch.is_autocast_enabled(device)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a compiler is tracing it, past Dynamo: the portable forms meet it only there."""
    return isinstance(tensor, TRACERS)


def host_can_read(tensor: torch.Tensor) -> bool:
    """Whether Python may branch on the values, with no wait and no graph break."""
    return tensor.is_cpu and type(tensor) in PLAIN and not (is_dynamo_compiling() or transformed())
