"""The losses as functions: Triton kernels on a GPU, and the portable path elsewhere."""

from .losses.attention import attention_transfer_loss
from .losses.fsp import fsp_loss
from .losses.gram import gram_attention_loss, gram_loss
from .losses.kd import distillation_loss, kd_loss
from .losses.nst import nst_loss
from .losses.patch_gram import patch_gram_loss
from .losses.similarity import similarity_loss
from .losses.vid import gaussian_nll_loss, packed_vid_loss, vid_loss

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
    "patch_gram_loss",
    "similarity_loss",
    "vid_loss",
]
