"""Layers inside a slice, which allocate less than torch's own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Workspace:
    """What the slices of one loss share. On a CPU, fresh pages would take a fifth of the time."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []  # every slice asks for the same ones, in the same order
        self.taken = 0
        self.sums: Mapping[int, Tensor] = {}  # of the gradients, by the identity of their tensor

    def take(self, like: Tensor, rows: int, *rest: int) -> Tensor:
        if self.taken == len(self.buffers):
            self.buffers.append(like.new_empty(rows, *rest))
        self.taken += 1
        return self.buffers[self.taken - 1][:rows].detach()  # no slice is longer than the first

    def for_gradient(self, x: Tensor) -> Tensor:
        """Room for a gradient that is written row by row, each after `x`'s row was last read."""
        own = x.is_contiguous() and any([x.data_ptr() == each.data_ptr() for each in self.buffers])
        return x.data if own else self.take(x, *x.shape)  # `data` has a version of its own

    @contextmanager
    def for_a_slice(self, sums: Mapping[int, Tensor]) -> Iterator[None]:
        self.taken, self.sums, token = 0, sums, ACTIVE.set(self)
        try:
            yield
        finally:
            ACTIVE.reset(token)


ACTIVE: ContextVar[Workspace | None] = ContextVar("workspace", default=None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, cast: Tensor | None) -> Tensor:
    """`F.linear`, with the weight's gradient added to its sum in place, and not formed apart.

    `cast` is the weight in the dtype of `x`, if that is another: made once, and with no gradient.
    """
    bias = None if bias is None else bias.to(x.dtype)
    workspace = None if torch.compiler.is_compiling() else ACTIVE.get()
    if workspace is not None:
        return _Linear.apply(x, weight, bias, weight.detach() if cast is None else cast, workspace)
    return F.linear(x, weight.to(x.dtype) if cast is None or weight.requires_grad else cast, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, cast: Tensor, workspace: Workspace
    ) -> Tensor:
        ctx.save_for_backward(x, cast)
        ctx.sums, out = workspace.sums.get(id(weight)), workspace.take(x, len(x), len(cast))
        return (
            torch.mm(x, cast.T, out=out) if bias is None else torch.addmm(bias, x, cast.T, out=out)
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, cast), needs = ctx.saved_tensors, ctx.needs_input_grad
        if ctx.sums is not None:
            _add_product(ctx.sums, upstream.T, x)
        return (
            upstream @ cast if needs[0] else None,
            None,
            upstream.sum(0) if needs[2] else None,
            None,
            None,
        )


def _add_product(sums: Tensor, left: Tensor, right: Tensor) -> None:
    if sums.dtype == right.dtype:
        sums.addmm_(left, right)
    elif right.is_cuda:
        torch.addmm(sums, left, right, out_dtype=sums.dtype, out=sums)
    else:  # only cuBLAS gives a wider result than its operands
        for part, rows in zip(sums.split(4096), left.split(4096), strict=True):
            part += rows @ right


def relu_(x: Tensor) -> Tensor:
    """For a layer's output that one other layer reads, so that backward may work in place too."""
    inside = not torch.compiler.is_compiling() and ACTIVE.get() is not None
    return _Relu.apply(x) if inside else x.relu_()


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x.relu_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return torch.ops.aten.threshold_backward.grad_input(upstream, x, 0, grad_input=upstream)
