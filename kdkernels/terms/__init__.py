"""The terms of a `Distiller`'s loss, and the schedules of their weights and temperatures."""

from ..schedules import Cosine, Schedule, WarmupPlateau
from .base import Batch, Term
from .features import FSP, NST, AttentionTransfer, GaussianNLL, Gram, GramAttention, Similarity
from .kd import CrossEntropy, Logits
from .vid import VID

__all__ = [
    "FSP",
    "NST",
    "VID",
    "AttentionTransfer",
    "Batch",
    "Cosine",
    "CrossEntropy",
    "GaussianNLL",
    "Gram",
    "GramAttention",
    "Logits",
    "Schedule",
    "Similarity",
    "Term",
    "WarmupPlateau",
]
