"""RepDistiller's `distiller_zoo`, with its signatures, return values and state keys."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import functional
from ..losses.fsp import pooled_fsp_losses
from ..losses.heads import pointwise_head, pooled_alike
from .common import Layers, each_layer, pooled_layers, raw_variances, summed_kd, vid

Shapes = Sequence[Sequence[int]]


class VIDLoss(nn.Module):
    def __init__(
        self,
        num_input_channels: int,
        num_mid_channel: int,
        num_target_channels: int,
        init_pred_var: float = 5.0,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        self.regressor = pointwise_head(num_input_channels, num_mid_channel, num_target_channels)
        self.log_scale = raw_variances(num_target_channels, init_pred_var, eps)
        self.eps = eps

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return vid(self.regressor, self.log_scale, *pooled_alike(input, target), self.eps)


class Attention(nn.Module):
    def __init__(self, p: float = 2) -> None:
        super().__init__()
        self.p = p

    def forward(self, g_s: Layers, g_t: Layers) -> list[Tensor]:
        return each_layer(functional.attention_transfer_loss, *pooled_layers(g_s, g_t), self.p)


class NSTLoss(nn.Module):
    def forward(self, g_s: Layers, g_t: Layers) -> list[Tensor]:
        students, teachers = pooled_layers(g_s, g_t)
        losses = each_layer(functional.nst_loss, students, teachers)
        if torch.is_grad_enabled() and any(teacher.requires_grad for teacher in teachers):
            # RepDistiller detaches K(t, t), which is the loss against a student of zeros.
            zeros = [torch.zeros_like(teacher[:, :1]) for teacher in teachers]
            owns = each_layer(functional.nst_loss, zeros, teachers)
            return [loss - (own - own.detach()) for loss, own in zip(losses, owns, strict=True)]
        return losses


class Similarity(nn.Module):
    def forward(self, g_s: Layers, g_t: Layers) -> list[Tensor]:
        return [loss[None] for loss in each_layer(functional.similarity_loss, g_s, g_t)]


class FSP(nn.Module):
    def __init__(self, s_shapes: Shapes, t_shapes: Shapes) -> None:
        super().__init__()
        student, teacher = ([shape[1] for shape in shapes] for shapes in (s_shapes, t_shapes))
        if student != teacher:
            raise ValueError(f"FSP needs equal channels in each layer, not {student} and {teacher}")

    def forward(self, g_s: Layers, g_t: Layers) -> list[Tensor]:
        if len(g_s) != len(g_t):
            raise ValueError(f"g_s has {len(g_s)} layers and g_t {len(g_t)}; pass equal lists")
        return pooled_fsp_losses(g_s, g_t)


class DistillKL(nn.Module):
    def __init__(self, T: float) -> None:
        super().__init__()
        self.T = T

    def forward(self, y_s: Tensor, y_t: Tensor) -> Tensor:
        return summed_kd(y_s, y_t, self.T)
