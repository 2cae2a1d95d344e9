"""The Gram losses: channels are the engine's rows, and positions its columns."""

from kdkernels.core.job import Pair
from kdkernels.kernels.runtime.layout import Layout
from kdkernels.kernels.runtime.planning import Buffers, LayerPlan, Request
from kdkernels.kernels.runtime.symmetric import Outputs, Symmetric
from kdkernels.losses.gram import Options

from .plan import Engine, Matrices, plan_loss


def _matrices(layout: Layout) -> Matrices:
    return Matrices(layout, [1], layout.positions(), scale=layout.shape[0] / layout.numel())


def _plan_layer(
    layer: Pair[Layout], request: Request[Pair[Layout], Options], buffers: Buffers
) -> LayerPlan[Outputs]:
    engine = Engine(_matrices(layer.student), _matrices(layer.teacher), request, buffers)
    if request.options.normalised:
        return plan_loss(engine, normalised=True)
    return plan_loss(engine, scale=1 / (engine.samples * engine.rows**2))


class Call(Symmetric[Options]):
    plan_layer = staticmethod(_plan_layer)
