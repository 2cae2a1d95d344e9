"""Skips a language model's last layer, and describes the logits that it would have given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...core import torch_private
from ...losses.kd.described import LazyLogits, capped
from .. import hugging_face, items
from ..inputs import Given
from . import hooks

KEY = "<logits>"  # among the features


class LastLayer(NamedTuple):
    path: str
    scale: float
    softcap: float | None

    def describe(self, layer: Any, hidden: Tensor) -> LazyLogits:
        weight, bias = [_whole(x, hidden) for x in (layer.weight, layer.bias)]
        return LazyLogits(hidden, weight, bias, scale=self.scale, softcap=self.softcap)


def _whole(parameter: Any, hidden: Tensor) -> Any:
    """FSDP has sharded it again by now. Each rank's gradient is then one part of a mean."""
    if not hasattr(parameter, "device_mesh"):
        return parameter
    from torch.distributed.tensor import Partial

    parts = [Partial("avg")] * parameter.device_mesh.ndim
    return parameter.full_tensor(grad_placements=parts).to(hidden.dtype)


def is_plain(layer: nn.Module) -> bool:
    """Not with LoRA, quantised or hooked. FSDP's hooks change no value."""
    sharded = hasattr(type(layer), "reshard")
    return type(layer).forward is nn.Linear.forward and (
        sharded or not torch_private.is_altered(layer)
    )


def find(model: nn.Module, given: Given, logits: Tensor) -> LastLayer | None:
    """Run the model with a ramp as that layer's output, to see all that it then does to it."""
    core: Any = hooks.unwrapped(model)[-1]
    layers = {x: name for name, x in core.named_modules() if isinstance(x, nn.Linear)}
    fitting = [x for x in layers if x.out_features == logits.shape[-1]]
    layer = (
        core.get_output_embeddings()
        if hasattr(core, "get_output_embeddings")
        else fitting and fitting[-1]
    )
    if not isinstance(layer, nn.Linear) or layer not in fitting or not is_plain(layer):
        return None
    ramps = []

    def ramp(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        values = torch.linspace(-300, 300, output.shape[-1], device=output.device)
        ramps.append(values.to(output.dtype).expand_as(output))
        return ramps[-1].clone()

    with layer.register_forward_hook(ramp):
        got = items.logits(model(*given.args, **given.kwargs))
    if got is None or [each.shape for each in ramps] != [got.shape]:
        return None
    rounding = 8 * torch.finfo(ramps[0].dtype).eps
    for scale, softcap in [hugging_face.logit_transform(core), (1.0, None)]:
        if torch.allclose(got.float(), capped(ramps[0].float(), scale, softcap), rounding, 1e-6):
            return LastLayer(layers[layer], scale, softcap)
    return None
