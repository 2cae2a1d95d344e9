"""Chooses the Gram engine's form, tiles and splits for one layer."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime.layout import Dims, Layout, cdiv, element_type, index_type, view
from ..runtime.packing import Aligned
from ..runtime.planning import LayerPlan, Request, Task
from ..runtime.symmetric import Outputs
from ..runtime.totals import Total
from ..runtime.tuning import INTERPRETED
from . import direct, exact, thin
from .records import UNUSED, Factors, Operand, Operands, Output, Plan, Saved, Squares
from .tiles import COMPARE, MEASURE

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
    factors: Factors | None = None
    batched: bool = True  # if not, the whole tensor is one sample

    def operand(self, dtype: torch.dtype) -> Operand:
        layout, stride = self.layout, self.layout.strides[0] * self.batched
        size = layout.size(self.rows), layout.size(self.cols)
        matrix = view(layout, self.rows, self.cols, stride)
        return Operand(matrix, stride, size, self.factors or UNUSED, element_type(dtype))


class Engine:
    """The choices for one layer, and the parts of plans that follow from them."""

    def __init__(
        self,
        student: Matrices,
        teacher: Matrices,
        request: Request[Any, Any],
        right: tuple[Matrices, ...] = (),
    ) -> None:
        """`right` has the two models' right factors, if the products are no Grams."""
        self.student, self.teacher, self.request = student, teacher, request
        layouts = [each.layout for each in (student, teacher, *right)]
        self.samples = student.layout.shape[0] if student.batched else 1
        self.rows = student.layout.size(student.rows)
        self.cols = max(student.layout.size(student.cols), teacher.layout.size(teacher.cols))
        self.right_rows = right[0].layout.size(right[0].rows) if right else 0
        # A small layer gives up the thin form and large tiles, to share its neighbours' launch.
        widest, longer = request.settings.gram_tile, max(self.rows, self.right_rows)
        self.small = longer <= 2 * widest and longer * self.cols <= 8 * widest**2
        few_columns = self.rows >= _THIN_RATIO * self.cols
        unit_columns = bool(student.factors and student.factors.AXIS)  # whose E is in float32
        prefers_direct = self.small and not (unit_columns and self.rows > widest // 2)
        self.thin = student.batched and few_columns and not (prefers_direct or right)
        self.side = Aligned.at_least(self.cols if self.thin else longer)
        self.inputs = {each.dtype for each in layouts}
        self.half_inputs = max([each.itemsize for each in self.inputs]) == 2
        dtypes, factors = (student.layout.dtype, teacher.layout.dtype), student.factors
        # Only bfloat16 has the range for a multiplier that holds the factors.
        if factors and not (factors.AXIS or self.thin) and self.inputs == {torch.bfloat16}:
            student, teacher = (
                x._replace(factors=x.factors and x.factors._replace(LATE=True))
                for x in (student, teacher)
            )
        elif factors or request.dtype == torch.float64:
            dtypes = request.dtype, request.dtype
        elif self.thin or right:
            dtypes = (functools.reduce(torch.promote_types, self.inputs),) * 2
        self.dtype, self.itemsize = dtypes[0], max(dtypes[0].itemsize, dtypes[1].itemsize)
        self.index = tl.int64 if self.side**2 >= 2**30 else index_type([0], *layouts)
        self.tile = min(widest, 32 if self.itemsize == 8 else 64)
        # Backward can finish the gradient of unit columns if it sees them whole, or their products.
        self.projects = unit_columns and (self.thin or self.rows <= self.tile)
        self.pair = student.operand(dtypes[0]), teacher.operand(dtypes[1])
        # One vector width for both models: their alignments would multiply the variants.
        self.width = min([each.view.vector_width() for each in self.pair])
        short_rows = self.thin and self.itemsize == 2 and self.cols <= self.tile
        self.run = self.tile * (short_rows and self.width == 1 and all(map(_is_run, self.pair)))

    def operands(self, width: int, longest_step: int = 64, run: int = 0) -> Operands:
        # Wide elements and narrow loads take registers, which a shorter step gives back.
        step = 64 if self.itemsize == 2 else 16 if self.thin or self.itemsize == 8 else 32
        step = min(step, 32) if width == 1 and self.side > self.tile else step
        student, teacher = (
            each._replace(view=each.view.narrowed(width), RUN=run) for each in self.pair
        )
        # TF32 is a loss of digits that half-precision inputs have not asked for.
        tf32 = self.request.tf32 and self.inputs == {torch.float32}
        # Parts in bfloat16 can be read transposed. TF32's are transposed through shared memory.
        split = "bf16x3" if self.half_inputs else "bf16x6"
        precision = "tf32" if tf32 else "tf32x3" if INTERPRETED else split  # which it lacks
        return Operands(student, teacher, min(step, longest_step, self.tile), precision, self.index)

    def tile_for(self, length: int, width: int) -> int:
        """Only 16-bit operands with wide loads leave the registers for a large tile."""
        large = self.itemsize == 2 and width > 1 and length > self.tile and not self.small
        return self.request.settings.gram_tile if large else self.tile

    def _tiled(self, squares: Squares, tile: int) -> Squares:
        down = cdiv(self.rows, tile) if self.right_rows else None
        tiles = down * cdiv(self.right_rows, tile) if down else _upper_tiles(self.side, tile)
        return squares._replace(tiles=tiles, down=down, TILE=tile)

    def squares(self, store: bool, width: int) -> Squares:
        """Tile the products. With `store` they go to the parts even if the sum is not split."""
        settings, length = self.request.settings, self.rows if self.thin else self.cols
        tile = self.tile if self.thin else self.tile_for(self.side, width)
        squares = self._tiled(Squares(self.side, 0, 0, 0, None, tile, self.index), tile)
        programs, splits = self.samples * squares.tiles, int(store)
        if programs < settings.multiprocessors and length > settings.split_above:
            wanted = cdiv(settings.multiprocessors, programs)
            splits = min(wanted, cdiv(length, settings.split_above // 8), _MOST_SPLITS)
        size = self.samples * splits * (4 if self.thin else 2) * self.side**2
        return squares._replace(parts=self.request.parts.take(size), splits=splits)

    def adding(self, squares: Squares) -> Squares:
        """Adding the parts takes no tensor cores, and is quicker in more and smaller programs."""
        return self._tiled(squares, self.tile) if squares.splits else squares

    def saved(
        self, tiles: int, shares: int, loss_scale: float, normalised: bool, matrices: int
    ) -> Saved:
        scratch, samples, half = self.request.scratch, self.samples, self.itemsize == 2
        dtype = torch.bfloat16 if self.dtype == torch.bfloat16 else self.request.dtype
        size = samples * matrices * self.side**2 * dtype.itemsize // scratch.dtype.itemsize
        return Saved(
            a=self.student.scale,
            b=self.teacher.scale,
            norms=scratch.take(6 * samples * tiles * normalised),
            estimates=scratch.take(3 * samples * tiles * self.thin),
            tiles=tiles,
            rejected=scratch.take(samples * self.thin),
            # The loss's error is a rounding times this. These keep it within the inputs' bounds.
            cancellation=10.0 if half else 1000.0 if self.half_inputs else 30.0,
            underflow=self.rows * 2.0**-28 * (self.dtype == torch.float16),
            multipliers=scratch.take(size),
            side=self.side,
            losses=scratch.take(samples * shares),
            peaks=scratch.take(samples * shares),
            shares=shares,
            loss_scale=loss_scale,
            NORMALISED=normalised,
            MULTIPLIERS=matrices,
            DTYPE=element_type(dtype),
            HALF=half,
            FLOAT16=self.dtype == torch.float16,
        )

    def output(self, scale: float, width: int, tile: tuple[int, int] | None = None) -> Output:
        product = self.student._replace(layout=self.student.layout.dense()).operand(self.dtype)
        rows, cols = tile or (self.tile_for(self.rows, width), self.tile_for(self.cols, width))
        tiles = cdiv(product.size[0], rows) * cdiv(product.size[1], cols)
        product = product._replace(view=product.view.narrowed(width), RUN=0 if tile else self.run)
        return Output(product, scale, tiles, rows, cols, self.projects)

    def task(self, body: triton.JITFunction, each: int, plan: Any, phase: int = 0) -> Task:
        """`each` programs for every sample."""
        settings = self.request.settings
        stages = settings.gram_stages if settings.shared_bytes > 128 * 1024 else 2
        # Two warp groups would each split the same float32 tile into its TF32 parts.
        # In float64, they would spill the exact form's sums.
        one_group = self.dtype == torch.float32 and not self.thin
        warps = 4 if one_group or (self.itemsize == 8 and body is exact.gradient) else 8
        return Task(body, self.samples * each, plan, warps, stages, phase)

    def plan_loss(self, scale: float = 1.0, normalised: bool = False) -> LayerPlan[Outputs]:
        """Plan `scale` times the sum of ‖E‖², or the mean of the normalised ‖E‖."""
        settings, form, width = self.request.settings, thin if self.thin else direct, self.width
        # For long rows, storing the Grams between the phases moves less than forming them again.
        squares = self.squares(normalised and self.cols >= 4 * self.rows, width)
        adding = self.adding(squares)
        # The exact form has a quarter of the usual programs, since they mostly find nothing to do.
        exact_tiles = _upper_tiles(self.rows, self.tile)
        shares = min(exact_tiles, cdiv(settings.programs // 4, self.samples))
        matrices = 1 if not self.thin else 3 if self.dtype == torch.bfloat16 else 2
        matrices *= self.student.layout.needs_grad
        results = shares if self.thin else adding.tiles
        saved = self.saved(adding.tiles, results, scale, normalised, matrices)
        operands = self.operands(width, run=self.run)
        short = operands if self.run or not self.thin else self.operands(width, 32)
        if self.thin:
            keep = self.dtype == torch.bfloat16 and self.samples < settings.few_samples
            # A second product, or a run's gathers, take the registers of a longer step.
            before_hopper = settings.shared_bytes < 200 * 1024  # its operands sit in registers
            if (self.run and before_hopper) or (keep and squares.tiles > 1):
                operands = self.operands(width, 32, self.run)
            operands = operands._replace(KEEP_ROUNDING=keep, ONE_TILE=squares.tiles == 1)

        forward: list[Task | None] = []
        multiply, add = Plan(operands, squares, saved), Plan(squares=adding, saved=saved)
        for phase in [MEASURE.value, COMPARE.value][not normalised :]:
            stored = forward and squares.splits and not self.thin  # D depends on the norms
            programs = squares.tiles * max(squares.splits, 1)
            forward.append(None if stored else self.task(form.multiply, programs, multiply, phase))
            added = self.task(form.add_parts, adding.tiles, add, phase)
            forward.append(added if squares.splits else None)
        output = self.output(2 / self.samples if normalised else 4 * scale, width)
        gradient = Plan(short, saved=saved, output=output)
        backward = [self.task(form.gradient, output.tiles, gradient), None]
        if self.thin:
            # Being rare, the exact form takes no alignment or tile that follows the positions.
            width = width if self.student.layout.strides[1] == 1 else 1
            rare, tile = self.operands(width, 32), (self.tile, self.tile_for(self.rows, width))
            check = Plan(rare, squares._replace(tiles=exact_tiles), saved)
            forward.append(self.task(exact.accept_or_recompute, shares, check))
            gradient = Plan(rare, saved=saved, output=self.output(output.scale, width, tile))
            backward[1] = self.task(exact.gradient, shares, gradient)
        total = Total(saved.losses, self.samples, saved.shares, ROOTS=normalised)
        grad = self.student.layout.gradient()
        return LayerPlan(forward, total, Outputs(grad), backward if grad else ())


def _is_run(x: Operand) -> bool:
    adjoining = (x.view.rows, x.view.cols) == ((x.size[1],), (1,))
    return adjoining and x.sample_stride % 8 == x.size[0] * x.size[1] % 8 == 0


def _upper_tiles(side: int, tile: int) -> int:
    across = cdiv(side, tile)
    return across * (across + 1) // 2
