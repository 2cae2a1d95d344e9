"""Gram losses over positions, on features scaled to unit vectors.

A first kernel finds each vector's factor, which the engine applies as it loads. A last one turns
the gradient of the unit vectors into that of the features. For NST, the engine's own kernels
do both where they can.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kdkernels.core.job import NoOptions, Pair, Setup
from kdkernels.core.maths import UNIT_FLOOR
from kdkernels.losses.patch_gram import real_pairs

from ..runtime import maths, tiles
from ..runtime.layout import Layout, View, view
from ..runtime.packing import Work
from ..runtime.planning import LayerPlan, Request, Task
from ..runtime.rows import Rows, plan_rows, window
from ..runtime.symmetric import Outputs, Symmetric, Tensors
from .plan import Engine, Matrices
from .records import Factors

_CACHED = 2**16  # elements a sample. With one on each multiprocessor, both models' fit in L2
_FLOOR = tl.constexpr(UNIT_FLOOR)
_Request = Request[Pair[Layout], NoOptions]


class _Vectors(NamedTuple):
    """One model's features, with a row for each vector of each sample."""

    rows: Rows
    factors: int  # in the scratch: [row]
    each: int  # rows a sample
    grad: View | None = None


class _Whole(NamedTuple):
    """For a layer whose samples each have one program, which can then measure them too."""

    vectors: Pair
    gram: tuple[object, ...]
    measures: int
    MULTIPLY: triton.JITFunction


@triton.jit
def _store_factors(span: tl.tuple, plan: _Vectors, pointers: tl.tuple, work: Work) -> None:
    """The pointers are to the features, and to the length that each vector gets if not 1."""
    rows, stop = span
    squares = tl.zeros((plan.rows.ROWS, plan.rows.COLS), work.scratch.dtype.element_ty)
    for step in range(plan.rows.steps):
        tile = rows, window(rows, step, plan.rows)[1], (stop, plan.rows.size[1])
        x = tiles.load(pointers[0], plan.rows.view, tile).to(squares.dtype)
        squares += x * x
    norm, present = tl.sqrt(tl.sum(squares, 1).to(tl.float64)), rows < stop
    # A norm that overflowed must not turn its vector into 0.
    factors = tl.where(norm < maths.INF, 1 / tl.maximum(norm, _FLOOR), maths.NAN)
    if pointers[1] is not None:
        length = tl.load(pointers[1] + rows, mask=present, other=0.0)
        factors = tl.where(length == 0, 0.0, factors * length)
    tl.store(work.scratch + plan.factors + rows, factors, mask=present)


@triton.jit
def _measure_block(block: tl.tensor, plan: _Vectors, pointers: tl.tuple, work: Work) -> None:
    rows = tiles.span(block, plan.rows.ROWS, plan.rows.INDEX)
    _store_factors((rows, plan.rows.size[0]), plan, pointers, work)


@triton.jit
def measure(program: tl.tensor, plan: Pair, tensors: Tensors, work: Work) -> None:
    students = plan.student.rows.blocks
    if program < students:
        _measure_block(program, plan.student, (tensors.student, tensors.weight), work)
    else:
        _measure_block(program - students, plan.teacher, (tensors.teacher, tensors.weight), work)


@triton.jit
def _measure_sample(sample: tl.tensor, plan: _Vectors, features: tl.tensor, work: Work) -> None:
    first = tiles.assume_multiple(sample.to(plan.rows.INDEX) * plan.each, plan.rows.view.ROW_VECTOR)
    for block in range(tl.cdiv(plan.each, plan.rows.ROWS)):
        rows = first + tiles.span(block, plan.rows.ROWS, plan.rows.INDEX)
        _store_factors((rows, first + plan.each), plan, (features, None), work)


@triton.jit
def multiply(program: tl.tensor, plan: _Whole, tensors: Tensors, work: Work) -> None:
    if plan.measures != 0:
        _measure_sample(program, plan.vectors.student, tensors.student, work)
        _measure_sample(program, plan.vectors.teacher, tensors.teacher, work)
        tl.debug_barrier()
    plan.MULTIPLY(program, plan.gram, tensors, work)


