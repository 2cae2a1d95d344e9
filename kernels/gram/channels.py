"""The Gram losses: channels are the engine's rows, and positions its columns."""

from kdkernels.core.job import Pair
from kdkernels.losses.gram import Options

from ..runtime.layout import Layout
from ..runtime.planning import LayerPlan, Request
from ..runtime.symmetric import Outputs, Symmetric
from .plan import Engine, Matrices


class Call(Symmetric[Options]):
    @staticmethod
    def plan_layer(request: Request[Pair[Layout], Options]) -> LayerPlan[Outputs]:
        layouts = request.layer.student, request.layer.teacher
        s, t = (Matrices(x, [1], x.positions(), scale=x.shape[0] / x.numel()) for x in layouts)
        engine = Engine(s, t, request)
        if request.options.normalised:
            return engine.plan_loss(normalised=True)
        return engine.plan_loss(scale=1 / (engine.samples * engine.rows**2))
