"""Attention transfer: where the features are strong (Zagoruyko and Komodakis, 2017)."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, Pair, arguments, backends
from ..core.layouts import with_grad_layout
from ..core.maths import UNIT_FLOOR, matrices, mean, norm, unit
from . import products

# Maps nearer than this leave float32 too few digits of their difference.
_NEAR = 0.03


class Options(NamedTuple):
    p: float
    variant: str


def floor_of(variant: str) -> float:
    return 1e-6 if variant == "zoo" else UNIT_FLOOR


def energy(features: Tensor, options: Options) -> Tensor:
    """(N, C, ...) as a map (N, P)."""
    bases = matrices(features.abs() if options.variant == "zoo" else features)
    powers = bases.pow(options.p).sum(1)
    return powers / max(features.shape[1], 1) if options.variant == "code" else powers


def formula(layer: Pair[Tensor], options: Options) -> Tensor:
    floor, add_floor = floor_of(options.variant), options.variant == "zoo"
    student = unit(energy(layer.student, options), floor, add_floor)
    teacher = unit(energy(layer.teacher, options), floor, add_floor)
    return mean(norm(student - teacher) if options.variant == "paper" else (student - teacher) ** 2)


class _SumOfSquares(torch.autograd.Function):
    """Over axis 1, with one pass in backward where autograd would take three."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        ctx.save_for_backward(features)
        return (features * features).sum(1).reshape(len(features), -1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (features,) = ctx.saved_tensors
        return features * (2 * upstream).reshape(len(features), 1, *features.shape[2:])


def portable(layer: Pair[Tensor], options: Options) -> Tensor:
    """In float64, unless the host can see that the inputs' own dtype was enough."""
    student, teacher, variant = layer.student, layer.teacher, options.variant

    def unit_map(features: Tensor) -> Tensor:
        if options.p != 2:
            return products.unit(energy(features, options), floor_of(variant), variant == "zoo")
        floor = floor_of(variant) * (features.shape[1] if variant == "code" else 1)
        return products.unit(_SumOfSquares.apply(features), floor, variant == "zoo")

    if backends.host_can_read(student):
        maps = unit_map(student), unit_map(teacher)
        if variant == "paper":
            distances = (maps[0] - maps[1]).square().sum(1)
            nearest, loss = distances.detach().min().item(), distances.sqrt().mean()
        else:
            loss = F.mse_loss(*maps)
            nearest = loss.item() * maps[0].shape[1]
        if nearest > _NEAR**2:
            return loss
    widest = student.dtype if student.device.type == "mps" else torch.float64
    wide = [with_grad_layout(each).to(widest) for each in (student, teacher)]
    return formula(Pair(*wide), options).to(student.dtype)


def _kernels() -> Kernels[Pair[Tensor], Options]:
    from ..kernels.attention.plan import Call

    return Call


ATTENTION = Loss("attention", Pair, Options, formula, portable, _kernels)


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