@triton.jit
def project(program: tl.tensor, plan: _Vectors, tensors: Tensors, work: Work) -> None:
    """With g the gradient of the unit vector, that of x is (g - x ⟨x, g⟩ / ‖x‖²) / ‖x‖."""
    rows = tiles.span(program, plan.rows.ROWS, plan.rows.INDEX)
    factors = tl.load(work.scratch + plan.factors + rows, rows < plan.rows.size[0], 0.0)[:, None]
    inner = tl.zeros((plan.rows.ROWS, plan.rows.COLS), factors.dtype)
    squares = inner
    for step in range(plan.rows.steps):
        tile = window(rows, step, plan.rows)
        x = tiles.load(tensors.student, plan.rows.view, tile).to(factors.dtype)
        inner += x * tiles.load(tensors.product, plan.grad, tile)
        squares += x * x
    length = tl.sum(squares, 1)[:, None]
    along, dropped = tl.sum(inner, 1)[:, None] / length, (length < _FLOOR * _FLOOR) | (factors == 0)
    tl.debug_barrier()  # the product may be the gradient's own memory
    for step in range(plan.rows.steps):
        tile = window(rows, step, plan.rows)
        x = tiles.load(tensors.student, plan.rows.view, tile)
        grad = (tiles.load(tensors.product, plan.grad, tile) - x * along) * factors
        tiles.store(tensors.grad, plan.grad, tile, tl.where(dropped, 0.0, grad))


def _plan(request: _Request, axis: int, scales: list[float], scale: float) -> LayerPlan[Outputs]:
    """The engine's rows are positions. Along `axis` of its matrices, each index is a vector."""
    layer, positions = request.layer, request.layer.student.positions()
    rows, cols = ([0, 1], list(positions)) if axis else ([0, *positions], [1])
    vectors, matrices = [], []
    for layout, own_scale in zip((layer.student, layer.teacher), scales, strict=True):
        start = request.scratch.take(layout.size(rows))
        vectors.append(
            _Vectors(plan_rows(layout, rows, cols, request), start, layout.size(rows[1:]))
        )
        factors = Factors(start, axis, MASKED=layer.weight is not None)
        matrices.append(Matrices(layout, positions, [1], own_scale, factors))
    engine, both = Engine(matrices[0], matrices[1], request), Pair(vectors[0], vectors[1])
    gram = engine.plan_loss(scale)
    first: Task | None = Task(measure, sum([each.rows.blocks for each in vectors]), both)
    products, *rest = gram.forward
    if axis and products:
        # A small sample is still in the cache when it is read again.
        whole = products.programs == engine.samples and engine.rows * engine.cols <= _CACHED
        plan = _Whole(both, products.plan, int(whole), products.body)
        first, products = None if whole else first, products._replace(body=multiply, plan=plan)
    forward = [first, products, *rest]
    if (grad := gram.outputs.grad) is None or engine.projects:
        return gram._replace(forward=forward)
    last = Task(project, vectors[0].rows.blocks, vectors[0]._replace(grad=view(grad, rows, cols)))
    # The projection cancels, so a half-precision gradient is rounded only after it.
    outputs = Outputs(grad, None if grad.dtype == request.dtype else grad.dense(request.dtype))
    return LayerPlan(forward, gram.total, outputs, [*gram.backward, last])


class NSTCall(Symmetric[NoOptions]):
    @staticmethod
    def plan_layer(request: _Request) -> LayerPlan[Outputs]:
        student, teacher = request.layer.student.shape, request.layer.teacher.shape
        return _plan(request, 1, scales=[1 / student[1], 1 / teacher[1]], scale=1 / student[0])


class PatchGramCall(Symmetric[NoOptions]):
    def __init__(self, layers: Sequence[Pair[torch.Tensor]], setup: Setup[NoOptions]) -> None:
        super().__init__([_with_lengths(layer, setup.dtype) for layer in layers], setup)

    @staticmethod
    def plan_layer(request: _Request) -> LayerPlan[Outputs]:
        student = request.layer.student
        pairs = student.shape[0] * student.size(student.positions()) ** 2
        return _plan(request, 0, [1.0, 1.0], scale=1.0 if request.layer.weight else 1 / pairs)


def _with_lengths(layer: Pair[torch.Tensor], dtype: torch.dtype) -> Pair[torch.Tensor]:
    """Only the device knows a masked mean's divisor, so the vectors take its fourth root."""
    if layer.weight is None or layer.weight.dtype != torch.bool:
        return layer
    length = torch.as_tensor(real_pairs(layer)).to(dtype) ** -0.25
    return layer._replace(weight=(layer.weight * length).contiguous())
