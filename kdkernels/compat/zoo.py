"""Knowledge-Distillation-Zoo's `kd_losses`, with its signatures and state keys."""

from torch import Tensor, nn

from .. import functional
from ..losses.heads import pointwise_head
from .common import raw_variances, summed_kd, vid


class VID(nn.Module):
    def __init__(
        self,
        in_channels: int,
        mid_channels: int,
        out_channels: int,
        init_var: float,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.regressor = pointwise_head(in_channels, mid_channels, out_channels)
        self.alpha = raw_variances(out_channels, init_var, eps)
        for weight in self.regressor.parameters():
            nn.init.kaiming_normal_(weight, mode="fan_out", nonlinearity="relu")

    def forward(self, fm_s: Tensor, fm_t: Tensor) -> Tensor:
        return vid(self.regressor, self.alpha, fm_s, fm_t, self.eps)


class AT(nn.Module):
    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, fm_s: Tensor, fm_t: Tensor) -> Tensor:
        return functional.attention_transfer_loss(fm_s, fm_t, self.p, variant="zoo")


class SoftTarget(nn.Module):
    def __init__(self, T: float) -> None:
        super().__init__()
        self.T = T

    def forward(self, out_s: Tensor, out_t: Tensor) -> Tensor:
        return summed_kd(out_s, out_t, self.T)
