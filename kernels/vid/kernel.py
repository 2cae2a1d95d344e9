"""The Gaussian NLL kernel.

A layer is a matrix whose columns are chosen so that a shared variance depends on the column
alone. A program takes a block of columns down a band of rows, so it computes such a variance
once, and its loads stay wide whatever the number of positions.
"""

from typing import Generic, NamedTuple

import triton
import triton.language as tl

from kdkernels.core.job import T

from ..runtime import maths, one_pass, tiles
from ..runtime.layout import Axis, View
from ..runtime.packing import Work


class Arrays(NamedTuple, Generic[T]):
    """What a layer reads and writes, as layouts, as views or as pointers."""

    mean: T
    var: T
    target: T
    weight: T | None
    mean_grad: T | None
    var_grad: T | None
    target_grad: T | None
    unreduced: T | None
    total_weight: T | None = None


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
    views: Arrays[View]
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
def _variance(window: tl.tuple, plan: Plan, tensors: Arrays, DTYPE: tl.constexpr) -> tl.tuple:
    """Return log v plus the constant term, 1 / v, and v's slope in the stored value."""
    stored = tiles.load(tensors.var, plan.views.var, window).to(DTYPE)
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
    window: tl.tuple, variance: tl.tuple, gradient: tl.tuple, views: Arrays, tensors: Arrays
) -> tuple[tl.tensor, tl.tensor]:
    """Write a tile's gradients; return twice its losses and twice their slopes in `var`."""
    log_var, precision, slope = variance
    factor, write = gradient
    mean = tiles.load(tensors.mean, views.mean, window).to(factor.dtype)
    target = tiles.load(tensors.target, views.target, window).to(factor.dtype)
    d_mean = (mean - target) * precision
    loss = tl.fma(mean - target, d_mean, log_var)
    d_var = tl.fma(-d_mean, d_mean, precision) * slope
    if tensors.weight is not None:
        weight = tiles.load(tensors.weight, views.weight, window).to(factor.dtype)
        loss, d_var = _weighted(loss, weight), _weighted(d_var, weight)
        d_mean = _weighted(d_mean, weight)
    if views.unreduced is not None:
        tiles.store(tensors.unreduced, views.unreduced, window, 0.5 * loss)
    if views.mean_grad is not None:
        tiles.store(tensors.mean_grad, views.mean_grad, window, d_mean * factor, write)
    if views.target_grad is not None:
        tiles.store(tensors.target_grad, views.target_grad, window, d_mean * -factor, write)
    if views.var_grad is not None:
        tiles.store(tensors.var_grad, views.var_grad, window, d_var * (0.5 * factor), write)
    return loss, d_var


@triton.jit
def _band(
    item: tl.tensor, losses: tl.tensor, gradient: tl.tuple, plan: Plan, tensors: Arrays, work: Work
) -> tl.tensor:
    """Process one block of columns down one band of rows; add twice its losses."""
    blocks = tl.cdiv(plan.size[1], plan.COLS)
    band, block = item // blocks, item % blocks
    cols = tiles.span(block, plan.COLS, plan.INDEX)
    d_var_sums = tl.zeros((plan.ROWS, plan.COLS), losses.dtype)
    if plan.views.var.rows is None:
        variance = _variance((cols, cols, plan.size), plan, tensors, losses.dtype)
    stop = tl.minimum((band + 1) * plan.band, tl.cdiv(plan.size[0], plan.ROWS))
    for step in tl.range(band * plan.band, stop, num_stages=plan.STAGES):
        window = tiles.span(step, plan.ROWS, plan.INDEX), cols, plan.size
        if plan.views.var.rows is not None:
            variance = _variance(window, plan, tensors, losses.dtype)
        loss, d_var = _tile(window, variance, gradient, plan.views, tensors)
        present = tiles.inside(plan.views.mean, window)
        losses += tiles.fold(tl.where(present, loss, 0.0), plan.views.mean)
        d_var_sums = tl.where(present, d_var_sums + d_var, d_var_sums)  # spares registers
    if plan.shared is not None and work.phase != one_pass.BACKWARD:
        _store_pieces(band, block, tl.sum(d_var_sums, 0), plan.shared, work)
    return losses


@triton.jit
def _store_pieces(
    band: tl.tensor, block: tl.tensor, sums: tl.tensor, shared: Channels, work: Work
) -> None:
    cols = tiles.span(block, sums.shape[0], block.dtype)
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
def nll(program: tl.tensor, plan: Plan, tensors: Arrays, work: Work) -> None:
    upstream, compute, write = one_pass.begin(program, plan.guess, work)
    scale = one_pass.mean_scale(plan.scale, tensors.total_weight)
    if compute:
        items = tl.cdiv(plan.size[0], plan.ROWS * plan.band) * tl.cdiv(plan.size[1], plan.COLS)
        losses = tiles.fold(tl.zeros((plan.ROWS, plan.COLS), scale.dtype), plan.views.mean)
        for item in range(program, items, plan.programs):
            gradient = upstream * scale, write
            losses = _band(tl.cast(item, plan.INDEX), losses, gradient, plan, tensors, work)
        tl.store(work.scratch + plan.losses + program, tl.sum(losses) * (0.5 * scale))
    if plan.shared is not None and work.phase == one_pass.BACKWARD:
        _add_pieces(program, upstream * scale, plan, plan.shared, tensors.var_grad, work)
