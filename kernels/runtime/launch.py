"""Runs a schedule, through the one kernel that is ever launched.

A launch has a slot for each layer. A program finds its slot, takes that layer's plan and tensors,
and runs the one compiled copy of the body.
"""

import contextlib
import gc
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic

import torch
import triton
import triton.language as tl
from torch import Tensor

from kdkernels.core.job import Options, Setup

from . import interpreter, tuning
from .packing import Work, choose, pack, unpack
from .planning import Launch, Outputs, PlanLayer, Schedule, Slot, schedule_for

Tensors = Sequence[tuple[object, ...]]  # for each layer
_SLOT = tl.constexpr(pack(Slot())[0])
_interpreting = interpreter.faithful if tuning.INTERPRETED else contextlib.nullcontext


class Launcher(Generic[Outputs]):
    """One call of a loss's kernels: its schedule and its scratch."""

    def __init__(
        self, plan: PlanLayer[Any, Options, Outputs], layers: Sequence[Any], setup: Setup[Options]
    ) -> None:
        # The alignment is in the key so that the launches can keep their compiled kernels.
        xs = [x for layer in layers for x in layer]
        seen = [x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() % 16) for x in xs]
        like, tf32 = layers[0][0], torch.backends.cuda.matmul.fp32_precision == "tf32"
        key = layers[0].__class__, tuple(seen), setup, (like.device, tf32, tuning.forced)
        self.schedule: Schedule[Outputs] = schedule_for(plan, *key)
        self.setup: Setup[Any] = setup
        self.scratch = like.new_empty(self.schedule.scratch.size, dtype=self.schedule.scratch.dtype)

    def total(self) -> Tensor:
        shape = (len(self.schedule.outputs),) if self.setup.per_layer else ()
        loss = self.scratch.new_empty(shape, dtype=self.setup.dtype)
        self.run(self.schedule.add_up, [(loss,)], Work(self.scratch))
        return loss

    def run(self, launches: list[Launch], tensors: Tensors, work: Work) -> None:
        with torch.cuda.device_of(self.scratch), _interpreting():
            if len(launches) > 1 and any([each.form.is_new for each in launches]):
                _compile_side_by_side(launches, tensors, work)
            for each in launches:
                _launch(each, tensors, work)


def _compile_side_by_side(launches: list[Launch], tensors: Tensors, work: Work) -> None:
    with contextlib.ExitStack() as stack:
        # In some Pythons, such as 3.11.7, a collection crashes `ast.parse` in a thread.
        stack.callback(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        with ThreadPoolExecutor(len(launches)) as pool, triton.AsyncCompileMode(pool):
            for each in launches:
                _launch(each, tensors, work, warmup=True)
                each.form.is_new = False


def _launch(launch: Launch, tensors: Tensors, work: Work, warmup: bool = False) -> None:
    task, own = launch.task, tuple([tensors[layer] for layer in launch.layers])
    buffers, grid = (work.scratch, work.parts, work.guesses), (task.programs, 1, 1)
    varying = work.upstream, work.phase or task.phase
    arguments = launch.slots, launch.plans, own, buffers, *varying, task.body, launch.form
    # Triton's search for the compiled kernel takes several times as long as the launch.
    if launch.compiled and not warmup:
        return launch.compiled[0](*arguments)
    # Contracting a * s - b * t would keep equal inputs from cancelling exactly.
    options = {"num_warps": task.warps, "num_stages": task.stages, "enable_fp_fusion": False}
    kernel = _run_body.run(*arguments, grid=grid, warmup=warmup, **options)
    if kernel is not None and not warmup:
        launch.compiled.append(kernel.__getitem__(grid))  # a future forwards only this spelling


def _name(specialisation: Any) -> str:
    """What a profiler shows, such as kdkernels_gram_thin_multiply."""
    body = specialisation.constants["BODY"]
    return f"{body.__module__}.{body.__name__}".replace(".kernels.", "_").replace(".", "_")


@triton.jit(repr=_name, do_not_specialize=["phase"], do_not_specialize_on_alignment=["upstream"])
def _run_body(
    slots: tl.tuple,
    plans: tl.tuple,
    tensors: tl.tuple,
    buffers: tl.tuple,
    upstream: tl.tensor,
    phase: tl.tensor,
    BODY: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    scratch, parts, guesses = buffers
    program, index = tl.program_id(0), 0
    for k in tl.static_range(1, len(slots)):
        index += (program >= unpack(_SLOT, slots[k], scratch).first_program).to(tl.int32)
    slot = unpack(_SLOT, choose(index, slots), scratch)
    if parts is not None:
        parts += slot.parts
    if upstream is not None:
        upstream += slot.upstream
    # Assigning the plan to a name would turn its constants into run-time values.
    BODY(
        (program - slot.first_program).to(tl.int32),
        unpack(FORM, choose(index, plans), scratch),
        choose(index, tensors),
        Work(scratch + slot.scratch, parts, upstream, guesses, phase, slot.layer),
    )
