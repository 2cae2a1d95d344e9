"""Similarity preservation: which samples of the batch resemble each other (Tung and Mori, 2019)."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..core import Features, Job, Kernels, Loss, NoOptions, Pair, arguments
from ..core.maths import mean, unit
from . import products


def _rows(features: Tensor) -> Tensor:
    return features.flatten(1) if features.ndim > 1 else features.unsqueeze(1)


def formula(layer: Pair[Tensor], options: NoOptions) -> Tensor:
    student, teacher = _rows(layer.student), _rows(layer.teacher)
    return mean((unit(student @ student.T) - unit(teacher @ teacher.T)) ** 2)


def portable(layer: Pair[Tensor], options: NoOptions) -> Tensor:
    def similarities(features: Tensor) -> Tensor:
        if features.ndim > 2 and features.stride(1) == 1:
            features = features.movedim(1, -1)  # each sample is read as it lies in memory
        return products.unit(products.gram(_rows(features)))

    return F.mse_loss(similarities(layer.student), similarities(layer.teacher))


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
