"""The terms of a `Distiller`'s loss, and the schedules of their weights and temperatures."""

from .training.schedules import (
    Cosine as Cosine,
    Schedule as Schedule,
    WarmupPlateau as WarmupPlateau,
)
from .training.taps.tap import Tap as Tap
from .training.terms.base import Batch as Batch, Term as Term
from .training.terms.features import (
    FSP as FSP,
    NST as NST,
    AttentionTransfer as AttentionTransfer,
    ChannelWise as ChannelWise,
    GaussianNLL as GaussianNLL,
    Gram as Gram,
    GramAttention as GramAttention,
    PatchGram as PatchGram,
    Similarity as Similarity,
)
from .training.terms.language import CausalLM as CausalLM
from .training.terms.outputs import (
    CrossEntropy as CrossEntropy,
    Logits as Logits,
    ModelLoss as ModelLoss,
)
from .training.terms.vid import VID as VID
