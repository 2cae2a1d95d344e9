"""Unit vectors, without the reference's guards where the host can see that none is needed."""

import torch
from torch import Tensor

from ..backends import host_can_read
from ..reference import common


def unit(vectors: Tensor, floor: float = common.UNIT_FLOOR, add_floor: bool = False) -> Tensor:
    if host_can_read(vectors) and vectors.numel():
        norm = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
        if not vectors.requires_grad:
            return vectors / (norm + floor if add_floor else norm.clamp_(min=floor))
        if norm.detach().min().item() >= floor:
            return vectors / (norm + floor if add_floor else norm)
    return common.unit(vectors, floor, add_floor)
