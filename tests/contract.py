"""The losses that `test_contract.py` holds to every promise. A new loss joins with one line."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kdkernels import functional, reference
from tests.support import learned, signed


def _pair(s, t):
    return s, t


def _vid(s, t):
    return s, learned(signed(*s.shape, dtype=s.dtype)), t


def _vid_channel(s, t):
    return s, learned(signed(s.shape[1], *(1,) * (s.ndim - 2), dtype=s.dtype)), t


def _packed(s, t):
    return learned(torch.cat([s, signed(*s.shape, dtype=s.dtype)], 1)), t


def _nll(s, t):
    return s, t, learned(signed(*s.shape, dtype=s.dtype).abs() + 0.5)


def _flows(s, t):
    return [s, learned(s.flip(1))], [t, t.detach().flip(1)]


class Loss(NamedTuple):
    name: str
    arguments: Callable = _pair  # from a student and a teacher of one shape
    shape: tuple = (3, 6, 3, 4)
    options: dict = {}  # noqa: RUF012
    layered: bool = True  # takes lists of layers
    zero_at_teacher: bool = True
    fused: bool = True

    def make(self, dtype=torch.float32, shape=None, teacher_learns=False):
        student, teacher = (signed(*(shape or self.shape), dtype=dtype) for _ in range(2))
        return self.arguments(learned(student), teacher.requires_grad_(teacher_learns))

    def __call__(self, *args, **options):
        return getattr(functional, self.name)(*args, **self.options, **options)

    def reference(self, *args, **options):
        return getattr(reference, self.name)(*args, **self.options, **options)


LOSSES = {
    "vid": Loss("vid_loss", _vid, zero_at_teacher=False),
    "vid-channel": Loss("vid_loss", _vid_channel, zero_at_teacher=False),
    "vid-packed": Loss("packed_vid_loss", _packed, zero_at_teacher=False),
    "nll": Loss("gaussian_nll_loss", _nll, options={"full": True}, zero_at_teacher=False),
    "kd": Loss("kd_loss", options={"dim": 1}, layered=False),
    "gram": Loss("gram_loss"),
    "gram-thin": Loss("gram_loss", shape=(2, 16, 2, 2)),
    "gram-attention": Loss("gram_attention_loss"),
    "gram-attention-thin": Loss("gram_attention_loss", shape=(2, 16, 2, 2)),
    "attention": Loss("attention_transfer_loss"),
    "nst": Loss("nst_loss", shape=(2, 6, 3, 4)),
    "nst-thin": Loss("nst_loss", shape=(2, 3, 3, 4)),
    "similarity": Loss("similarity_loss"),
    "fsp": Loss("fsp_loss", _flows, layered=False, fused=False),
}


def tensors(arguments):
    return torch.utils._pytree.tree_leaves(arguments)


def inputs(arguments):
    return [x for x in tensors(arguments) if x.requires_grad]


def gradients(value, arguments, upstream=1.0, **options):
    upstream = torch.as_tensor(upstream).to(value).expand_as(value)
    return torch.autograd.grad(value, inputs(arguments), upstream, **options)
