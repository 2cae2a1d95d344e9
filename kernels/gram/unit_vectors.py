"""Gram losses over positions, on features scaled to unit vectors.

A first kernel finds each vector's factor, which the engine applies as it loads. A last one turns
the gradient of the unit vectors into that of the features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kdkernels.core.job import NoOptions, Pair, Setup
from kdkernels.core.maths import UNIT_FLOOR
from kdkernels.kernels.runtime import maths, tiles
from kdkernels.kernels.runtime.launch import Work
from kdkernels.kernels.runtime.layout import Dims, Layout, View, cdiv, index_type, view
from kdkernels.kernels.runtime.planning import Buffers, LayerPlan, Request, Task
from kdkernels.kernels.runtime.symmetric import Outputs, Symmetric, Tensors, row_tile
from kdkernels.losses.patch_gram import real_pairs

from .plan import Engine, Matrices, plan_loss
from .tiles import Factors

_FLOOR = tl.constexpr(UNIT_FLOOR)
_Request = Request[Pair[Layout], NoOptions]


class _Vectors(NamedTuple):
    """One model's features, with a row for each vector of each sample."""

    features: View
    size: tuple[int, int]
    programs: int
    factors: int  # in the scratch: [row]
    ROWS: int
    COLS: int
    INDEX: tl.dtype


class _Measure(NamedTuple):
    student: _Vectors
    teacher: _Vectors


class _Project(NamedTuple):
    student: _Vectors
    grad: View


@triton.jit
def _store_factors(
    program: tl.tensor, vectors: _Vectors, features: tl.tensor, lengths: tl.tensor, work: Work
) -> None:
    rows = tiles.span(program, vectors.ROWS, vectors.INDEX)
    squares = tl.zeros((vectors.ROWS, vectors.COLS), work.scratch.dtype.element_ty)
    for step in range(tl.cdiv(vectors.size[1], vectors.COLS)):
        cols = tiles.span(step, vectors.COLS, vectors.INDEX)
        x = tiles.load(features, vectors.features, rows, cols, vectors.size).to(squares.dtype)
        squares += x * x
    norm = tl.sqrt(tl.sum(squares, 1).to(tl.float64))
    # A norm that overflowed must not turn its vector into 0.
    factors = tl.where(norm < maths.INF, 1 / tl.maximum(norm, _FLOOR), maths.NAN)
    if lengths is not None:  # what each vector is scaled to, if not 1
        length = tl.load(lengths + rows, mask=rows < vectors.size[0], other=0.0)
        factors = tl.where(length == 0, 0.0, factors * length)
    tl.store(work.scratch + vectors.factors + rows, factors, mask=rows < vectors.size[0])


@triton.jit
def measure(program: tl.tensor, plan: _Measure, tensors: Tensors, work: Work) -> None:
    if program < plan.student.programs:
        _store_factors(program, plan.student, tensors.student, tensors.weight, work)
    else:
        _store_factors(
            program - plan.student.programs, plan.teacher, tensors.teacher, tensors.weight, work
        )


@triton.jit
def _features_and_product(
    rows: tl.tensor, cols: tl.tensor, plan: _Project, tensors: Tensors
) -> tuple[tl.tensor, tl.tensor]:
    x = tiles.load(tensors.student, plan.student.features, rows, cols, plan.student.size)
    product = tiles.load(tensors.product, plan.grad, rows, cols, plan.student.size)
    return x.to(product.dtype), product


@triton.jit
def project(program: tl.tensor, plan: _Project, tensors: Tensors, work: Work) -> None:
    """With g the gradient of the unit vector, that of x is (g - x ⟨x, g⟩ / ‖x‖²) / ‖x‖."""
    COLS: tl.constexpr = plan.student.COLS
    rows, size = tiles.span(program, plan.student.ROWS, plan.student.INDEX), plan.student.size
    factors = tl.load(work.scratch + plan.student.factors + rows, mask=rows < size[0], other=0.0)
    inner = tl.zeros((plan.student.ROWS, COLS), factors.dtype)
    squares = inner
    for step in range(tl.cdiv(size[1], COLS)):
        cols = tiles.span(step, COLS, plan.student.INDEX)
        x, product = _features_and_product(rows, cols, plan, tensors)
        inner += x * product
        squares += x * x
    length = tl.sum(squares, 1)[:, None]
    along = tl.sum(inner, 1)[:, None] / length
    dropped = (length < _FLOOR * _FLOOR) | (factors == 0)[:, None]
    tl.debug_barrier()  # the product may be the gradient's own memory
    for step in range(tl.cdiv(size[1], COLS)):
        cols = tiles.span(step, COLS, plan.student.INDEX)
        x, product = _features_and_product(rows, cols, plan, tensors)
        grad = tl.where(dropped, 0.0, (product - x * along) * factors[:, None])
        tiles.store(tensors.grad, plan.grad, rows, cols, size, grad)


