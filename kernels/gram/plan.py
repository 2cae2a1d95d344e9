"""Chooses the Gram engine's form, tiles and splits for one layer."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kdkernels.kernels.runtime.launch import Total
from kdkernels.kernels.runtime.layout import Dims, Layout, cdiv, element_type, index_type, view
from kdkernels.kernels.runtime.packing import Aligned
from kdkernels.kernels.runtime.planning import Buffers, LayerPlan, Request, Task
from kdkernels.kernels.runtime.symmetric import Outputs

from . import direct, exact, thin
from . import tiles as g

# The thin form makes four products where the direct one makes two, and its backward three to one.
# From this ratio of rows to columns it does less work.
_THIN_RATIO = 4
_MOST_SPLITS = 64  # one program adds them up, one after another


class Matrices(NamedTuple):
    """One model's features, seen as a matrix for each sample."""

    layout: Layout
    rows: Dims
    cols: Dims
    scale: float = 1.0  # a or b of a plain loss
    factors: g.Factors | None = None
    batched: bool = True  # if not, the whole tensor is one sample

    def operand(self, dtype: torch.dtype) -> g.Operand:
        layout, stride = self.layout, self.layout.strides[0] * self.batched
        size = layout.size(self.rows), layout.size(self.cols)
        matrix = view(layout, self.rows, self.cols, stride)
        return g.Operand(matrix, stride, size, self.factors, element_type(dtype))


