"""Sends a checked job to the kernels or down the portable path."""

from torch import Tensor

from .. import autograd, backends
from ..arguments import Job
from ..portable import layouts
from ..reference.common import Formula, evaluate


def dispatch(name: str, job: Job, portable: Formula) -> Tensor:
    if backends.uses_kernels(job.layers[0][0]) and not _has_empty_layer(job):
        return autograd.fused(name, job)
    return evaluate_portably(portable, job)


def evaluate_portably(formula: Formula, job: Job) -> Tensor:
    for k, layer in enumerate(job.layers):
        if not layouts.all_usual(layer):
            job.layers[k] = tuple([layouts.kept(each) for each in layer])
    return evaluate(formula, job)


def _has_empty_layer(job: Job) -> bool:
    return any([t is not None and t.numel() == 0 for layer in job.layers for t in layer[:3]])
