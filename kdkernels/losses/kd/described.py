"""Logits that are described, and not held: by a last layer and its input, or by their largest."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core import arguments, backends
from ...core.maths import at_least_float32


@dataclass(frozen=True, eq=False)
class LazyLogits:
    """`softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`, never formed whole."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    _: KW_ONLY
    scale: float = 1.0
    softcap: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.hidden.shape[:-1], self.weight.shape[0]

    def dense(self) -> Tensor:
        """The logits themselves."""
        hidden = self.hidden.to(self.weight.dtype)
        bias = None if self.bias is None else self.bias.to(self.weight.dtype)
        return capped(F.linear(hidden, self.weight, bias), self.scale, self.softcap)


def capped(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    if softcap:
        return (logits * (scale / softcap)).tanh_() * softcap
    return logits if scale == 1 else logits * scale


@dataclass(frozen=True, eq=False)
class TopK:
    """A teacher's likeliest classes, and their log-probabilities among all, at the temperature."""

    indices: Tensor
    log_probs: Tensor


def shape_of(student: Any, teacher: Any, dim: int | None, binary: bool) -> tuple[Any, Tensor]:
    """Check the two sides. Return the logits' shape, and a tensor on the student's device."""
    known = isinstance(student, (Tensor, LazyLogits))
    if not (known and isinstance(teacher, (Tensor, LazyLogits, TopK))):
        raise TypeError(
            "kd_loss takes two tensors of logits or LazyLogits, or a TopK for the teacher. "
            "For a model output, pass `.logits`."
        )
    for side in (student, teacher):
        if isinstance(side, LazyLogits):
            _check_lazy(side)
    shape = tuple(student.shape)
    if binary or dim not in (None, -1, len(shape) - 1):
        raise ValueError("LazyLogits and TopK have their classes last: leave dim and binary out")
    if isinstance(teacher, TopK):
        _check_top(teacher.indices, teacher.log_probs, shape)
    elif tuple(teacher.shape) != shape:
        raise ValueError(
            f"the student's logits have shape {shape} and the teacher's {tuple(teacher.shape)}; "
            "both need the same samples and classes. Slice a padded vocabulary, as in weight[:V]."
        )
    return shape, student if isinstance(student, Tensor) else student.hidden


def _check_lazy(side: LazyLogits) -> None:
    hidden, weight, bias = side.hidden, side.weight, side.bias
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        advice = "the weight is (classes, width), as nn.Linear has it"
        raise arguments.mismatch("hidden", hidden, "weight", weight, advice)
    if bias is not None and bias.shape != weight.shape[:1]:
        raise arguments.mismatch("bias", bias, "weight", weight, "give one for each class")
    if not weight.is_floating_point():
        raise TypeError(f"the weight is {weight.dtype}: dequantise it, or pass the logits")
    arguments.same_device(hidden, weight, "weight")
    if not (0 < side.scale < 1e30 and (side.softcap is None or 0 < side.softcap < 1e30)):
        raise ValueError("scale and softcap must be finite and above 0, or softcap None")


def _check_top(indices: Tensor, log_probs: Tensor, shape: tuple[int, ...]) -> None:
    if indices.is_floating_point() or not log_probs.is_floating_point():
        raise TypeError("TopK takes integer indices first, and then log-probabilities")
    alike = indices.shape == log_probs.shape and indices.shape[:-1] == shape[:-1]
    if not (alike and indices.ndim and 0 < indices.shape[-1] <= shape[-1]):
        advice = f"both need the shape {shape[:-1]} and then k, from 1 to {shape[-1]}"
        raise arguments.mismatch("TopK's indices", indices, "its log_probs", log_probs, advice)


def checked(top: TopK, classes: int, weight: Tensor | None, device: torch.device) -> TopK:
    """Raise for a wrong row that counts. Where the host cannot look, make it NaN."""
    indices, log_probs = top.indices.long(), at_least_float32(top.log_probs)
    ordered, total = indices.sort(-1).values, log_probs.detach().logsumexp(-1)
    slack = max(8 * torch.finfo(top.log_probs.dtype).eps, 1e-4)  # for their rounding
    faults = {
        "an index that is no class": (ordered[..., 0] < 0) | (ordered[..., -1] >= classes),
        "a repeated index": (ordered[..., 1:] == ordered[..., :-1]).any(-1),
        "probabilities that sum to more than 1: pass values of log_softmax": ~(total <= slack),
    }
    wrong = torch.zeros_like(total, dtype=torch.bool)
    for fault, rows in faults.items():
        counted = rows if weight is None else rows & (weight.to(rows.device) != 0)
        if backends.host_can_read(counted) and counted.any():
            raise ValueError(f"TopK has a row with {fault}")
        wrong = wrong | counted
    log_probs = log_probs.masked_fill(wrong[..., None], math.nan)
    return TopK(indices.clamp(0, classes - 1).to(device), log_probs.to(device))


def outcomes(student: Tensor, top: TopK, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
    """Both sides' logits over k + 1 outcomes: those classes, and all the rest as one."""
    picked, log_probs = student.gather(-1, top.indices), top.log_probs.to(student.dtype)
    if top.indices.shape[-1] == student.shape[-1]:
        return picked, log_probs * temperature
    # A finite floor keeps the gradient from NaN, if all the other classes are -inf.
    others = (student.scatter(-1, top.indices, -1e30) / temperature).logsumexp(-1, keepdim=True)
    # Below one rounding, nothing is known of the rest but that it is not 0.
    rest = (-log_probs.logsumexp(-1, keepdim=True).expm1()).clamp(min=2.0**-24).log()
    teacher = torch.cat([log_probs, rest.to(student.dtype)], -1)
    return torch.cat([picked, others * temperature], -1), teacher * temperature
