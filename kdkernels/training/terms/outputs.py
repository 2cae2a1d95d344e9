"""Terms on the models' outputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.maths import at_least_float32
from ...losses.kd.forms import row_cross_entropy
from ...losses.kd.function import class_axis, kd_loss
from ...losses.kd.inputs import without_classes
from .. import hugging_face, items, masks
from ..inputs import TARGET, Given
from ..schedules import Setting, current
from ..taps.example import Example
from ..taps.layer import Layer, Source
from .base import Batch, TeacherExample, Term, logits_of, stacked


class OutputTerm(Term):
    """Finds the logits in an output, their class axis, and the mask of their rows."""

    uses_output = applies_share = True

    def __init__(
        self, weight: Setting, dim: int | None, output: str | int | None, binary: bool
    ) -> None:
        super().__init__(weight=weight)
        self.dim, self.binary = dim, binary
        self.item = None if output is None else items.path_of(output)
        self.spans = self.item is not None and self.item[-1] in hugging_face.SPANS
        self.batch_dim, self.traced_dim, self.axes = 0, dim, 0

    def settle(self, student: Example, teacher: TeacherExample) -> None:
        logits = self.logits(student.output, "student")[0]
        self.batch_dim = student.batch_dim(logits)
        self.traced_dim = student.trace.axes(logits).channel
        self.axes = logits.ndim
        if self.uses_teacher:
            self.logits(teacher.output, "teacher")

    def stored_outputs(
        self, output: Any, features: dict[str, Any], top_k: int | None
    ) -> dict[str, Tensor]:
        names = (
            [":".join(self.item)] if self.item else hugging_face.SPANS if self.spans else ["logits"]
        )
        note = f"; axes {self.batch_dim}" * bool(self.batch_dim)
        both = zip(names, self.logits(output, "teacher"), strict=True)
        return {f":{name}{note}": x.movedim(self.batch_dim, 0) for name, x in both}

    def logits(self, output: Any, role: str) -> list[Tensor]:
        if self.item is None:
            return [logits_of(output, role)]
        # The other model may return its logits alone.
        found = output if isinstance(output, Tensor) else items.pick(output, self.item)
        if not isinstance(found, Tensor):
            name = ":".join(self.item)
            raise ValueError(
                f"output={name!r} is no tensor among {items.describe(output)} of the {role}"
            )
        return [found]

    def class_axis(self, logits: Tensor) -> int | None:
        """None for binary logits that have no such axis."""
        traced = self.traced_dim if logits.ndim == self.axes else None
        dim = self.dim if self.dim is not None else traced
        if self.binary:
            return None if dim is None or logits.ndim < 2 else class_axis(logits.shape, dim)
        dim = class_axis(logits.shape, dim if logits.ndim > 2 else self.dim)
        if logits.shape[dim] == 1 or (logits.ndim == 1 and self.dim is None):
            raise ValueError(
                f"logits of shape {tuple(logits.shape)} have one class, and its softmax is always "
                f"1. If each is a yes or no, give {type(self).__name__} binary=True."
            )
        return dim

    def row_mask(self, logits: Tensor, given: Given) -> Tensor | None:
        """With the axes of the logits, and length 1 along their classes."""
        dim = self.class_axis(logits)
        if TARGET not in given.masks or (logits.ndim == 1 and not self.binary):
            return None
        if self.spans:
            return given.masks[TARGET].any(-1, keepdim=True)
        classes = logits.unsqueeze(-1) if dim is None else logits
        axis = classes.ndim - 1 if dim is None else dim
        axes = int(axis == 0) if self.batch_dim == axis else self.batch_dim, axis
        source = Source("output", "", False, (), 0, None, 0, (0,) * classes.ndim, axis)
        mask = Layer(source, *axes, TARGET).mask(classes, given._replace(stored_grids=None))
        if mask is None:
            return None
        return mask.movedim((0, 1), axes).squeeze(-1) if dim is None else mask.movedim((0, 1), axes)

    def among_real_tokens(self, logits: Tensor, given: Given) -> Tensor:
        """An answer can neither start nor end in the padding."""
        mask = given.masks.get(TARGET) if self.spans else None
        return logits if mask is None else masks.absent(logits, masks.fitted(mask, logits.shape))

    def divisors(self, batch: Batch) -> list[Tensor | int]:
        mask = batch.student_given.masks.get(TARGET)
        positions = self.axes - 1 - (not self.binary or self.traced_dim is not None)
        applies = mask is not None and not self.spans and masks.applies(mask, positions)
        return [mask.sum() if mask is not None and applies else batch.samples()]


class CrossEntropy(OutputTerm):
    """The student's task loss: a mean over the labelled rows, and 0 if there are none.

    Labels are class indices, `ignore_index` for an unlabelled row, or probabilities.
    """

    uses_teacher = False

    def __init__(
        self,
        *,
        weight: Setting = 1.0,
        dim: int | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        output: str | int | None = None,
        binary: bool = False,
    ) -> None:
        super().__init__(weight, dim, output, binary)
        if self.spans and label_smoothing:
            raise ValueError("label_smoothing would move the answer into the padding: leave it out")
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def forward(self, batch: Batch) -> Tensor:
        given = batch.student_given
        logits = at_least_float32(self.logits(batch.student_output, "student")[0])
        logits, dim = self.among_real_tokens(logits, given), self.class_axis(logits)
        labelled = {} if given.labelled is None else {TARGET: given.labelled}
        mask = self.row_mask(logits, given._replace(masks=labelled))
        if self.binary or dim is None:
            losses, counted = self._binary(logits, given.labels, dim)
        else:
            losses, counted = self._categorical(logits, given.labels, dim)
            mask = None if mask is None else mask.squeeze(dim)
        counted = counted if mask is None else counted & mask
        count = counted.sum(dtype=losses.dtype)
        return (
            torch.where(counted, losses, 0).sum() / count.clamp(min=1) * batch.shares(count)
        ).reshape(())

    def _categorical(self, logits: Tensor, labels: Any, dim: int) -> tuple[Tensor, Tensor]:
        rows = without_classes(logits.shape, dim)
        if labels is None:
            labels = logits.new_full(rows, self.ignore_index, dtype=torch.long)
        soft = labels.is_floating_point()
        if labels.shape != (logits.shape if soft else rows):
            raise ValueError(
                f"labels are {labels.dtype} of shape {tuple(labels.shape)}; pass class indices of "
                f"shape {tuple(rows)}, or probabilities of shape {tuple(logits.shape)}"
            )
        labels = labels.to(logits.dtype if soft else torch.long)
        counted = logits.new_ones(rows, dtype=torch.bool) if soft else labels != self.ignore_index
        options = {"ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}
        return row_cross_entropy(logits, labels, dim, **options), counted

    def _binary(self, logits: Tensor, labels: Any, dim: int | None) -> tuple[Tensor, Tensor]:
        if labels is None:
            labels = torch.full_like(logits, self.ignore_index)
        if labels.ndim == logits.ndim - 1 and dim is not None and logits.shape[dim] == 1:
            labels = labels.unsqueeze(dim)
        if labels.shape != logits.shape:
            raise ValueError(
                f"labels have shape {tuple(labels.shape)}; pass one for each logit, "
                f"{tuple(logits.shape)}"
            )
        labels = labels.to(logits.dtype)
        counted = labels != self.ignore_index
        targets = labels.where(counted, 0) * (1 - self.label_smoothing) + self.label_smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none"), counted

    def divisors(self, batch: Batch) -> list[Tensor | int]:
        labels, mask = batch.student_given.labels, batch.student_given.labelled
        if labels is None or (labels.is_floating_point() and not self.binary):
            return [0] if labels is None else super().divisors(batch)
        counted = (labels != self.ignore_index).movedim(min(self.batch_dim, labels.ndim - 1), 0)
        if mask is not None and self.binary and labels.ndim == self.axes and self.traced_dim:
            counted = counted.sum(self.traced_dim)
        if mask is not None and masks.applies(mask, counted.ndim - 1):
            counted = counted * masks.fitted(mask, counted.shape, pool=True)
        return [counted.sum()]


class Logits(OutputTerm):
    """`kd_loss` between the two models' outputs. For question answering, the mean of both ends'."""

    def __init__(
        self,
        temperature: Setting = 4.0,
        *,
        beta: float = 0.0,
        weight: Setting = 1.0,
        dim: int | None = None,
        output: str | int | None = None,
        binary: bool = False,
    ) -> None:
        super().__init__(weight, dim, output, binary)
        self.temperature, self.beta = temperature, beta

    def settle(self, student: Example, teacher: TeacherExample) -> None:
        if self.item is None:
            self.spans = set(hugging_face.SPANS) <= set(items.children(student.output))
        super().settle(student, teacher)

    def logits(self, output: Any, role: str) -> list[Tensor]:
        ends: list[Any] = (
            [items.pick(output, (name,)) for name in hugging_face.SPANS] if self.spans else [None]
        )
        if self.item is None and all([each is not None for each in ends]):
            return ends
        return super().logits(output, role)

    def forward(self, batch: Batch) -> Tensor:
        students = self.logits(batch.student_output, "student")
        teachers = self.logits(batch.teacher_output, "teacher")
        givens, dim = (batch.student_given, batch.teacher_given), self.class_axis(students[0])
        mask = self.row_mask(students[0], givens[0])
        if teachers[0].shape == students[0].shape:
            mask = masks.both(mask, self.row_mask(teachers[0], givens[1]))
        options: Any = {"dim": dim, "weight": mask, "binary": self.binary, "beta": self.beta}
        losses = []
        for pair in zip(students, teachers, strict=True):
            student, teacher = [self.among_real_tokens(x, givens[0]) for x in pair]
            losses.append(kd_loss(student, teacher, current(self.temperature), **options))
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        if batch.share is None and (mask is None or not batch.across_ranks):
            return loss
        return (loss * batch.shares(stacked([1 if mask is None else mask.sum()], loss))).sum()


class ModelLoss(Term):
    """The student's own loss: Hugging Face's `loss`, or the sum of a detector's losses."""

    uses_teacher = False
    uses_output = applies_share = True

    def __init__(self, *, weight: Setting = 1.0) -> None:
        super().__init__(weight=weight)
        self.skipped = 0

    def settle(self, student: Example, teacher: TeacherExample) -> None:
        self.skipped = int(student.rules.is_causal)  # nothing predicts the first token

    def forward(self, batch: Batch) -> Tensor:
        loss = items.own_loss(batch.student_output)
        if loss is None:
            raise ValueError(
                f"the student returned no loss, only {items.describe(batch.student_output)}. Pass "
                "its labels= or targets. A detector has a loss in training mode only."
            )
        loss = at_least_float32(loss)
        if batch.share is None and not (
            batch.across_ranks and hugging_face.are_tokens(batch.labels)
        ):
            return loss
        return (loss * batch.shares(stacked(self.divisors(batch), loss))).sum()

    def divisors(self, batch: Batch) -> list[Tensor | int]:
        if hugging_face.are_tokens(batch.labels):
            return [(batch.labels[:, self.skipped :] != hugging_face.IGNORED).sum()]
        return super().divisors(batch)
