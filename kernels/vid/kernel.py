"""The Gaussian NLL kernel.

A layer is a matrix whose columns are chosen so that a shared variance depends on the column
alone. A program takes a block of columns down a band of rows, so it computes such a variance
once, and its loads stay wide whatever the number of positions.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kdkernels.kernels.runtime import maths, one_pass, tiles
from kdkernels.kernels.runtime.launch import Work
from kdkernels.kernels.runtime.layout import Axis, View


class Tensors(NamedTuple):
    mean: tl.tensor
    var: tl.tensor
    target: tl.tensor
    weight: tl.tensor
    total_weight: tl.tensor
    mean_grad: tl.tensor
    var_grad: tl.tensor
    target_grad: tl.tensor
    unreduced: tl.tensor


class Channels(NamedTuple):
    """The partial sums of a shared variance's gradient, in the scratch: [band, channel, piece]."""

    start: int
    channels: int
    columns: int  # of a channel
    piece: int  # columns are summed between the multiples of this: 1, or a tile's width
    pieces: int  # the most that a channel has
    grad: Axis
    BLOCK: int  # channels that a program finishes together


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
    band: int  # tiles that a program takes down a block of columns
    programs: int
    losses: int  # in the scratch: [program]
    scale: float
    floor: float
    constant: float
    guess: one_pass.Guess | None
    ROWS: int
    COLS: int
    STAGES: int
    RAW: bool
    INDEX: tl.dtype


@triton.jit
def _variance(
    rows: tl.tensor, cols: tl.tensor, plan: Plan, tensors: Tensors, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return log v plus the constant term, 1 / v, and v's slope in the stored value."""
    stored = tiles.load(tensors.var, plan.var, rows, cols, plan.size).to(DTYPE)
    if plan.RAW:
        var, slope = maths.softplus(stored)
        var += plan.floor
        log_var = maths.log(var)
    else:
        # The clamp is straight-through, as in torch.
        var, slope = tl.where(stored >= 0, tl.maximum(stored, plan.floor), maths.NAN), 1.0
        log_var = maths.log(var) + plan.constant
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
    tensors: Tensors,
) -> tuple[tl.tensor, tl.tensor]:
    """Write a tile's gradients; return twice its losses and twice their slopes in `var`."""
    log_var, precision, slope = variance
    size = plan.size
    mean = tiles.load(tensors.mean, plan.mean, rows, cols, size).to(factor.dtype)
    target = tiles.load(tensors.target, plan.target, rows, cols, size).to(factor.dtype)
    d_mean = (mean - target) * precision
    loss = tl.fma(mean - target, d_mean, log_var)
    d_var = tl.fma(-d_mean, d_mean, precision) * slope
    if plan.weight is not None:
        weight = tiles.load(tensors.weight, plan.weight, rows, cols, size).to(factor.dtype)
        loss, d_var = _weighted(loss, weight), _weighted(d_var, weight)
        d_mean = _weighted(d_mean, weight)
    if plan.unreduced is not None:
        tiles.store(tensors.unreduced, plan.unreduced, rows, cols, size, 0.5 * loss)
    if plan.mean_grad is not None:
        tiles.store(tensors.mean_grad, plan.mean_grad, rows, cols, size, d_mean * factor, write)
    if plan.target_grad is not None:
        d_target = d_mean * -factor
        tiles.store(tensors.target_grad, plan.target_grad, rows, cols, size, d_target, write)
    if plan.var_grad is not None:
        var_grad = d_var * (0.5 * factor)
        tiles.store(tensors.var_grad, plan.var_grad, rows, cols, size, var_grad, write)
    return loss, d_var


