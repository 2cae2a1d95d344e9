"""The terms of a `Distiller`'s loss, and the schedules of their weights and temperatures."""

from .training.schedules import (
    Cosine as Cosine,
    Schedule as Schedule,
    WarmupPlateau as WarmupPlateau,
)
from .training.terms.base import Batch as Batch, Term as Term
from .training.terms.features import (
    FSP as FSP,
    NST as NST,
    AttentionTransfer as AttentionTransfer,
    GaussianNLL as GaussianNLL,
    Gram as Gram,
    GramAttention as GramAttention,
    PatchGram as PatchGram,
    Similarity as Similarity,
)
from .training.terms.kd import CrossEntropy as CrossEntropy, Logits as Logits
from .training.terms.vid import VID as VID
