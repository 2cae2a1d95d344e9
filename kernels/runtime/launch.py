"""The two kernels that are ever launched: one runs a loss's body, and one adds up its sums.

A launch has a slot for each layer. A program finds its slot, takes that layer's plan and tensors,
and runs the one compiled copy of the body.
"""

import contextlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from . import interpreter, tiles
from .packing import Aligned, Form, Numbers, choose, pack, unpack


class Slot(NamedTuple):
    first_program: int
    layer: int
    scratch: Aligned
    parts: Aligned


class Launch(NamedTuple):
    form: Form
    plans: tuple[Numbers, ...]  # only one if all the layers are alike
    compiled: list[Any]  # the kernel, once it has run
    body: triton.JITFunction = None
    programs: int = 1
    layers: tuple[int, ...] = ()
    slots: tuple[Numbers, ...] = ()
    warps: int = 4
    stages: int = 1
    phase: int = 0


class Work(NamedTuple):
    """What a body is given beside its plan and tensors. The pointers are to its layer's share."""

    scratch: tl.tensor
    parts: tl.tensor
    upstream: tl.tensor
    guesses: tl.tensor
    layer: tl.tensor
    phase: tl.tensor  # lets one compiled body serve several passes


class Total(NamedTuple):
    """A layer's loss, from a matrix of partial sums in the scratch."""

    start: int
    rows: int
    width: int
    ROOTS: bool = False  # the mean over rows of the root of each row's sum, and not the plain sum


_SLOT = tl.constexpr(pack(Slot(0, 0, Aligned(0), Aligned(0)))[0])
_interpreting = interpreter.faithful if triton.knobs.runtime.interpret else contextlib.nullcontext


def run(
    launches: Sequence[Launch],
    tensors: Sequence[tuple[object, ...]],
    scratch: torch.Tensor,
    *,
    parts: torch.Tensor | None = None,
    upstream: torch.Tensor | None = None,
    guesses: torch.Tensor | None = None,
    per_layer: bool = False,
    phase: int = 0,
) -> None:
    """Launch on the scratch's device, with `tensors[k]` for layer k."""
    shared = scratch, parts, upstream, guesses, int(per_layer)
    calls = [
        (
            each.slots,
            each.plans,
            tuple([tensors[layer] for layer in each.layers]),
            *shared,
            phase or each.phase,
            each.body,
            each.form,
        )
        for each in launches
    ]
    with torch.cuda.device_of(scratch), _interpreting():
        if len(launches) > 1 and any([each.form.is_new for each in launches]):
            # Compile them side by side, where launching would compile one after another.
            with ThreadPoolExecutor(len(launches)) as pool, triton.AsyncCompileMode(pool):
                for each, arguments in zip(launches, calls, strict=True):
                    _launch(_run_body, each, arguments, warmup=True)
                    each.form.is_new = False
        for each, arguments in zip(launches, calls, strict=True):
            _launch(_run_body, each, arguments)


def _launch(
    entry: triton.JITFunction, launch: Launch, arguments: tuple[object, ...], warmup: bool = False
) -> None:
    grid = launch.programs, 1, 1
    # Triton's search for the compiled kernel takes several times as long as the launch.
    if launch.compiled and not warmup:
        launch.compiled[0][grid](*arguments)
        return
    # Contracting a * s - b * t would keep equal inputs from cancelling exactly.
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": False}
    kernel = entry.run(*arguments, grid=grid, warmup=warmup, **options)
    if kernel is not None and not warmup:
        launch.compiled.append(kernel)


def _profiler_name(specialisation: Any) -> str:
    body = specialisation.constants["BODY"]
    return f"{body.__module__}.{body.__name__}".replace(".kernels.", "_").replace(".", "_")


@triton.jit(
    repr=_profiler_name,
    do_not_specialize=["per_layer", "phase"],
    do_not_specialize_on_alignment=["upstream"],
)
def _run_body(
    slots: tl.tuple,
    plans: tl.tuple,
    tensors: tl.tuple,
    scratch: tl.tensor,
    parts: tl.tensor,
    upstream: tl.tensor,
    guesses: tl.tensor,
    per_layer: tl.tensor,
    phase: tl.tensor,
    BODY: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    program, index = tl.program_id(0), 0
    for k in tl.static_range(1, len(slots)):
        index += (program >= unpack(_SLOT, slots[k], scratch).first_program).to(tl.int32)
    slot = unpack(_SLOT, choose(index, slots), scratch)
    if parts is not None:
        parts += slot.parts
    if upstream is not None:
        upstream += slot.layer * per_layer
    # Assigning the plan to a name would turn its constants into run-time values.
    BODY(
        (program - slot.first_program).to(tl.int32),
        unpack(FORM, choose(index, plans), scratch),
        choose(index, tensors),
        Work(scratch + slot.scratch, parts, upstream, guesses, slot.layer, phase),
    )


def add_up(
    totals: Launch, scratch: torch.Tensor, per_layer: bool, dtype: torch.dtype
) -> torch.Tensor:
    """Add the programs' partial sums in a fixed order, so that every run agrees."""
    loss = scratch.new_empty((len(totals.plans),) if per_layer else (), dtype=dtype)
    with torch.cuda.device_of(scratch), _interpreting():
        _launch(
            kdkernels_add_up, totals, (totals.plans, scratch, loss, int(per_layer), totals.form)
        )
    return loss


@triton.jit(do_not_specialize=["per_layer"])
def kdkernels_add_up(
    layers: tl.tuple, scratch: tl.tensor, loss: tl.tensor, per_layer: tl.tensor, FORM: tl.constexpr
) -> None:
    result = tl.zeros((), scratch.dtype.element_ty)
    for layer in range(len(layers)):
        numbers = choose(tl.cast(layer, tl.int32), layers)
        value = _layer_loss(unpack(FORM, numbers, scratch), scratch)
        result += value
        tl.store(loss + layer, value, mask=per_layer != 0)
    tl.store(loss, result, mask=per_layer == 0)


@triton.jit
def _layer_loss(total: Total, scratch: tl.tensor) -> tl.tensor:
    if total.ROOTS:
        roots = tl.zeros((128,), scratch.dtype.element_ty)
        for top in range(0, total.rows, 128):
            row = (top + tl.arange(0, 128))[:, None].to(tl.int64)
            squares = tl.zeros((128, 8), roots.dtype)
            for left in range(0, total.width, 8):
                col = left + tl.arange(0, 8)[None, :]
                inside = (row < total.rows) & (col < total.width)
                squares += tl.load(scratch + total.start + row * total.width + col, inside, 0.0)
            roots += tl.sqrt(tl.sum(squares, 1))
        return tl.sum(roots) / total.rows
    else:
        return tiles.total(scratch + total.start, total.rows * total.width, 1024)
