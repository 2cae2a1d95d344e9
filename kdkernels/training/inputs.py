"""Sorts a call's arguments into what a model is given, and the masks of its sequences."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.torch_private import tree_leaves
from . import hugging_face, masks

Inputs = Tensor | tuple[Any, ...] | Mapping[str, Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# The masks that a layer gets by default. A model without a decoder has only a target.
SOURCE, TARGET = "<source>", "<target>"
_SOURCE_MASKS = *hugging_face.SOURCE_MASKS, "src_key_padding_mask"
_TARGET_MASKS = hugging_face.TARGET_MASK, "tgt_key_padding_mask"
MASK_ARGUMENTS = *_SOURCE_MASKS, *_TARGET_MASKS


class Given(NamedTuple):
    """One model's part of a call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    masks: dict[str, Tensor]  # true at real positions
    labels: Any  # one for each row of the logits
    labelled: Tensor | None  # the rows whose labels may count
    stored_grids: dict[str, tuple[int, int]] | None = None  # if stored outputs stand for the model

    def signal(self, axes: int) -> Tensor | None:
        """The first floating input with this many axes or more."""
        kwargs = [x for name, x in self.kwargs.items() if "mask" not in name]
        found = [x for x in tree_leaves((self.args, kwargs)) if isinstance(x, Tensor)]
        found = [x for x in found if x.is_floating_point() and x.ndim >= axes]
        return found[0] if found else None


def unpack(inputs: Inputs) -> Arguments:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (inputs if isinstance(inputs, tuple) else (inputs,)), {}


class Conventions:
    """What a model declares about its arguments. It holds no reference to the model."""

    def __init__(self, model: nn.Module) -> None:
        scripted = isinstance(model, torch.jit.ScriptModule)  # its forward has no signature
        parameters = () if scripted else inspect.signature(model.forward).parameters.values()
        named = [x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        self.names = tuple(each.name for each in named)
        self.needs_labels = any(x.name == "labels" and x.default is x.empty for x in named)
        self.takes_keywords = any(x.kind is x.VAR_KEYWORD for x in parameters)
        self.is_causal = hugging_face.is_causal(model)
        self.decodes_labels = hugging_face.decoder(model) is not None
        self.two_sequences = bool(decoders(model))
        self.mask_is_attention = isinstance(model, nn.TransformerEncoder)
        self.mask_was_checked = False
        self.mask_names: tuple[str, ...] = ()  # that taps ask for
        self.flags: dict[str, bool] = {}
        self.shift_labels: bool | None = None
        self.predicts_tokens = False  # a term says that it is a causal language model

    def sort(
        self, arguments: Arguments, labels: Any, mask: Any, term_mask: Any, scored: bool = True
    ) -> Given:
        """`labels`, `mask` and `term_mask` are the Distiller's keywords of those names."""
        args, kwargs = arguments[0], self.flags | arguments[1]
        named: dict[str, Any] = dict(zip(self.names, args, strict=False)) | kwargs
        own = mask is not None and "mask" in self.names and "mask" not in named
        if own and self.mask_is_attention:
            own = term_mask is not ... or _is_no_padding(mask, named["src"])
        if own:
            kwargs["mask"] = named["mask"] = mask
        if term_mask is ... and mask is not None and not (own and self.mask_is_attention):
            term_mask = mask
            if own and not self.mask_names:
                self._check_once(mask)

        decoded = hugging_face.decoder_labels(named, labels) if self.decodes_labels else None
        if labels is not None and (self.needs_labels or decoded is not None):
            renamed = "targets" in self.names and "labels" not in self.names  # as in torchvision
            name = "targets" if renamed else "labels"
            if name not in named and (name in self.names or self.takes_keywords):
                kwargs[name] = labels
        found = self._masks(named, labels, term_mask)
        labelled, shift = found.get(TARGET), self.shift_labels
        ids = named.get("input_ids", args[0] if args else None)
        ids = ids if hugging_face.are_tokens(ids) else None
        if self.predicts_tokens and labels is None:
            labels, shift = ids, True
        shifts = scored and (self.is_causal or self.predicts_tokens if shift is None else shift)
        if shifts and hugging_face.are_tokens(labels):
            if named.get("shift_labels") is not None:
                labels = named["shift_labels"]
            else:
                labels, labelled = hugging_face.next_tokens(
                    labels, ids, labelled, shift, self.predicts_tokens
                )
        return Given(args, kwargs, found, labels, labelled)

    def _masks(self, named: dict[str, Any], labels: Any, term_mask: Any) -> dict[str, Tensor]:
        def first(names: Iterable[str]) -> Tensor | None:
            given = [name for name in names if named.get(name) is not None]
            return masks.real_positions(named[given[0]], given[0]) if given else None

        found = {name: first([name]) for name in self.mask_names}
        if term_mask is None:
            return {name: mask for name, mask in found.items() if mask is not None}
        if term_mask is not ...:
            found[TARGET] = masks.real_positions(term_mask, "mask")
        else:
            found[TARGET] = first(_TARGET_MASKS if self.two_sequences else _SOURCE_MASKS)
        if self.two_sequences:
            found[SOURCE] = source = first(_SOURCE_MASKS)
            inputs = [named.get(name) for name in hugging_face.DECODER_INPUTS]
            if found[TARGET] is None and self.decodes_labels and hugging_face.are_tokens(labels):
                found[TARGET] = labels != hugging_face.IGNORED
            elif (
                found[TARGET] is None and "input_ids" in named and all([x is None for x in inputs])
            ):
                found[TARGET] = source if self.decodes_labels else None  # BART decodes its input
        return {name: mask for name, mask in found.items() if mask is not None}

    def _check_once(self, mask: Tensor) -> None:
        """A model's own `mask` may be true at padding, or hide inputs for pretraining."""
        if self.mask_was_checked or torch.compiler.is_compiling():
            return
        real = masks.real_positions(mask, "mask")
        rows = real.reshape(len(real), -1)
        if not (real.is_meta or rows.all(1).any() or rows[:, 0].all()):
            raise ValueError(
                "the model takes mask=, and this one does not look like 1 at real positions and 0 "
                "at padding. Pass those as term_mask= too, or term_mask=None if there is none."
            )
        self.mask_was_checked = not real.is_meta


def _is_no_padding(mask: Tensor, source: Tensor) -> bool:
    """The `mask` of torch's own encoder is square. Padding has a row for each sample."""
    square = mask.shape[-1] == mask.shape[-2]
    if square and mask.ndim == 2 and source.shape[:2] == mask.shape and mask.dtype == torch.bool:
        raise ValueError(
            "mask= could be the encoder's own or the padding, since there are as many samples as "
            "tokens. Pass the padding as term_mask=, or term_mask=None if there is none."
        )
    return square and (mask.is_floating_point() or mask.dtype == torch.bool)


def decoders(model: nn.Module) -> list[nn.Module]:
    """The modules that start on a second sequence."""
    declared = hugging_face.decoder(model)
    own: list[nn.Module] = [
        each for each in model.modules() if isinstance(each, nn.TransformerDecoder)
    ]
    return own if declared is None else [declared]
