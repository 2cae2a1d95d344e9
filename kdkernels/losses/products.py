"""Unit vectors, Gram matrices and their distances, with their backwards, for portable forms."""

import math

import torch
from torch import Tensor

from ..core import backends, maths
from ..core.operators import opaque
from ..core.portable import WithBackward

# BLAS may add a whole row in one float32 accumulator. Past this length that shows in the loss.
_LONGEST_SUM, _PIECE = 2**16, 2**11
_FUSED = 2**18  # multiplications, up to which a compiler's own loop beats a call of BLAS
_WORTH_TWO_PASSES = 64  # rows, from which a product costs more than forming S + T and S - T


def multiply(left: Tensor, right: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and left.numel() * right.shape[-1] <= _FUSED:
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


def _nan_for_inf(norms: Tensor) -> Tensor:
    return norms.nan_to_num_(math.nan, math.nan)


def unit(vectors: Tensor, dim: int) -> WithBackward[Tensor]:
    """`maths.unit` along `dim`. A norm that overflows gives NaN."""
    norm = (vectors * vectors).sum(dim, keepdim=True).sqrt_()
    factors = _nan_for_inf(norm).clamp(min=maths.UNIT_FLOOR).reciprocal_()
    units = vectors * factors

    def backward(grad: Tensor) -> Tensor:
        grad = grad.addcmul_(units, (units * grad).sum(dim, keepdim=True), value=-1)
        return grad.mul_(factors * (norm >= maths.UNIT_FLOOR))

    return units, backward


def _lengths(rows: Tensor, floor: float, guarded: bool) -> tuple[Tensor, bool]:
    """Each row's norm, and whether the host saw that all are finite and above the floor."""
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    if backends.host_can_read(rows):
        least, most = torch.aminmax(norms)
        if least.item() >= floor and most.item() < math.inf:
            return norms, True
    return maths.norm(rows) if guarded else _nan_for_inf(norms), False


def unit_distance(
    rows: tuple[Tensor, Tensor],
    floor: float,
    add_floor: bool = False,
    squared: bool = True,
    guarded: bool = True,
) -> WithBackward[Tensor]:
    """For short rows, scaled to norm 1: the mean squared difference, or the mean distance.

    Unless `guarded`, a square that overflows gives NaN.
    """
    (norm, usual), (their_norm, also) = [_lengths(each, floor, guarded) for each in rows]
    if usual := usual and also and not add_floor:
        units, theirs = rows[0] / norm, rows[1] / their_norm
    else:
        own, other = [
            1 / (x + floor if add_floor else x.clamp(min=floor)) for x in (norm, their_norm)
        ]
        units, theirs = rows[0] * own, rows[1] * other
    error = units - theirs
    squares = (error * error).sum(1, keepdim=True)
    scale = 1 / (error.numel() if squared else len(error))

    def backward(upstream: Tensor) -> Tensor:
        if usual:  # both then have length 1
            slopes = error.addcmul_(units, squares, value=-0.5).div_(norm)
        else:
            short = norm < floor
            along = ((error * units).sum(1, keepdim=True) / (own * norm)).masked_fill_(short, 0)
            slopes = error.addcmul_(units, along, value=-1).mul_(own.masked_fill(short, 0))
        if not squared:
            slopes.div_(squares.sqrt().masked_fill_(squares == 0, 1))
        return slopes.mul_(upstream * (2 * scale if squared else scale))

    return (squares if squared else squares.sqrt()).sum() * scale, backward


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
    readable = backends.host_can_read(student)
    for dtype in [student.dtype] * readable + [torch.float64]:
        ss, tt, ts = column_products(student, teacher, dtype)
        first, second, cross = [sum_of_squares(x).sum(dtype=torch.float64) for x in (ss, tt, ts)]
        terms = torch.add(first, second, alpha=ratio * ratio)
        squares = torch.add(terms, cross, alpha=-2 * ratio)
        averaged = min(math.sqrt(len(ss) * ss.shape[1]), 30) if readable else 0  # roundings
        if (
            dtype == torch.float64
            or 1e-20 < 0.15 * terms.item() < squares.item() * averaged < math.inf
        ):
            break
    return squares.clamp_(min=0), ss, ts


def _in_float64(student: Tensor, teacher: Tensor, ratio: float) -> tuple[Tensor, Tensor, Tensor]:
    squares, ss, ts = _thin_distance(student, teacher, ratio)
    return squares, ss.double(), ts.double()


def _shapes(student: Tensor, teacher: Tensor, ratio: float) -> list[Tensor]:
    (samples, _, own), theirs = student.shape, teacher.shape[2]
    shapes = (), (samples, own, own), (samples, theirs, own)
    return [student.new_empty(each, dtype=torch.float64) for each in shapes]


_thin_operator = opaque("thin_distance", _in_float64, _shapes)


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
        large = torch.compiler.is_compiling() and student.is_cpu and student.numel() > _FUSED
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
