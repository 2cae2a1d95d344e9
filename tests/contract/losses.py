"""The losses that these tests hold to every promise. A new loss joins with one line."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from kdkernels import LazyLogits, VariationalFactor, VIDLoss, functional, reference
from kdkernels.core import slicing
from kdkernels.kernels.runtime import tuning
from tests.support import LAYOUTS, gram_distance, learned, signed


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
    next_s, next_t = (torch.cat([x.detach().flip(1), x.detach()[:, :1]], 1) for x in (s, t))
    return [s, learned(next_s)], [t, next_t.requires_grad_(t.requires_grad)]


def _more_channels(shape):
    return shape[0], shape[1] + 2, *shape[2:]


class Loss(NamedTuple):
    name: str
    arguments: Callable = _pair  # from a student and a teacher
    shape: tuple = (3, 6, 3, 4)  # the student's
    teacher_shape: Callable = tuple  # from the student's
    options: dict = {}  # noqa: RUF012
    layered: bool = True  # takes lists of layers
    zero_at_teacher: bool = True
    distance: Callable = lambda student, teacher: 1  # between its Grams, which sets its bounds
    least_channels: int = 1
    least_positions: int = 1  # with fewer it is identically 0
    shift: float = 0  # large values count only by their differences, so they are tried near this
    scale_free: bool = False  # scaling a model's features changes nothing
    products: bool = False  # its work is matrix products
    settings: tuning.Settings | None = None
    batchwise: bool = True  # its memory is in step with the batch

    def make(self, dtype=torch.float32, shape=None, teacher_learns=False):
        shape = shape or self.shape
        student, teacher = (
            signed(*each, dtype=dtype) for each in (shape, self.teacher_shape(shape))
        )
        return self.arguments(learned(student), teacher.requires_grad_(teacher_learns))

    def __call__(self, *args, **options):
        return getattr(functional, self.name)(*args, **self.options, **options)

    def reference(self, *args, **options):
        return getattr(reference, self.name)(*args, **self.options, **options)


def _on_grams(name, **more):
    return Loss(name, distance=functools.partial(gram_distance, name), products=True, **more)


def _thin(name, shape, **more):
    """`shape` has room for the rows. The interpreter is given fewer, and tiles to match."""
    rows, settings = (36, _SMALL_TILES) if tuning.INTERPRETED else (260, None)
    return _on_grams(name, shape=shape(rows), settings=settings, **more)


_SMALL_TILES = tuning.Settings(multiprocessors=1, programs_per_multiprocessor=8, gram_tile=16)
LOSSES = {
    "vid": Loss("vid_loss", _vid, zero_at_teacher=False),
    "vid-channel": Loss("vid_loss", _vid_channel, zero_at_teacher=False),
    "vid-packed": Loss("packed_vid_loss", _packed, zero_at_teacher=False),
    "nll": Loss("gaussian_nll_loss", _nll, options={"full": True}, zero_at_teacher=False),
    "kd": Loss("kd_loss", options={"dim": 1}, layered=False, least_channels=2, shift=9000),
    "kd-mixed": Loss(
        "kd_loss", options={"dim": 1, "beta": 0.3}, layered=False, least_channels=2, shift=9000
    ),
    "gram": _on_grams("gram_loss"),
    "gram-thin": _thin("gram_loss", lambda rows: (2, rows, 2, 2)),
    "gram-attention": _on_grams("gram_attention_loss", scale_free=True),
    "gram-attention-thin": _thin(
        "gram_attention_loss", lambda rows: (2, rows, 2, 2), scale_free=True
    ),
    "attention": Loss(
        "attention_transfer_loss", teacher_shape=_more_channels, least_positions=2, scale_free=True
    ),
    "nst": _on_grams("nst_loss", teacher_shape=_more_channels, least_positions=2, scale_free=True),
    "nst-thin": _thin(
        "nst_loss", lambda rows: (2, 3, rows // 4, 4), least_positions=2, scale_free=True
    ),
    "similarity": _on_grams(
        "similarity_loss", teacher_shape=_more_channels, scale_free=True, batchwise=False
    ),
    "patch-gram": Loss(
        "patch_gram_loss",
        teacher_shape=_more_channels,
        least_positions=2,
        scale_free=True,
        products=True,
    ),
    "fsp": Loss("fsp_loss", _flows, layered=False, products=True, batchwise=False),
}


class Headed(NamedTuple):
    """A loss with a head inside, which runs in slices. Its weights are its last arguments."""

    module: nn.Module
    by_hand: Callable  # from a student, a teacher and the weights
    shape: tuple = (3, 2, 3, 4)
    settings: None = None

    def make(self, dtype=torch.float32, shape=None, teacher_learns=False):
        shape = shape or self.shape
        teacher = signed(shape[0], 9, *shape[2:], dtype=dtype).requires_grad_(teacher_learns)
        weights = [learned(signed(*x.shape, dtype=dtype) / 4) for x in self.module.parameters()]
        return learned(LAYOUTS["channels_last"](signed(*shape, dtype=dtype))), teacher, *weights

    def __call__(self, student, teacher, *weights):
        names = [name for name, _ in self.module.named_parameters()]
        state = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(self.module, state, (student, teacher))

    def reference(self, *arguments):
        return self.by_hand(*arguments)


def _pointwise(s, t, raw_var, first, second, third):
    mean = F.conv2d(F.conv2d(F.conv2d(s, first).relu(), second).relu(), third)
    return reference.vid_loss(mean, raw_var.view(-1, 1, 1), t, floor=0.01)


def _factor(s, t, *weights):
    hidden = F.conv2d(F.conv2d(s, *weights[:2]), *weights[2:4], padding=1).relu()
    return reference.packed_vid_loss(F.conv2d(hidden, *weights[4:], padding=1), t, floor=0.01)


class _Adapted(nn.Conv2d):
    def forward(self, s, t):
        if not slicing.can_slice([s, t, self.weight]):
            return functional.gram_attention_loss(super().forward(s), t)
        shared = None, self.weight, None
        return slicing.total("GramAttention", (), (s, t, None, None), shared, 2) / len(s)


class _Lazy(nn.Linear):
    def forward(self, s, t):
        student = LazyLogits(s.movedim(1, -1), self.weight, self.bias, softcap=3)
        return functional.kd_loss(student, t.movedim(1, -1), beta=0.5)


def _capped_kd(s, t, weight, bias):
    logits = 3 * (F.conv2d(s, weight[..., None, None], bias) / 3).tanh()
    return reference.kd_loss(logits, t, beta=0.5, dim=1)


HEADED = {
    "kd-lazy": Headed(_Lazy(2, 9), _capped_kd),
    "vid-sliced": Headed(VIDLoss(2, 9), _pointwise),
    "vid-folded": Headed(VIDLoss(2, 9, head=VariationalFactor(2, 9, 3)), _factor),
    "adapted": Headed(
        _Adapted(2, 9, 1, bias=False),
        lambda s, t, weight: reference.gram_attention_loss(F.conv2d(s, weight), t),
    ),
}


def each(condition=lambda loss: True, headed=False):
    chosen = {name: loss for name, loss in LOSSES.items() if condition(loss)}
    chosen |= HEADED if headed else {}
    return pytest.mark.parametrize("loss", chosen.values(), ids=list(chosen))


every_loss = each()
# For a promise that is kept above the kernels, so that the Gram engine's form cannot matter.
one_form = each(lambda loss: loss.shape == Loss._field_defaults["shape"])
# The same, and the losses with a head inside, which follow autocast and round in their own dtype.
every_loss_and_head = each(headed=True)
one_form_and_heads = each(lambda loss: loss.shape == Loss._field_defaults["shape"], headed=True)


def remade(change, arguments):
    return tree_map(lambda x: change(x.detach()).requires_grad_(x.requires_grad), arguments)


def wide(arguments):
    return remade(torch.Tensor.double, arguments)


def on_meta(arguments):
    return remade(lambda x: x.to("meta"), arguments)


def true_gradients(loss, arguments, upstream=1.0):
    exact = wide(arguments)
    return gradients(loss.reference(*exact), exact, upstream)


def tensors(arguments):
    return tree_leaves(arguments)


def inputs(arguments):
    return [x for x in tensors(arguments) if x.requires_grad]


def gradients(value, arguments, upstream=1.0, **options):
    upstream = torch.as_tensor(upstream).to(value).expand_as(value)
    return torch.autograd.grad(value, inputs(arguments), upstream, **options)
