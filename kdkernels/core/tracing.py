"""Hides a function from Dynamo, and shows it to the rest of torch.compile.

At every call, a compiled function checks a guard for each name that Dynamo has read. For a loss's
checks and dispatch those would be hundreds. Behind a composite operator there are none, while
AOTAutograd still traces through it, and can cache the graph.
"""

import ast
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from . import backends, operators
from .torch_private import tree_map, without_dynamo

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {}


def register(name: str, function: Callable[..., Tensor]) -> None:
    _FUNCTIONS[name] = function


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """For Dynamo. None if the arguments are more than tensors, numbers, strings and lists."""
    tensors: list[Tensor] = []
    numbers: list[float] = []
    form = _form([name, args, [*kwargs], [*kwargs.values()]], tensors, numbers)
    usual = tensors and "?" not in form
    return _operator(tensors, numbers, form, backends.forced) if usual else None


def _form(value: Any, tensors: list[Tensor], numbers: list[float]) -> str:
    """A Python literal with `...` for a tensor and 0 for a number, which may be symbolic."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return "..."
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_form(each, tensors, numbers) for each in value]) + "]"
    if value is None or type(value) is str:
        return repr(value)
    if isinstance(value, (int, float)):
        numbers.append(value)
        return "0"
    return "?"


@without_dynamo
def _call(tensors: list[Tensor], numbers: list[float], form: str, forced: Any) -> Tensor:
    left = {...: iter(tensors), 0: iter(numbers)}
    name, args, keys, values = tree_map(
        lambda leaf: next(left[leaf]) if leaf in left else leaf, ast.literal_eval(form)
    )
    try:
        with backends.backend(forced) if forced else contextlib.nullcontext():
            return _FUNCTIONS[name](*args, **dict(zip(keys, values, strict=True)))
    except (TypeError, ValueError) as error:
        if backends.is_traced(tensors[0]):  # Dynamo then makes the real call, which raises it bare
            raise NotImplementedError(str(error)) from error
        raise


_operator = operators.define(
    "call",
    "(Tensor[] tensors, Scalar[] numbers, str form, str? backend) -> Tensor",
    _call,
    ["CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"],
)
