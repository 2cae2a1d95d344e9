"""The Gram losses: channels are the engine's rows, and positions its columns."""

from . import gram_plan, pairs
from .layout import Layout


def _matrices(layout: Layout) -> gram_plan.Matrices:
    positions = range(2, len(layout.shape))
    return gram_plan.Matrices(layout, [1], positions, scale=layout.shape[0] / layout.numel())


def _plan_layer(layer: pairs.Layer) -> pairs.Tasks:
    samples, channels = layer.student.shape[:2]
    scale = None if layer.request.mode == "normalised" else 1 / (samples * channels**2)
    return gram_plan.plan_loss(layer, _matrices(layer.student), _matrices(layer.teacher), scale)


class Call(pairs.Call):
    plan = pairs.planner(_plan_layer)
