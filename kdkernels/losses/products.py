"""Gram matrices and their distances, with their backwards, for the portable forms."""

import math

import torch
from torch import Tensor

from ..core import backends
from ..core.operators import opaque
from ..core.portable import WithBackward

# BLAS may add a whole row in one float32 accumulator. Past this length that shows in the loss.
_LONGEST_SUM, _PIECE = 2**16, 2**11
_FUSED = 2**18  # multiplications, up to which a compiler's own loop beats a call of BLAS
_WORTH_TWO_PASSES = 64  # rows, from which a product costs more than forming S + T and S - T


def multiply(left: Tensor, right: Tensor) -> Tensor:
    if backends.is_traced(left) and left.numel() * right.shape[-1] <= _FUSED:
        if right.stride(-2) == 1:
            return (left.unsqueeze(-2) * right.mT.unsqueeze(-3)).sum(-1)
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    return torch.bmm(left, right) if left.ndim == 3 else torch.mm(left, right)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, with a long sum taken in pieces."""
    length = left.shape[-1]
    if length <= _LONGEST_SUM:
        return multiply(left, right.mT)
    whole = length // _PIECE * _PIECE
    a, b = [x[..., :whole].unflatten(-1, (-1, _PIECE)).transpose(-2, -3) for x in (left, right)]
    return (a @ b.mT).sum(-3) + left[..., whole:] @ right[..., whole:].mT


def times(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """`left @ right`, with the order of axes in memory that `like` has."""
    return multiply(left, right) if like.stride(-1) == 1 else multiply(right.mT, left.mT).mT


def sum_of_squares(matrices: Tensor) -> Tensor:
    """Of each matrix. Each row's is taken first, as one long sum would lose digits."""
    return torch.linalg.vector_norm(matrices, dim=2, keepdim=True).square_().sum(1, keepdim=True)


def is_thin(student: Tensor, teacher: Tensor) -> bool:
    """Whether products of columns are the cheaper.

    They need float64, which MPS lacks, and which a card such as the T4 runs at 1/32 of the speed.
    """
    columns = max(student.shape[2], teacher.shape[2])
    return student.shape[1] >= (32 if student.is_cuda else 4) * columns and not student.is_mps


def column_products(student: Tensor, teacher: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """SᵀS, TᵀT and TᵀS. Their squared norms are ‖G_s‖², ‖G_t‖² and ⟨G_s, G_t⟩."""
    # A compiler lays a cast out by the order of its axes, so give it the one that is in memory.
    s, t = [x.mT.to(dtype).mT if x.stride(1) == 1 else x.to(dtype) for x in (student, teacher)]
    return [product(s.mT, s.mT), product(t.mT, t.mT), product(t.mT, s.mT)]


def _thin_distance(student: Tensor, teacher: Tensor, ratio: float) -> tuple[Tensor, Tensor, Tensor]:
    """‖S Sᵀ - ratio T Tᵀ‖², SᵀS and TᵀS. In float64, unless the host sees that little cancels."""
    for dtype in [student.dtype] * backends.host_can_read(student) + [torch.float64]:
        ss, tt, ts = column_products(student, teacher, dtype)
        first, second, cross = [sum_of_squares(x).sum(dtype=torch.float64) for x in (ss, tt, ts)]
        terms = torch.add(first, second, alpha=ratio * ratio)
        squares = torch.add(terms, cross, alpha=-2 * ratio)
        if dtype == torch.float64:
            break
        # The roundings of many entries average out. Past this ratio, five digits would not stay.
        averaged = min(math.sqrt(len(ss) * ss.shape[1]), 30)
        if 1e-20 < 0.15 * terms.item() < squares.item() * averaged < math.inf:
            break
    return squares.clamp_(min=0), ss, ts


def _with_fixed_dtype(
    student: Tensor, teacher: Tensor, ratio: float
) -> tuple[Tensor, Tensor, Tensor]:
    squares, ss, ts = _thin_distance(student, teacher, ratio)
    return squares, ss.double(), ts.double()


def _shapes(student: Tensor, teacher: Tensor, ratio: float) -> list[Tensor]:
    (samples, _, own), theirs = student.shape, teacher.shape[2]
    shapes = (), (samples, own, own), (samples, theirs, own)
    return [student.new_empty(each, dtype=torch.float64) for each in shapes]


_thin_operator = opaque("thin_distance", _with_fixed_dtype, _shapes)


def thin_gradient(student: Tensor, teacher: Tensor, own: Tensor, theirs: Tensor) -> Tensor:
    """`S @ own - T @ theirs`. This cancels only as much as the Grams do, and not its square."""
    grad = times(student, own.to(student.dtype), student)
    return grad.sub_(times(teacher, theirs.to(student.dtype), student))


def squared_distance(
    student: Tensor, teacher: Tensor, a: float, b: float, scale: Tensor | float
) -> WithBackward[Tensor]:
    """`scale` times the sum over samples of ‖a S Sᵀ - b T Tᵀ‖²."""
    ratio, scale = b / a, scale * a * a
    if is_thin(student, teacher):
        large = backends.is_traced(student) and student.is_cpu and student.numel() > _FUSED
        squares, ss, ts = (_thin_operator if large else _thin_distance)(student, teacher, ratio)

        def backward(upstream: Tensor) -> Tensor:
            factor = upstream.double() * (4 * scale)
            return thin_gradient(student, teacher, ss.mul_(factor), ts.mul_(factor * ratio))

        return (squares * scale).to(student.dtype), backward
    if student.shape == teacher.shape and student.shape[1] >= _WORTH_TWO_PASSES and ratio == 1:
        half = product(student + teacher, student - teacher)  # its symmetric part is the error
        error, size = half + half.mT, 0.5
    else:
        error, size = product(student, student).sub_(product(teacher, teacher), alpha=ratio), 1.0

    def direct(upstream: Tensor) -> Tensor:
        factor = upstream * (4 * size * scale)
        if student.shape[1] < student.shape[2]:
            return times(error.mul_(factor), student, student)
        return times(error, student, student).mul_(factor)

    return sum_of_squares(error).sum() * (size * size * scale), direct
