"""The conventions of transformers and peft, which are recognised without importing them."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IGNORED = -100  # a label
SOURCE_MASKS = "attention_mask", "pixel_mask"
TARGET_MASK = "decoder_attention_mask"
DECODER_INPUTS = "decoder_input_ids", "decoder_inputs_embeds"
SPANS = "start_logits", "end_logits"  # of question answering, whose classes are the positions


def base_model(model: Any) -> nn.Module | None:
    """The model inside a peft wrapper."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else None


def is_own(module: nn.Module) -> bool:
    """Such a module's tuple has its hidden states first."""
    return any(kind.__module__.startswith("transformers") for kind in type(module).__mro__)


def decoder(model: Any) -> nn.Module | None:
    """The decoder, if there is an encoder with a sequence of its own."""
    two_sequences = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    return model.get_decoder() if two_sequences and hasattr(model, "get_decoder") else None


def is_causal(model: Any) -> bool:
    """Whether each position's logits predict the next token of the input."""
    return hasattr(model, "can_generate") and model.can_generate() and decoder(model) is None


def flags_for(model: nn.Module, items: Iterable[str]) -> dict[str, bool]:
    """The arguments that make the model return these items of its output."""
    kinds = [kind for kind in ("hidden_states", "attentions") for x in items if x.endswith(kind)]
    return {f"output_{kind}": True for kind in kinds if is_own(model)}


def logit_transform(model: Any) -> tuple[float, float | None]:
    """The scale and the soft cap that the model's configuration declares."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config

    def setting(*names: str) -> Any:
        return next(filter(None, [getattr(config, name, None) for name in names]), None)

    scale = setting("logit_scale", "lm_head_multiplier") or 1 / (setting("logits_scaling") or 1)
    return float(scale), setting(
        "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"
    )


def without_cache(model: nn.Module, parameters: Iterable[str]) -> dict[str, bool]:
    return {"use_cache": False} if is_own(model) and "use_cache" in parameters else {}


def decoder_labels(named: Mapping[str, Any], labels: Any) -> Tensor | None:
    """The labels, if a model with a decoder must make that decoder's input from them."""
    given = any([named.get(name) is not None for name in DECODER_INPUTS])
    return labels if are_tokens(labels) and not given else None


def are_tokens(labels: Any) -> bool:
    return isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()


def next_tokens(
    labels: Tensor,
    ids: Tensor | None,
    real: Tensor | None,
    shift: bool | None,
    likely: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each position's label and whether it counts, from labels that are shifted or not.

    Unshifted labels repeat the input. The device decides, so that nothing waits for it. With
    `likely`, labels are unshifted unless they repeat the next input.
    """
    real = torch.ones_like(labels, dtype=torch.bool) if real is None else real
    real = real[:, -labels.shape[1] :]  # a cache's tokens come first
    next_real = F.pad(real[:, 1:], (0, 1))
    comparable = ids is not None and ids.shape == labels.shape
    if shift or (likely and not comparable):
        return labels.roll(-1, 1), next_real
    if ids is None or not comparable:
        raise ValueError(
            "without input_ids of the labels' shape, nothing shows whether they are shifted. "
            "Give the Distiller shift_labels=True if they are not, and False if they are."
        )
    same = ((labels == ids) & real).sum()
    ahead = ((labels == ids.roll(-1, 1)) & next_real).sum()
    half = ((labels >= 0) & real).sum() / 2
    unshifted = ~((ahead > same) & (ahead > half)) if likely else (same > ahead) & (same > half)
    return labels.roll(-1, 1).where(unshifted, labels), next_real.where(unshifted, real)


def untie(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    """A `state_dict` hook. The Trainer saves with safetensors, which refuses tied weights."""
    seen = set()
    for name, value in state.items():
        if name.startswith(prefix) and type(value) is Tensor and not value.is_meta:
            place = value.layout == torch.strided and (value.device, value.data_ptr())
            state[name] = value.clone() if place and place in seen else value
            seen.add(place)


class ShowsArguments:
    """A `forward` whose signature lists the instance's `argument_names`.

    The Trainer drops every column of a dataset that this signature lacks.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self.function
        if torch.compiler.is_compiling():
            return functools.partial(self.function, instance)
        return types.MethodType(_signed(self.function, instance.argument_names), instance)


@functools.cache
def _signed(function: Any, names: tuple[str, ...]) -> Callable[..., Any]:
    twin: Any = types.FunctionType(function.__code__, function.__globals__)
    twin.__kwdefaults__, signature = function.__kwdefaults__, inspect.signature(function)
    *own, rest = signature.parameters.values()
    new = [name for name in names if name not in signature.parameters]
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in new]
    twin.__signature__ = signature.replace(parameters=[*own, *added, rest])
    return twin
