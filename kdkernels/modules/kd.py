"""Distillation of logits at a temperature."""

from torch import Tensor, nn

from .. import functional
from ..arguments import Features


class KDLoss(nn.Module):
    """See `functional.kd_loss`."""

    def __init__(
        self,
        temperature: float | Tensor = 4.0,
        *,
        dim: int | None = None,
        reduction: str = "mean",
        kd_weight: float = 1.0,
        ce_weight: float = 1.0,
        ignore_index: int = -100,
    ) -> None:
        super().__init__()
        self.temperature, self.dim, self.reduction = temperature, dim, reduction
        self.kd_weight, self.ce_weight, self.ignore_index = kd_weight, ce_weight, ignore_index

    def forward(
        self,
        student_logits: Tensor,
        teacher_logits: Tensor,
        labels: Tensor | None = None,
        weight: Tensor | None = None,
    ) -> Tensor:
        return functional.kd_loss(
            student_logits,
            teacher_logits,
            self.temperature,
            dim=self.dim,
            weight=weight,
            reduction=self.reduction,
            labels=labels,
            kd_weight=self.kd_weight,
            ce_weight=self.ce_weight,
            ignore_index=self.ignore_index,
        )


class DistillationLoss(nn.Module):
    """See `functional.distillation_loss`."""

    def __init__(self, T: float = 3) -> None:
        super().__init__()
        self.T = T

    def forward(
        self,
        student_logits: Tensor,
        teacher_logits: Tensor,
        student_features: Features,
        teacher_features: Features,
    ) -> Tensor:
        return functional.distillation_loss(
            student_logits, teacher_logits, student_features, teacher_features, self.T
        )
