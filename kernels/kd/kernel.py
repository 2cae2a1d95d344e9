"""The logit distillation kernel: the divergence, the cross-entropy and all their gradients.

With r the student's and q the teacher's probabilities, each divergence is made of KL(p, m) for p
among r and q. With x = log(m / p), that is the sum of p (exp(x) - 1 - x). No term is negative, and
nothing cancels as r approaches q. Its slope in p's own logit is -p (x + KL).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.losses.kd.portable import NEAR

from ..runtime import maths, one_pass, tiles
from ..runtime.packing import Work
from .records import FORWARD, MIXED, REVERSE, Plan, Tensors, Views
from .rows import (
    Softmaxes,
    Tile,
    along_rows,
    difference,
    expm1,
    lane_sum,
    load,
    remainder,
    row_sum,
    softmaxes,
)

_NEAR = tl.constexpr(NEAR)


class Row(NamedTuple):
    """What each tile of the rows is given."""

    norms: Softmaxes
    teacher_share: tl.tensor  # of KL(q, m) in the divergence
    student_share: tl.tensor
    soft: tl.tensor  # the factor of the divergence's gradient
    hard: tl.tensor  # and of the cross-entropy's
    label: tl.tensor
    labelled: tl.tensor
    write: tl.tensor


class Side(NamedTuple):
    """One model's probabilities beside the mixture."""

    p: tl.tensor
    share: tl.tensor  # of KL(p, m)
    gap: tl.tensor  # m - p
    linear: tl.tensor  # p x


@triton.jit
def _side(p: tl.tensor, gap: tl.tensor, x: tl.tensor) -> Side:
    near, linear, curved = tl.abs(x) < _NEAR, tl.where(p == 0, 0.0, p * x), p * remainder(x)
    gap = tl.where(near, linear + curved, gap)
    return Side(p, tl.where(near, curved, gap - linear), gap, linear)


@triton.jit
def _compare(tile: Tile, row: Row, plan: Plan) -> tuple[Side, Side, tl.tensor]:
    """Return the student's side, the teacher's, and u = log(r / q)."""
    norms, rate = row.norms, row.norms.inv_temperature
    r = maths.exp(tile.student - norms.student_max, rate) * (1 / norms.student_sum)
    q = maths.exp(tile.teacher - norms.teacher_max, rate) * (1 / norms.teacher_sum)
    gap = difference(tile, norms.student_max - norms.teacher_max, plan)
    u = tl.fma(gap, rate, -norms.log_ratio)
    if plan.DIVERGENCE != MIXED:
        return _side(r, q - r, -u), _side(q, r - q, u), u
    else:
        # The side that m is nearer to has the smaller x. The other's follows by a subtraction.
        near_q = row.teacher_share >= row.student_share
        v, other = tl.where(near_q, u, -u), tl.minimum(row.teacher_share, row.student_share)
        LIMIT: tl.constexpr = 60.0 if u.dtype == tl.float64 else 24.0  # exp(-v) is then lost
        bounded = tl.minimum(v, LIMIT)
        mixed = maths.log1p(other * expm1(bounded))
        nearer, further = mixed + tl.maximum(v - LIMIT, 0.0), mixed - bounded
        student = _side(r, row.teacher_share * (q - r), tl.where(near_q, further, nearer))
        return student, _side(q, row.student_share * (r - q), tl.where(near_q, nearer, further)), u


@triton.jit
def _store_student(slope: tl.tensor, row: Row, tile: Tile, views: Views, tensors: Tensors) -> None:
    grad = slope * row.soft
    if tensors.inputs.labels is not None:
        plain = maths.exp(tile.student - row.norms.student_max) * (1 / row.norms.plain_sum)
        plain = tl.where(tile.classes == row.label, plain - 1, plain)
        grad += tl.where(row.labelled, plain * row.hard, 0.0)
    if tensors.student_grad is not None:
        tiles.store(tensors.student_grad, views.student_grad, tile.window, grad, row.write)


@triton.jit
def _measure(
    sums: tl.tuple, row: Row, tile: Tile, views: Views, plan: Plan, tensors: Tensors
) -> tl.tuple:
    """Add to both sides' KL and to the label's logit. Forward KL's gradient needs no more."""
    student_kl, teacher_kl, picked = sums
    student, teacher, _ = _compare(tile, row, plan)
    if plan.DIVERGENCE == FORWARD:
        _store_student(teacher.gap, row, tile, views, tensors)
    else:
        student_kl += lane_sum(student.share, views, plan.LANES)
    if plan.DIVERGENCE != REVERSE:
        teacher_kl += lane_sum(teacher.share, views, plan.LANES)
    if tensors.inputs.labels is not None:
        picked += lane_sum(
            tl.where(tile.classes == row.label, tile.student, 0.0), views, plan.LANES
        )
    return student_kl, teacher_kl, picked


