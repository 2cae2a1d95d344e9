"""Goes along rows of logits, tile by tile, and finds their softmaxes' normalisers."""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.losses.kd.inputs import Inputs
from kdkernels.losses.kd.portable import NEAR, SERIES

from ..runtime import maths, tiles
from .records import Plan, Tensors, Views

_NEAR, _SERIES = tl.constexpr(NEAR), tl.constexpr(SERIES)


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
def remainder(u: tl.tensor) -> tl.tensor:
    """exp(u) - 1 - u, for small u."""
    return u * u * maths.polynomial(u, _SERIES, 14 if u.dtype == tl.float64 else 6)


@triton.jit
def expm1(u: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(u) < _NEAR, u + remainder(u), maths.exp(u) - 1)


@triton.jit
def difference(tile: Tile, offset: tl.tensor, plan: Plan) -> tl.tensor:
    """student - teacher - offset. In float32, what the first subtraction rounds off is put back."""
    plain = tile.student - tile.teacher
    if plan.REFINE:
        part = plain - tile.student
        rounding = (tile.student - (plain - part)) - (tile.teacher + part)
        return plain - offset + tl.where(rounding == rounding, rounding, 0.0)
    else:
        return plain - offset


@triton.jit
def load(window: tl.tuple, origin: tl.tensor, weight: tl.tensor, views: Views, x: Inputs) -> Tile:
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
def along_rows(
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
            tile = load((rows, ends, (1, end)), origin, weight, plan.edges, tensors.inputs)
            state = STEP(state, given, tile, plan.edges, plan, tensors)
        blocks = tl.cdiv(stop - first, plan.COLS).to(tl.int32)
        for block in tl.range(blocks, num_stages=plan.STAGES):
            # The end of the row is the most likely to be in the cache still after the first pass.
            cols = tiles.span(block if STEP == _add else blocks - 1 - block, plan.COLS, plan.INDEX)
            window = rows, first + cols, (plan.size[0], stop)
            wide = load(window, origin, weight, plan.views, tensors.inputs)
            state = STEP(state, given, wide, plan.views, plan, tensors)
    return state


@triton.jit
def _by_lane(tile: tl.tensor, views: Views, LANES: tl.constexpr) -> tl.tensor:
    """As [row, load, lane, neighbour], which is how the threads already hold it."""
    EACH: tl.constexpr = tile.shape[1] // LANES
    WIDTH: tl.constexpr = min(max(views.student.COL_VECTOR, 1), EACH)
    return tl.reshape(tile, (tile.shape[0], EACH // WIDTH, LANES, WIDTH))


@triton.jit
def lane_sum(tile: tl.tensor, views: Views, LANES: tl.constexpr) -> tl.tensor:
    if LANES == 1:
        return row_sum(tile)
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
def row_sum(lanes: tl.tensor) -> tl.tensor:
    return tl.sum(lanes, 1, keep_dims=True)


@triton.jit
def _finite(largest: tl.tensor) -> tl.tensor:
    return tl.where(largest == -maths.INF, 0.0, largest)


@triton.jit
def _below(sums: Sums, s_max: tl.tensor, t_max: tl.tensor, rate: tl.tensor) -> Sums:
    """The same sums, taken below larger maxima."""
    s_top, t_top = _finite(s_max), _finite(t_max)
    s_fall, t_rescale = sums.student_max - s_top, maths.exp(sums.teacher_max - t_top, rate)
    moved = expm1((_finite(sums.student_max) - _finite(sums.teacher_max) - (s_top - t_top)) * rate)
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
    growth = q * expm1(difference(tile, s_top - t_top, plan) * rate)
    # The compiler drops the sums that nothing goes on to use.
    return Sums(
        s_max,
        t_max,
        sums.student + lane_sum(maths.exp(tile.student - s_top, rate), views, plan.LANES),
        sums.teacher + lane_sum(q, views, plan.LANES),
        sums.plain + lane_sum(maths.exp(tile.student - s_top), views, plan.LANES),
        sums.drift + lane_sum(tl.where(q == 0, 0.0, growth), views, plan.LANES),
    )


@triton.jit
def softmaxes(at: tl.tuple, rate: tl.tensor, plan: Plan, tensors: Tensors) -> Softmaxes:
    zero = tl.zeros((plan.ROWS, plan.LANES), rate.dtype)
    sums = Sums(zero - maths.INF, zero - maths.INF, zero, zero, zero, zero)
    sums = along_rows(_add, sums, rate, at, plan, tensors)
    s_max = tl.max(sums.student_max, 1, keep_dims=True)
    t_max = tl.max(sums.teacher_max, 1, keep_dims=True)
    if plan.LANES > 1:
        sums = _below(sums, s_max + zero, t_max + zero, rate)
    s_sum, t_sum = row_sum(sums.student), row_sum(sums.teacher)
    empty = (s_sum == 0) & (t_sum == 0)
    s_sum, t_sum = tl.where(empty, 1.0, s_sum), tl.where(empty, 1.0, t_sum)
    # Compiled, x / x need not be 1.
    log_ratio = tl.where(s_sum == t_sum, 0.0, tl.log(s_sum / t_sum))
    if plan.REFINE:
        refined = maths.log1p(row_sum(sums.drift) / t_sum)
        agree = (tl.abs(log_ratio) < 0.25) & (tl.abs(refined - log_ratio) < 2e-6)
        log_ratio = tl.where(agree, refined, log_ratio)
    plain = row_sum(sums.plain)
    return Softmaxes(_finite(s_max), _finite(t_max), s_sum, t_sum, plain, log_ratio, rate)
