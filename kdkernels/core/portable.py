"""Runs a loss's portable form: torch's operators, with the backward written by hand.

A portable form returns one layer's value, and a function from the upstream gradient to the
inputs' gradients. Neither records a graph. That function is called once, so it may work in place.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from . import backends, torch_private
from .job import Layer, Options, Pair, Setup
from .layouts import laid_out_as

if TYPE_CHECKING:
    from .loss import Loss

Gradients = TypeVar("Gradients")
WithBackward = tuple[Tensor, Callable[[Tensor], Gradients]]
Result = WithBackward[Sequence[Tensor | None]]
Portable = Callable[[Layer, Options, Sequence[bool]], Result]  # and which inputs need a gradient


def symmetric(
    form: Callable[[Pair[Tensor], Options], WithBackward[Tensor]],
) -> Portable[Pair[Tensor], Options]:
    """For a form that differentiates the student only. The teacher then takes its place."""

    def both(layer: Pair[Tensor], options: Options, needs: Sequence[bool]) -> Result:
        value, own = form(layer, options)

        def backward(upstream: Tensor) -> Any:
            (student, teacher, weight), (own_needed, their_needed, _) = layer, needs
            theirs = form(Pair(teacher, student, weight), options)[1] if their_needed else None
            return (
                own(upstream) if own_needed else None,
                None if theirs is None else theirs(upstream),
                None,
            )

        return value, backward

    return both


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: tuple["Loss[Any, Any]", Any, Any], *tensors: Any) -> Tensor:
        loss, layer, options = what
        ctx.save_for_backward(*tensors)
        value, backward = loss.portable(layer, options, ctx.needs_input_grad[1:])  # type: ignore[misc]
        # Checkpointing and offloading exist to hold less, so under them backward starts again.
        ctx.kept = loss, options, None if torch_private.saved_tensors_are_hooked() else backward
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if backends.is_autocast(upstream):
            with torch.autocast(upstream.device.type, enabled=False):
                return ByHand.backward(ctx, upstream)
        tensors, (loss, options, backward) = ctx.saved_tensors, ctx.kept
        ctx.kept = loss, options, None
        if torch.is_grad_enabled():
            setup = Setup(options, False, upstream.dtype, ctx.needs_input_grad[1:])
            return None, *loss.gradients(tensors, setup, upstream)
        if backward is None:
            backward = loss.portable(loss.inputs(*tensors), options, ctx.needs_input_grad[1:])[1]
        return None, *map(laid_out_as, backward(upstream), tensors)
