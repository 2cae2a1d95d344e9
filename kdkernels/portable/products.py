"""Gram matrices and their distances, by the cheapest products that keep the digits."""

from typing import Any

import torch
from torch import Tensor

from ..backends import host_can_read
from ..reference import common
from .layouts import kept


def _applied(symmetric: Tensor, rows: Tensor) -> Tensor:
    """`symmetric @ rows`, in the layout of `rows`."""
    if rows.stride(-1) == 1:
        return common.products(symmetric, rows.mT)
    return common.products(rows.mT, symmetric).mT


class _Gram(torch.autograd.Function):
    """`x @ x.mT`, with one product in backward where autograd would take two."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return common.products(rows, rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _applied(upstream + upstream.mT, *ctx.saved_tensors)


def gram(rows: Tensor) -> Tensor:
    if rows.requires_grad and host_can_read(rows):
        return _Gram.apply(rows)
    return common.products(rows, rows)


def _error(student: Tensor, teacher: Tensor, a: float, b: float) -> Tensor:
    return (
        common.products(student, student)
        .sub_(common.products(teacher, teacher), alpha=b / a)
        .mul_(a)
    )


class _SquaredDistance(torch.autograd.Function):
    """The direct form, whose backward reads the error matrix once."""

    @staticmethod
    def forward(
        ctx: Any, student: Tensor, teacher: Tensor, a: float, b: float, scale: float
    ) -> Tensor:
        error = _error(student, teacher, a, b)
        ctx.save_for_backward(student, teacher, error)
        ctx.scales = a, b, scale
        return (error * error).sum() * scale

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (student, teacher, error), (a, b, scale) = ctx.saved_tensors, ctx.scales
        if torch.is_grad_enabled():
            error = _error(student, teacher, a, b)
        grads = [
            _applied(error * (upstream * (4 * scale * factor)), rows) if needed else None
            for rows, factor, needed in zip(
                (student, teacher), (a, -b), ctx.needs_input_grad, strict=False
            )
        ]
        return *grads, None, None, None


def is_thin(student: Tensor, teacher: Tensor) -> bool:
    """Whether products of columns are the cheaper. They need float64, which MPS lacks."""
    columns = max(student.shape[2], teacher.shape[2])
    return student.shape[1] >= 4 * columns and student.device.type != "mps"


def inner_products(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's ‖G_s‖², ‖G_t‖² and ⟨G_s, G_t⟩ in float64, with no Gram matrix formed."""
    student, teacher = kept(student).double().mT, kept(teacher).double().mT
    products = gram(student), gram(teacher), common.products(student, teacher)
    first, second, cross = (each.square().sum((1, 2)) for each in products)
    return first, second, cross


def squared_distance(student: Tensor, teacher: Tensor, a: float, b: float, scale: float) -> Tensor:
    """`scale` times the sum over samples of ‖a S Sᵀ - b T Tᵀ‖²."""
    if is_thin(student, teacher):
        first, second, cross = inner_products(student, teacher)
        squares = (a * a * first + b * b * second - 2 * a * b * cross).sum() * scale
        return (squares - squares.detach().clamp(max=0)).to(student.dtype)
    if host_can_read(student):
        return _SquaredDistance.apply(student, teacher, a, b, scale)
    return _error(student, teacher, a, b).square().sum() * scale