@triton.jit
def _finish(
    moment: tl.tensor, given: tl.tuple, tile: Tile, views: Views, plan: Plan, tensors: Tensors
) -> tl.tensor:
    """Write the gradients that need the KL. Add up each slope times its log-probability."""
    row, student_kl, teacher_kl = given
    student, teacher, u = _compare(tile, row, plan)
    if plan.DIVERGENCE == FORWARD:
        d_student, shares = teacher.gap, teacher.share
    else:
        d_student = tl.fma(student.p, student_kl, student.linear) * -row.student_share
        shares = student.share * row.student_share
        _store_student(d_student, row, tile, views, tensors)
    if plan.DIVERGENCE == REVERSE:
        d_teacher = student.gap
    else:
        d_teacher = tl.fma(teacher.p, teacher_kl, teacher.linear) * -row.teacher_share
    if plan.DIVERGENCE == MIXED:
        shares += teacher.share * row.teacher_share
    if tensors.teacher_grad is not None:
        tiles.store(
            tensors.teacher_grad, views.teacher_grad, tile.window, d_teacher * row.soft, row.write
        )
    if tensors.slopes is not None:
        rate = row.norms.inv_temperature
        log_r = (tile.student - row.norms.student_max) * rate - tl.log(row.norms.student_sum)
        log_q = (tile.teacher - row.norms.teacher_max) * rate - tl.log(row.norms.teacher_sum)
        far = tl.where(d_student == 0, 0.0, d_student * log_r)
        far += tl.where(d_teacher == 0, 0.0, d_teacher * log_q)
        # Near the teacher the two slopes cancel, and this is their sum.
        both = (
            shares
            - student.p * (student_kl * row.student_share)
            - teacher.p * (teacher_kl * row.teacher_share)
        )
        near = tl.where(teacher.p == 0, 0.0, both * log_q + d_student * u)
        moment += lane_sum(tl.where(tl.abs(u) < _NEAR, near, far), views, plan.LANES)
    return moment


@triton.jit
def _number(held: tl.tensor, halves: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    if held is None:
        return tl.cast(halves[0], DTYPE) + tl.cast(halves[1], DTYPE)
    else:
        return tl.load(held).to(DTYPE)


@triton.jit
def _rows(
    rows: tl.tensor, upstream: tl.tensor, write: tl.tensor, plan: Plan, tensors: Tensors
) -> tl.tuple:
    """Write the rows' gradients. Return their weighted losses, and the slopes in the numbers."""
    DTYPE: tl.constexpr = upstream.dtype
    column = rows, rows, plan.size
    temperature = _number(tensors.inputs.temperature, tensors.temperature, DTYPE)
    temperature = tl.where(temperature > 0, temperature, maths.NAN)
    kd_weight = _number(tensors.inputs.kd_weight, tensors.kd_weight, DTYPE)
    ce_weight = _number(tensors.inputs.ce_weight, tensors.ce_weight, DTYPE)
    weight = (rows < plan.size[0])[:, None].to(DTYPE)
    if tensors.inputs.weight is not None:
        weight = tiles.load(tensors.inputs.weight, plan.weight, column).to(DTYPE)
    soft = weight * temperature * one_pass.mean_scale(plan.scale, tensors.total_weight)
    hard, label, labelled = soft, soft, soft  # unused without labels
    if tensors.inputs.labels is not None:
        label = tiles.load(tensors.inputs.labels, plan.labels, column).to(tl.int64)
        labelled = (weight != 0) & (label != plan.ignore_index)
        hard = weight * one_pass.mean_scale(tl.full((), 1, DTYPE), tensors.labelled_weight)
        hard = tl.where((label >= 0) & (label < plan.size[1]), hard, maths.NAN)
        label = label.to(tl.int32)
    if plan.DIVERGENCE == MIXED:
        high, low = tl.cast(tensors.beta[0], DTYPE), tl.cast(tensors.beta[1], DTYPE)
        shares = high + low, 1 - high - low
    else:
        shares = tl.full((), 1 - plan.DIVERGENCE, DTYPE), tl.full((), plan.DIVERGENCE, DTYPE)

    held = weight
    if plan.FITS:
        window = rows, tiles.span(0, plan.COLS, plan.INDEX), plan.size
        held = load(window, 0, weight, plan.views, tensors.inputs)
    at, zero = (rows, weight, held), tl.zeros((plan.ROWS, plan.LANES), DTYPE)
    norms = softmaxes(at, 1 / temperature, plan, tensors)
    factors = soft * kd_weight * upstream, hard * ce_weight * upstream
    row = Row(norms, shares[0], shares[1], factors[0], factors[1], label, labelled, write)
    sums = along_rows(_measure, (zero, zero, zero), row, at, plan, tensors)
    student_kl, teacher_kl, moment = row_sum(sums[0]), row_sum(sums[1]), zero
    LATE_STUDENT: tl.constexpr = plan.DIVERGENCE != FORWARD and tensors.student_grad is not None
    if LATE_STUDENT or (tensors.teacher_grad is not None or tensors.slopes is not None):
        moment = along_rows(_finish, zero, (row, student_kl, teacher_kl), at, plan, tensors)

    divergence = student_kl * row.student_share + teacher_kl * row.teacher_share
    entropy = 0.0 * soft
    if tensors.inputs.labels is not None:
        entropy = (norms.student_max - row_sum(sums[2])) + tl.log(norms.plain_sum)
        entropy = tl.where(labelled, entropy * hard, 0.0)
    soft_loss = divergence * soft * temperature
    loss = soft_loss * kd_weight + entropy * ce_weight
    if tensors.unreduced is not None:
        tiles.store(tensors.unreduced, plan.unreduced, column, loss)
    return loss, (2 * divergence - row_sum(moment)) * soft * kd_weight, soft_loss, entropy


@triton.jit
def divergence(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    upstream, compute, write = one_pass.begin(program, plan.guess, work)
    if compute:
        zero = tl.zeros((plan.ROWS, 1), upstream.dtype)
        sums = zero, zero, zero, zero
        for block in range(program, tl.cdiv(plan.size[0], plan.ROWS), plan.programs):
            new = _rows(tiles.span(block, plan.ROWS, plan.INDEX), upstream, write, plan, tensors)
            sums = sums[0] + new[0], sums[1] + new[1], sums[2] + new[2], sums[3] + new[3]
        tl.store(work.scratch + plan.losses + program, tl.sum(sums[0]))
        if tensors.slopes is not None:
            for k in tl.static_range(3):
                tl.store(tensors.slopes + k * plan.programs + program, tl.sum(sums[k + 1]))
