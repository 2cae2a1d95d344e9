"""The losses of `functional` in plain, slow, obvious PyTorch: the oracle for every backend."""

from .losses.attention import attention_transfer_reference as attention_transfer_loss
from .losses.fsp import fsp_reference as fsp_loss
from .losses.gram import gram_attention_reference as gram_attention_loss
from .losses.gram import gram_reference as gram_loss
from .losses.kd import distillation_reference as distillation_loss
from .losses.kd import kd_reference as kd_loss
from .losses.nst import nst_reference as nst_loss
from .losses.patch_gram import patch_gram_reference as patch_gram_loss
from .losses.similarity import similarity_reference as similarity_loss
from .losses.vid import gaussian_nll_reference as gaussian_nll_loss
from .losses.vid import packed_vid_reference as packed_vid_loss
from .losses.vid import vid_reference as vid_loss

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
