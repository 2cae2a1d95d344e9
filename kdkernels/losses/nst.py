"""Neuron selectivity transfer, with the kernel (x . y)**2 (Huang and Wang, 2017)."""

from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, NoOptions, Pair, arguments
from ..core.maths import matrices, mean, unit
from ..core.portable import WithBackward, symmetric
from . import products, unit_vectors


def formula(layer: Pair[Tensor], options: NoOptions) -> Tensor:
    def moments(features: Tensor) -> Tensor:
        channels = unit(matrices(features))
        return channels.mT @ channels / max(features.shape[1], 1)

    # Equal to K(s, s) + K(t, t) - 2 K(s, t), without that form's cancellation.
    return mean(((moments(layer.student) - moments(layer.teacher)) ** 2).sum((1, 2)))


@symmetric
def portable(layer: Pair[Tensor], options: NoOptions) -> WithBackward[Tensor]:
    (student, project), (teacher, _) = [
        unit_vectors.unit(matrices(x)) for x in (layer.student, layer.teacher)
    ]
    a, b, scale = 1 / student.shape[1], 1 / teacher.shape[1], 1 / student.shape[0]
    value, backward = products.squared_distance(student.mT, teacher.mT, a, b, scale)
    return value, lambda upstream: project(backward(upstream).mT).view(layer.student.shape)


def _kernels() -> Kernels[Pair[Tensor], NoOptions]:
    from ..kernels.gram.unit_vectors import NSTCall

    return NSTCall


NST = Loss("nst", Pair, NoOptions, formula, portable, _kernels, tensor_cores=True)


@NST.function
def nst_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Job:
    """The squared maximum mean discrepancy between unit channels, with kernel `(x . y)**2`."""
    return Job(arguments.pairs(student, teacher, same_positions=True), NoOptions(), per_layer)


class NSTLoss(nn.Module):
    """See `functional.nst_loss`."""

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return nst_loss(student, teacher, per_layer=per_layer)
