"""The logit distillation kernel: softmaxes, KL divergence and cross-entropy, a row at a time.

With r the student's and q the teacher's probabilities, and u = log(r / q), the divergence is
the sum of q (exp(u) - 1 - u). No term is negative, and nothing cancels as r approaches q.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.losses.kd import NEAR, SERIES, Inputs

from ..runtime import maths, one_pass, tiles
from ..runtime.layout import View
from ..runtime.packing import Work

_NEAR, _SERIES = tl.constexpr(NEAR), tl.constexpr(SERIES)


class Tensors(NamedTuple):
    inputs: Inputs[tl.tensor]
    total_weight: tl.tensor
    labelled_weight: tl.tensor
    student_grad: tl.tensor
    teacher_grad: tl.tensor
    unreduced: tl.tensor
    # The halves of each number, for when `inputs` has no tensor for it.
    temperature: tl.tuple
    kd_weight: tl.tuple
    ce_weight: tl.tuple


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
    losses: int  # in the scratch: [program]
    scale: float
    ignore_index: int
    guess: one_pass.Guess | None
    ROWS: int
    COLS: int
    STAGES: int
    FITS: bool  # a row fits one tile, and stays in registers between the passes
    REFINE: bool  # float32 inputs can be close enough for the normalisers to cancel
    INDEX: tl.dtype


class Softmaxes(NamedTuple):
    """Columns of one value a row."""

    student_max: tl.tensor
    teacher_max: tl.tensor
    student_sum: tl.tensor
    teacher_sum: tl.tensor
    plain_sum: tl.tensor  # the student's at temperature 1
    log_ratio: tl.tensor  # of the two sums
    inv_temperature: tl.tensor


@triton.jit
def _remainder(u: tl.tensor) -> tl.tensor:
    """exp(u) - 1 - u, for small u."""
    return u * u * maths.polynomial(u, _SERIES, 14 if u.dtype == tl.float64 else 6)


@triton.jit
def _expm1(u: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(u) < _NEAR, u + _remainder(u), maths.exp(u) - 1)


@triton.jit
def _logits(window: tl.tuple, weight: tl.tensor, plan: Plan, inputs: Inputs) -> tl.tuple:
    """A row of weight 0 comes back as -inf, unread unless that would narrow the loads."""
    live = weight != 0
    wanted = live if plan.student.ROW_VECTOR <= 1 else None
    student = tiles.load(inputs.student, plan.student, window, wanted, -maths.INF).to(weight.dtype)
    teacher = tiles.load(inputs.teacher, plan.teacher, window, wanted, -maths.INF).to(weight.dtype)
    if plan.student.ROW_VECTOR > 1 and inputs.weight is not None:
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
    rows: tl.tensor, weight: tl.tensor, inv_temperature: tl.tensor, plan: Plan, inputs: Inputs
) -> tuple[Softmaxes, tl.tensor, tl.tensor]:
    """Return the rows' normalisers, and their last tiles."""
    zero = tl.zeros((plan.ROWS, 1), weight.dtype)
    s_max, t_max, s_top, t_top = zero - maths.INF, zero - maths.INF, zero, zero
    s_sum, t_sum, plain_sum, drift = zero, zero, zero, zero
    student = tl.zeros((plan.ROWS, plan.COLS), weight.dtype)
    teacher, blocks = student, 1 if plan.FITS else tl.cdiv(plan.size[1], plan.COLS)
    for block in tl.range(blocks, num_stages=plan.STAGES):
        window = rows, tiles.span(block, plan.COLS, plan.INDEX), plan.size
        student, teacher = _logits(window, weight, plan, inputs)
        s_old, t_old, old_lead = s_max, t_max, s_top - t_top
        s_max, s_top = _raise_max(s_max, student)
        t_max, t_top = _raise_max(t_max, teacher)
        s_rescale = maths.exp(s_old - s_top, inv_temperature)
        t_rescale = maths.exp(t_old - t_top, inv_temperature)
        q = maths.exp(teacher - t_top, inv_temperature)
        if plan.REFINE:
            # The same value as s_sum - t_sum, which keeps its digits while it is small.
            moved = _expm1((old_lead - (s_top - t_top)) * inv_temperature)
            drift = tl.where(t_sum == 0, 0.0, (drift + (drift + t_sum) * moved) * t_rescale)
            growth = _expm1((student - teacher - (s_top - t_top)) * inv_temperature)
            drift += _row_sum(tl.where(q == 0, 0.0, q * growth))
        s_sum = s_sum * s_rescale + _row_sum(maths.exp(student - s_top, inv_temperature))
        t_sum = t_sum * t_rescale + _row_sum(q)
        if inputs.labels is not None:
            plain_sum = plain_sum * maths.exp(s_old - s_top) + _row_sum(maths.exp(student - s_top))
    empty = (s_sum == 0) & (t_sum == 0)
    s_sum, t_sum = tl.where(empty, 1.0, s_sum), tl.where(empty, 1.0, t_sum)
    # Compiled, x / x need not be 1.
    log_ratio = tl.where(s_sum == t_sum, 0.0, tl.log(s_sum / t_sum))
    if plan.REFINE:
        refined = maths.log1p(drift / t_sum)
        agree = (tl.abs(log_ratio) < 0.25) & (tl.abs(refined - log_ratio) < 2e-6)
        log_ratio = tl.where(agree, refined, log_ratio)
    norms = Softmaxes(s_top, t_top, s_sum, t_sum, plain_sum, log_ratio, inv_temperature)
    return norms, student, teacher


