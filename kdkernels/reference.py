"""The losses of `functional`, each by the plain `formula` in its file: the oracle."""

from . import functional
from .core.loss import reference_of
from .losses.kd.function import distillation_reference

distillation_loss = distillation_reference
attention_transfer_loss = reference_of(functional.attention_transfer_loss)
fsp_loss = reference_of(functional.fsp_loss)
gaussian_nll_loss = reference_of(functional.gaussian_nll_loss)
gram_attention_loss = reference_of(functional.gram_attention_loss)
gram_loss = reference_of(functional.gram_loss)
kd_loss = reference_of(functional.kd_loss)
nst_loss = reference_of(functional.nst_loss)
packed_vid_loss = reference_of(functional.packed_vid_loss)
patch_gram_loss = reference_of(functional.patch_gram_loss)
similarity_loss = reference_of(functional.similarity_loss)
vid_loss = reference_of(functional.vid_loss)