def _plan_vectors(
    layout: Layout, rows: Dims, cols: Dims, request: _Request, buffers: Buffers
) -> _Vectors:
    size, features = (layout.size(rows), layout.size(cols)), view(layout, rows, cols)
    tile = row_tile(features, size[1], request)
    factors, index = buffers.scratch.take(size[0]), index_type(rows, layout)
    return _Vectors(features, size, cdiv(size[0], tile[0]), factors, *tile, index)


def _with_unit_vectors(
    gram: LayerPlan[Outputs], vectors: _Measure, rows: Dims, cols: Dims, request: _Request
) -> LayerPlan[Outputs]:
    first = Task(measure, vectors.student.programs + vectors.teacher.programs, vectors)
    plan, grad = gram._replace(forward=[first, *gram.forward]), gram.outputs.grad
    if grad is None:
        return plan
    last = Task(
        project, vectors.student.programs, _Project(vectors.student, view(grad, rows, cols))
    )
    # The projection cancels, so a half-precision gradient is rounded only after it.
    product = None if grad.dtype == request.dtype else grad.dense(request.dtype)
    # The engine's backward has one or two launches, and this follows either.
    backward = [*gram.backward, None][:2]
    return plan._replace(backward=[*backward, last], outputs=Outputs(grad, product))


def _plan_nst(layer: Pair[Layout], request: _Request, buffers: Buffers) -> LayerPlan[Outputs]:
    """Each channel is a unit vector, and a column of the engine."""
    layouts, positions = (layer.student, layer.teacher), layer.student.positions()
    vectors = [_plan_vectors(each, [0, 1], positions, request, buffers) for each in layouts]
    student, teacher = (
        Matrices(layout, positions, [1], 1 / layout.shape[1], Factors(own.factors))
        for layout, own in zip(layouts, vectors, strict=True)
    )
    engine = Engine(student, teacher, request, buffers)
    gram = plan_loss(engine, scale=1 / engine.samples)
    return _with_unit_vectors(gram, _Measure(*vectors), [0, 1], positions, request)


class NSTCall(Symmetric[NoOptions]):
    plan_layer = staticmethod(_plan_nst)


def _plan_patch_gram(
    layer: Pair[Layout], request: _Request, buffers: Buffers
) -> LayerPlan[Outputs]:
    """Each position is a unit vector, and a row of the engine."""
    layouts, positions = (layer.student, layer.teacher), layer.student.positions()
    rows, masked = [0, *positions], layer.weight is not None
    vectors = [_plan_vectors(each, rows, [1], request, buffers) for each in layouts]
    student, teacher = (
        Matrices(layout, positions, [1], factors=Factors(own.factors, AXIS=0, MASKED=masked))
        for layout, own in zip(layouts, vectors, strict=True)
    )
    engine = Engine(student, teacher, request, buffers)
    gram = plan_loss(engine, scale=1.0 if masked else 1 / (engine.samples * engine.rows**2))
    return _with_unit_vectors(gram, _Measure(*vectors), rows, [1], request)


class PatchGramCall(Symmetric[NoOptions]):
    plan_layer = staticmethod(_plan_patch_gram)

    def __init__(self, layers: Sequence[Pair[torch.Tensor]], setup: Setup[NoOptions]) -> None:
        super().__init__([_with_lengths(layer, setup.dtype) for layer in layers], setup)


def _with_lengths(layer: Pair[torch.Tensor], dtype: torch.dtype) -> Pair[torch.Tensor]:
    """Under a mask, only the device knows the mean's divisor, so the vectors' length carries it.

    The loss is of the fourth degree in that length.
    """
    if layer.weight is None or layer.weight.dtype != torch.bool:
        return layer
    length = torch.as_tensor(real_pairs(layer)).to(dtype) ** -0.25
    return layer._replace(weight=(layer.weight * length).contiguous())
