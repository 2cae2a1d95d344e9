"""The Gaussian NLL kernel.

A layer is a matrix whose columns are chosen so that a shared variance depends on the column
alone. A program takes a block of columns down a range of rows, so it computes such a variance
once, and its loads stay wide whatever the number of positions.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from . import maths, one_pass, tiles
from .layout import Axis, Exact, View


class Tensors(NamedTuple):
    mean: torch.Tensor
    var: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None
    total_weight: torch.Tensor | None
    mean_grad: torch.Tensor | None
    var_grad: torch.Tensor | None
    target_grad: torch.Tensor | None
    unreduced: torch.Tensor | None


class Channels(NamedTuple):
    """Where a shared variance's gradient is summed: [band, channel, piece]."""

    start: int
    channels: int
    pieces: int
    grad: Axis
    GROUP: tl.constexpr  # neighbouring columns that make a piece
    BLOCK: tl.constexpr  # channels that a program adds up together


class Plan(NamedTuple):
    mean: View
    var: View
    target: View
    weight: View | None
    mean_grad: View | None
    var_grad: View | None
    target_grad: View | None
    unreduced: View | None
    shared: Channels | None
    size: tuple[int, int]
    band: int  # rows that a program takes at a time
    programs: int
    losses: int
    scale: Exact
    guess: one_pass.Guess | None
    ROWS: tl.constexpr
    COLS: tl.constexpr
    STAGES: tl.constexpr
    RAW: tl.constexpr
    INDEX: tl.constexpr


