"""The terms of a `Distiller`'s loss, and the schedules of their weights and temperatures."""

from .training.schedules import Cosine, Schedule, WarmupPlateau
from .training.terms.base import Batch, Term
from .training.terms.features import (
    FSP,
    NST,
    AttentionTransfer,
    GaussianNLL,
    Gram,
    GramAttention,
    PatchGram,
    Similarity,
)
from .training.terms.kd import CrossEntropy, Logits
from .training.terms.vid import VID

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
    "PatchGram",
    "Schedule",
    "Similarity",
    "Term",
    "WarmupPlateau",
]
