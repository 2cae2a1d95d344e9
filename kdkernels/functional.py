"""The losses as functions: Triton kernels on a GPU, and the portable path elsewhere."""

from .losses.attention import attention_transfer_loss as attention_transfer_loss
from .losses.fsp import fsp_loss as fsp_loss
from .losses.gram import gram_attention_loss as gram_attention_loss, gram_loss as gram_loss
from .losses.kd.function import distillation_loss as distillation_loss, kd_loss as kd_loss
from .losses.nst import nst_loss as nst_loss
from .losses.patch_gram import patch_gram_loss as patch_gram_loss
from .losses.similarity import similarity_loss as similarity_loss
from .losses.vid import (
    gaussian_nll_loss as gaussian_nll_loss,
    packed_vid_loss as packed_vid_loss,
    vid_loss as vid_loss,
)
