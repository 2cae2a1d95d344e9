"""KD with a side that is described, a slice of the rows at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...core import Job, arguments, backends, projection, slicing
from ...core.job import Composite
from ...core.maths import at_least_float32, divisor
from . import described
from .described import LazyLogits, TopK
from .forms import KD, cross_entropy
from .inputs import Inputs, Options, coefficients

# With fewer rows, a slice's products wait for the weights and their gradient to come from memory.
LEAST_ROWS = {"cpu": 256, "other": 768}
_CACHED = 2**19  # logits that the portable form takes at once, so that its passes stay in the cache


class _Side(NamedTuple):
    """One side, as the flat tensors and numbers that slicing takes."""

    kind: str
    rows: Tensor  # hidden states, logits or log-probabilities
    indices: Tensor | None = None
    head: tuple[Tensor | None, ...] = (None, None, None)  # the arguments of `projection.linear`
    numbers: tuple[float, float] = (1.0, 0.0)  # the scale, and the soft cap or 0


def composite(
    layer: Inputs[Any], options: Options, shape: tuple[int, ...], like: Tensor
) -> Composite:
    if isinstance(layer.teacher, TopK):
        top = described.checked(layer.teacher, shape[-1], layer.weight, like.device)
        layer = Inputs(layer.student, top, *layer[2:])
    reference = functools.partial(_whole, KD.reference, layer, options)
    return Composite(functools.partial(_value, layer, options, shape), reference)


def _whole(form: Callable[..., Tensor], layer: Inputs[Any], options: Options) -> Tensor:
    student, teacher = [x.dense() if isinstance(x, LazyLogits) else x for x in layer[:2]]
    return _on_logits(form, Inputs(student, teacher, *layer[2:]), options)


def _on_logits(form: Callable[..., Tensor], layer: Inputs[Any], options: Options) -> Tensor:
    if not isinstance(layer.teacher, TopK):
        teacher = layer.teacher.to(layer.student.device)
        return form(Job([Inputs(layer.student, teacher, *layer[2:])], options))
    layer = Inputs(at_least_float32(_live(layer.student, layer.weight)), *layer[1:])
    temperature, _, ce_weight = coefficients(layer, options)
    top = TopK(layer.teacher.indices, _live(layer.teacher.log_probs, layer.weight))
    student, teacher = described.outcomes(layer.student, top, temperature)
    loss = form(Job([Inputs(student, teacher, None, *layer[3:])], options))
    return loss if layer.labels is None else loss + ce_weight * cross_entropy(layer, options)


def _live(rows: Tensor, weight: Tensor | None) -> Tensor:
    """NaN in a row of weight 0 must reach no gradient."""
    if weight is None or weight.requires_grad:
        return rows
    return torch.where(weight.to(rows.device)[..., None] != 0, rows, 0)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _flat(side: Any) -> _Side:
    if isinstance(side, TopK):
        return _Side("top", _as_rows(side.log_probs), _as_rows(side.indices))
    if isinstance(side, Tensor):
        return _Side("dense", _as_rows(arguments.floating(side, "logits")))
    weight, dtype = side.weight, side.weight.dtype
    if backends.is_autocast(weight) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(weight.device.type)
    head = weight, side.bias, weight.detach().to(dtype) if dtype != weight.dtype else None
    numbers = side.scale, side.softcap or 0.0
    return _Side("lazy", _as_rows(side.hidden).to(dtype), None, head, numbers)


def _value(layer: Inputs[Any], options: Options, shape: tuple[int, ...]) -> Tensor:
    own, theirs, count = _flat(layer.student), _flat(layer.teacher), math.prod(shape[:-1])
    if not count or not slicing.can_slice([own.rows, *own.head, theirs.rows, *theirs.head]):
        return _whole(KD, layer, options)
    labels = None if layer.labels is None else layer.labels.reshape(-1)
    weight = None if layer.weight is None else layer.weight.expand(shape[:-1]).reshape(-1)
    one = own.rows.new_ones((), dtype=slicing.loss_dtype([own.rows, theirs.rows]))
    temperature, kd_weight, ce_weight = [
        one * x for x in coefficients(Inputs(one, *layer[1:]), options)
    ]
    if options.reduction == "mean":  # each slice takes a sum
        kd_weight = kd_weight / (count if weight is None else divisor(weight, one.dtype))
        if labels is not None:
            labelled = labels != options.ignore_index
            ce_weight = ce_weight / divisor(
                labelled if weight is None else labelled * weight, one.dtype
            )
    rowwise = own.rows, theirs.rows, theirs.indices, labels, weight
    shared = *own.head, *theirs.head, temperature, kd_weight, ce_weight
    numbers = *own.numbers, *theirs.numbers, options.beta, options.ignore_index
    rows = slicing.rows_for(3 * shape[-1], own.rows)  # two sides' logits, and a gradient
    if "lazy" in (own.kind, theirs.kind):
        rows = max(rows, LEAST_ROWS["cpu" if one.is_cpu else "other"])
    if options.reduction != "none":
        recipe = f"kd {own.kind} {theirs.kind}"
        return slicing.total(recipe, numbers, rowwise, shared, rows, drop=weight is not None)
    # Each row may get its own upstream gradient, so backward forms the logits again.
    run, parts = functools.partial(_slice, own.kind, theirs.kind, "none", numbers), []
    for start in range(0, count, rows):
        cut = [x if x is None else x[start : start + rows] for x in rowwise]
        parts.append(checkpoint(run, *cut, *shared, use_reentrant=False))
    return torch.cat(parts).view(shape[:-1])


def _slice(
    own: str, theirs: str, reduction: str, numbers: Sequence[float], *tensors: Any
) -> Tensor:
    (student, teacher, indices, labels, weight), shared = tensors[:5], tensors[5:]
    if own == "lazy":
        student = projection.linear(_live(student, weight), *shared[:3])
        student = described.capped(student, *numbers[:2])
    if theirs == "lazy":
        teacher = projection.linear(_live(teacher, weight), *shared[3:6])
        teacher, theirs = described.capped(teacher, *numbers[2:4]), "dense"
    rows, portable = max(_CACHED // student.shape[1], 1), not backends.uses_kernels(student)
    if portable and student.is_cpu and reduction == "sum" and rows < len(student):
        # glibc keeps up to twice the largest block that it has seen freed. Without one, it would
        # return the temporaries after each piece, and take a page fault for each 4 KiB again.
        np.empty(30 * 2**20, np.uint8)
        rowwise, rest = (student, teacher, indices, labels, weight), (*[None] * 6, *shared[6:])
        return slicing.total(f"kd dense {theirs}", numbers, rowwise, rest, rows)
    side = TopK(indices, teacher) if theirs == "top" else teacher
    options = Options(1, int(numbers[5]), reduction, 1.0, 1.0, 1.0, numbers[4])
    return _on_logits(KD, Inputs(student, side, labels, weight, *shared[6:]), options)


for _own, _theirs in itertools.product(("dense", "lazy"), ("dense", "lazy", "top")):
    slicing.register(f"kd {_own} {_theirs}", functools.partial(_slice, _own, _theirs, "sum"))
