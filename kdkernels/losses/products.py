"""Unit vectors, Gram matrices and their distances, for the portable forms."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core import backends, maths
from ..core.layouts import with_grad_layout

# BLAS may add a whole row in one float32 accumulator. Past this length that shows in the loss.
_LONGEST_SUM, _PIECE = 2**16, 2**11


def unit(vectors: Tensor, floor: float = maths.UNIT_FLOOR, add_floor: bool = False) -> Tensor:
    """`maths.unit`, without its guards where the host can see that none is needed."""
    if backends.host_can_read(vectors):
        norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
        least, most = torch.aminmax(norm.detach())
        if most.item() < math.inf and not vectors.requires_grad:
            return vectors / (norm + floor if add_floor else norm.clamp_(min=floor))
        if most.item() < math.inf and least.item() >= floor:
            return vectors / (norm + floor if add_floor else norm)
    return maths.unit(vectors, floor, add_floor)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, with a long sum taken in pieces."""
    length = left.shape[-1]
    if length <= _LONGEST_SUM:
        return left @ right.mT
    whole = length // _PIECE * _PIECE
    a, b = [x[..., :whole].unflatten(-1, (-1, _PIECE)).transpose(-2, -3) for x in (left, right)]
    return (a @ b.mT).sum(-3) + left[..., whole:] @ right[..., whole:].mT


class _Gram(torch.autograd.Function):
    """`x @ x.mT`, with one product in backward where autograd would take two."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return product(rows, rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (rows,), symmetric = ctx.saved_tensors, upstream + upstream.mT
        return symmetric @ rows if rows.stride(-1) == 1 else (rows.mT @ symmetric).mT  # its layout


def gram(rows: Tensor) -> Tensor:
    return _Gram.apply(rows) if rows.requires_grad and backends.is_eager() else product(rows, rows)


def is_thin(student: Tensor, teacher: Tensor) -> bool:
    """Whether products of columns are the cheaper.

    They need float64, which MPS lacks, and which a card such as the T4 runs at 1/32 of the speed.
    """
    columns, device = max(student.shape[2], teacher.shape[2]), student.device.type
    return student.shape[1] >= (32 if device == "cuda" else 4) * columns and device != "mps"


def inner_products(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each sample's ‖G_s‖², ‖G_t‖² and ⟨G_s, G_t⟩ in float64, with no Gram matrix formed."""
    student, teacher = [with_grad_layout(each).double().mT for each in (student, teacher)]
    products = gram(student), gram(teacher), student @ teacher.mT
    first, second, cross = [each.square().sum((1, 2)) for each in products]
    return first, second, cross


def squared_distance(student: Tensor, teacher: Tensor, a: float, b: float, scale: float) -> Tensor:
    """`scale` times the sum over samples of ‖a S Sᵀ - b T Tᵀ‖²."""
    if is_thin(student, teacher):
        first, second, cross = inner_products(student, teacher)
        squares = (a * a * first + b * b * second - 2 * a * b * cross).sum() * scale
        return (squares - squares.detach().clamp(max=0)).to(student.dtype)
    error = gram(student).sub(gram(teacher), alpha=b / a)
    return (error * error).sum() * (scale * a * a)
