"""A loss's error against its reference in float64, and the bounds that it must meet."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import functional, reference
from ..core.torch_private import tree_leaves, tree_map_only


class Errors(NamedTuple):
    loss: float
    gradient: float  # the worst input's

    def within(self, bounds: "Errors") -> bool:
        return self.loss <= bounds.loss and self.gradient <= bounds.gradient


BOUNDS = {
    torch.float64: Errors(1e-9, 1e-9),
    torch.float32: Errors(1e-5, 1e-5),
    torch.float16: Errors(1e-3, 2e-3),
    torch.bfloat16: Errors(2e-3, 8e-3),
}


@contextmanager
def full_precision() -> Iterator[None]:
    """The bounds are those without TF32, which NVIDIA's containers allow by default."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def relative_error(got: Tensor, want: Tensor) -> float:
    """`norm(got - want) / norm(want)`; infinite if either is NaN."""
    error = (got.detach().cpu().double() - want.detach().cpu()).norm()
    return (error / want.detach().norm()).nan_to_num(math.inf).item() if error != 0 else 0.0


def errors(name: str, *args: Any, **kwargs: Any) -> Errors:
    """Of `functional.<name>`, for the loss and for each argument that requires a gradient."""

    def exact(x: Tensor) -> Tensor:
        copy = x.detach().cpu()
        return copy.double().requires_grad_(x.requires_grad) if x.is_floating_point() else copy

    def differentiated(arguments: Any) -> list[Tensor]:
        return [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.requires_grad]

    exact_args, exact_kwargs = tree_map_only(Tensor, exact, (args, kwargs))
    want = getattr(reference, name)(*exact_args, **exact_kwargs)
    upstream = torch.linspace(0.7, 1.9, want.numel()).view(want.shape)
    wanted = torch.autograd.grad(want, differentiated((exact_args, exact_kwargs)), upstream)

    inputs, scale = differentiated((args, kwargs)), 1.0
    both = zip(inputs, wanted, strict=True)
    halves = [w for x, w in both if x.dtype == torch.float16 and w.any()]
    if halves:  # the loss scale that GradScaler would settle on
        scale = 2.0 ** math.floor(math.log2(3e4 / max(w.abs().max().item() for w in halves)))
    got = getattr(functional, name)(*args, **kwargs)
    grads = torch.autograd.grad(got, inputs, (upstream * scale).to(got))
    worst = max(relative_error(g, w * scale) for g, w in zip(grads, wanted, strict=True))
    return Errors(relative_error(got, want), worst)