@triton.jit
def _variance(
    rows: tl.tensor, cols: tl.tensor, plan: Plan, t: Tensors, work: one_pass.Work
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return log v plus the constant term, 1 / v, and v's slope in the stored value."""
    DTYPE: tl.constexpr = work.sums.dtype.element_ty
    stored = tiles.load(t.var, plan.var, rows, cols, plan.size).to(DTYPE)
    floor = tiles.number(work.numbers[0], DTYPE)
    if plan.RAW:
        var, slope = maths.softplus(stored)
        var += floor
        log_var = maths.log(var)
    else:
        # The clamp is straight-through, as in torch.
        var, slope = tl.where(stored >= 0, tl.maximum(stored, floor), maths.NAN), 1.0
        log_var = maths.log(var) + tiles.number(work.numbers[1], DTYPE)
    return log_var, maths.reciprocal(var), slope


@triton.jit
def _weighted(value: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return tl.where(weight == 0, 0.0, value * weight)


@triton.jit
def _tile(
    rows: tl.tensor,
    cols: tl.tensor,
    variance: tl.tuple,
    factor: tl.tensor,
    write: tl.tensor,
    plan: Plan,
    t: Tensors,
) -> tuple[tl.tensor, tl.tensor]:
    """Write a tile's gradients; return twice its losses and their slopes in `var`."""
    log_var, precision, slope = variance
    mean = tiles.load(t.mean, plan.mean, rows, cols, plan.size).to(factor.dtype)
    target = tiles.load(t.target, plan.target, rows, cols, plan.size).to(factor.dtype)
    pull = (mean - target) * precision
    loss = tl.fma(mean - target, pull, log_var)
    by_var = tl.fma(-pull, pull, precision) * slope
    if t.weight is not None:
        weight = tiles.load(t.weight, plan.weight, rows, cols, plan.size).to(factor.dtype)
        loss, by_var = _weighted(loss, weight), _weighted(by_var, weight)
        pull = _weighted(pull, weight)
    if t.unreduced is not None:
        tiles.store(t.unreduced, plan.unreduced, rows, cols, plan.size, 0.5 * loss)
    if t.mean_grad is not None:
        tiles.store(t.mean_grad, plan.mean_grad, rows, cols, plan.size, pull * factor, write)
    if t.target_grad is not None:
        tiles.store(t.target_grad, plan.target_grad, rows, cols, plan.size, pull * -factor, write)
    if plan.var_grad is not None:
        var_grad = by_var * (0.5 * factor)
        tiles.store(t.var_grad, plan.var_grad, rows, cols, plan.size, var_grad, write)
    return loss, by_var


@triton.jit
def _band(
    item: tl.tensor,
    losses: tl.tensor,
    factor: tl.tensor,
    write: tl.tensor,
    plan: Plan,
    t: Tensors,
    work: one_pass.Work,
) -> tl.tensor:
    """Process one block of columns down one band of rows; add twice its losses."""
    blocks = tl.cdiv(plan.size[1], plan.COLS)
    band, block = item // blocks, item % blocks
    cols = block * plan.COLS + tl.arange(0, plan.COLS)
    by_var_sums = tl.zeros((plan.ROWS, plan.COLS), factor.dtype)
    if plan.var.rows is None:
        variance = _variance(cols, cols, plan, t, work)
    steps = tiles.count(plan.band)
    stop = tl.minimum((band + 1) * steps, tl.cdiv(plan.size[0], plan.ROWS))
    for step in tl.range(band * steps, stop, num_stages=plan.STAGES):
        rows = tl.cast(step, plan.INDEX) * plan.ROWS + tl.arange(0, plan.ROWS)
        if plan.var.rows is not None:
            variance = _variance(rows, cols, plan, t, work)
        loss, by_var = _tile(rows, cols, variance, factor, write, plan, t)
        present = tiles.inside(plan.mean, rows, cols, plan.size)
        losses += tiles.fold(tl.where(present, loss, 0.0), plan.mean)
        by_var_sums += tl.where(present, by_var, 0.0)
    if plan.shared is not None:
        _store_pieces(band, block, by_var_sums, plan.shared, work)
    return losses


@triton.jit
def _store_pieces(
    band: tl.tensor, block: tl.tensor, sums: tl.tensor, shared: Channels, work: one_pass.Work
) -> None:
    PIECES: tl.constexpr = sums.shape[1] // shared.GROUP
    pieces = tl.sum(tl.reshape(tl.sum(sums, 0), (PIECES, shared.GROUP)), 1)
    index = block * PIECES + tl.arange(0, PIECES)
    length = shared.channels * tiles.count(shared.pieces)
    wanted = (index < length) & ~one_pass.is_backward(work)
    tl.store(work.sums + shared.start + band * length + index, pieces, mask=wanted)


@triton.jit
def _add_pieces(
    program: tl.tensor, factor: tl.tensor, plan: Plan, t: Tensors, work: one_pass.Work
) -> None:
    """Finish a shared variance's gradient from the sums that forward left."""
    BLOCK: tl.constexpr = plan.shared.BLOCK
    TERMS: tl.constexpr = 1024 // BLOCK
    channels, pieces = plan.shared.channels, tiles.count(plan.shared.pieces)
    terms = pieces * tl.cdiv(plan.size[0], plan.ROWS * tiles.count(plan.band))
    for first in range(program * BLOCK, channels, tiles.count(plan.programs) * BLOCK):
        channel = first + tl.arange(0, BLOCK).to(plan.INDEX)
        sums = tl.zeros((BLOCK, TERMS), factor.dtype)
        for start in range(0, terms, TERMS):
            term = (start + tl.arange(0, TERMS).to(plan.INDEX))[None, :]
            index = (term // pieces * channels + channel[:, None]) * pieces + term % pieces
            inside = (channel < channels)[:, None] & (term < terms)
            sums += tl.load(work.sums + plan.shared.start + index, mask=inside, other=0.0)
        pointers = t.var_grad + tiles.offsets(channel, plan.shared.grad, 1, 1)
        tl.store(pointers, tl.sum(sums, 1) * (0.5 * factor), mask=channel < channels)


@triton.jit
def nll(program: tl.tensor, plan: Plan, t: Tensors, work: one_pass.Work) -> None:
    upstream, compute, write = one_pass.begin(program, plan.guess, work)
    scale = one_pass.mean_scale(plan.scale, t.total_weight, upstream.dtype)
    if compute:
        bands = tl.cdiv(plan.size[0], plan.ROWS * tiles.count(plan.band))
        items = bands * tl.cdiv(plan.size[1], plan.COLS)
        losses = tiles.fold(tl.zeros((plan.ROWS, plan.COLS), scale.dtype), plan.mean)
        for item in range(program, items, tiles.count(plan.programs)):
            losses = _band(
                tl.cast(item, plan.INDEX), losses, upstream * scale, write, plan, t, work
            )
        tl.store(work.sums + plan.losses + program, tl.sum(losses) * (0.5 * scale))
    if plan.shared is not None and one_pass.is_backward(work):
        _add_pieces(program, upstream * scale, plan, t, work)
