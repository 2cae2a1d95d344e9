"""A head and its loss, a slice of the rows at a time, so that the head's output is never whole.

Forward carries each slice's gradient back through the head at once, and keeps only the gradients
of the head's input and weights. Backward scales those. In float16 the scale must be known before
anything is rounded, and a checkpoint should hold nothing, so there backward runs the slices again.
"""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import backends, projection, torch_private
from .job import expected_upstream
from .operators import compact, qualified, scatter, select

Flat = Sequence[Tensor | None]
Recipe = Callable[..., Tensor]  # from a slice's tensors and the numbers, to its part of a sum
_RECIPES: dict[str, Recipe] = {}  # an operator can name a function, but cannot take one

# The bytes that a slice's activations may take. A card needs more than a CPU to be kept busy.
BUDGETS = {"cpu": 2**25, "other": 2**27}
# Each slice reads the weights twice, writes their gradient and adds it up. A CPU reorders them too.
_WEIGHT_PASSES = {"cpu": 8, "other": 4}
_CPU_POSITIONS = 6400  # in a slice. With half as many, a head of 512 channels takes 4% longer


class _Setup(NamedTuple):
    recipe: str
    numbers: list[float]
    rowwise: int  # how many of the tensors, from the first, have a row for each row or only one
    rows: int  # the most that a slice has
    drop: bool  # the rows at which the last of those tensors is 0 add nothing


def register(name: str, recipe: Recipe) -> None:
    _RECIPES[name] = recipe


def rows_for(row_elements: int, like: Tensor, weights: Flat = (), positions: int = 0) -> int:
    """How many rows a slice should have, if each makes this many activations and positions."""
    device = "cpu" if like.is_cpu else "other"
    least = _WEIGHT_PASSES[device] * sum([each.numel() for each in weights if each is not None])
    rows = max(BUDGETS[device] // like.dtype.itemsize, least) // max(row_elements, 1)
    return max(rows, _CPU_POSITIONS // positions if like.is_cpu and positions else 0, 1)


def can_slice(tensors: Flat) -> bool:
    """Transforms and tensor subclasses have autograd rules of their own."""
    given = [each for each in tensors if each is not None]
    if torch.compiler.is_compiling():
        return not any([hasattr(each, "device_mesh") for each in given])
    return not torch_private.transformed() and all([type(x) in backends.PLAIN for x in given])


def total(
    recipe: str,
    numbers: Sequence[float],
    rowwise: Flat,
    shared: Flat,
    rows: int,
    drop: bool = False,
) -> Tensor:
    """The sum over slices of `recipe(numbers, *slices of rowwise, *shared)`, without autocast."""
    setup = _Setup(recipe, [float(x) for x in numbers], len(rowwise), rows, drop)
    tensors = [*rowwise, *shared]
    learning = torch.is_grad_enabled()
    needs = [learning and x is not None and x.requires_grad for x in tensors]
    early = [need and not _has_float16(tensors) for need in needs]
    if torch.compiler.is_compiling():
        return _operator(*compact(tensors), early, None, *setup)[0]
    if not any(needs):
        return _run(tensors, needs, None, setup)[0]
    tensors = [x.clone() if x is not None and x.is_inference() else x for x in tensors]
    hooked = torch_private.saved_tensors_are_hooked()
    return _Sliced.apply(setup, any(early) and not hooked, *tensors)


def merged(
    sliced: Mapping[int, Tensor], layers: int, rest: Callable[[bool], Tensor], per_layer: bool
) -> Tensor:
    """The layers' sum or vector, from the sliced ones' losses and one call for all the others."""
    if not sliced:
        return rest(per_layer)
    others = [] if len(sliced) == layers else list(rest(True)) if per_layer else [rest(False)]
    if not per_layer:
        return torch.stack([*sliced.values(), *others]).sum()
    return torch.stack([sliced[k] if k in sliced else others.pop(0) for k in range(layers)])


def _has_float16(tensors: Flat) -> bool:
    return any([x is not None and x.dtype == torch.float16 for x in tensors])


def loss_dtype(tensors: Flat) -> torch.dtype:
    wide = any([x is not None and x.dtype == torch.float64 for x in tensors[:2]])
    return torch.float64 if wide else torch.float32


def _by_row(tensors: Flat, setup: _Setup) -> list[bool]:
    first: Any = tensors[0]
    return [
        k < setup.rowwise and x is not None and x.shape[0] == first.shape[0]
        for k, x in enumerate(tensors)
    ]


def _empty_gradients(tensors: Flat, needs: Sequence[bool], setup: _Setup) -> list[Tensor]:
    """What is added up over the slices is kept in float32."""
    outer, grads = projection.ACTIVE.get(), []  # if these slices are within a slice
    for x, by_row in zip(
        select(tensors, needs), select(_by_row(tensors, setup), needs), strict=True
    ):
        if not by_row:
            grads.append(torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)))
        elif setup.drop:
            grads.append(torch.zeros_like(x))
        else:
            grads.append(torch.empty_like(x) if outer is None else outer.for_gradient(x))
    return grads


def _without_autocast(tensor: Any) -> contextlib.AbstractContextManager[Any]:
    on = backends.is_autocast(tensor)
    return torch.autocast(tensor.device.type, enabled=False) if on else contextlib.nullcontext()