class Engine:
    """The choices for one layer, and the pieces of plans that follow from them."""

    def __init__(
        self, student: Matrices, teacher: Matrices, request: Request[Any, Any], buffers: Buffers
    ) -> None:
        self.student, self.teacher, self.request, self.buffers = student, teacher, request, buffers
        self.samples = student.layout.shape[0] if student.batched else 1
        self.rows = student.layout.size(student.rows)
        self.cols = max(student.layout.size(student.cols), teacher.layout.size(teacher.cols))
        # A small layer gives up the thin form and large tiles, to share its neighbours' launch.
        widest = request.settings.gram_tile
        self.small = self.rows <= 2 * widest and self.rows * self.cols <= 8 * widest**2
        self.thin = student.batched and not self.small and self.rows >= _THIN_RATIO * self.cols
        self.side = Aligned.at_least(self.cols if self.thin else self.rows)

        inputs = dtypes = student.layout.dtype, teacher.layout.dtype
        if student.factors is not None or request.dtype == torch.float64:
            dtypes = request.dtype, request.dtype
        elif self.thin:
            dtypes = (torch.promote_types(*dtypes),) * 2
        self.dtype, self.itemsize = dtypes[0], max(dtypes[0].itemsize, dtypes[1].itemsize)
        self.half_inputs = max(inputs[0].itemsize, inputs[1].itemsize) == 2
        # TF32 is a loss of digits that half-precision inputs have not asked for.
        self.tf32 = request.tf32 and inputs == (torch.float32, torch.float32)
        self.index = index_type([0], student.layout, teacher.layout)
        self.index = tl.int64 if self.side**2 >= 2**30 else self.index
        self.tile = min(widest, 32 if self.itemsize == 8 else 64)
        self.pair = student.operand(dtypes[0]), teacher.operand(dtypes[1])
        self.product = student._replace(layout=student.layout.dense()).operand(self.dtype)
        # One width for both models: their alignments would multiply the variants.
        self.width = min([each.view.vector_width() for each in self.pair])

    def operands(self, width: int, longest_step: int = 64) -> g.Operands:
        # Wide elements and narrow loads take registers, which a shorter step gives back.
        step = 64 if self.itemsize == 2 else 16 if self.thin or self.itemsize == 8 else 32
        step = min(step, 32) if width == 1 and self.side > self.tile else step
        student, teacher = (each._replace(view=each.view.narrowed(width)) for each in self.pair)
        return g.Operands(
            student, teacher, min(step, longest_step, self.tile), self.tf32, self.index
        )

    def tile_for(self, length: int, width: int) -> int:
        """Only 16-bit operands with wide loads leave the registers for a large tile."""
        large = self.itemsize == 2 and width > 1 and length > self.tile and not self.small
        return self.request.settings.gram_tile if large else self.tile

    def squares(self, store: bool) -> g.Squares:
        """Tile the products. With `store` they go to the parts even if the sum is not split."""
        settings, length = self.request.settings, self.rows if self.thin else self.cols
        tile = self.tile if self.thin else self.tile_for(self.side, self.width)
        tiles, splits = _upper_tiles(self.side, tile), int(store)
        if self.samples * tiles < settings.multiprocessors and length > settings.split_above:
            wanted = cdiv(settings.multiprocessors, self.samples * tiles)
            splits = min(wanted, cdiv(length, settings.split_above // 8), _MOST_SPLITS)
        matrices = self.samples * splits * (4 if self.thin else 2)
        parts = self.buffers.parts.take(matrices * self.side**2)
        return g.Squares(self.side, tiles, parts, splits, tile, self.index)

    def saved(self, tiles: int, shares: int, loss_scale: float, normalised: bool) -> g.Saved:
        scratch, needed = self.buffers.scratch, self.student.layout.needs_grad
        dtype = torch.bfloat16 if self.dtype == torch.bfloat16 else self.request.dtype
        matrices = 1 if not self.thin else 3 if dtype == torch.bfloat16 else 2
        size = self.samples * matrices * self.side**2 * dtype.itemsize // scratch.dtype.itemsize
        return g.Saved(
            a=self.student.scale,
            b=self.teacher.scale,
            norms=scratch.take(6 * self.samples * tiles * normalised),
            tiles=tiles,
            multipliers=scratch.take(size * needed),
            losses=scratch.take(self.samples * shares),
            peaks=scratch.take(self.samples * shares),
            shares=shares,
            loss_scale=loss_scale,
            NORMALISED=normalised,
            MULTIPLIERS=element_type(dtype) if needed else None,
            FLOAT16=self.dtype == torch.float16,
        )

    def output(self, scale: float, width: int) -> g.Output:
        product = self.product._replace(view=self.product.view.narrowed(width))
        rows, cols = self.tile_for(self.rows, width), self.tile_for(self.cols, width)
        return g.Output(product, scale, rows, cols)

    def output_tiles(self, output: g.Output) -> int:
        rows, cols = output.product.size
        return cdiv(rows, output.ROWS) * cdiv(cols, output.COLS)

    def task(
        self, body: triton.JITFunction, each: int, plan: tuple[object, ...], phase: int = 0
    ) -> Task:
        """`each` programs for every sample."""
        settings = self.request.settings
        stages = settings.gram_stages if settings.shared_bytes > 128 * 1024 else 2
        # Two warp groups would each split the same float32 tile into its TF32 parts.
        # In float64, they would spill the exact form's sums.
        one_group = self.dtype == torch.float32 and not self.thin
        warps = 4 if one_group or (self.itemsize == 8 and body is exact.gradient) else 8
        return Task(body, self.samples * each, plan, warps, stages, phase)


def plan_loss(engine: Engine, scale: float = 1.0, normalised: bool = False) -> LayerPlan[Outputs]:
    """Plan `scale` times the sum of ‖E‖², or the mean of the normalised ‖E‖."""
    grad_scale = 2 / engine.samples if normalised else 4 * scale
    plan_form = _plan_thin if engine.thin else _plan_direct
    forward, backward, saved = plan_form(engine, scale, grad_scale, normalised)
    total = Total(saved.losses, engine.samples, saved.shares, ROOTS=normalised)
    grad = engine.student.layout.gradient()
    return LayerPlan(forward, total, Outputs(grad), backward if grad else ())


_Tasks = tuple[list[Task | None], list[Task], g.Saved]


def _phases(normalised: bool) -> list[int]:
    return [g.MEASURE.value, g.COMPARE.value] if normalised else [g.COMPARE.value]


def _plan_direct(engine: Engine, scale: float, grad_scale: float, normalised: bool) -> _Tasks:
    # For long rows, storing the Grams between the phases moves less than forming them again.
    squares = adding = engine.squares(store=normalised and engine.cols >= 4 * engine.rows)
    if squares.splits:
        # Adding the parts takes no tensor cores, and is quicker in more and smaller programs.
        adding = squares._replace(TILE=engine.tile, tiles=_upper_tiles(engine.side, engine.tile))
    saved = engine.saved(adding.tiles, adding.tiles, scale, normalised)
    operands, output = engine.operands(engine.width), engine.output(grad_scale, engine.width)
    multiply, add = direct.Multiply(operands, squares, saved), direct.AddParts(adding, saved)
    programs = squares.tiles * max(squares.splits, 1)
    forward: list[Task | None] = []
    for phase in _phases(normalised):
        stored = bool(forward and squares.splits)
        forward.append(None if stored else engine.task(direct.multiply, programs, multiply, phase))
        added = engine.task(direct.add_parts, adding.tiles, add, phase)
        forward.append(added if squares.splits else None)
    gradient = direct.Gradient(operands, output, saved, engine.side)
    return forward, [engine.task(direct.gradient, engine.output_tiles(output), gradient)], saved


def _plan_thin(engine: Engine, scale: float, grad_scale: float, normalised: bool) -> _Tasks:
    settings, scratch, samples = engine.request.settings, engine.buffers.scratch, engine.samples
    squares, half = engine.squares(store=False), engine.itemsize == 2
    # A quarter of the usual programs, since they mostly find nothing to do.
    shares = min(_upper_tiles(engine.rows, engine.tile), cdiv(settings.programs // 4, samples))
    saved = engine.saved(squares.tiles, shares, scale, normalised)
    estimates, rejected = scratch.take(3 * samples * squares.tiles), scratch.take(samples)
    underflow = engine.rows * 2.0**-28 * saved.FLOAT16
    estimate = thin.Estimate(squares, saved, estimates, underflow, half)
    keep_rounding = engine.dtype == torch.bfloat16 and samples < settings.few_samples
    short = engine.operands(engine.width, longest_step=32)
    operands = short if keep_rounding and squares.tiles > 1 else engine.operands(engine.width)
    multiply = thin.Multiply(operands, estimate, keep_rounding, ONE_TILE=squares.tiles == 1)
    programs = squares.tiles * max(squares.splits, 1)
    forward: list[Task | None] = []
    for phase in _phases(normalised):
        forward.append(engine.task(thin.multiply, programs, multiply, phase))
        added = engine.task(thin.add_parts, squares.tiles, estimate, phase)
        forward.append(added if squares.splits else None)

    # The exact form is rare, so it takes no alignment that follows the number of positions.
    width = engine.width if engine.student.layout.strides[1] == 1 else 1
    rare, output = engine.operands(width, longest_step=32), engine.output(grad_scale, engine.width)
    # The loss's error is a rounding times the cancellation. These keep it in the inputs' bounds.
    cancellation = 10.0 if half else 1000.0 if engine.half_inputs else 30.0
    check = exact.Check(rare, saved, estimates, rejected, cancellation, engine.tile)
    forward.append(engine.task(exact.accept_or_recompute, shares, check))
    gradient = thin.Gradient(short, output, saved, engine.side, rejected, half)
    widest = engine.tile_for(engine.rows, width)  # nor a tile that follows their number
    rare_output = engine.output(grad_scale, width)._replace(ROWS=engine.tile, COLS=widest)
    backward = [
        engine.task(thin.gradient, engine.output_tiles(output), gradient),
        engine.task(exact.gradient, shares, exact.Gradient(rare, rare_output, saved, rejected)),
    ]
    return forward, backward, saved


def _upper_tiles(side: int, tile: int) -> int:
    across = cdiv(side, tile)
    return across * (across + 1) // 2
