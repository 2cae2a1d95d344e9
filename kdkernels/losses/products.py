"""Gram matrices and their distances, with their backwards, for the portable forms."""

import math
from typing import Any

import torch
from torch import Tensor

from ..core import backends
from ..core.operators import mender
from ..core.portable import WithBackward

# BLAS may add a whole row in one float32 accumulator. Past this length that shows in the loss.
_LONGEST_SUM, _PIECE = 2**16, 2**11
_FUSED = 2**18  # multiplications, up to which a compiler's own loop beats a call of BLAS
_FEW = 2**15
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
    """Of each matrix. Of many entries no copy is made, and no long sum, which would lose digits."""
    if matrices.numel() <= _FEW:
        return (matrices * matrices).sum((1, 2), keepdim=True)
    return torch.linalg.vector_norm(matrices, dim=2, keepdim=True).square_().sum(1, keepdim=True)


def is_thin(student: Tensor, teacher: Tensor, in_float64: bool) -> bool:
    """Whether products of columns are the cheaper.

    They may need float64, which MPS lacks, and which a card such as the T4 runs at 1/32 the speed.
    """
    columns = max(student.shape[2], teacher.shape[2])
    least = 32 if student.is_cuda else 4 if in_float64 else 3
    return student.shape[1] >= least * columns and not student.is_mps


def column_products(student: Tensor, teacher: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """SᵀS, TᵀT and TᵀS. Their squared norms are ‖G_s‖², ‖G_t‖² and ⟨G_s, G_t⟩."""
    # A compiler lays a cast out by the order of its axes, so give it the one that is in memory.
    s, t = [x.mT.to(dtype).mT if x.stride(1) == 1 else x.to(dtype) for x in (student, teacher)]
    return [product(s.mT, s.mT), product(t.mT, t.mT), product(t.mT, s.mT)]


def _thin_terms(student: Tensor, teacher: Tensor, ratio: float, dtype: torch.dtype) -> list[Tensor]:
    """‖S Sᵀ - ratio T Tᵀ‖², SᵀS, TᵀS, and the positive terms of the first."""
    ss, tt, ts = column_products(student, teacher, dtype)
    first, second, cross = [sum_of_squares(x).sum(dtype=torch.float64) for x in (ss, tt, ts)]
    terms = torch.add(first, second, alpha=ratio * ratio)
    return [torch.add(terms, cross, alpha=-2 * ratio), ss, ts, terms]


def _mend(
    squares: Tensor,
    ss: Tensor,
    ts: Tensor,
    terms: Tensor,
    student: Tensor,
    teacher: Tensor,
    ratio: float,
) -> None:
    """The roundings of many entries average out. Past this ratio, five digits would not stay."""
    averaged = min(math.sqrt(ss.shape[0] * ss.shape[1]), 30)
    if not 1e-20 < 0.15 * terms.item() < squares.item() * averaged < math.inf:
        again = _thin_terms(student, teacher, ratio, torch.float64)
        for old, new in zip((squares, ss, ts), again, strict=False):
            old.copy_(new)


_mend_operator = mender("thin_mend", _mend, "squares", "ss", "ts")


def _thin_distance(student: Tensor, teacher: Tensor, ratio: float) -> list[Tensor]:
    """The first three of `_thin_terms`. In float64, unless a CPU sees that little cancels."""
    seen = backends.host_can_read(student)
    if not (seen or (student.is_cpu and backends.is_traced(student))):
        return _thin_terms(student, teacher, ratio, torch.float64)[:3]
    found = _thin_terms(student, teacher, ratio, student.dtype)
    if student.dtype != torch.float64:
        mend: Any = _mend if seen else _mend_operator
        mend(*found, student, teacher, ratio)
    return found[:3]


def thin_gradient(student: Tensor, teacher: Tensor, own: Tensor, theirs: Tensor) -> Tensor:
    """`S @ own - T @ theirs`. This cancels only as much as the Grams do, and not its square."""
    grad = times(student, own.to(student.dtype), student)
    return grad.sub_(times(teacher, theirs.to(student.dtype), student))


def squared_distance(
    student: Tensor, teacher: Tensor, a: float, b: float, scale: Tensor | float
) -> WithBackward[Tensor]:
    """`scale` times the sum over samples of ‖a S Sᵀ - b T Tᵀ‖²."""
    ratio, scale = b / a, scale * a * a
    if is_thin(student, teacher, in_float64=False):
        squares, ss, ts = _thin_distance(student, teacher, ratio)

        def backward(upstream: Tensor) -> Tensor:
            factor = upstream.to(ss.dtype) * (4 * scale)
            return thin_gradient(student, teacher, ss.mul_(factor), ts.mul_(factor * ratio))

        return (squares.clamp(min=0) * scale).to(student.dtype), backward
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
