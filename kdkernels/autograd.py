"""Connects the kernels to autograd and to torch.compile, once for all losses.

Each module of `kernels` has a `Call`, which lives from one forward to its first backward:
`loss()`, then `gradients(upstream)`. Whenever that state is gone, a new `Call` is given the
upstream gradient by `prepare`, and computes the same gradients.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import Job
from .reference import attention, gram, kd, nst, similarity, vid
from .reference.common import Formula, evaluate

Gradients = list[Tensor | None]


class _Loss(NamedTuple):
    formula: Formula
    arity: int  # tensors in a layer; if it can be left unreduced, the last is its weight
    features: int  # how many of them, from the first, the kernels differentiate


_LOSSES = {
    "vid": _Loss(vid.formula, 4, 3),
    "kd": _Loss(kd.formula, 5, 2),
    "gram": _Loss(gram.formula, 2, 2),
    "attention": _Loss(attention.formula, 2, 2),
    "nst": _Loss(nst.formula, 2, 2),
    "similarity": _Loss(similarity.formula, 2, 2),
}


class _Setup(NamedTuple):
    """A job without its tensors."""

    name: str
    mode: str
    per_layer: bool
    options: Sequence[Any]
    dtype: torch.dtype


def fused(name: str, job: Job) -> Tensor:
    """Evaluate a job with the kernels of `kernels/<name>.py`."""
    features = _LOSSES[name].features
    dtypes = [t.dtype for layer in job.layers for t in layer[:features] if t is not None]
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    tensors = [tensor for layer in job.layers for tensor in layer]
    if torch.compiler.is_compiling():
        present = [tensor is not None for tensor in tensors]
        given = [tensor for tensor in tensors if tensor is not None]
        return loss_op(given, present, name, job.mode, job.per_layer, list(job.options), dtype)
    setup = _Setup(name, job.mode, job.per_layer, job.options, dtype)
    # Inside forward, grad mode is always off and needs_input_grad ignores no_grad.
    if torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors]):
        return _Fused.apply(setup, *tensors)
    return _start(setup, tensors).loss()


@functools.cache
def _kernels(name: str) -> Any:
    return importlib.import_module(f"{__package__}.kernels.{name}")


def _start(setup: _Setup, tensors: Sequence[Any], needs: Sequence[bool] | None = None) -> Any:
    needs = (False,) * len(tensors) if needs is None else tuple(needs)
    name, mode, per_layer, options, dtype = setup
    return _kernels(name).Call(tensors, needs, mode, per_layer, tuple(options), dtype)


def _kernels_differentiate(setup: _Setup, needs: Sequence[bool]) -> bool:
    """False if a weight or a temperature is being learned."""
    _, arity, features = _LOSSES[setup.name]
    return not any([any(needs[place::arity]) for place in range(features, arity)])


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: _Setup, *tensors: Tensor | None) -> Tensor:
        needs = ctx.needs_input_grad[1:]
        # Checkpointing and offloading exist to hold less, so under them nothing is kept.
        hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        keep = not hooked and setup.mode != "none" and _kernels_differentiate(setup, needs)
        call = _start(setup, tensors, needs if keep else None)
        ctx.setup, ctx.call = setup, call if keep else None
        # The marker fails a checkpoint's own check if it recomputes on another backend.
        ctx.save_for_backward(torch.empty(0, 7, 11, 13) if hooked else None, *tensors)
        return call.loss()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors[1:]  # raises if one has been changed in place
        call, ctx.call = ctx.call, None
        if call is not None and not torch.is_grad_enabled():
            return None, *call.gradients(upstream.contiguous())
        return None, *_afresh(ctx.setup, tensors, ctx.needs_input_grad[1:], upstream, _recompute)


def _afresh(
    setup: _Setup,
    tensors: Sequence[Any],
    needs: Sequence[bool],
    upstream: Tensor,
    recompute: Callable[..., Gradients],
) -> Gradients:
    """Gradients from the inputs alone: by the reference if they must be differentiable."""
    differentiable = torch.is_grad_enabled()
    if not differentiable and _kernels_differentiate(setup, needs):
        return recompute(setup, tensors, needs, upstream)
    formula, arity, _ = _LOSSES[setup.name]
    with torch.enable_grad():
        # A view for each place keeps a tensor that is passed twice from counting twice.
        views = [t.view_as(t) if needed else t for t, needed in zip(tensors, needs, strict=True)]
        layers = [tuple(views[k : k + arity]) for k in range(0, len(views), arity)]
        loss = evaluate(formula, Job(layers, setup.mode, tuple(setup.options), setup.per_layer))
        wanted = _select(views, needs)
        grads = torch.autograd.grad(loss, wanted, upstream, create_graph=differentiable)
    return _scatter(grads, needs)


def _recompute(
    setup: _Setup, tensors: Sequence[Any], needs: Sequence[bool], upstream: Tensor
) -> Gradients:
    if setup.mode == "none":
        # An unreduced loss's upstream gradient is one more weight on a sum.
        *others, weight = tensors
        weight = upstream if weight is None else torch.where(weight == 0, 0, upstream * weight)
        setup, tensors = setup._replace(mode="sum"), [*others, weight]
        upstream = upstream.new_ones(())
    call, upstream = _start(setup, tensors, needs), upstream.contiguous()
    call.prepare(upstream)
    return call.gradients(upstream)


def _select(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [item for item, wanted in zip(items, chosen, strict=True) if wanted]


def _scatter(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    remaining = iter(items)
    return [next(remaining) if wanted else None for wanted in chosen]


# Under torch.compile, the same calls as two opaque operators. Eager code skips their overhead.

_SETUP = "str name, str mode, bool per_layer, Scalar[] options, ScalarType dtype"
_EXACT = (torch.Tag.needs_exact_strides,)


@torch.library.custom_op(
    "kdkernels::loss",
    mutates_args=(),
    schema=f"(Tensor[] given, bool[] present, {_SETUP}) -> Tensor",
    tags=_EXACT,
)
def loss_op(given: list[Tensor], present: list[bool], *setup: Any) -> Tensor:
    return _start(_Setup(*setup), _scatter(given, present)).loss().contiguous()


@torch.library.custom_op(
    "kdkernels::gradients",
    mutates_args=(),
    schema=f"(Tensor upstream, Tensor[] given, bool[] present, bool[] needs, {_SETUP}) -> Tensor[]",
    tags=_EXACT,
)
def gradients_op(
    upstream: Tensor, given: list[Tensor], present: list[bool], needs: list[bool], *setup: Any
) -> list[Tensor]:
    tensors = _scatter(given, present)
    grads = _select(_recompute(_Setup(*setup), tensors, needs, upstream), needs)
    return [_laid_out_as(*pair) for pair in zip(grads, _select(tensors, needs), strict=True)]


def _laid_out_as(grad: Tensor, tensor: Tensor) -> Tensor:
    """The compiler relies on the strides that the fake promised."""
    if grad.stride() == tensor.stride():
        return grad
    promised = torch.empty_like(tensor)
    return grad if grad.stride() == promised.stride() else promised.copy_(grad)


@loss_op.register_fake
def _(given: list[Tensor], present: list[bool], *arguments: Any) -> Tensor:
    setup = _Setup(*arguments)
    formula, arity, _ = _LOSSES[setup.name]
    shape: Sequence[int] = (len(present) // arity,) if setup.per_layer else ()
    if setup.mode == "none":
        shape = formula(*_scatter(given, present), setup.mode, *setup.options).shape
    return given[0].new_empty(shape, dtype=setup.dtype)


@gradients_op.register_fake
def _(
    upstream: Tensor, given: list[Tensor], present: list[bool], needs: list[bool], *setup: Any
) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in _select(_scatter(given, present), needs)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    given, ctx.present, *setup = inputs
    ctx.setup = _Setup(*setup)
    ctx.needs = [each is not None and each.requires_grad for each in _scatter(given, ctx.present)]
    ctx.save_for_backward(*given)


def _differentiate_op(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    given, present = list(ctx.saved_tensors), ctx.present

    def recompute(setup: _Setup, _: Any, needs: list[bool], upstream: Tensor) -> Gradients:
        return _scatter(gradients_op(upstream, given, present, needs, *setup), needs)

    grads = _afresh(ctx.setup, _scatter(given, present), ctx.needs, upstream, recompute)
    # torch takes an empty list of options for a list of tensors.
    return _select(grads, present), None, None, None, None, None if ctx.setup.options else [], None


loss_op.register_autograd(_differentiate_op, setup_context=_save)
