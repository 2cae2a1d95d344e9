"""What a term is, and what it is given."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ...core.torch_private import tree_leaves
from .. import distributed, items
from ..inputs import Given
from ..schedules import Setting
from ..taps.example import Example
from ..taps.layer import Layer
from ..taps.tap import Layers, Tap, pairs_of

ChannelDim = int | tuple[int | None, int | None] | None
Masks = list[Tensor | None]


class Batch(NamedTuple):
    """One step's results. The teacher's are on the student's device, with no gradient."""

    student_output: Any
    teacher_output: Any
    student_features: dict[str, Tensor]
    teacher_features: dict[str, Tensor]
    labels: Any
    mask: Tensor | None  # (N, *positions), 0 at padding
    args: tuple[Any, ...]  # the student's inputs
    kwargs: dict[str, Any]
    across_ranks: bool  # every rank is making this call, so collectives are allowed
    student_given: Given
    teacher_given: Given
    share: Tensor | None = None  # of each of the term's means, under gradient accumulation

    @property
    def student_logits(self) -> Tensor:
        return logits_of(self.student_output, "student")

    @property
    def teacher_logits(self) -> Tensor:
        return logits_of(self.teacher_output, "teacher")

    def samples(self) -> int:
        given = self.labels, self.mask, self.args, self.kwargs
        found = [x for x in tree_leaves(given) if isinstance(x, Tensor) and x.ndim]
        lists = [x for x in (self.labels, *self.args[:1]) if isinstance(x, list)]  # a detector's
        return len((lists + found)[0])

    def shares(self, counts: Tensor) -> Tensor | float:
        """What turns means over these counts into parts of means over all ranks and steps."""
        if self.share is not None:
            return self.share.to(counts)
        if not self.across_ranks:
            return 1.0
        return counts / distributed.mean_over_ranks(counts).clamp(min=1e-12)


class TeacherExample(Protocol):
    """The teacher's example run, or its stored outputs."""

    output: Any

    def layers(self, tap: Tap, channel_dim: int | None) -> list[Layer]: ...

    def shape(self, layer: Layer) -> tuple[int, ...]: ...

    def find_last_layer(self) -> bool: ...


def logits_of(output: Any, role: str) -> Tensor:
    if (logits := items.logits(output)) is None:
        advice = "Name the logits with output=, as in Logits(output=1)."
        if items.own_loss(output) is not None and all(
            x.numel() == 1 for _, x in items.tensors(output)
        ):
            advice = "Those are losses: use terms.ModelLoss, and tap the head for its logits."
        raise ValueError(f"the {role} returns {items.describe(output)}. {advice}")
    return logits


class Term(nn.Module):
    """One unweighted loss. A subclass defines `forward(batch)`, and `build` if it has layers.

    `layers` are names or `Tap`s that both models have, or `{student's: teacher's}`.
    `channel_dim` is the axis of the channels, or a pair for (student, teacher).
    """

    uses_teacher = True
    uses_output = False
    reads_only_taps = False  # of the teacher, which can then stop after the last of them
    same_positions = False  # the two models' layers must be brought to one size
    applies_share = False  # or else the Distiller does, from the number of samples

    def __init_subclass__(cls) -> None:
        """A user's subclass of a term on layers may read the teacher's output as well."""
        if not cls.__module__.startswith("kdkernels.") and "reads_only_taps" not in vars(cls):
            cls.reads_only_taps = False

    def __init__(
        self, layers: Layers = (), *, weight: Setting = 1.0, channel_dim: ChannelDim = None
    ) -> None:
        super().__init__()
        self.pairs, self.weight = pairs_of(layers), weight
        self.channel_dims = channel_dim if isinstance(channel_dim, tuple) else (channel_dim,) * 2
        self.tapped: list[tuple[Layer, Layer]] = []
        self.starts: list[dict[str, Any]] | None = None  # its schedules' states, once it is built

    def settle(self, student: Example, teacher: TeacherExample) -> None:
        """Decide what each tap means. Called before `build`."""
        self.tapped = []
        for s_tap, t_tap in self.pairs:
            own = student.layers(s_tap, self.channel_dims[0])
            theirs = teacher.layers(t_tap, self.channel_dims[1])
            if len(own) != len(theirs):
                keys = [[each.source.key for each in side] for side in (own, theirs)]
                raise ValueError(
                    f"the student's {keys[0]} cannot be paired with the teacher's {keys[1]}. "
                    "Name one level of each, as 'layer:item' or with Tap(call=)."
                )
            for s, t in zip(own, theirs, strict=True):
                self.tapped.append(self._alike(s, t, student.shape(s)[2:], teacher.shape(t)[2:]))

    def _alike(self, s: Layer, t: Layer, *positions: tuple[int, ...]) -> tuple[Layer, Layer]:
        if () in positions and all(size == 1 for each in positions for size in each):
            return s._replace(flat=s.position_axes > 0), t._replace(flat=t.position_axes > 0)
        on_grids = s.on_its_grid(), t.on_its_grid()
        both_maps = all(each.position_axes == 2 for each in on_grids)
        return (
            on_grids
            if self.same_positions and positions[0] != positions[1] and both_maps
            else (s, t)
        )

    def build(self, batch: Batch) -> None:
        """Create whatever depends on the shapes. Called once, on the example inputs."""

    def variance_parameters(self) -> list[nn.Parameter]:
        """Those that `Distiller.param_groups` treats as a variance's."""
        return []

    def stored_outputs(
        self, output: Any, features: dict[str, Any], top_k: int | None
    ) -> dict[str, Tensor]:
        """What it needs of the teacher's output, by the names that a tap would give it."""
        logits = None if self.reads_only_taps else items.logits(output)
        return {} if logits is None else {":logits": logits}

    def divisors(self, batch: Batch) -> list[Tensor | int]:
        """What each of its means is over, from a batch that no model has run on."""
        return [batch.samples()]

    def features(self, batch: Batch) -> tuple[list[Tensor], list[Tensor]]:
        """The student's and the teacher's tapped layers, as (N, C, ...) views."""
        own, theirs = batch.student_features, batch.teacher_features
        students = [s.view(own[s.source.key], batch.student_given) for s, _ in self.tapped]
        return students, [t.view(theirs[t.source.key], batch.teacher_given) for _, t in self.tapped]

    def feature_masks(self, batch: Batch) -> tuple[Masks, Masks]:
        """For each of `features`, None or booleans (N, 1, ...) that are false at padding."""
        own, theirs = batch.student_features, batch.teacher_features
        students = [s.mask(own[s.source.key], batch.student_given) for s, _ in self.tapped]
        return students, [t.mask(theirs[t.source.key], batch.teacher_given) for _, t in self.tapped]


def stacked(counts: list[Tensor | int], like: Tensor) -> Tensor:
    """A vector on the device and in the dtype of `like`, made with no wait."""
    return torch.stack(
        [x.to(like) if isinstance(x, Tensor) else like.new_full((), x) for x in counts]
    )
