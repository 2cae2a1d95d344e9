"""Carries a plan into a kernel, so that no size, stride or offset compiles it anew.

A plan is a named tuple of integers, floats, None and further tuples. Its fields in capitals are
fixed at compile time. `pack` parts it into those, its form, and a flat tuple of numbers.

Triton specialises each integer in a tuple on being 1 or a multiple of 16, so they travel as
4 n + 2. `unpack` rebuilds the plan before a kernel's body runs: no body sees an encoded number.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton.language as tl

from .tuning import INTERPRETED

Numbers = tuple[int | float, ...]


class Work(NamedTuple):
    """What a body is given beside its plan and tensors. It sees its layer's share of each."""

    scratch: tl.tensor
    parts: tl.tensor = None
    upstream: tl.tensor = None
    guesses: tl.tensor = None
    phase: tl.tensor = 0  # lets one compiled body serve several passes
    layer: tl.tensor = 0


class Aligned(int):
    """A multiple of 16, which the compiler will know it to be. A kernel gets it in 64 bits."""

    @staticmethod
    def at_least(size: int) -> "Aligned":
        return Aligned(-(-size // 16) * 16)


class Form:
    """A plan with each run-time number replaced by its type. Equal forms are one object."""

    def __init__(self, template: object) -> None:
        self.template, self.is_new = template, True  # until a launch of it has compiled

    def __repr__(self) -> str:
        return repr(self.template)  # the key in Triton's cache on disk

    def __deepcopy__(self, memo: object) -> "Form":
        return self  # Triton compares a kernel's globals with copies of them


def split_float(value: float) -> tuple[float, float]:
    """Two float32 values whose sum is `value`, since kernels take no float64 arguments."""
    mantissa, exponent = math.frexp(value)
    high = math.ldexp(round(mantissa * 2**24), exponent - 24)
    return high, value - high


def pack(plan: tuple[object, ...]) -> tuple[Form, Numbers]:
    numbers: list[int | float] = []
    return _form(type(plan), _template(plan, numbers)), tuple(numbers)


@functools.cache
def _form(kind: type, template: object) -> Form:
    """`kind` is in the key because named tuples of different types can be equal."""
    return Form(template)


@functools.cache
def _constant_fields(kind: type) -> tuple[bool, ...] | None:
    return tuple(name.isupper() for name in kind._fields) if hasattr(kind, "_fields") else None


def _template(plan: tuple[Any, ...], numbers: list[int | float]) -> tuple[object, ...]:
    fields, constant = list(plan), _constant_fields(type(plan))
    for place, value in enumerate(plan):
        if value is None or (constant and constant[place]):
            continue
        if isinstance(value, int):
            numbers.append((value // 4 if type(value) is Aligned else 4 * value) + 2)
            fields[place] = type(value)
        elif isinstance(value, float):
            numbers += split_float(value)
            fields[place] = float
        else:
            fields[place] = _template(value, numbers)
    return tuple.__new__(type(plan), fields)


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python that runs while a kernel compiles. A jit function could not return constants."""
    return function if INTERPRETED else tl.core.builtin(function)


def _rebuilt(like: Any, values: list[Any]) -> Any:
    """A tuple of `values` with the field names of `like`."""
    if INTERPRETED:
        return tuple.__new__(type(like), values)
    names = like.type.fields if isinstance(like, tl.tuple) else None
    if hasattr(type(like), "_fields"):
        # After a loop or a branch, Triton 3.6 reads None for the constants of any nested tuple
        # that no constant follows.
        names, values = [*like._fields, "END"], [*values, tl.constexpr(0)]
    return tl.tuple(values, tl.tuple_type([each.type for each in values], names))


@_traced
def choose(index: tl.tensor, options: Sequence[Any], _semantic: object = None) -> Any:
    """`options[index]` at run time, for flat tuples. A single option serves every index."""
    if len(options) == 1:
        return options[0]
    chosen = list(options[0])
    for k in range(1, len(options)):
        here = index.__eq__(k, _semantic=_semantic)
        chosen = [
            tl.where(here, new, old, _semantic=_semantic) if isinstance(old, tl.tensor) else old
            for new, old in zip(options[k], chosen, strict=True)
        ]
    return _rebuilt(options[0], chosen)


@_traced
def unpack(form: Any, numbers: Sequence[Any], scratch: tl.tensor, _semantic: object = None) -> Any:
    """The plan that was packed. Its floats take the dtype of `scratch`."""
    remaining, dtype = iter(numbers), scratch.dtype.element_ty

    def leaf(kind: Any) -> Any:
        if kind is int:
            return next(remaining).__rshift__(2, _semantic=_semantic)
        if kind is Aligned:
            sixteens = tl.cast(leaf(int), tl.int64, _semantic=_semantic)
            return sixteens.__lshift__(4, _semantic=_semantic)
        if kind is float:
            high, low = (tl.cast(next(remaining), dtype, _semantic=_semantic) for _ in range(2))
            return high.__add__(low, _semantic=_semantic)
        if isinstance(kind, tuple):
            return _rebuilt(kind, [leaf(each) for each in kind])
        return None if kind is None and INTERPRETED else tl.constexpr(kind)

    return leaf(getattr(form, "value", form).template)
