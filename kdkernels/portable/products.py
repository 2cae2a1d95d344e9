"""Gram matrices and their distances, by the cheapest products that keep the digits."""

from typing import Any

import torch
from torch import Tensor

from ..backends import host_can_read
from ..reference import common

_WORTH_A_FUNCTION = 2**21  # multiplications


class _Gram(torch.autograd.Function):
    """`x @ x.mT`, with one product in backward where autograd would take two."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return common.products(rows, rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        both = upstream + upstream.mT
        if rows.stride(-1) == 1:
            return common.products(both, rows.mT)
        return common.products(rows.mT, both).mT


def gram(rows: Tensor) -> Tensor:
    if (
        rows.requires_grad
        and host_can_read(rows)
        and rows.numel() * rows.shape[-2] > _WORTH_A_FUNCTION
    ):
        return _Gram.apply(rows)
    return common.products(rows, rows)


def is_thin(student: Tensor, teacher: Tensor) -> bool:
    """Whether products of columns are the cheaper. They need float64, which MPS lacks."""
    columns = max(student.shape[2], teacher.shape[2])
    return student.shape[1] >= 4 * columns and student.device.type != "mps"


def inner_products(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's ‖G_s‖², ‖G_t‖² and ⟨G_s, G_t⟩ in float64, with no Gram matrix formed."""
    student, teacher = student.double().mT, teacher.double().mT
    products = gram(student), gram(teacher), common.products(student, teacher)
    first, second, cross = (each.square().sum((1, 2)) for each in products)
    return first, second, cross


def squared_distance(student: Tensor, teacher: Tensor, a: float, b: float) -> Tensor:
    """The sum over samples of ‖a S Sᵀ - b T Tᵀ‖²."""
    if is_thin(student, teacher):
        first, second, cross = inner_products(student, teacher)
        squares = (a * a * first + b * b * second - 2 * a * b * cross).sum()
        return (squares - squares.detach().clamp(max=0)).to(student.dtype)
    return torch.nn.functional.mse_loss(a * gram(student), b * gram(teacher), reduction="sum")
