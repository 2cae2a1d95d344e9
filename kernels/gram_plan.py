"""Chooses the Gram engine's form, tiles and splits for one layer."""

from typing import Any, NamedTuple

import torch

from . import gram_direct, gram_thin, gram_tiles, launch, pairs
from .layout import Dims, Layout, cdiv, constant, element_type, exact, index_type, varying, view

_LARGE = 2**23  # elements of a layer
_MOST_SPLITS = 64


class Matrices(NamedTuple):
    """One side of a layer, seen as a matrix for each sample."""

    layout: Layout
    rows: Dims
    cols: Dims
    scale: float = 1.0
    units: int | None = None

    def size(self) -> tuple[int, int]:
        return self.layout.size(self.rows), self.layout.size(self.cols)

    def samples(self) -> int:
        return 1 if 0 in self.rows else self.layout.shape[0]

    def operand(self, dtype: torch.dtype) -> gram_tiles.Operand:
        stride = self.layout.strides[0] if self.samples() > 1 else 0
        matrix = view(self.layout, self.rows, self.cols, stride)
        return gram_tiles.Operand(
            matrix, stride, self.size(), exact(self.scale), self.units, element_type(dtype)
        )


class Products(NamedTuple):
    plan: gram_tiles.Plan  # still without its results
    tiles: int  # of a sample
    splits: int  # 0 if the products are not stored as parts


def plan_loss(
    layer: pairs.Layer, student: Matrices, teacher: Matrices, scale: float | None
) -> pairs.Tasks:
    """Plan `scale` times the sum of ‖E‖², or for None the mean of the normalised ‖E‖."""
    thin = student.size()[0] >= 4 * max(student.size()[1], teacher.size()[1])
    products = plan_products(layer, student, teacher, thin, reused=scale is None)
    return (_thin_tasks if thin else _direct_tasks)(layer, student, products, scale)


def _direct_tasks(
    layer: pairs.Layer, student: Matrices, products: Products, scale: float | None
) -> pairs.Tasks:
    plan, tiles, splits = products
    samples, forward = student.samples(), []
    if splits:
        forward.append(task(layer, gram_direct.store_parts, samples * tiles * splits, plan))
        # Adding the parts takes no tensor cores, and is quicker in more and smaller programs.
        tile = min(plan.TILE.value, 64)
        tiles = _upper_tiles(plan.side, tile)
        plan = plan._replace(TILE=constant(tile), tiles=varying(tiles))
    plan, total = _with_results(layer, plan, samples, tiles, tiles, 1, scale)
    if scale is None:
        forward.append(task(layer, gram_direct.measure, samples * tiles, plan))
    forward.append(task(layer, gram_direct.compare, samples * tiles, plan))
    backward = task(layer, gram_direct.gradient, output_tiles(student, plan), plan)
    return pairs.Tasks(forward, total, [backward])


