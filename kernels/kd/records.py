"""The logit distillation kernel's plan and tensors."""

from typing import NamedTuple

import triton.language as tl

from kdkernels.losses.kd.inputs import Inputs

from ..runtime import one_pass
from ..runtime.layout import View

FORWARD, REVERSE, MIXED = (
    tl.constexpr(0),
    tl.constexpr(1),
    tl.constexpr(2),
)  # beta is 0, 1 or between


class Tensors(NamedTuple):
    inputs: Inputs[tl.tensor]
    total_weight: tl.tensor
    labelled_weight: tl.tensor
    student_grad: tl.tensor
    teacher_grad: tl.tensor
    unreduced: tl.tensor
    slopes: tl.tensor  # [3, program]: of the loss in the three numbers below
    # The halves of each number, for when `inputs` has no tensor for it.
    temperature: tl.tuple
    kd_weight: tl.tuple
    ce_weight: tl.tuple
    beta: tl.tuple


class Views(NamedTuple):
    student: View
    teacher: View
    student_grad: View
    teacher_grad: View


class Plan(NamedTuple):
    views: Views
    edges: Views  # for a long row's unaligned ends
    labels: View | None
    weight: View | None
    unreduced: View | None
    size: tuple[int, int]
    programs: int
    losses: int  # in the scratch: [program]
    scale: float
    ignore_index: int
    guess: one_pass.Guess | None
    DIVERGENCE: int
    ROWS: int
    COLS: int
    LANES: int  # running sums of a row. With one for each thread, its loop needs no barrier
    STAGES: int
    PEELED: bool  # those ends are read apart, so that the rest takes wide loads
    FITS: bool  # a row fits one tile, and stays in registers between the passes
    REFINE: bool  # float32 inputs can be close enough for the normalisers to cancel
    INDEX: tl.dtype
