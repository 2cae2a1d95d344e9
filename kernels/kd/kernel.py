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
    ROWS: int
    COLS: int
    LANES: int  # running sums of a row. With one for each thread, its loop needs no barrier
    STAGES: int
    PEELED: bool  # those ends are read apart, so that the rest takes wide loads
    FITS: bool  # a row fits one tile, and stays in registers between the passes
    REFINE: bool  # float32 inputs can be close enough for the normalisers to cancel
    INDEX: tl.dtype


class Sums(NamedTuple):
    """Each lane's largest logits, and its sums of exponentials below those."""

    student_max: tl.tensor
    teacher_max: tl.tensor
    student: tl.tensor
    teacher: tl.tensor
    plain: tl.tensor  # the student's at temperature 1
    drift: tl.tensor  # student - teacher, in a form that keeps its digits while it is small


class Softmaxes(NamedTuple):
    """Columns of one value a row."""

    student_max: tl.tensor
    teacher_max: tl.tensor
    student_sum: tl.tensor
    teacher_sum: tl.tensor
    plain_sum: tl.tensor
    log_ratio: tl.tensor  # of the two sums
    inv_temperature: tl.tensor


class Tile(NamedTuple):
    student: tl.tensor
    teacher: tl.tensor
    window: tl.tuple
    classes: tl.tensor


@triton.jit
def _remainder(u: tl.tensor) -> tl.tensor:
    """exp(u) - 1 - u, for small u."""
    return u * u * maths.polynomial(u, _SERIES, 14 if u.dtype == tl.float64 else 6)


@triton.jit
def _expm1(u: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(u) < _NEAR, u + _remainder(u), maths.exp(u) - 1)


@triton.jit
def _load(window: tl.tuple, origin: tl.tensor, weight: tl.tensor, views: Views, x: Inputs) -> Tile:
    """A row of weight 0 comes back as -inf, unread unless that would narrow the loads."""
    live = weight != 0
    wanted = live if views.student.ROW_VECTOR <= 1 else None
    student = tiles.load(x.student, views.student, window, wanted, -maths.INF).to(weight.dtype)
    teacher = tiles.load(x.teacher, views.teacher, window, wanted, -maths.INF).to(weight.dtype)
    if views.student.ROW_VECTOR > 1 and x.weight is not None:
        student, teacher = tl.where(live, student, -maths.INF), tl.where(live, teacher, -maths.INF)
    classes = tl.where(window[1] < window[2][1], (window[1] - origin).to(tl.int32), -1)
    return Tile(student, teacher, window, classes[None, :])


@triton.jit
def _along_rows(
    STEP: tl.constexpr, state: tl.tuple, given: tl.tuple, at: tl.tuple, plan: Plan, tensors: Tensors
) -> tl.tuple:
    """Pass `state` through `STEP` for each tile of the rows."""
    rows, weight, held = at
    if plan.FITS:
        state = STEP(state, given, held, plan.views, plan, tensors)
    else:
        origin, first, stop = 0, 0, plan.size[1]
        if plan.PEELED:  # the views are flat, so the columns count from the first row
            WIDTH: tl.constexpr = plan.views.student.COL_VECTOR
            origin = tl.sum(rows).to(tl.int64) * plan.size[1]
            end, lane = origin + plan.size[1], tl.arange(0, plan.LANES)
            first, stop = tl.cdiv(origin, WIDTH) * WIDTH, end // WIDTH * WIDTH
            ends = tl.where(origin + lane < first, origin + lane, stop + lane - (first - origin))
            tile = _load((rows, ends, (1, end)), origin, weight, plan.edges, tensors.inputs)
            state = STEP(state, given, tile, plan.edges, plan, tensors)
        blocks = tl.cdiv(stop - first, plan.COLS).to(tl.int32)
        for block in tl.range(blocks, num_stages=plan.STAGES):
            # The end of the row is the most likely to be in the cache still after the first pass.
            cols = tiles.span(block if STEP == _add else blocks - 1 - block, plan.COLS, plan.INDEX)
            window = rows, first + cols, (plan.size[0], stop)
            wide = _load(window, origin, weight, plan.views, tensors.inputs)
            state = STEP(state, given, wide, plan.views, plan, tensors)
    return state


