"""Knowledge-distillation losses as fused Triton kernels."""

from . import functional, reference, terms
from .core.backends import backend
from .losses.attention import AttentionTransferLoss
from .losses.fsp import FSPLoss
from .losses.gram import GramAttentionLoss, GramLoss
from .losses.heads import VariationalFactor
from .losses.kd import DistillationLoss, KDLoss
from .losses.nst import NSTLoss
from .losses.patch_gram import PatchGramLoss
from .losses.similarity import SimilarityLoss
from .losses.vid import GaussianNLLLoss, VIDLoss
from .training.distiller import Distiller

__version__ = "0.1.0"
__all__ = [
    "AttentionTransferLoss",
    "DistillationLoss",
    "Distiller",
    "FSPLoss",
    "GaussianNLLLoss",
    "GramAttentionLoss",
    "GramLoss",
    "KDLoss",
    "NSTLoss",
    "PatchGramLoss",
    "SimilarityLoss",
    "VIDLoss",
    "VariationalFactor",
    "backend",
    "functional",
    "reference",
    "terms",
]
