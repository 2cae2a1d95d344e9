"""A loss's kernels as two opaque operators, for torch.compile and for tensor subclasses.

Eager calls on plain tensors skip their overhead.
"""

import functools
import glob
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .job import Job, Setup, by_layer, is_unreduced
from .layouts import laid_out_as

if TYPE_CHECKING:
    from .loss import Loss

_TAGS = (torch.Tag.needs_exact_strides,)
_LIBRARY = torch.library.Library("kdkernels", "FRAGMENT")


@functools.cache
def source_digest() -> str:
    root = Path(__file__).parents[1]
    names = sorted(glob.glob("**/*.py", root_dir=root, recursive=True))  # which follows links
    return hashlib.sha256(b"".join((root / name).read_bytes() for name in names)).hexdigest()[:8]


def qualified(name: str) -> str:
    """torch.compile's cache knows an operator by name alone, so other code gets another name."""
    return f"kdkernels::{name}.v{source_digest()}"


def define(name: str, schema: str, function: Callable[..., Any], keys: Sequence[str]) -> Any:
    torch.library.define(qualified(name), schema, lib=_LIBRARY, tags=_TAGS)
    for key in keys:
        _LIBRARY.impl(qualified(name), function, key)
    return getattr(getattr(torch.ops.kdkernels, name), f"v{source_digest()}")


def register(loss: "Loss[Any, Any]") -> tuple[Callable[..., Tensor], Callable[..., Any]]:
    """The kernels' value and their gradients, as two opaque operators."""
    options = [f"{kind.__name__} {name}" for name, kind in loss.options.__annotations__.items()]
    rest = ", ".join(["bool per_layer", "ScalarType dtype", *options])

    custom = functools.partial(torch.library.custom_op, mutates_args=(), tags=_TAGS)

    def named(needs: Sequence[bool], per_layer: bool, dtype: torch.dtype, *values: object) -> Setup:
        return Setup(loss.options(*values), per_layer, dtype, tuple(needs))

    state_bytes = 0 if loss.one_pass else 1
    inputs = "Tensor[] given, bool[] present, bool[] needs"

    @custom(qualified(loss.name), schema=f"({inputs}, {rest}) -> (Tensor, Tensor)")
    def forward(given: list[Tensor], present: list[bool], *rest: Any) -> tuple[Tensor, Tensor]:
        layers, setup = by_layer(loss.inputs, scatter(given, present)), named(*rest)
        if loss.one_pass or not loss.kernels_differentiate(setup.needs):
            setup = setup._replace(needs=(False,) * len(present))
        call = loss.load_kernels()(layers, setup)
        return call.loss().contiguous(), _handle(call.scratch, state_bytes)

    @forward.register_fake
    def _(given: list[Tensor], present: list[bool], *rest: Any) -> tuple[Tensor, Tensor]:
        layers, setup = by_layer(loss.inputs, scatter(given, present)), named(*rest)
        shape: Sequence[int] = (len(layers),) if setup.per_layer else ()
        if is_unreduced(setup.options):
            shape = loss.evaluate(loss.formula, Job(layers, setup.options)).shape
        return given[0].new_empty(shape, dtype=setup.dtype), given[0].new_empty(
            state_bytes, dtype=torch.uint8
        )

    @custom(
        qualified(f"{loss.name}_gradients"),
        schema=f"(Tensor upstream, Tensor? state, {inputs}, {rest}) -> Tensor[]",
    )
    def gradients(
        upstream: Tensor, state: Tensor | None, given: list[Tensor], present: list[bool], *rest: Any
    ) -> list[Tensor]:
        tensors, setup = scatter(given, present), named(*rest)
        grads = loss.recompute(tensors, setup, upstream, state)
        # The compiler relies on the strides that the fake promised.
        return list(map(laid_out_as, select(grads, setup.needs), select(tensors, setup.needs)))

    @gradients.register_fake
    def _(
        upstream: Tensor, state: object, given: list[Tensor], present: list[bool], *rest: Any
    ) -> list[Tensor]:
        return [torch.empty_like(x) for x in select(scatter(given, present), chosen=rest[0])]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        given, ctx.present, *rest = inputs
        ctx.setup = named(*rest)
        ctx.save_for_backward(None if loss.one_pass else output[1], *given)

    def backward(ctx: Any, upstream: Tensor, _: object) -> tuple[object, ...]:
        state, *given = ctx.saved_tensors
        grads = loss.gradients(scatter(given, ctx.present), ctx.setup, upstream, state)
        return select(grads, ctx.present), None, None, None, None, *[None] * len(options)

    forward.register_autograd(backward, setup_context=save)
    return forward, gradients


def mender(name: str, function: Callable[..., None], *mended: str) -> Any:
    """For CPU code that looks at values, which torch.compile cannot trace, and may overwrite some.

    It has no autograd. `torch.library.custom_op` would take 20 µs more a call.
    """
    schema = torch.library.infer_schema(function, mutates_args=mended)
    operator = define(name, schema, function, ["CPU"])
    torch.library.register_fake(operator, lambda *_: None, lib=_LIBRARY)
    return operator


def _handle(scratch: Tensor, size: int) -> Tensor:
    """One byte, whose storage is the whole scratch: no symbolic shape could give that size.

    A copy, as offloading makes, has only that byte. Backward then computes the scratch again.
    """
    return scratch.new_empty(0, dtype=torch.uint8).set_(scratch.untyped_storage(), 0, (size,), (1,))


def compact(tensors: Sequence[Tensor | None]) -> tuple[list[Tensor], list[bool]]:
    """The tensors that are there, and where: autograd takes no None in an operator's list."""
    return [x for x in tensors if x is not None], [x is not None for x in tensors]


def select(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [item for item, wanted in zip(items, chosen, strict=True) if wanted]


def scatter(items: Sequence[Tensor], chosen: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(items)
    return [next(remaining) if wanted else None for wanted in chosen]
