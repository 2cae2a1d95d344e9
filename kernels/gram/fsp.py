"""The flow of solution procedure: the direct form, with the next layer as each right factor.

E is then a rectangle. The next layer's gradient multiplies by its transpose.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kdkernels.core.job import NoOptions
from kdkernels.losses.fsp import Inputs

from ..runtime import symmetric
from ..runtime.layout import Layout
from ..runtime.packing import Work
from ..runtime.planning import LayerPlan, Request
from ..runtime.symmetric import Outputs
from ..runtime.totals import Total
from . import direct, tiles as g
from .plan import Engine, Matrices
from .records import Operands, Plan, Saved, Squares


class _Forward(NamedTuple):
    operands: Operands
    next: Operands
    squares: Squares
    saved: Saved


class _Backward(NamedTuple):
    first: Plan
    next: Plan
    first_programs: int


class _Tensors(NamedTuple):
    student: tl.tensor
    next_student: tl.tensor
    grad: tl.tensor
    next_grad: tl.tensor


@triton.jit
def multiply(program: tl.tensor, plan: _Forward, tensors: Inputs, work: Work) -> None:
    place = g.place_of(program, plan.squares, tl.maximum(plan.squares.splits, 1))
    down, across = g.spans(place, plan.squares)
    where = place.sample, down, across, place.split, place.splits
    students = tensors.student, tensors.next_student
    teachers = tensors.teacher, tensors.next_teacher
    student = g.product(students, plan.operands.student, plan.next.student, where, plan, work)
    teacher = g.product(teachers, plan.operands.teacher, plan.next.teacher, where, plan, work)
    if plan.squares.splits > 0:
        g.store_parts(place, (student, teacher), plan, work)
    else:
        direct.use(place, (student, teacher), plan, work)


@triton.jit
def gradient(program: tl.tensor, plan: _Backward, tensors: _Tensors, work: Work) -> None:
    if tensors.grad is not None and program < plan.first_programs:
        direct.multiply_back(program, plan.first, tensors.next_student, tensors.grad, work)
    if tensors.next_grad is not None and program >= plan.first_programs:
        rest = program - plan.first_programs
        direct.multiply_back(rest, plan.next, tensors.student, tensors.next_grad, work)


class Call(symmetric.Symmetric[NoOptions]):
    ROLES = ("student", "teacher"), ("next_student", "next_teacher")

    @staticmethod
    def plan_layer(request: Request[Inputs[Layout], NoOptions]) -> LayerPlan[Outputs]:
        s, t, next_s, next_t = (
            Matrices(x, [1], x.positions(), 1 / x.size(x.positions())) for x in request.layer
        )
        first = Engine(s, t, request, right=(next_s, next_t))
        second = Engine(next_s, next_t, request, right=(s, t))
        grads = s.layout.gradient(), next_s.layout.gradient()
        scale = 1 / (first.samples * first.rows * second.rows)
        width = min(first.width, second.width)
        squares = first.squares(False, width)
        adding = first.adding(squares)
        saved = first.saved(adding.tiles, adding.tiles, scale, False, int(any(grads)))
        plan = _Forward(first.operands(width), second.operands(width), squares, saved)
        forward = [first.task(multiply, squares.tiles * max(squares.splits, 1), plan)]
        if squares.splits:
            added = Plan(squares=adding, saved=saved)
            forward.append(first.task(direct.add_parts, adding.tiles, added))

        plans = (
            Plan(plan.next, saved=saved, output=first.output(2 * scale, width)),
            Plan(
                plan.operands,
                saved=saved,
                output=second.output(2 * scale, width)._replace(TRANSPOSED=True),
            ),
        )
        tiles = [own.output.tiles * bool(grad) for own, grad in zip(plans, grads, strict=True)]
        backward = first.task(gradient, sum(tiles), _Backward(*plans, first.samples * tiles[0]))
        total = Total(saved.losses, first.samples, saved.shares)
        return LayerPlan(forward, total, Outputs(*grads), [backward] * any(grads))

    def student_gradients(self, upstream: Tensor) -> list[Inputs[Tensor | None]]:
        tensors = [
            _Tensors(x.student, x.next_student, *[y and y.allocate(self.scratch) for y in outputs])
            for x, outputs in zip(self.layers, self.schedule.outputs, strict=True)
        ]
        self.run(self.schedule.backward, tensors, Work(self.scratch, upstream=upstream))
        return [Inputs(each.grad, None, each.next_grad, None) for each in tensors]
