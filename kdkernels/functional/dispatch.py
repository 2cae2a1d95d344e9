"""Sends a checked job to the kernels or down the portable path."""

from typing import Any

import torch
from torch import Tensor

from .. import autograd, backends
from ..arguments import Job
from ..reference.common import Formula, evaluate


def dispatch(name: str, job: Job, portable: Formula) -> Tensor:
    if backends.uses_kernels(job.layers[0][0]) and not _has_empty_layer(job):
        return autograd.fused(name, job)
    return evaluate_portably(portable, job)


def evaluate_portably(formula: Formula, job: Job) -> Tensor:
    contiguous = all([t is None or t.is_contiguous() for layer in job.layers for t in layer])
    if not contiguous and not torch.compiler.is_compiling() and not backends.transformed():
        job = job._replace(layers=[tuple(map(_keep_layout, layer)) for layer in job.layers])
    return evaluate(formula, job)


def _has_empty_layer(job: Job) -> bool:
    return any([t is not None and t.numel() == 0 for layer in job.layers for t in layer[:3]])


def _keep_layout(tensor: Any) -> Any:
    """Give the gradient its input's layout, as the kernels do."""
    if tensor is None or not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    view, strides = tensor.view_as(tensor), torch.empty_like(tensor, device="meta").stride()

    def restride(grad: Tensor | None) -> Tensor | None:
        if grad is None or grad.stride() == strides:
            return grad
        return grad.new_empty_strided(grad.shape, strides).copy_(grad)

    view.register_hook(restride)
    return view