def _slices(tensors: Flat, needs: Sequence[bool], setup: _Setup) -> Sequence[slice | Tensor]:
    """The rows of each slice. All have one size, but for the last."""
    weight: Any = tensors[setup.rowwise - 1 if setup.drop else 0]
    rows, kept = len(weight), None
    can_wait = not (weight.is_meta or (weight.is_cuda and torch.cuda.is_current_stream_capturing()))
    if setup.drop and can_wait and not needs[setup.rowwise - 1]:
        kept = weight.nonzero().squeeze(1)
        rows, kept = len(kept), None if len(kept) == rows else kept
    step = math.ceil(rows / math.ceil(rows / setup.rows)) if rows else 1
    spans = [slice(start, start + step) for start in range(0, rows, step)]
    return spans if kept is None else [kept[span] for span in spans]


def _run(
    tensors: Flat, needs: Sequence[bool], upstream: Tensor | None, setup: _Setup
) -> list[Tensor]:
    """Return the sum, and then the gradients that are needed."""
    first: Any = tensors[0]
    grads = _empty_gradients(tensors, needs, setup)
    total = first.new_zeros((), dtype=loss_dtype(tensors))
    workspace = projection.Workspace()
    upstream = torch.ones_like(total) if upstream is None else upstream
    with _without_autocast(first), torch.set_grad_enabled(any(needs)), expected_upstream(upstream):
        losses = [
            _run_slice(rows, tensors, scatter(grads, needs), upstream, setup, workspace)
            for rows in _slices(tensors, needs, setup)
        ]
    return [torch.stack(losses).sum() if losses else total, *grads]


def _run_slice(
    rows: Any,
    tensors: Flat,
    grads: Flat,
    upstream: Tensor,
    setup: _Setup,
    workspace: projection.Workspace,
) -> Tensor:
    def at(x: Tensor) -> Any:
        return rows if isinstance(rows, slice) else rows.to(x.device)

    places = list(zip(tensors, grads, _by_row(tensors, setup), strict=True))
    leaves = [
        x
        if x is None
        else (x.detach()[at(x)] if cut else x.detach()).requires_grad_(grad is not None)
        for x, grad, cut in places
    ]
    wanted = [
        (leaf, grad, cut)
        for leaf, (_, grad, cut) in zip(leaves, places, strict=True)
        if grad is not None
    ]
    with workspace.for_a_slice({id(leaf): grad for leaf, grad, cut in wanted if not cut}):
        loss = _RECIPES[setup.recipe](setup.numbers, *leaves).to(upstream.dtype)
    inputs: Any = [leaf for leaf, _, _ in wanted]
    parts = (
        torch.autograd.grad(loss, inputs, upstream, allow_unused=True)
        if loss.requires_grad
        else [None] * len(inputs)
    )
    for (_, grad, cut), part in zip(wanted, parts, strict=True):
        if cut:
            grad[at(grad)] = 0 if part is None else part
        elif part is not None:
            grad += part
    return loss.detach()


class _Sliced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, setup: _Setup, early: bool, *tensors: Tensor | None) -> Tensor:
        ctx.setup, ctx.needs = setup, ctx.needs_input_grad[2:]
        ctx.save_for_backward(*tensors)
        loss, *ctx.grads = _run(tensors, [need and early for need in ctx.needs], None, setup)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors, setup, needs = ctx.saved_tensors, ctx.setup, ctx.needs
        grads, ctx.grads = ctx.grads, []
        if torch.is_grad_enabled():
            # A view for each place keeps a tensor that is passed twice from counting twice.
            views = [x if x is None else x.view_as(x) for x in tensors]
            with _without_autocast(tensors[0]):
                loss = _RECIPES[setup.recipe](setup.numbers, *views)
            wanted = select(views, needs)
            grads = torch.autograd.grad(
                loss, wanted, upstream, create_graph=True, materialize_grads=True
            )
        elif _has_float16(tensors):
            grads = _run(tensors, needs, upstream, setup)[1:]
        else:
            grads = [x.mul_(upstream) for x in grads or _run(tensors, needs, None, setup)[1:]]
        return None, None, *scatter(grads, needs)


@torch.library.custom_op(
    qualified("sliced"), mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
)
def _operator(
    given: list[Tensor],
    present: list[bool],
    needs: list[bool],
    upstream: Tensor | None,
    recipe: str,
    numbers: list[float],
    rowwise: int,
    rows: int,
    drop: bool,
) -> list[Tensor]:
    """`_run` for torch.compile, which cannot trace the backward inside it."""
    with torch_private.autograd_restored():
        return _run(
            scatter(given, present), needs, upstream, _Setup(recipe, numbers, rowwise, rows, drop)
        )


@_operator.register_fake
def _(
    given: list[Tensor], present: list[bool], needs: list[bool], upstream: object, *setup: Any
) -> list[Tensor]:
    tensors = scatter(given, present)
    loss = given[0].new_empty((), dtype=loss_dtype(tensors))
    return [loss, *_empty_gradients(tensors, needs, _Setup(*setup))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    given, ctx.present, ctx.early, _, *ctx.setup = inputs
    ctx.needs = [x is not None and x.requires_grad for x in scatter(given, ctx.present)]
    ctx.save_for_backward(*output[1:] or given)


def _backward(ctx: Any, upstreams: list[Tensor]) -> tuple[object, ...]:
    if any(ctx.early):
        grads = [grad * upstreams[0] for grad in ctx.saved_tensors]
    else:
        grads = _operator(
            list(ctx.saved_tensors), ctx.present, ctx.needs, upstreams[0], *ctx.setup
        )[1:]
    # An empty list of numbers counts as one of tensors, and wants a list for its gradient.
    rest: list[Any] = [[] if isinstance(x, list) and not x else None for x in ctx.setup]
    return select(scatter(grads, ctx.needs), ctx.present), None, None, None, *rest


_operator.register_autograd(_backward, setup_context=_save)
