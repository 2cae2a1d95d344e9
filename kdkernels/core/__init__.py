"""What all losses share: their record, checks, dispatch, and the bridge to autograd."""

from .arguments import Features, Weight
from .job import Job, NoOptions, Pair, T
from .loss import Kernels, Loss

__all__ = ["Features", "Job", "Kernels", "Loss", "NoOptions", "Pair", "T", "Weight"]
