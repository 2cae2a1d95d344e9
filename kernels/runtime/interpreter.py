"""Make Triton's CPU interpreter compute what a GPU does, for the length of our own launches.

As shipped, it truncates to bfloat16, multiplies bfloat16 bit patterns as integers and
ignores TF32. This relies on its internals, which is why the `interpreter` extra caps Triton.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

Original = Callable[..., Any]
_patched_modules: set[str] = set()


@contextmanager
def faithful() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    wrappers: list[tuple[object, str, Original]] = [
        *[(builder, name, _arithmetic) for name in ("binary_op", "unary_op", "create_fma")],
        (builder, "cast_impl", _cast),
        (builder, "create_dot", _dot),
        (builder, "create_maxnumf", lambda _, a, b: builder.binary_op(a, b, np.fmax)),
        (builder, "create_minnumf", lambda _, a, b: builder.binary_op(a, b, np.fmin)),
        (interpreter, "_implicit_cvt", _float32_argument),
        (interpreter, "_patch_lang_tensor", _allow_run_time_range),
        (interpreter.GridExecutor, "__call__", _launch),
        (interpreter.InterpretedFunction, "__call__", _call),
    ]
    # Its overflow checks report nothing outside debug mode, and take most of the time.
    options = dataclasses.replace(builder.options, sanitize_overflow=False)
    with ExitStack() as patches:
        for each in wrappers:
            patches.enter_context(wrapped(*each))
        patches.enter_context(mock.patch.object(builder, "options", options))
        patches.enter_context(mock.patch.object(builder, "get_bf16", _to_bfloat16, create=True))
        yield


@contextmanager
def wrapped(owner: object, name: str, wrapper: Original) -> Iterator[None]:
    """Route calls of `owner.name` to `wrapper(original, *args)`."""
    original = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **more: wrapper(original, *args, **more)):
        yield


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name == "bf16"


def _widen(value: Any) -> Any:
    if not _is_bfloat16(value):
        return value
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(data: np.ndarray | float) -> TensorHandle:
    rounded = torch.from_numpy(np.array(data, dtype=np.float32, ndmin=1)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _to_tf32(value: TensorHandle) -> TensorHandle:
    """Tensor cores cut the low mantissa bits off; they do not round."""
    bits = value.data.view(np.uint32) & np.uint32(0xFFFFE000)
    return TensorHandle(bits.view(np.float32), tl.float32)


def _arithmetic(original: Original, *args: Any) -> Any:
    narrow = _is_bfloat16(args[0])
    result = original(*(map(_widen, args) if narrow else args))
    if result.data.dtype == bool:
        result.dtype = tl.int1  # a comparison keeps its operands' type, which 3.9's masks refuse
    elif narrow:
        return _to_bfloat16(result.data)
    return result


def _cast(original: Original, value: TensorHandle, to: Any) -> Any:
    if to.scalar == tl.bfloat16:
        return _to_bfloat16(_widen(value).data)
    return original(_widen(value), to)


def _dot(original: Original, a: Any, b: Any, sums: Any, precision: Any, *_: Any) -> Any:
    if a.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
        a, b = _to_tf32(a), _to_tf32(b)
    # In float32, BLAS rounds equal columns differently by their place. Tensor cores do not.
    product = _widen(a).data.astype(np.float64) @ _widen(b).data.astype(np.float64)
    return TensorHandle(product.astype(sums.data.dtype) + sums.data, sums.dtype.scalar)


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
