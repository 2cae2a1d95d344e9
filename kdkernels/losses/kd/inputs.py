"""What KD's formula, portable form and kernels are given."""

from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ...core import T

Number = float | Tensor
COEFFICIENTS = "temperature", "kd_weight", "ce_weight"


class Inputs(NamedTuple, Generic[T]):
    student: T
    teacher: T
    labels: T | None = None
    weight: T | None = None
    # Each of these, if it is there, replaces the option of its name.
    temperature: T | None = None
    kd_weight: T | None = None
    ce_weight: T | None = None


class Options(NamedTuple):
    dim: int
    ignore_index: int
    reduction: str
    temperature: float
    kd_weight: float
    ce_weight: float
    beta: float


def coefficients(layer: Inputs[Tensor], options: Options) -> list[Number]:
    held = layer.temperature
    if held is None and layer.kd_weight is None and layer.ce_weight is None:
        return [options.temperature, options.kd_weight, options.ce_weight]
    held = held if held is None else torch.where(held > 0, held, torch.nan)
    tensors = held, layer.kd_weight, layer.ce_weight
    both = zip(tensors, (options.temperature, options.kd_weight, options.ce_weight), strict=True)
    return [number if x is None else x.to(layer.student.dtype) for x, number in both]


def without_classes(shape: tuple[int, ...], dim: int) -> tuple[int, ...]:
    return shape[:dim] + shape[dim + 1 :]
