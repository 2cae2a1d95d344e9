"""Attention transfer: where the features are strong (Zagoruyko and Komodakis, 2017)."""

from typing import NamedTuple

from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, Pair, arguments, backends
from ..core.maths import UNIT_FLOOR, matrices, mean, norm, unit, widest
from ..core.operators import opaque
from ..core.portable import WithBackward, symmetric
from .unit_vectors import unit_distance

# Maps nearer than this leave float32 too few digits of their difference.
_NEAR = 0.03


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


def _on_maps(
    student: Tensor, teacher: Tensor, options: Options, guarded: bool = False
) -> tuple[Tensor, Tensor]:
    """The loss, and its slope in each position's sum of powers."""
    (p, variant), samples = options, student.shape[0]
    sums = [(x * x if p == 2 else _bases(x, variant).pow(p)).sum(1) for x in (student, teacher)]
    maps = sums[0].reshape(samples, -1), sums[1].reshape(samples, -1)
    floor = floor_of(variant) * (student.shape[1] if variant == "code" else 1)
    value, slopes = unit_distance(maps, floor, variant == "zoo", variant != "paper", guarded)
    return value, slopes(value.new_full((), p))


def _in_float64(student: Tensor, teacher: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    wide = widest(student), widest(teacher)
    # The fourth power of any float32 is within float64's range.
    value, slopes = _on_maps(*wide, options, guarded=options.p != 2 or wide[0] is student)
    # The slopes of higher powers can leave float32's range.
    return value.to(student.dtype), slopes.to(student.dtype) if options.p == 2 else slopes


def _is_enough(value: Tensor, slopes: Tensor) -> bool:
    return value.item() * slopes.shape[1] > _NEAR**2


def _mend(value: Tensor, slopes: Tensor, student: Tensor, teacher: Tensor, variant: str) -> None:
    if not _is_enough(value, slopes):
        again, their_slopes = _in_float64(student, teacher, Options(2, variant))
        value.copy_(again)
        slopes.copy_(their_slopes)


_mended = opaque("attention_mend", _mend, lambda *_: None, mutates=("value", "slopes"))


def _is_worth_a_look(student: Tensor, teacher: Tensor) -> bool:
    """In a compiled graph, where float64 is slow only along the axis that is in memory."""
    return student.numel() + teacher.numel() > (2**15 if student.stride(1) == 1 else 2**19)


@symmetric
def portable(layer: Pair[Tensor], options: Options) -> WithBackward[Tensor]:
    """The maps are summed in float64, unless a CPU finds that float32 was enough."""
    (student, teacher, _), (p, variant) = layer, options
    samples, _, *positions = student.shape
    if variant != "paper" and backends.host_can_read(student):
        value, slopes = _on_maps(student, teacher, options)
        if not _is_enough(value, slopes):
            value, slopes = _in_float64(student, teacher, options)
    elif (
        variant != "paper"
        and backends.is_traced(student)
        and student.is_cpu
        and p == 2
        and _is_worth_a_look(student, teacher)
    ):
        value, slopes = _on_maps(student, teacher, options)
        _mended(value, slopes, student, teacher, variant)
    else:
        value, slopes = _in_float64(student, teacher, options)

    def backward(upstream: Tensor) -> Tensor:
        factors = (slopes * upstream).view(samples, 1, *positions)
        if p == 2:
            return student * factors
        powers = _bases(student.to(slopes.dtype), variant).pow(p - 1)
        powers = powers * student.sign() if variant == "zoo" else powers
        return (powers * factors).to(student.dtype)

    return value, backward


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
