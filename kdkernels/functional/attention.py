"""Attention transfer: where in the image the features are strong."""

from torch import Tensor

from .. import arguments
from ..arguments import Features
from ..portable.attention import formula
from .dispatch import dispatch


def attention_transfer_loss(
    student: Features,
    teacher: Features,
    p: float = 2,
    *,
    variant: str = "code",
    per_layer: bool = False,
) -> Tensor:
    """The mean squared difference of the unit maps of `features**p`, averaged over channels.

    `variant="paper"` takes each sample's unsquared distance, and `"zoo"` takes `abs(features)`.
    """
    return dispatch(
        "attention", arguments.attention(student, teacher, p, variant, per_layer), formula
    )
