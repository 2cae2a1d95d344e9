"""The flow of solution procedure: plain batched products, on every backend."""

from torch import Tensor

from ..reference import fsp
from .layouts import kept


def formula(
    s_first: Tensor, t_first: Tensor, s_second: Tensor, t_second: Tensor, mode: str
) -> Tensor:
    return fsp.formula(kept(s_first), kept(t_first), kept(s_second), kept(t_second), mode)
