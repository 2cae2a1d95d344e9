"""The logit distillation kernel: softmaxes, KL divergence and cross-entropy, a row at a time.

With r the student's and q the teacher's probabilities, and u = log(r / q), the divergence is
the sum of q (exp(u) - 1 - u). No term is negative, and nothing cancels as r approaches q.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from . import maths, one_pass, tiles
from .layout import Exact, View

# Taylor series of (exp(u) - 1 - u) / u**2, for |u| below _NEAR.
_NEAR = tl.constexpr(0.5)
_SERIES = tl.constexpr(tuple(1 / math.factorial(k) for k in range(2, 16)))


class Tensors(NamedTuple):
    student: torch.Tensor
    teacher: torch.Tensor
    temperature: torch.Tensor | None
    labels: torch.Tensor | None
    weight: torch.Tensor | None
    total_weight: torch.Tensor | None
    labelled_weight: torch.Tensor | None
    student_grad: torch.Tensor | None
    teacher_grad: torch.Tensor | None
    unreduced: torch.Tensor | None


class Plan(NamedTuple):
    student: View
    teacher: View
    labels: View | None
    weight: View | None
    student_grad: View | None
    teacher_grad: View | None
    unreduced: View | None
    size: tuple[int, int]
    programs: int
    losses: int
    scale: Exact
    ignore_index: int
    guess: one_pass.Guess | None
    ROWS: tl.constexpr
    COLS: tl.constexpr
    STAGES: tl.constexpr
    FITS: tl.constexpr  # a row fits one tile, and stays in registers between the passes
    REFINE: tl.constexpr  # float32 inputs can be close enough for the normalisers to cancel
    INDEX: tl.constexpr


class Softmaxes(NamedTuple):
    """Columns of one value a row."""

    student_max: tl.tensor
    teacher_max: tl.tensor
    student_sum: tl.tensor
    teacher_sum: tl.tensor
    plain_sum: tl.tensor  # the student's at temperature 1
    log_ratio: tl.tensor  # of the two sums
    coolness: tl.tensor  # 1 / T


@triton.jit
def _remainder(u: tl.tensor) -> tl.tensor:
    """exp(u) - 1 - u, for small u."""
    return u * u * maths.polynomial(u, _SERIES, 14 if u.dtype == tl.float64 else 6)


@triton.jit
def _expm1(u: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(u) < _NEAR, u + _remainder(u), maths.exp(u) - 1)


@triton.jit
def _logits(
    rows: tl.tensor, cols: tl.tensor, live: tl.tensor, plan: Plan, t: Tensors, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row of weight 0 comes back as -inf, unread unless that would narrow the loads."""
    wanted = live if plan.student.row_run == 1 else True
    student = tiles.load(t.student, plan.student, rows, cols, plan.size, wanted, -maths.INF)
    teacher = tiles.load(t.teacher, plan.teacher, rows, cols, plan.size, wanted, -maths.INF)
    student, teacher = student.to(DTYPE), teacher.to(DTYPE)
    if plan.student.row_run > 1 and t.weight is not None:
        student, teacher = tl.where(live, student, -maths.INF), tl.where(live, teacher, -maths.INF)
    return student, teacher


