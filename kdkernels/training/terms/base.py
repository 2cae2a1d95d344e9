"""What a term is, and what it is given."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..schedules import Setting

Layers = str | Sequence[str] | Mapping[str, str]
ChannelDim = int | tuple[int | None, int | None] | None


class Batch(NamedTuple):
    """One step's results. The teacher's are on the student's device, with no gradient."""

    student_logits: Tensor
    teacher_logits: Tensor
    student_features: dict[str, Tensor]
    teacher_features: dict[str, Tensor]
    labels: Tensor | None
    mask: Tensor | None  # (N, *positions), 0 at padding
    args: tuple[Any, ...]  # the student's inputs
    kwargs: dict[str, Any]
    across_ranks: bool  # every rank is making this call, so collectives are allowed


class Term(nn.Module):
    """One unweighted loss. A subclass defines `forward(batch)`, and `build` if it has layers.

    `layers` are names that both models have, or `{student's name: teacher's name}`.
    `channel_dim` is the axis of the channels, or a pair for (student, teacher).
    """

    uses_teacher = True

    def __init__(
        self, layers: Layers = (), *, weight: Setting = 1.0, channel_dim: ChannelDim = None
    ) -> None:
        super().__init__()
        names = [layers] if isinstance(layers, str) else layers
        self.pairs = [(name, names[name] if isinstance(names, Mapping) else name) for name in names]
        self.weight = weight
        self.channel_dims = channel_dim if isinstance(channel_dim, tuple) else (channel_dim,) * 2

    def build(self, batch: Batch) -> None:
        """Create whatever depends on the shapes. Called once, on the example inputs."""

    def variance_parameters(self) -> list[nn.Parameter]:
        """Those that `Distiller.param_groups` treats as a variance's."""
        return []

    def features(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """The student's and the teacher's tapped layers, as (N, C, ...) views."""
        s_dim, t_dim = self.channel_dims
        students = [_channels_second(batch.student_features[s], s, s_dim) for s, _ in self.pairs]
        teachers = [_channels_second(batch.teacher_features[t], t, t_dim) for _, t in self.pairs]
        return students, teachers


def _channels_second(features: Tensor, name: str, dim: int | None) -> Tensor:
    if dim is None and features.ndim == 3:
        raise ValueError(
            f"layer {name!r} has shape {tuple(features.shape)}: give the term channel_dim=-1 "
            "for tokens (N, L, C), or channel_dim=1 for (N, C, L)"
        )
    return features if dim in (None, 1) else features.movedim(dim, 1)


def mask_for(batch: Batch, rows: Sequence[int]) -> Tensor | None:
    """The batch's mask for something of shape (N, *positions), or None if it does not apply."""
    mask = batch.mask
    if mask is None or len(rows) != mask.ndim > 1:
        return None  # a pooled vector, or an image beside masked text
    if mask.ndim == 1:
        return mask.view(-1, *(1,) * (len(rows) - 1))
    if mask.shape != tuple(rows):
        raise ValueError(
            f"the mask has shape {tuple(mask.shape)} and a layer's positions {tuple(rows)}; "
            "pass a mask= of that shape, or tap layers that keep the mask's positions"
        )
    return mask


def feature_mask(batch: Batch, features: Tensor) -> Tensor | None:
    """The same for (N, C, ...), with an axis of 1 for the channels."""
    mask = mask_for(batch, (features.shape[0], *features.shape[2:]))
    return None if mask is None else mask.unsqueeze(1)


def unpadded(batch: Batch, features: Tensor) -> Tensor:
    mask = feature_mask(batch, features)
    return features if mask is None else features.masked_fill(mask == 0, 0)
