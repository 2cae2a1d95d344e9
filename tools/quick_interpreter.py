"""Spares Triton's interpreter the work on types that it repeats at every operation.

Triton does the first of each kind, with all its checks, and the result's type is remembered by
the operands' types. This relies on its internals, and is for a process that compiles no kernel.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

Function = Callable[..., Any]
_INTEGERS, _FLOATS = {"int32", "int64"}, {"fp32", "fp64"}
_ARITHMETIC: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "mod": np.fmod,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or}


def turn(on: bool) -> None:
    """Between launches, put the shortcuts in or take them out."""
    for owner, name, original, quick in _replacements():
        setattr(owner, name, quick if on else original)


@functools.cache
def _replacements() -> list[tuple[object, str, Function, Function]]:
    return [
        (owner, name, getattr(owner, name), wrap(getattr(owner, name)))
        for owner, name, wrap in _wrappers()
    ]


def _wrappers() -> Iterator[tuple[object, str, Function]]:
    yield tl.tensor, "__init__", _tensor
    yield tl.block_type, "__init__", _block_type
    yield type(interpreter.interpreter_semantic), "broadcast_impl_value", _broadcast
    yield tl.tensor, "__getitem__", _new_axes
    yield interpreter, "_get_np_dtype", _by_name
    yield interpreter, "_patch_builtin", _patch_builtin
    for name, function in (_ARITHMETIC | _LOGIC).items():
        yield tl.tensor, f"__{name}__", functools.partial(_operator, function)


def _tensor(original: Function) -> Function:
    known: dict[str, dict[str, Any]] = {}

    def init(self: Any, handle: Any, type: Any) -> None:
        if type.name not in known:
            original(self, None, type)
            known[type.name] = vars(self)
        self.__dict__ = known[type.name].copy()
        self.handle = handle

    return init


def _block_type(original: Function) -> Function:
    known: dict[tuple[object, ...], dict[str, Any]] = {}

    def init(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in known:
            original(self, element_ty, shape)
            known[key] = vars(self)
        self.__dict__ = known[key]

    return init


def _by_name(original: Function) -> Function:
    known: dict[str, Any] = {}

    def function(type: Any) -> Any:
        if type.name not in known:
            known[type.name] = original(type)
        return known[type.name]

    return function


def _patch_builtin(original: Function) -> Function:
    """The original sorts through every member of a module, several times in each launch."""

    @functools.cache
    def names(owner: object) -> list[str]:
        return [name for name in dir(owner) if tl.core.is_builtin(getattr(owner, name, None))]

    def patch(owner: object, *rest: Any) -> None:
        for name in names(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                interpreter._patch_attr(owner, name, member, *rest)

    return patch


def _broadcast(original: Function) -> Function:
    def broadcast(semantic: object, lhs: Any, rhs: Any) -> Any:
        same = [size.value for size in lhs.shape] == [size.value for size in rhs.shape]
        return (lhs, rhs) if same else original(semantic, lhs, rhs)

    return broadcast


def _new_axes(original: Function) -> Function:
    known: dict[tuple[str, str], tuple[tuple[int, ...], Any]] = {}

    def getitem(self: Any, slices: object, _semantic: object = None) -> Any:
        if (key := (self.type.name, repr(slices))) not in known:
            result = original(self, slices, _semantic=interpreter.interpreter_semantic)
            known[key] = result.handle.data.shape, result.type
        shape, result_type = known[key]
        return _wrap(self.handle.data.reshape(shape), result_type)

    return getitem


def _wrap(data: np.ndarray, type: Any) -> Any:
    handle = object.__new__(interpreter.TensorHandle)  # without its check of the dtype
    handle.data, handle.dtype, handle.attr = data, type.scalar, {}
    return tl.tensor(handle, type)


def _operator(function: Function, original: Function) -> Function:
    """Leave promotion and broadcasting to NumPy, where its rules are Triton's."""
    known: dict[tuple[str, str], tuple[Function | None, Any]] = {}

    def operator(lhs: Any, rhs: Any, _semantic: object = None) -> Any:
        rhs = rhs.value if type(rhs) is tl.constexpr else rhs
        is_tensor = type(rhs) is tl.tensor
        key = lhs.type.name, rhs.type.name if is_tensor else repr(rhs)
        shortcut, result_type = known.get(key, (None, None))
        if shortcut:
            data = shortcut(lhs.handle.data, rhs.handle.data if is_tensor else rhs)
            return _wrap(data, result_type)
        result = original(lhs, rhs, _semantic=interpreter.interpreter_semantic)
        if key not in known:
            known[key] = _shortcut(function, lhs.dtype, rhs), result.type
        return result

    return operator


def _shortcut(function: Function, left: Any, rhs: Any) -> Function | None:
    """16-bit floats, unsigned integers and mixed kinds have none."""
    if type(rhs) is tl.tensor:
        right = rhs.dtype.name
    elif type(rhs) in (int, float) and abs(rhs) < 2**31 and float(np.float32(rhs)) == rhs:
        right = "fp32" if type(rhs) is float or left.name in _FLOATS else "int32"
    else:
        return None
    if left.is_ptr() and function is np.add and right in _INTEGERS:
        size = max(1, left.element_ty.primitive_bitwidth // 8)
        return lambda addresses, offsets: addresses + size * np.array(offsets, ndmin=1).astype("u8")
    kinds = [{"int1"}] if function in _LOGIC.values() else [_FLOATS, _INTEGERS]
    kinds = [_FLOATS] if function is np.divide else kinds
    return function if any({left.name, right} <= kind for kind in kinds) else None