def _thin_tasks(
    layer: pairs.Layer, student: Matrices, products: Products, scale: float | None
) -> pairs.Tasks:
    plan, tiles, splits = products
    samples, rows, settings = student.samples(), student.size()[0], layer.request.settings
    exact_tiles = _upper_tiles(rows, plan.TILE.value)
    exact_shares = min(exact_tiles, cdiv(settings.programs // 4, samples))
    alone = (
        tiles == 1 and not splits and (4 * samples >= settings.multiprocessors or exact_tiles <= 10)
    )
    shares = 1 if alone else exact_shares
    coarse = plan.WEIGHTS is element_type(torch.bfloat16)
    plan, total = _with_results(layer, plan, samples, tiles, shares, 2 + coarse, scale)
    short = plan._replace(STEP=constant(min(plan.STEP.value, 32)))  # takes fewer registers
    keep_rounding = coarse and samples < settings.few_samples
    thin = gram_thin.Plan(
        short if keep_rounding and tiles > 1 else plan,
        estimates=layer.sums.take(3 * samples * tiles),
        exact=layer.sums.take(samples),
        exact_shares=varying(exact_shares),
        cancellation=_cancellation(layer, plan),
        underflow=rows * 2.0**-28 * (plan.student.DTYPE is element_type(torch.float16)),
        MEASURING=constant(False),
        KEEP_ROUNDING=constant(keep_rounding),
        ONE_TILE=constant(tiles == 1),
        ALONE=constant(alone),
    )
    passes = [(gram_thin.measure, thin._replace(MEASURING=constant(True)))] if scale is None else []
    forward = []
    for body, its_plan in [*passes, (gram_thin.compare, thin)]:
        if splits:
            forward.append(task(layer, gram_thin.store_parts, samples * tiles * splits, its_plan))
        forward.append(task(layer, body, samples * tiles, its_plan))
    if not alone:
        forward.append(task(layer, gram_thin.settle, samples * shares, thin))
    exactly = thin._replace(gram=short._replace(OUT_ROWS=plan.TILE))
    backward = [
        task(layer, gram_thin.gradient, output_tiles(student, plan), thin._replace(gram=short)),
        task(layer, gram_thin.exact_gradient, samples * exact_shares, exactly, beside=True),
    ]
    return pairs.Tasks(forward, total, backward)


def _with_results(
    layer: pairs.Layer,
    plan: gram_tiles.Plan,
    samples: int,
    tiles: int,
    shares: int,
    matrices: int,
    scale: float | None,
) -> tuple[gram_tiles.Plan, launch.Sum]:
    sums = layer.sums
    weights = (
        samples
        * matrices
        * plan.side**2
        // (2 if plan.WEIGHTS is element_type(torch.bfloat16) else 1)
    )
    plan = plan._replace(
        norms=sums.take(3 * samples * tiles) if scale is None else None,
        weights=sums.take(weights) if layer.needs_grad else None,
        shares=varying(shares),
        results=sums.take(2 * samples * shares),
        loss_scale=exact(scale or 1),
        grad_scale=exact(2 / samples if scale is None else 4 * scale),
    )
    if scale is None:
        return plan, launch.sum_of_roots(plan.results, samples, shares)
    return plan, launch.plain_sum(plan.results, samples * shares)


def plan_products(
    layer: pairs.Layer, student: Matrices, teacher: Matrices, thin: bool, reused: bool
) -> Products:
    """Choose the tiles. `reused` says that more than one pass reads the products."""
    request, settings = layer.request, layer.request.settings
    dtypes = [student.layout.dtype, teacher.layout.dtype]
    if student.units is not None or request.dtype == torch.float64:
        dtypes = [request.dtype] * 2
    elif thin:
        dtypes = [torch.promote_types(*dtypes)] * 2
    operands = student.operand(dtypes[0]), teacher.operand(dtypes[1])
    rows, cols = student.size()[0], max(student.size()[1], teacher.size()[1])
    side, length = (cols, rows) if thin else (rows, cols)

    # Narrow loads and wide elements take registers, and leave fewer for the sums.
    itemsize = max(dtype.itemsize for dtype in dtypes)
    lean = itemsize == 2 and all(each.view.run() > 1 for each in operands)
    small = min(settings.gram_tile, 32 if itemsize == 8 else 64)
    large = settings.gram_tile if lean else small
    tile = large if side > small and not thin else small
    step = 64 if itemsize == 2 else 16 if thin or itemsize == 8 else 32
    if itemsize == 2 and not lean and side > small:
        step = 32

    tiles, samples = _upper_tiles(side, tile), student.samples()
    splits = 0
    if samples * tiles < settings.multiprocessors and length > settings.split_above:
        wanted = cdiv(settings.multiprocessors, samples * tiles)
        splits = min(wanted, cdiv(length, settings.split_above // 8), _MOST_SPLITS)
    elif reused and not thin and (length >= 4 * side or 0 in student.rows):
        splits = 1  # storing the Grams moves less than computing them again
    side = cdiv(side, 16) * 16
    parts = layer.parts.take(samples * splits * (4 if thin else 2) * side**2)
    product = student._replace(layout=student.layout.dense())
    plan = gram_tiles.Plan(
        *operands,
        product=product.operand(dtypes[0]) if layer.needs_grad else None,
        side=side,
        tiles=varying(tiles),
        parts=gram_tiles.Parts(parts, varying(splits)) if splits else None,
        norms=None,
        weights=None,
        shares=0,
        results=0,
        samples=varying(samples),
        loss_scale=exact(1),
        grad_scale=exact(1),
        upstream=layer.upstream,
        WEIGHTS=element_type(torch.bfloat16 if dtypes[0] == torch.bfloat16 else request.dtype),
        MIRROR_PARTS=constant(False),
        TILE=constant(tile),
        STEP=constant(min(step, small)),
        OUT_ROWS=constant(large if rows > small else small),
        OUT_COLS=constant(large if cols > small else small),
        TF32=constant(request.options[0]),
        INDEX=index_type(
            student.layout, teacher.layout, Layout((side, side), (side, 1), dtypes[0])
        ),
    )
    return Products(plan, tiles, splits)


def task(
    layer: pairs.Layer, body: Any, programs: int, plan: Any, beside: bool = False
) -> launch.Task:
    settings = layer.request.settings
    stages = settings.gram_stages if settings.shared_bytes > 128 * 1024 else 2
    large = layer.student.numel() >= _LARGE or layer.request.dtype == torch.float64
    # Two warp groups would each split the same float32 tile. Small layers share a launch instead.
    splitting = isinstance(plan, gram_tiles.Plan) and plan.student.DTYPE is element_type(
        torch.float32
    )
    return launch.Task(body, programs, plan, 4 if large and splitting else 8, stages, large, beside)


def output_tiles(student: Matrices, plan: gram_tiles.Plan) -> int:
    rows, cols = student.size()
    return student.samples() * cdiv(rows, plan.OUT_ROWS.value) * cdiv(cols, plan.OUT_COLS.value)


def _upper_tiles(side: int, tile: int) -> int:
    across = cdiv(side, tile)
    return across * (across + 1) // 2


def _cancellation(layer: pairs.Layer, plan: gram_tiles.Plan) -> float:
    """How far the thin form may cancel and still meet the accuracy of the inputs' dtype."""
    if plan.student.DTYPE.value.primitive_bitwidth == 16:
        return 10.0
    return 1000.0 if max(layer.student.dtype.itemsize, layer.teacher.dtype.itemsize) == 2 else 30.0
