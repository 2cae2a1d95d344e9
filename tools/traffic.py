"""Counts what code asks of memory, and checks the kernels' bounds on the interpreter.

Kernel traffic needs TRITON_INTERPRET=1, and relies on Triton's internals.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

import kdkernels
from kdkernels.kernels.runtime import launch
from kdkernels.kernels.runtime.interpreter import wrapped

from .cards import fresh_schedules


@dataclass
class Traffic:
    launches: int = 0
    bytes: int = 0  # every lane of every load and store
    distinct_bytes: int = 0  # as if a cache held what a launch has already read
    peak_bytes: int = 0  # allocated at once, beyond what existed before
    grids: list[tuple[int, ...]] = field(default_factory=list)


_checking: dict[type, bool] = {}  # so that a block within a block counts once
_counters: list[Traffic] = []
_storages: dict[tuple[int, int], np.ndarray] = {}  # of the running launch: bytes read so far


@contextmanager
def check_bounds() -> Iterator[None]:
    """In the block, an interpreted access outside its arguments' storage raises."""
    if interpreter.GridExecutor in _checking:
        yield
        return
    with (
        wrapped(interpreter.InterpreterBuilder, "create_masked_load", _load),
        wrapped(interpreter.InterpreterBuilder, "create_masked_store", _store),
        wrapped(interpreter.GridExecutor, "__call__", _launch),
        mock.patch.dict(_checking, {interpreter.GridExecutor: True}),
    ):
        yield


def _launch(original: Any, executor: Any, *args: Any, **kwargs: Any) -> Any:
    _storages.clear()
    for tensor in tree_leaves(args):
        if isinstance(tensor, torch.Tensor):
            storage = tensor.untyped_storage()
            seen = np.zeros(storage.nbytes() if _counters else 0, dtype=bool)
            _storages[storage.data_ptr(), storage.data_ptr() + storage.nbytes()] = seen
    for counter in _counters:
        counter.launches += 1
    with _disable_current_modes():
        return original(executor, *args, **kwargs)


def _load(original: Any, builder: Any, pointers: Any, mask: Any, *rest: Any, **more: Any) -> Any:
    _access("load", pointers, mask)
    return original(builder, pointers, mask, *rest, **more)


def _store(original: Any, builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
    _access("store", pointers, mask)
    return original(builder, pointers, value, mask, *rest)


def _access(kind: str, pointers: Any, mask: Any) -> None:
    size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if not addresses.size:
        return
    low, high = int(addresses.min()), int(addresses.max()) + size
    homes = [key for key in _storages if key[0] <= low and high <= key[1]]
    if not homes:
        raise IndexError(
            f"out-of-bounds {kind} in program {interpreter.interpreter_builder.grid_idx}"
        )
    fresh = addresses.size
    if _counters and kind == "load":
        seen, places = _storages[homes[0]], np.unique(addresses) - np.uint64(homes[0][0])
        fresh = int(np.count_nonzero(~seen[places]))
        seen[places] = True
    for counter in _counters:
        counter.bytes += size * addresses.size
        counter.distinct_bytes += size * fresh


class _Operators(TorchDispatchMode):
    """Counts each PyTorch operator as one launch that reads its inputs and writes its outputs."""

    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self.traffic, self.live = traffic, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, outputs = (
            [x for x in tree_leaves(each) if isinstance(x, torch.Tensor)]
            for each in ((args, kwargs), result)
        )
        known = {x.untyped_storage()._cdata for x in inputs}
        fresh = [x.untyped_storage() for x in outputs if x.untyped_storage()._cdata not in known]
        for storage in fresh:
            self._allocate(storage.nbytes())
            weakref.finalize(storage, self._allocate, -storage.nbytes())
        unseen = "empty" in func.name() or "set_" in func.name() or func.namespace == "kdkernels"
        if (fresh or func._schema.is_mutable) and not unseen:
            shapes_only = "_like" in func.name() or "new_" in func.name()
            moved = sum(
                min(x.nbytes, x.untyped_storage().nbytes())
                for x in outputs + inputs * (not shapes_only)
            )
            self.traffic.launches += 1
            self.traffic.bytes += moved
            self.traffic.distinct_bytes += moved
        return result

    def _allocate(self, size: int) -> None:
        self.live += size
        self.traffic.peak_bytes = max(self.traffic.peak_bytes, self.live)


@contextmanager
def count_traffic() -> Iterator[Traffic]:
    """Count PyTorch's operators and the interpreted kernels in the block."""
    _counters.append(Traffic())
    try:
        with check_bounds(), _Operators(_counters[-1]):
            yield _counters[-1]
    finally:
        _counters.pop()


class _Unlaunched:
    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic

    def run(self, *args: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        if not warmup:
            self.traffic.launches += 1
            self.traffic.grids.append(grid)


@contextmanager
def without_launches(traffic: Traffic | None = None) -> Iterator[Traffic]:
    """Send losses to the kernels' launchers, which only count. Any size works on meta tensors."""
    stub = _Unlaunched(traffic or Traffic())
    with (
        fresh_schedules(),
        mock.patch.object(launch, "_run_body", stub),
        kdkernels.backend("triton"),
    ):
        yield stub.traffic
