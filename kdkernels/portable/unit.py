"""Unit vectors, without the reference's guards where the host can see that none is needed."""

import torch
from torch import Tensor

from ..backends import host_can_read
from ..reference import common


def unit(vectors: Tensor, floor: float = common.UNIT_FLOOR, add_floor: bool = False) -> Tensor:
    if not host_can_read(vectors) or not vectors.numel():
        return common.unit(vectors, floor, add_floor)
    if not vectors.requires_grad:
        norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
        return vectors / (norm + floor if add_floor else norm.clamp(min=floor))
    squares = (vectors * vectors).sum(-1, keepdim=True)
    if squares.detach().min().item() > floor * floor:
        return vectors / (squares.sqrt() + floor) if add_floor else vectors * squares.rsqrt()
    return common.unit(vectors, floor, add_floor)
