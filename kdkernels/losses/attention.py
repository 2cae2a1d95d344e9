"""Attention transfer: where the features are strong (Zagoruyko and Komodakis, 2017)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, Pair, arguments, backends
from ..core.maths import UNIT_FLOOR, matrices, mean, norm, unit, widest
from ..core.operators import mender
from ..core.portable import WithBackward, symmetric
from .unit_vectors import unit_distance

# Maps nearer than this leave float32 too few digits of their difference.
_NEAR = 0.03
_GROUP = 16  # channels, each a run in memory, that a CPU's prefetcher can follow at once


class Options(NamedTuple):
    p: float
    variant: str


def floor_of(variant: str) -> float:
    return 1e-6 if variant == "zoo" else UNIT_FLOOR


def _bases(features: Tensor, variant: str) -> Tensor:
    return features.abs() if variant == "zoo" else features


def energy(features: Tensor, options: Options) -> Tensor:
    """(N, C, ...) as a map (N, P)."""
    powers = matrices(_bases(features, options.variant)).pow(options.p).sum(1)
    return powers / max(features.shape[1], 1) if options.variant == "code" else powers


def formula(layer: Pair[Tensor], options: Options) -> Tensor:
    floor, add_floor = floor_of(options.variant), options.variant == "zoo"
    student = unit(energy(layer.student, options), floor, add_floor)
    teacher = unit(energy(layer.teacher, options), floor, add_floor)
    return mean(norm(student - teacher) if options.variant == "paper" else (student - teacher) ** 2)


def _powers(features: Tensor, options: Options) -> Tensor:
    """torch's `pow` is quick only up to 3."""
    if options.p % 2:
        return _bases(features, options.variant).pow(options.p)
    return features * features if options.p == 2 else (features * features).pow_(options.p / 2)


def _channel_sums(x: Tensor, options: Options) -> Tensor:
    """Of the powers. A CPU waits for memory here, so read few runs at once and write little."""
    channels_last = x.stride(1) == 1
    if options.p == 2 and backends.host_can_read(x):
        if channels_last:
            return torch.linalg.vector_norm(x, dim=1).square_()
        if x.numel() >= 2**19:
            first, *rest = x.chunk(4, 1)
            squares = first * first
            for part in rest:
                squares[:, : part.shape[1]].addcmul_(part, part)
            return squares.sum(1)
    powers = _powers(x, options)
    if x.is_cpu and backends.is_traced(x) and not channels_last and x.numel() > 2**18:
        groups = x.shape[1] // _GROUP
        grouped = powers[:, : groups * _GROUP].unflatten(1, (groups, _GROUP))
        return grouped.sum(2).sum(1) + powers[:, groups * _GROUP :].sum(1)
    return powers.sum(1)


def _on_maps(
    student: Tensor, teacher: Tensor, options: Options, guarded: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, its slope in each position's sum of powers, and each sample's squared distance.

    Past p = 2 a slope can leave float32's range, so there its root of degree p - 1 stands for it.
    """
    (p, variant), samples = options, student.shape[0]
    own, theirs = [_channel_sums(x, options).reshape(samples, -1) for x in (student, teacher)]
    floor = floor_of(variant) * (student.shape[1] if variant == "code" else 1)
    value, backward, squares = unit_distance(
        (own, theirs), floor, variant == "zoo", variant != "paper", guarded
    )
    slopes = backward(p)
    return value, slopes.abs().pow_(1 / (p - 1)).copysign_(slopes) if p > 2 else slopes, squares


def _in_float64(student: Tensor, teacher: Tensor, options: Options) -> list[Tensor]:
    wide = widest(student), widest(teacher)
    # The sixth power of any float32 is within float64's range.
    found = _on_maps(*wide, options, guarded=options.p > 3 or wide[0] is student)
    return [x.to(student.dtype) for x in found[:2]]


def _mend(
    value: Tensor,
    slopes: Tensor,
    squares: Tensor,
    student: Tensor,
    teacher: Tensor,
    p: float,
    variant: str,
) -> None:
    """Compute again in float64 if float32 was not enough."""
    distance = squares.amin().item() if variant == "paper" else value.item() * slopes.shape[1]
    if not distance > _NEAR**2:
        again = _in_float64(student, teacher, Options(p, variant))
        value.copy_(again[0])
        slopes.copy_(again[1])


_mend_operator = mender("attention_mend", _mend, "value", "slopes")


@symmetric
def portable(layer: Pair[Tensor], options: Options) -> WithBackward[Tensor]:
    """The maps are summed in float64, unless a CPU finds that float32 was enough."""
    (student, teacher, _), (p, variant) = layer, options
    seen = backends.host_can_read(student)
    # In a compiled graph, a few sums in float64 take less time than a look.
    if seen or (student.is_cpu and backends.is_traced(student) and not _are_few(student, teacher)):
        value, slopes, squares = _on_maps(student, teacher, options)
        (_mend if seen else _mend_operator)(value, slopes, squares, student, teacher, p, variant)
    else:
        value, slopes = _in_float64(student, teacher, options)

    def backward(upstream: Tensor) -> Tensor:
        factors = slopes.view(student.shape[0], 1, *student.shape[2:])
        if p == 2:
            return student * (factors * upstream)
        bases = _bases(student, variant)
        bases, factors = (bases * factors.abs(), factors.sign()) if p > 2 else (bases, factors)
        powers = bases.pow(p - 1).mul_(factors * upstream)
        return powers.mul_(student.sign()) if variant == "zoo" else powers

    return value, backward


def _are_few(student: Tensor, teacher: Tensor) -> bool:
    """Inductor's float64 is slowest along the axis that is in memory."""
    return student.numel() + teacher.numel() <= (2**13 if student.stride(1) == 1 else 2**19)


def _kernels() -> Kernels[Pair[Tensor], Options]:
    from ..kernels.attention.plan import Call

    return Call


ATTENTION = Loss("attention", Pair, Options, formula, portable, _kernels, formula_cancels=True)


@ATTENTION.function
def attention_transfer_loss(
    student: Features,
    teacher: Features,
    p: float = 2,
    *,
    variant: str = "code",
    per_layer: bool = False,
) -> Job:
    """The mean squared difference of the unit maps of `features**p`, averaged over channels.

    `variant="paper"` takes each sample's unsquared distance, and `"zoo"` takes `abs(features)`.
    """
    p = arguments.number(p, "p")
    if not 1 <= p <= 64:
        raise ValueError(f"p must be from 1 to 64, not {p}. Below 1 the gradient at 0 is infinite.")
    if variant not in ("code", "paper", "zoo"):
        raise ValueError(f"unknown variant {variant!r}: choose 'code', 'paper' or 'zoo'")
    layers = arguments.pairs(student, teacher, same_positions=True)
    needs_sign = p % 1 != 0 and variant != "zoo"
    if needs_sign and any([arguments.is_seen_negative(x) for s, t, _ in layers for x in (s, t)]):
        raise ValueError(
            f"the features have negative entries, which have no real power p={p}. "
            "Pass a whole p, the features' abs(), or variant='zoo'."
        )
    return Job(layers, Options(p, variant), per_layer)


class AttentionTransferLoss(nn.Module):
    """See `functional.attention_transfer_loss`."""

    def __init__(self, p: float = 2, *, variant: str = "code") -> None:
        super().__init__()
        self.p, self.variant = p, variant

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        p, variant = self.p, self.variant
        return attention_transfer_loss(student, teacher, p, variant=variant, per_layer=per_layer)
