"""Make Triton's CPU interpreter compute what a GPU does. Used under TRITON_INTERPRET=1 only.

As shipped, it truncates to bfloat16, multiplies bfloat16 bit patterns as integers and
ignores TF32. This relies on its internals; the tests cover Triton 3.6 and 3.8.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

Original = Callable[..., Any]
_patched_modules: set[str] = set()


@functools.cache
def install() -> None:
    builder: Any = InterpreterBuilder
    for name in ("binary_op", "unary_op", "create_fma"):
        wrap(builder, name, _bfloat16_in_float32)
    wrap(builder, "cast_impl", _cast)
    wrap(builder, "create_dot", _dot)
    wrap(interpreter, "_implicit_cvt", _float32_argument)
    wrap(interpreter, "_patch_lang_tensor", _allow_run_time_range)
    wrap(interpreter.GridExecutor, "__call__", _launch)
    wrap(interpreter.InterpretedFunction, "__call__", _call)
    builder.get_bf16 = lambda self, value: _to_bfloat16(np.array([value]))
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    # Its overflow checks report nothing outside debug mode, and take most of the time.
    active = interpreter.interpreter_builder
    active.options = dataclasses.replace(active.options, sanitize_overflow=False)


def wrap(owner: Any, name: str, wrapper: Original) -> None:
    """Route calls of `owner.name` to `wrapper(original, *args)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name == "bf16"


def _widen(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(data: np.ndarray) -> TensorHandle:
    rounded = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _to_tf32(value: TensorHandle) -> TensorHandle:
    """Tensor cores cut the low mantissa bits off; they do not round."""
    bits = value.data.view(np.uint32) & np.uint32(0xFFFFE000)
    return TensorHandle(bits.view(np.float32), tl.float32)


def _bfloat16_in_float32(original: Original, builder: Any, *args: Any) -> Any:
    if not _is_bfloat16(args[0]):
        return original(builder, *args)
    result = original(builder, *map(_widen, args))
    return result if result.data.dtype == bool else _to_bfloat16(result.data)


def _cast(original: Original, builder: Any, value: TensorHandle, to: Any) -> Any:
    if to.scalar == tl.bfloat16:
        return _to_bfloat16(_widen(value).data)
    return original(builder, _widen(value), to)


def _dot(original: Original, builder: Any, a: Any, b: Any, *rest: Any) -> Any:
    if a.dtype.scalar == tl.float32 and rest[1] == ir.INPUT_PRECISION.TF32:
        a, b = _to_tf32(a), _to_tf32(b)
    return original(builder, _widen(a), _widen(b), *rest)


def _float32_argument(original: Original, argument: Any) -> Any:
    if not isinstance(argument, float):
        return original(argument)
    return tl.tensor(interpreter.interpreter_builder.get_fp32(argument), tl.float32)


def _allow_run_time_range(original: Original, tensor_class: type, scope: Any) -> None:
    """Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses."""
    original(tensor_class, scope)
    scope.set_attr(tensor_class, "__index__", lambda self: int(self.handle.data.item()))


def _launch(original: Original, *args: Any, **kwargs: Any) -> Any:
    _patched_modules.clear()
    with np.errstate(all="ignore"):  # masked lanes may divide by zero, as on a GPU
        return original(*args, **kwargs)


def _call(original: Original, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The original patches the whole language again at each call: a millisecond."""
    package = function.fn.__module__.partition(".")[0]
    if package in _patched_modules:
        return function.rewrite()(*args, **kwargs)
    _patched_modules.add(package)
    return original(function, *args, **kwargs)
