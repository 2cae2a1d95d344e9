"""Unit vectors and their distances, with their backwards, for the portable forms."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import backends, maths
from ..core.portable import WithBackward


def _nan_for_inf(norms: Tensor) -> Tensor:
    return norms.masked_fill_(norms == math.inf, math.nan)  # Inductor vectorises no nan_to_num


def unit(vectors: Tensor) -> WithBackward[Tensor]:
    """`maths.unit`, except that a norm that overflows gives NaN."""
    norm = (vectors * vectors).sum(-1, keepdim=True).sqrt_()
    factors = _nan_for_inf(norm).clamp(min=maths.UNIT_FLOOR).reciprocal_()
    units = vectors * factors

    def backward(grad: Tensor) -> Tensor:
        grad = grad.addcmul_(units, (units * grad).sum(-1, keepdim=True), value=-1)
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
) -> tuple[Tensor, Callable[[Tensor | float], Tensor], Tensor]:
    """For short rows, scaled to norm 1: the mean squared difference, or the mean distance.

    Then come its backward and each row's squared distance. Unless `guarded`, a square that
    overflows gives NaN.
    """
    (norm, usual), (other, also) = [_lengths(each, floor, guarded) for each in rows]
    own, usual = norm, usual and also
    if add_floor or not usual:
        own, other = [x + floor if add_floor else x.clamp(min=floor) for x in (norm, other)]
    units = rows[0] / own
    error = units - rows[1] / other
    squares = (error * error).sum(1, keepdim=True)
    distances = squares if squared else squares.sqrt()
    scale = 1 / (error.numel() if squared else error.shape[0])

    def backward(upstream: Any) -> Tensor:
        if usual and not add_floor:  # both then have length 1
            slopes = error.addcmul_(units, squares, value=-0.5).div_(norm)
        else:
            along = (error * units).sum(1, keepdim=True).div_(norm)
            slopes = error.div_(own).addcmul_(units, along, value=-1)
            slopes = slopes if usual else slopes.masked_fill_(norm < floor, 0)
        if not squared:
            slopes.div_(distances.masked_fill(squares == 0, 1))
        return slopes.mul_(upstream * (2 * scale if squared else scale))

    return distances.sum() * scale, backward, squares
