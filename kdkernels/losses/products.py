"""Unit vectors, Gram matrices and their distances, with their backwards, for portable forms."""

import math

import torch
from torch import Tensor

from ..core import backends, maths
from ..core.portable import WithBackward

# BLAS may add a whole row in one float32 accumulator. Past this length that shows in the loss.
_LONGEST_SUM, _PIECE = 2**16, 2**11
_WORTH_TWO_PASSES = 64  # rows, from which a product costs more than forming S + T and S - T


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT`, with a long sum taken in pieces."""
    length = left.shape[-1]
    if length <= _LONGEST_SUM:
        return (torch.bmm if left.ndim == 3 else torch.mm)(left, right.mT)
    whole = length // _PIECE * _PIECE
    a, b = [x[..., :whole].unflatten(-1, (-1, _PIECE)).transpose(-2, -3) for x in (left, right)]
    return (a @ b.mT).sum(-3) + left[..., whole:] @ right[..., whole:].mT


def times(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    """`left @ right`, with the order of axes in memory that `like` has."""
    return torch.bmm(left, right) if like.stride(2) == 1 else torch.bmm(right.mT, left.mT).mT


def sum_of_squares(matrices: Tensor) -> Tensor:
    """Of each matrix. Each row's is taken first, as one long sum would lose digits."""
    return torch.linalg.vector_norm(matrices, dim=2, keepdim=True).square_().sum(1, keepdim=True)


def unit(vectors: Tensor, dim: int) -> WithBackward[Tensor]:
    """`maths.unit` along `dim`. A norm that overflows gives NaN."""
    norm = (vectors * vectors).sum(dim, keepdim=True).sqrt_()
    factors = norm.clamp(min=maths.UNIT_FLOOR).reciprocal_().add_(norm, alpha=0)
    units = vectors * factors

    def backward(grad: Tensor) -> Tensor:
        grad = grad.addcmul_(units, (units * grad).sum(dim, keepdim=True), value=-1)
        return grad.mul_(factors * (norm >= maths.UNIT_FLOOR))

    return units, backward


def unit_distance(
    student: Tensor, teacher: Tensor, floor: float, add_floor: bool = False, squared: bool = True
) -> WithBackward[Tensor]:
    """For short rows, scaled to norm 1: the mean squared difference, or the mean distance."""
    both = torch.stack((student, teacher))
    norms, usual = torch.linalg.vector_norm(both, dim=2, keepdim=True), False
    if backends.host_can_read(both):
        least, most = torch.aminmax(norms)
        usual = least.item() >= floor and most.item() < math.inf
    norms = norms if usual else maths.norm(both)
    divisors = norms + floor if add_floor else norms if usual else norms.clamp(min=floor)
    units, theirs = both.div_(divisors).unbind()
    error = units - theirs
    squares = (error * error).sum(1, keepdim=True)
    scale = 1 / (error.numel() if squared else len(error))

    def backward(upstream: Tensor) -> Tensor:
        if usual and not add_floor:  # both then have length 1
            slopes = error.addcmul_(units, squares, value=-0.5).div_(norms[0])
        else:
            along = (error * units).sum(1, keepdim=True) * (divisors[0] / norms[0])
            slopes = error.addcmul_(units, along, value=-1).div_(divisors[0])
            slopes.masked_fill_(norms[0] < floor, 0)
        if squared:
            return slopes.mul_(upstream * (2 * scale))
        return slopes.mul_(upstream * scale / squares.sqrt().masked_fill_(squares == 0, 1))

    return (squares if squared else squares.sqrt()).sum() * scale, backward


def is_thin(student: Tensor, teacher: Tensor) -> bool:
    """Whether products of columns are the cheaper.

    They need float64, which MPS lacks, and which a card such as the T4 runs at 1/32 of the speed.
    """
    columns = max(student.shape[2], teacher.shape[2])
    return student.shape[1] >= (32 if student.is_cuda else 4) * columns and not student.is_mps


def column_products(student: Tensor, teacher: Tensor) -> list[Tensor]:
    """SᵀS, TᵀT and TᵀS in float64. Their squared norms are ‖G_s‖², ‖G_t‖² and ⟨G_s, G_t⟩."""
    s, t = student.double(), teacher.double()
    return [torch.bmm(s.mT, s), torch.bmm(t.mT, t), torch.bmm(t.mT, s)]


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
        ss, tt, ts = column_products(student, teacher)
        first, second, cross = [torch.dot(x.flatten(), x.flatten()) for x in (ss, tt, ts)]
        squares = (first + ratio * ratio * second - 2 * ratio * cross).clamp(min=0)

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
