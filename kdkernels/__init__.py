"""Knowledge-distillation losses as fused Triton kernels."""

from . import functional, reference, terms
from .backends import backend
from .distiller import Distiller
from .modules.attention import AttentionTransferLoss
from .modules.fsp import FSPLoss
from .modules.gram import GramAttentionLoss, GramLoss
from .modules.heads import VariationalFactor
from .modules.kd import DistillationLoss, KDLoss
from .modules.nst import NSTLoss
from .modules.similarity import SimilarityLoss
from .modules.vid import GaussianNLLLoss, VIDLoss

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
    "SimilarityLoss",
    "VIDLoss",
    "VariationalFactor",
    "backend",
    "functional",
    "reference",
    "terms",
]