@triton.jit
def _band(
    item: tl.tensor,
    losses: tl.tensor,
    factor: tl.tensor,
    write: tl.tensor,
    plan: Plan,
    tensors: Tensors,
    work: Work,
) -> tl.tensor:
    """Process one block of columns down one band of rows; add twice its losses."""
    blocks = tl.cdiv(plan.size[1], plan.COLS)
    band, block = item // blocks, item % blocks
    cols = tiles.span(block, plan.COLS, plan.INDEX)
    d_var_sums = tl.zeros((plan.ROWS, plan.COLS), factor.dtype)
    if plan.var.rows is None:
        variance = _variance(cols, cols, plan, tensors, factor.dtype)
    stop = tl.minimum((band + 1) * plan.band, tl.cdiv(plan.size[0], plan.ROWS))
    for step in tl.range(band * plan.band, stop, num_stages=plan.STAGES):
        rows = tiles.span(step, plan.ROWS, plan.INDEX)
        if plan.var.rows is not None:
            variance = _variance(rows, cols, plan, tensors, factor.dtype)
        loss, d_var = _tile(rows, cols, variance, factor, write, plan, tensors)
        present = tiles.inside(plan.mean, rows, cols, plan.size)
        losses += tiles.fold(tl.where(present, loss, 0.0), plan.mean)
        d_var_sums += tl.where(present, d_var, 0.0)
    if plan.shared is not None and work.phase != one_pass.BACKWARD:
        _store_pieces(band, block, cols, tl.sum(d_var_sums, 0), plan.shared, work)
    return losses


@triton.jit
def _store_pieces(
    band: tl.tensor,
    block: tl.tensor,
    cols: tl.tensor,
    sums: tl.tensor,
    shared: Channels,
    work: Work,
) -> None:
    own = work.scratch + shared.start + band.to(tl.int64) * shared.channels * shared.pieces
    if shared.piece == 1:
        tl.store(own + cols, sums, mask=cols < shared.channels * shared.columns)
    else:
        stop = tl.minimum(tl.cdiv((block + 1) * shared.piece, shared.columns), shared.channels)
        for channel in range(block * shared.piece // shared.columns, stop):
            first = channel * shared.columns
            piece = tl.sum(tl.where((cols >= first) & (cols < first + shared.columns), sums, 0.0))
            tl.store(own + channel * shared.pieces + (block - first // shared.piece), piece)


@triton.jit
def _add_pieces(
    program: tl.tensor, factor: tl.tensor, plan: Plan, shared: Channels, grad: tl.tensor, work: Work
) -> None:
    """Finish a shared variance's gradient from the sums that forward left."""
    TERMS: tl.constexpr = 1024 // shared.BLOCK
    terms = shared.pieces * tl.cdiv(plan.size[0], plan.ROWS * plan.band)
    for block in range(program, tl.cdiv(shared.channels, shared.BLOCK), plan.programs):
        channel = tiles.span(block, shared.BLOCK, plan.INDEX)
        first, present = channel * shared.columns, channel < shared.channels
        pieces = (first + shared.columns - 1) // shared.piece - first // shared.piece + 1
        sums = tl.zeros((shared.BLOCK, TERMS), factor.dtype)
        for step in range(tl.cdiv(terms, TERMS)):
            term = tiles.span(step, TERMS, plan.INDEX)[None, :]
            band, piece = (term // shared.pieces).to(tl.int64), term % shared.pieces
            index = (band * shared.channels + channel[:, None]) * shared.pieces + piece
            written = present[:, None] & (term < terms) & (piece < pieces[:, None])
            sums += tl.load(work.scratch + shared.start + index, mask=written, other=0.0)
        places = tiles.offsets(channel, shared.grad, 0, 1, plan.INDEX)
        tl.store(grad + places, tl.sum(sums, 1) * (0.5 * factor), mask=present)


@triton.jit
def nll(program: tl.tensor, plan: Plan, tensors: Tensors, work: Work) -> None:
    upstream, compute, write = one_pass.begin(program, plan.guess, work)
    scale = one_pass.mean_scale(plan.scale, tensors.total_weight)
    if compute:
        items = tl.cdiv(plan.size[0], plan.ROWS * plan.band) * tl.cdiv(plan.size[1], plan.COLS)
        losses = tiles.fold(tl.zeros((plan.ROWS, plan.COLS), scale.dtype), plan.mean)
        for item in range(program, items, plan.programs):
            index = tl.cast(item, plan.INDEX)
            losses = _band(index, losses, upstream * scale, write, plan, tensors, work)
        tl.store(work.scratch + plan.losses + program, tl.sum(losses) * (0.5 * scale))
    if plan.shared is not None and work.phase == one_pass.BACKWARD:
        _add_pieces(program, upstream * scale, plan, plan.shared, tensors.var_grad, work)