@triton.jit
def _row_sum(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def _raise_max(old: tl.tensor, logits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the running maximum, and the same with 0 while all has been -inf."""
    new = tl.maximum(old, tl.max(logits, 1, keep_dims=True))
    return new, tl.where(new == -maths.INF, 0.0, new)


@triton.jit
def _first_pass(
    rows: tl.tensor, live: tl.tensor, coolness: tl.tensor, plan: Plan, t: Tensors
) -> tuple[Softmaxes, tl.tensor, tl.tensor]:
    """Return the rows' normalisers, and their last tiles."""
    zero = tl.zeros((plan.ROWS, 1), coolness.dtype)
    s_max, t_max, s_top, t_top = zero - maths.INF, zero - maths.INF, zero, zero
    s_sum, t_sum, plain_sum, drift = zero, zero, zero, zero
    student = tl.zeros((plan.ROWS, plan.COLS), coolness.dtype)
    teacher = student
    for block in tl.range(
        1 if plan.FITS else tl.cdiv(plan.size[1], plan.COLS), num_stages=plan.STAGES
    ):
        cols = tl.cast(block, plan.INDEX) * plan.COLS + tl.arange(0, plan.COLS)
        student, teacher = _logits(rows, cols, live, plan, t, coolness.dtype)
        s_old, t_old, old_lead = s_max, t_max, s_top - t_top
        s_max, s_top = _raise_max(s_max, student)
        t_max, t_top = _raise_max(t_max, teacher)
        s_fade, t_fade = maths.exp(s_old - s_top, coolness), maths.exp(t_old - t_top, coolness)
        q = maths.exp(teacher - t_top, coolness)
        if plan.REFINE:
            # The same value as s_sum - t_sum, which keeps its digits while it is small.
            moved = _expm1((old_lead - (s_top - t_top)) * coolness)
            drift = tl.where(t_sum == 0, 0.0, (drift + (drift + t_sum) * moved) * t_fade)
            growth = _expm1((student - teacher - (s_top - t_top)) * coolness)
            drift += _row_sum(tl.where(q == 0, 0.0, q * growth))
        s_sum = s_sum * s_fade + _row_sum(maths.exp(student - s_top, coolness))
        t_sum = t_sum * t_fade + _row_sum(q)
        if t.labels is not None:
            plain_sum = plain_sum * maths.exp(s_old - s_top) + _row_sum(maths.exp(student - s_top))
    empty = (s_sum == 0) & (t_sum == 0)
    s_sum, t_sum = tl.where(empty, 1.0, s_sum), tl.where(empty, 1.0, t_sum)
    log_ratio = tl.log(s_sum / t_sum)
    if plan.REFINE:
        refined = maths.log1p(drift / t_sum)
        agree = (tl.abs(log_ratio) < 0.25) & (tl.abs(refined - log_ratio) < 2e-6)
        log_ratio = tl.where(agree, refined, log_ratio)
    return Softmaxes(s_top, t_top, s_sum, t_sum, plain_sum, log_ratio, coolness), student, teacher


@triton.jit
def _compare(
    student: tl.tensor, teacher: tl.tensor, norms: Softmaxes
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return each class's share of the divergence, r - q, q and q u."""
    r = maths.exp(student - norms.student_max, norms.coolness) * (1 / norms.student_sum)
    q = maths.exp(teacher - norms.teacher_max, norms.coolness) * (1 / norms.teacher_sum)
    gap = student - teacher - (norms.student_max - norms.teacher_max)
    u = tl.fma(gap, norms.coolness, -norms.log_ratio)
    near = tl.abs(u) < _NEAR
    linear = tl.where(q == 0, 0.0, q * u)
    curved = q * _remainder(u)
    excess = tl.where(near, linear + curved, r - q)
    return tl.where(near, curved, excess - linear), excess, q, linear


@triton.jit
def _rows(
    rows: tl.tensor,
    upstream: tl.tensor,
    write: tl.tensor,
    plan: Plan,
    t: Tensors,
    work: one_pass.Work,
) -> tl.tensor:
    """Write the rows' gradients and return their weighted losses."""
    DTYPE: tl.constexpr = upstream.dtype
    if t.temperature is None:
        temperature = tiles.number(work.numbers[0], DTYPE)
    else:
        temperature = tl.load(t.temperature).to(DTYPE)
        temperature = tl.where(temperature > 0, temperature, maths.NAN)
    weight = (rows < plan.size[0])[:, None].to(DTYPE)
    if t.weight is not None:
        weight = tiles.load(t.weight, plan.weight, rows, rows, plan.size).to(DTYPE)
    live = weight != 0
    soft = weight * temperature * tiles.number(work.numbers[1], DTYPE)
    soft *= one_pass.mean_scale(plan.scale, t.total_weight, DTYPE)
    if t.labels is not None:
        label = tiles.load(t.labels, plan.labels, rows, rows, plan.size).to(tl.int64)
        labelled = live & (label != plan.ignore_index)
        hard = weight * tiles.number(work.numbers[2], DTYPE)
        hard *= one_pass.mean_scale((1.0, 0.0), t.labelled_weight, DTYPE)
        hard = tl.where((label >= 0) & (label < plan.size[1]), hard, maths.NAN)

    norms, student, teacher = _first_pass(rows, live, 1 / temperature, plan, t)
    blocks = 1 if plan.FITS else tl.cdiv(plan.size[1], plan.COLS)
    divergence, picked = tl.zeros((plan.ROWS, 1), DTYPE), tl.zeros((plan.ROWS, 1), DTYPE)
    for block in tl.range(blocks, num_stages=plan.STAGES):
        # Backwards, since the end of the row is the most likely to be in the cache still.
        cols = tl.cast(blocks - 1 - block, plan.INDEX) * plan.COLS + tl.arange(0, plan.COLS)
        if not plan.FITS:
            student, teacher = _logits(rows, cols, live, plan, t, DTYPE)
        share, excess, _, _ = _compare(student, teacher, norms)
        divergence += _row_sum(share)
        grad = excess * (soft * upstream)
        if t.labels is not None:
            chosen = cols[None, :] == label.to(plan.INDEX)
            picked += _row_sum(tl.where(chosen, student, 0.0))
            plain = maths.exp(student - norms.student_max) * (1 / norms.plain_sum)
            grad += tl.where(labelled, tl.where(chosen, plain - 1, plain) * (hard * upstream), 0.0)
        if t.student_grad is not None:
            tiles.store(t.student_grad, plan.student_grad, rows, cols, plan.size, grad, write)

    if t.teacher_grad is not None:
        for block in range(blocks):
            cols = tl.cast(block, plan.INDEX) * plan.COLS + tl.arange(0, plan.COLS)
            if not plan.FITS:
                student, teacher = _logits(rows, cols, live, plan, t, DTYPE)
            _, _, q, linear = _compare(student, teacher, norms)
            grad = tl.fma(q, divergence, linear) * (soft * -upstream)
            tiles.store(t.teacher_grad, plan.teacher_grad, rows, cols, plan.size, grad, write)

    loss = divergence * soft * temperature
    if t.labels is not None:
        entropy = (norms.student_max - picked) + tl.log(norms.plain_sum)
        loss += tl.where(labelled, entropy * hard, 0.0)
    if t.unreduced is not None:
        tiles.store(t.unreduced, plan.unreduced, rows, rows, plan.size, loss)
    return loss


@triton.jit
def divergence(program: tl.tensor, plan: Plan, t: Tensors, work: one_pass.Work) -> None:
    upstream, compute, write = one_pass.begin(program, plan.guess, work)
    if compute:
        losses = tl.zeros((plan.ROWS, 1), upstream.dtype)
        for block in range(program, tl.cdiv(plan.size[0], plan.ROWS), tiles.count(plan.programs)):
            rows = tl.cast(block, plan.INDEX) * plan.ROWS + tl.arange(0, plan.ROWS)
            losses += _rows(rows, upstream, write, plan, t, work)
        tl.store(work.sums + plan.losses + program, tl.sum(losses))
