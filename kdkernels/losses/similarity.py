"""Similarity preservation: which samples of the batch resemble each other (Tung and Mori, 2019)."""

from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, NoOptions, Pair, arguments
from ..core.maths import UNIT_FLOOR, mean, unit
from ..core.portable import WithBackward, symmetric
from . import products
from .unit_vectors import unit_distance


def _rows(features: Tensor) -> Tensor:
    return features.flatten(1) if features.ndim > 1 else features.unsqueeze(1)


def _gram(features: Tensor) -> Tensor:
    rows = _rows(features)
    return products.product(rows, rows)


def formula(layer: Pair[Tensor], options: NoOptions) -> Tensor:
    return mean((unit(_gram(layer.student)) - unit(_gram(layer.teacher))) ** 2)


@symmetric
def portable(layer: Pair[Tensor], options: NoOptions) -> WithBackward[Tensor]:
    # Each sample is read as it lies in memory.
    last = [x.ndim > 2 and x.stride(1) == 1 for x in (layer.student, layer.teacher)]
    student = layer.student.movedim(1, -1) if last[0] else layer.student
    teacher = layer.teacher.movedim(1, -1) if last[1] else layer.teacher
    distance, slopes_for, _ = unit_distance((_gram(student), _gram(teacher)), UNIT_FLOOR)

    def backward(upstream: Tensor) -> Tensor:
        slopes = slopes_for(upstream)
        grad = products.multiply(slopes + slopes.T, _rows(student)).view(student.shape)
        return grad.movedim(-1, 1) if last[0] else grad

    return distance, backward


def _kernels() -> Kernels[Pair[Tensor], NoOptions]:
    from ..kernels.gram.similarity import Call

    return Call


SIMILARITY = Loss("similarity", Pair, NoOptions, formula, portable, _kernels, tensor_cores=True)


@SIMILARITY.function
def similarity_loss(student: Features, teacher: Features, *, per_layer: bool = False) -> Job:
    """The mean squared difference of the batch's similarity matrices, with unit rows."""
    return Job(arguments.pairs(student, teacher, least_axes=1), NoOptions(), per_layer)


class SimilarityLoss(nn.Module):
    """See `functional.similarity_loss`."""

    def forward(self, student: Features, teacher: Features, *, per_layer: bool = False) -> Tensor:
        return similarity_loss(student, teacher, per_layer=per_layer)