@triton.jit
def _compare(student: tl.tensor, teacher: tl.tensor, norms: Softmaxes) -> tl.tuple:
    """Return each class's share of the divergence, r - q, q and q u."""
    r = maths.exp(student - norms.student_max, norms.inv_temperature) * (1 / norms.student_sum)
    q = maths.exp(teacher - norms.teacher_max, norms.inv_temperature) * (1 / norms.teacher_sum)
    gap = student - teacher - (norms.student_max - norms.teacher_max)
    u = tl.fma(gap, norms.inv_temperature, -norms.log_ratio)
    near = tl.abs(u) < _NEAR
    linear = tl.where(q == 0, 0.0, q * u)
    curved = q * _remainder(u)
    prob_diff = tl.where(near, linear + curved, r - q)
    return tl.where(near, curved, prob_diff - linear), prob_diff, q, linear


@triton.jit
def _number(held: tl.tensor, halves: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    if held is None:
        return tl.cast(halves[0], DTYPE) + tl.cast(halves[1], DTYPE)
    else:
        return tl.load(held).to(DTYPE)


@triton.jit
def _rows(
    rows: tl.tensor, upstream: tl.tensor, write: tl.tensor, plan: Plan, tensors: Tensors
) -> tl.tensor:
    """Write the rows' gradients and return their weighted losses."""
    DTYPE: tl.constexpr = upstream.dtype
    column = rows, rows, plan.size
    temperature = _number(tensors.inputs.temperature, tensors.temperature, DTYPE)
    temperature = tl.where(temperature > 0, temperature, maths.NAN)
    weight = (rows < plan.size[0])[:, None].to(DTYPE)
    if tensors.inputs.weight is not None:
        weight = tiles.load(tensors.inputs.weight, plan.weight, column).to(DTYPE)
    soft = weight * temperature * _number(tensors.inputs.kd_weight, tensors.kd_weight, DTYPE)
    soft *= one_pass.mean_scale(plan.scale, tensors.total_weight)
    if tensors.inputs.labels is not None:
        label = tiles.load(tensors.inputs.labels, plan.labels, column).to(tl.int64)
        labelled = (weight != 0) & (label != plan.ignore_index)
        hard = weight * _number(tensors.inputs.ce_weight, tensors.ce_weight, DTYPE)
        hard *= one_pass.mean_scale(tl.full((), 1, DTYPE), tensors.labelled_weight)
        hard = tl.where((label >= 0) & (label < plan.size[1]), hard, maths.NAN)

    norms, student, teacher = _first_pass(rows, weight, 1 / temperature, plan, tensors.inputs)
    blocks = 1 if plan.FITS else tl.cdiv(plan.size[1], plan.COLS)
    divergence, picked = tl.zeros((plan.ROWS, 1), DTYPE), tl.zeros((plan.ROWS, 1), DTYPE)
    for block in tl.range(blocks, num_stages=plan.STAGES):
        # Backwards, since the end of the row is the most likely to be in the cache still.
        window = rows, tiles.span(blocks - 1 - block, plan.COLS, plan.INDEX), plan.size
        if not plan.FITS:
            student, teacher = _logits(window, weight, plan, tensors.inputs)
        share, prob_diff, _, _ = _compare(student, teacher, norms)
        divergence += _row_sum(share)
        grad = prob_diff * (soft * upstream)
        if tensors.inputs.labels is not None:
            chosen = window[1][None, :] == label.to(plan.INDEX)
            picked += _row_sum(tl.where(chosen, student, 0.0))
            plain = maths.exp(student - norms.student_max) * (1 / norms.plain_sum)
            grad += tl.where(labelled, tl.where(chosen, plain - 1, plain) * (hard * upstream), 0.0)
        if plan.student_grad is not None:
            tiles.store(tensors.student_grad, plan.student_grad, window, grad, write)

    if plan.teacher_grad is not None:
        for block in range(blocks):
            window = rows, tiles.span(block, plan.COLS, plan.INDEX), plan.size
            if not plan.FITS:
                student, teacher = _logits(window, weight, plan, tensors.inputs)
            _, _, q, linear = _compare(student, teacher, norms)
            grad = tl.fma(q, divergence, linear) * (soft * -upstream)
            tiles.store(tensors.teacher_grad, plan.teacher_grad, window, grad, write)

    loss = divergence * soft * temperature
    if tensors.inputs.labels is not None:
        entropy = (norms.student_max - picked) + tl.log(norms.plain_sum)
        loss += tl.where(labelled, entropy * hard, 0.0)
    if tensors.unreduced is not None:
        tiles.store(tensors.unreduced, plan.unreduced, column, loss)
    return loss


@triton.jit
def divergence(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    upstream, compute, write = one_pass.begin(program, plan.guess, work)
    if compute:
        losses = tl.zeros((plan.ROWS, 1), upstream.dtype)
        for block in range(program, tl.cdiv(plan.size[0], plan.ROWS), plan.programs):
            rows = tiles.span(block, plan.ROWS, plan.INDEX)
            losses += _rows(rows, upstream, write, plan, tensors)
        tl.store(work.scratch + plan.losses + program, tl.sum(losses))
