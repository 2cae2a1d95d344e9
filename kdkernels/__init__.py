"""Knowledge-distillation losses as fused Triton kernels."""

from . import functional as functional, reference as reference, terms as terms
from .core.backends import backend as backend
from .losses.attention import AttentionTransferLoss as AttentionTransferLoss
from .losses.fsp import FSPLoss as FSPLoss
from .losses.gram import GramAttentionLoss as GramAttentionLoss, GramLoss as GramLoss
from .losses.heads import VariationalFactor as VariationalFactor
from .losses.kd.described import LazyLogits as LazyLogits, TopK as TopK
from .losses.kd.function import DistillationLoss as DistillationLoss, KDLoss as KDLoss
from .losses.nst import NSTLoss as NSTLoss
from .losses.patch_gram import PatchGramLoss as PatchGramLoss
from .losses.similarity import SimilarityLoss as SimilarityLoss
from .losses.vid import GaussianNLLLoss as GaussianNLLLoss
from .losses.vid_heads import VIDLoss as VIDLoss
from .training.distiller import Distiller as Distiller
from .training.taps.tap import Tap as Tap

__version__ = "0.1.0"