@triton.jit
def _by_lane(tile: tl.tensor, views: Views, LANES: tl.constexpr) -> tl.tensor:
    """As [row, load, lane, neighbour], which is how the threads already hold it."""
    EACH: tl.constexpr = tile.shape[1] // LANES
    WIDTH: tl.constexpr = min(max(views.student.COL_VECTOR, 1), EACH)
    return tl.reshape(tile, (tile.shape[0], EACH // WIDTH, LANES, WIDTH))


@triton.jit
def _lane_sum(tile: tl.tensor, views: Views, LANES: tl.constexpr) -> tl.tensor:
    if LANES == 1:
        return _row_sum(tile)
    else:
        return tl.sum(tl.sum(_by_lane(tile, views, LANES), 3), 1)


@triton.jit
def _raise_max(old: tl.tensor, tile: tl.tensor, views: Views) -> tuple[tl.tensor, tl.tensor]:
    """Return each lane's running maximum, and the same for each logit, with 0 for -inf."""
    if old.shape[1] == 1:
        new = tl.maximum(old, tl.max(tile, 1, keep_dims=True))
        return new, _finite(new)
    else:
        lanes = _by_lane(tile, views, old.shape[1])
        new = tl.maximum(old, tl.max(tl.max(lanes, 3), 1))
        return new, _finite(new)[:, None, :, None].broadcast_to(lanes.shape).reshape(tile.shape)


@triton.jit
def _row_sum(lanes: tl.tensor) -> tl.tensor:
    return tl.sum(lanes, 1, keep_dims=True)


@triton.jit
def _finite(largest: tl.tensor) -> tl.tensor:
    return tl.where(largest == -maths.INF, 0.0, largest)


@triton.jit
def _below(sums: Sums, s_max: tl.tensor, t_max: tl.tensor, rate: tl.tensor) -> Sums:
    """The same sums, taken below larger maxima."""
    s_top, t_top = _finite(s_max), _finite(t_max)
    s_fall, t_rescale = sums.student_max - s_top, maths.exp(sums.teacher_max - t_top, rate)
    moved = _expm1((_finite(sums.student_max) - _finite(sums.teacher_max) - (s_top - t_top)) * rate)
    drift = (sums.drift + (sums.drift + sums.teacher) * moved) * t_rescale
    student, plain = sums.student * maths.exp(s_fall, rate), sums.plain * maths.exp(s_fall)
    drift = tl.where(sums.teacher == 0, 0.0, drift)
    return Sums(s_max, t_max, student, sums.teacher * t_rescale, plain, drift)


@triton.jit
def _add(
    sums: Sums, rate: tl.tensor, tile: Tile, views: Views, plan: Plan, tensors: Tensors
) -> Sums:
    s_max, s_top = _raise_max(sums.student_max, tile.student, views)
    t_max, t_top = _raise_max(sums.teacher_max, tile.teacher, views)
    sums, q = _below(sums, s_max, t_max, rate), maths.exp(tile.teacher - t_top, rate)
    growth = q * _expm1((tile.student - tile.teacher - (s_top - t_top)) * rate)
    # The compiler drops the sums that nothing goes on to use.
    return Sums(
        s_max,
        t_max,
        sums.student + _lane_sum(maths.exp(tile.student - s_top, rate), views, plan.LANES),
        sums.teacher + _lane_sum(q, views, plan.LANES),
        sums.plain + _lane_sum(maths.exp(tile.student - s_top), views, plan.LANES),
        sums.drift + _lane_sum(tl.where(q == 0, 0.0, growth), views, plan.LANES),
    )


@triton.jit
def _softmaxes(at: tl.tuple, rate: tl.tensor, plan: Plan, tensors: Tensors) -> Softmaxes:
    zero = tl.zeros((plan.ROWS, plan.LANES), rate.dtype)
    sums = Sums(zero - maths.INF, zero - maths.INF, zero, zero, zero, zero)
    sums = _along_rows(_add, sums, rate, at, plan, tensors)
    s_max = tl.max(sums.student_max, 1, keep_dims=True)
    t_max = tl.max(sums.teacher_max, 1, keep_dims=True)
    if plan.LANES > 1:
        sums = _below(sums, s_max + zero, t_max + zero, rate)
    s_sum, t_sum = _row_sum(sums.student), _row_sum(sums.teacher)
    empty = (s_sum == 0) & (t_sum == 0)
    s_sum, t_sum = tl.where(empty, 1.0, s_sum), tl.where(empty, 1.0, t_sum)
    # Compiled, x / x need not be 1.
    log_ratio = tl.where(s_sum == t_sum, 0.0, tl.log(s_sum / t_sum))
    if plan.REFINE:
        refined = maths.log1p(_row_sum(sums.drift) / t_sum)
        agree = (tl.abs(log_ratio) < 0.25) & (tl.abs(refined - log_ratio) < 2e-6)
        log_ratio = tl.where(agree, refined, log_ratio)
    plain = _row_sum(sums.plain)
    return Softmaxes(_finite(s_max), _finite(t_max), s_sum, t_sum, plain, log_ratio, rate)


@triton.jit
def _compare(tile: Tile, norms: Softmaxes) -> tl.tuple:
    """Return each class's share of the divergence, r - q, q and q u."""
    rate = norms.inv_temperature
    r = maths.exp(tile.student - norms.student_max, rate) * (1 / norms.student_sum)
    q = maths.exp(tile.teacher - norms.teacher_max, rate) * (1 / norms.teacher_sum)
    gap = tile.student - tile.teacher - (norms.student_max - norms.teacher_max)
    u = tl.fma(gap, rate, -norms.log_ratio)
    near = tl.abs(u) < _NEAR
    linear = tl.where(q == 0, 0.0, q * u)
    curved = q * _remainder(u)
    prob_diff = tl.where(near, linear + curved, r - q)
    return tl.where(near, curved, prob_diff - linear), prob_diff, q, linear


@triton.jit
def _student_step(
    state: tl.tuple, given: tl.tuple, tile: Tile, views: Views, plan: Plan, tensors: Tensors
) -> tl.tuple:
    """Write the student's gradient. Add to the divergence, and to the label's logit."""
    divergence, picked = state
    norms, soft, hard, label, labelled, write = given
    share, prob_diff, _, _ = _compare(tile, norms)
    grad = prob_diff * soft
    if tensors.inputs.labels is not None:
        chosen = tile.classes == label
        picked += _lane_sum(tl.where(chosen, tile.student, 0.0), views, plan.LANES)
        plain = maths.exp(tile.student - norms.student_max) * (1 / norms.plain_sum)
        grad += tl.where(labelled, tl.where(chosen, plain - 1, plain) * hard, 0.0)
    if tensors.student_grad is not None:
        tiles.store(tensors.student_grad, views.student_grad, tile.window, grad, write)
    return divergence + _lane_sum(share, views, plan.LANES), picked


@triton.jit
def _teacher_step(
    divergence: tl.tensor, given: tl.tuple, tile: Tile, views: Views, plan: Plan, tensors: Tensors
) -> tl.tensor:
    norms, soft, write = given
    _, _, q, linear = _compare(tile, norms)
    grad = tl.fma(q, divergence, linear) * -soft
    tiles.store(tensors.teacher_grad, views.teacher_grad, tile.window, grad, write)
    return divergence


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
    hard, label, labelled = soft, soft, soft  # unused without labels
    if tensors.inputs.labels is not None:
        label = tiles.load(tensors.inputs.labels, plan.labels, column).to(tl.int64)
        labelled = (weight != 0) & (label != plan.ignore_index)
        hard = weight * _number(tensors.inputs.ce_weight, tensors.ce_weight, DTYPE)
        hard *= one_pass.mean_scale(tl.full((), 1, DTYPE), tensors.labelled_weight)
        hard = tl.where((label >= 0) & (label < plan.size[1]), hard, maths.NAN)
        label = label.to(tl.int32)

    held = weight
    if plan.FITS:
        window = rows, tiles.span(0, plan.COLS, plan.INDEX), plan.size
        held = _load(window, 0, weight, plan.views, tensors.inputs)
    at, zero = (rows, weight, held), tl.zeros((plan.ROWS, plan.LANES), DTYPE)
    norms = _softmaxes(at, 1 / temperature, plan, tensors)
    given = norms, soft * upstream, hard * upstream, label, labelled, write
    divergence, picked = _along_rows(_student_step, (zero, zero), given, at, plan, tensors)
    divergence = _row_sum(divergence)
    if tensors.teacher_grad is not None:
        _along_rows(_teacher_step, divergence, (norms, soft * upstream, write), at, plan, tensors)

    loss = divergence * soft * temperature
    if tensors.inputs.labels is not None:
        entropy = (norms.student_max - _row_sum(picked)) + tl.log(norms.plain_sum)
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
