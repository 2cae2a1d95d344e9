"""torchdistill's KD, AT and VID losses. Importing this registers them under `kdkernels.<name>`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchdistill.losses.registry import register_mid_level_loss
from torchdistill.models import wrapper
from torchdistill.models.registry import register_auxiliary_model_wrapper

from ..core.maths import at_least_float32
from ..functional import attention_transfer_loss, gaussian_nll_loss, kd_loss
from ..losses.heads import cast_for, pointwise_head
from ..losses.vid import variance
from .common import raw_variances

IO = Mapping[str, Mapping[str, Any]]
Pairs = Mapping[str, Mapping[str, Any]]


def _side(io: IO, pairs: Pairs, side: str) -> list[Any]:
    return [io[pair[side]["path"]][pair[side]["io"]] for pair in pairs.values()]


def _weighted_sum(losses: Tensor, pairs: Pairs) -> Tensor:
    weights = [pair.get("weight", 1) for pair in pairs.values()]
    if len(set(weights)) == 1:
        return losses.sum() * weights[0]
    return torch.stack([loss * weight for loss, weight in zip(losses, weights, strict=True)]).sum()


@register_mid_level_loss(key="kdkernels.KDLoss")
class KDLoss(nn.Module):
    """Further keywords go to `nn.CrossEntropyLoss`."""

    def __init__(
        self,
        student_module_path: str,
        student_module_io: str,
        teacher_module_path: str,
        teacher_module_io: str,
        temperature: float,
        alpha: float | None = None,
        beta: float | None = None,
        reduction: str = "batchmean",
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if reduction not in ("batchmean", "mean", "sum"):
            raise ValueError(f"reduction must be 'batchmean', 'mean' or 'sum', not {reduction!r}")
        self.student_module_path, self.student_module_io = student_module_path, student_module_io
        self.teacher_module_path, self.teacher_module_io = teacher_module_path, teacher_module_io
        self.temperature, self.reduction = temperature, reduction
        self.alpha = alpha
        self.beta = 1 - (alpha or 0) if beta is None else beta
        hard_reduction = "sum" if reduction == "sum" else "mean"
        self.cross_entropy_loss = nn.CrossEntropyLoss(reduction=hard_reduction, **kwargs)
        self.plain_cross_entropy = set(kwargs) <= {"ignore_index"}

    def forward(
        self, student_io_dict: IO, teacher_io_dict: IO, targets: Any = None, *_: Any, **__: Any
    ) -> Tensor:
        student = student_io_dict[self.student_module_path][self.student_module_io]
        teacher = teacher_io_dict[self.teacher_module_path][self.teacher_module_io]
        from_row_mean = {"batchmean": math.prod(student.shape[2:]), "mean": 1 / student.shape[1]}
        scale = from_row_mean.get(self.reduction, 1)

        def kd(weight: float, **more: Any) -> Tensor:
            more |= {"reduction": self.cross_entropy_loss.reduction, "kd_weight": weight * scale}
            return kd_loss(student, teacher, self.temperature, dim=1, **more)

        if not self.alpha or targets is None:
            # torchdistill drops T**2 here, and configs rely on it.
            return kd(1 / self.temperature**2)
        if self.plain_cross_entropy and not targets.is_floating_point():
            ignored = self.cross_entropy_loss.ignore_index
            return kd(self.beta, labels=targets, ce_weight=self.alpha, ignore_index=ignored)
        hard = self.cross_entropy_loss(at_least_float32(student), targets)
        return kd(self.beta) + self.alpha * hard


@register_mid_level_loss(key="kdkernels.ATLoss")
class ATLoss(nn.Module):
    def __init__(self, at_pairs: Pairs, mode: str = "code", **kwargs: Any) -> None:
        super().__init__()
        if mode not in ("code", "paper"):
            raise ValueError(f"mode must be 'code' or 'paper', not {mode!r}")
        self.at_pairs, self.mode = at_pairs, mode

    def forward(self, student_io_dict: IO, teacher_io_dict: IO, *_: Any, **__: Any) -> Tensor:
        students = _side(student_io_dict, self.at_pairs, "student")
        teachers = _side(teacher_io_dict, self.at_pairs, "teacher")
        losses = attention_transfer_loss(students, teachers, variant=self.mode, per_layer=True)
        return _weighted_sum(losses, self.at_pairs)


@register_mid_level_loss(key="kdkernels.VIDLoss")
class VIDLoss(nn.Module):
    """Takes the (mean, variance) of either `Regressor4VID`."""

    def __init__(self, feature_pairs: Pairs, **kwargs: Any) -> None:
        super().__init__()
        self.feature_pairs = feature_pairs

    def forward(self, student_io_dict: IO, teacher_io_dict: IO, *_: Any, **__: Any) -> Tensor:
        means, variances = zip(*_side(student_io_dict, self.feature_pairs, "student"), strict=True)
        teachers = _side(teacher_io_dict, self.feature_pairs, "teacher")
        for mean, teacher in zip(means, teachers, strict=True):
            if mean.shape != teacher.shape:
                shapes = f"{tuple(mean.shape)} and the teacher {tuple(teacher.shape)}"
                raise ValueError(f"the regressor gives {shapes}; tap layers of one shape")
        losses = gaussian_nll_loss(means, teachers, variances, eps=0, per_layer=True)
        return _weighted_sum(losses, self.feature_pairs)


class Regressor4VID(nn.Module):
    """With a softplus that neither overflows nor loses its digits."""

    def __init__(
        self,
        in_channels: int,
        middle_channels: int,
        out_channels: int,
        eps: float,
        init_pred_var: float,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.regressor = pointwise_head(in_channels, middle_channels, out_channels)
        self.soft_plus_param = raw_variances(out_channels, init_pred_var, eps)
        self.eps, self.init_pred_var = eps, init_pred_var

    def forward(self, student_feature_map: Tensor) -> tuple[Tensor, Tensor]:
        var = variance(at_least_float32(self.soft_plus_param), True, self.eps)
        return self.regressor(cast_for(student_feature_map, self)), var.view(1, -1, 1, 1)


@register_auxiliary_model_wrapper(key="kdkernels.VariationalDistributor4VID")
class VariationalDistributor4VID(wrapper.VariationalDistributor4VID):
    """torchdistill's wrapper, holding our regressors."""

    def __init__(
        self,
        student_model: nn.Module,
        regressors: Pairs,
        device: torch.device,
        device_ids: list[int] | None,
        distributed: bool,
        find_unused_parameters: bool | None = None,
        **kwargs: Any,
    ) -> None:
        placement = device, device_ids, distributed, find_unused_parameters
        super().__init__(student_model, {}, *placement, **kwargs)
        for key, config in regressors.items():
            regressor = Regressor4VID(**config["kwargs"])
            self.regressor_dict[key] = wrapper.wrap_if_distributed(regressor, *placement)
            self.io_path_pairs.append((key, config["io"], config["path"]))
