"""Terms on the models' outputs."""

import torch
from torch import Tensor

from ...core.maths import at_least_float32
from ...losses.kd import class_axis, kd_loss, row_cross_entropy, without_classes
from .. import distributed
from ..schedules import Setting, current
from .base import Batch, Term, mask_for


class CrossEntropy(Term):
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
    ) -> None:
        super().__init__(weight=weight)
        self.dim, self.ignore_index, self.label_smoothing = dim, ignore_index, label_smoothing

    def forward(self, batch: Batch) -> Tensor:
        logits, labels = at_least_float32(batch.student_logits), batch.labels
        dim = class_axis(logits.shape, self.dim)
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
        losses = row_cross_entropy(logits, labels, dim, **options)
        if (mask := mask_for(batch, rows)) is not None:
            counted = counted * mask
            losses = losses.masked_fill(counted == 0, 0) * counted
        count = counted.sum(dtype=losses.dtype)
        count = distributed.mean_over_ranks(count) if batch.across_ranks else count
        return losses.sum() / count.clamp(min=1e-12)


class Logits(Term):
    """`kd_loss` between the two models' outputs."""

    def __init__(
        self, temperature: Setting = 4.0, *, weight: Setting = 1.0, dim: int | None = None
    ) -> None:
        super().__init__(weight=weight)
        self.temperature, self.dim = temperature, dim

    def forward(self, batch: Batch) -> Tensor:
        student, teacher = batch.student_logits, batch.teacher_logits
        dim = class_axis(student.shape, self.dim)
        rows = without_classes(student.shape, dim)
        weight, reduction = mask_for(batch, rows), "mean"
        if weight is not None and batch.across_ranks:
            weight = distributed.shares_of_mean(weight, student.numel() // student.shape[dim])
            reduction = "sum"
        temperature = current(self.temperature)
        return kd_loss(student, teacher, temperature, dim=dim, weight=weight, reduction=reduction)
