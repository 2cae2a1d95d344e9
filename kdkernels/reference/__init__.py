"""The losses of `functional` in plain, slow, obvious PyTorch: the oracle for every backend."""

from .attention import attention_transfer_loss
from .fsp import fsp_loss
from .gram import gram_attention_loss, gram_loss
from .kd import distillation_loss, kd_loss
from .nst import nst_loss
from .similarity import similarity_loss
from .vid import gaussian_nll_loss, packed_vid_loss, vid_loss

__all__ = [
    "attention_transfer_loss",
    "distillation_loss",
    "fsp_loss",
    "gaussian_nll_loss",
    "gram_attention_loss",
    "gram_loss",
    "kd_loss",
    "nst_loss",
    "packed_vid_loss",
    "similarity_loss",
    "vid_loss",
]
