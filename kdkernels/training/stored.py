"""The teacher's part of a batch as a flat dict of tensors, and back.

Every tensor has the batch first, so that a dataset can split and collate them. What else a new
Distiller must know is in the key, after the layer's name: `"norm; axes 0 2; grid 1 14 14"`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .inputs import TARGET, Given
from .taps.layer import Layer, Patches, Source
from .taps.tap import Tap
from .terms.base import Batch, Term

Stored = Mapping[str, Tensor]
_TARGET_MASK = "; mask"


def store(
    terms: Sequence[Term], output: Any, features: dict[str, Any], given: Given, top_k: int | None
) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for layer in [theirs for term in terms for _, theirs in term.tapped]:
        tensor, notes = features[layer.source.key], [layer.source.key]
        notes += [f"axes {layer.batch_dim} {layer.channel_dim}"] * (
            (layer.batch_dim, layer.channel_dim) != (0, 1)
        )
        notes += [f"level {layer.source.level}"] * (layer.source.level is not None)
        notes += ["line"] * (tensor.ndim == 3 and layer.is_line)
        if layer.patches:
            height, width = layer.grid_of(
                tensor.shape[3 - layer.batch_dim - layer.channel_dim], given
            )
            notes.append(f"grid {layer.patches.prefix} {height} {width}")
        found["; ".join(notes)] = tensor.movedim(layer.batch_dim, 0)
        if (mask := layer.whole_mask(tensor, given)) is not None:
            found[layer.stored_mask_key] = mask
    for term in [each for each in terms if each.uses_teacher]:
        found |= term.stored_outputs(output, features, top_k)
        if term.uses_output and TARGET in given.masks:
            found[_TARGET_MASK] = given.masks[TARGET]
    # Copies, since safetensors refuses tensors that share memory or have gaps.
    return {key: x.clone(memory_format=torch.contiguous_format) for key, x in found.items()}


def _entries(stored: Stored) -> dict[str, tuple[Tensor, dict[str, list[int]]]]:
    """Each layer's tensor as the teacher gave it, and the notes in its key."""
    if not (isinstance(stored, Mapping) and all([isinstance(x, Tensor) for x in stored.values()])):
        raise TypeError(
            "teacher_outputs must be the dict of tensors that teacher_outputs() returns"
        )
    found = {}
    for key, tensor in stored.items():
        if _TARGET_MASK not in key:
            name, *rest = key.split("; ")
            notes = {each.split()[0]: [int(x) for x in each.split()[1:]] for each in rest}
            found[name] = tensor.movedim(0, notes["axes"][0]) if "axes" in notes else tensor, notes
    return found


def load(stored: Stored) -> tuple[Any, dict[str, Tensor], Given]:
    """The teacher's output, its features, and what stands for its inputs."""
    entries = _entries(stored)
    output: dict[str, Any] = {}
    for name in [each for each in entries if each.startswith(":")]:
        *path, last = name.split(":")[1:]
        level = output
        for key in path:
            level = level.setdefault(key, {})
        level[last] = entries[name][0]
    masks = {
        TARGET if key == _TARGET_MASK else key: x != 0
        for key, x in stored.items()
        if _TARGET_MASK in key
    }
    grids = {
        name: (notes["grid"][1], notes["grid"][2])
        for name, (_, notes) in entries.items()
        if "grid" in notes
    }
    return (
        output,
        {name: x for name, (x, _) in entries.items()},
        Given((), {}, masks, None, None, grids),
    )


def check_fit(terms: Sequence[Term], batch: Batch, same_inputs: bool) -> None:
    """A layer of another size would be resized, and so go unnoticed."""
    for own, theirs in [pair for term in terms for pair in term.tapped]:
        key = theirs.source.key
        if key not in batch.teacher_features:
            raise ValueError(
                f"teacher_outputs has no layer {key!r}, only {list(batch.teacher_features)}: "
                "store them with a Distiller that has these terms"
            )
        shapes = batch.student_features[own.source.key].shape, batch.teacher_features[key].shape
        fits = len(shapes[1]) == len(theirs.source.shape)
        if fits:
            now, then = own.sizes(shapes[0]), own.sizes(own.source.shape)
            got, known = theirs.sizes(shapes[1]), theirs.sizes(theirs.source.shape)
            fits = got[0] == now[0] and got[1:2] == known[1:2]
            if same_inputs and then[2:] == known[2:]:
                fits = fits and got[2:] == now[2:]
            elif same_inputs and now[2:] == then[2:] and max(len(now), len(got)) > 3:
                fits = fits and got[2:] == known[2:]
        if not fits:
            raise ValueError(
                f"teacher_outputs has the shape {tuple(shapes[1])} for {key!r}, which does not fit "
                f"the student's {tuple(shapes[0])}: pass those that were stored for this batch"
            )


class StoredExample:
    """Stands for the teacher's example run, where there is no teacher."""

    def __init__(self, stored: Stored) -> None:
        self.entries = _entries(stored)
        self.output, self.features, self.given = load(stored)

    def layers(self, tap: Tap, channel_dim: int | None) -> list[Layer]:
        key = tap.key + f" call {tap.call}" * (tap.call is not None)
        levels = {
            notes["level"][0]: name
            for name, (_, notes) in self.entries.items()
            if "level" in notes and name.startswith((f"{key}:", f"{key} call"))
        }
        names = [key] if key in self.entries else [levels[k] for k in sorted(levels)]
        if not names:
            raise ValueError(f"teacher_outputs has no layer {key!r}, only {list(self.entries)}")
        return [self._layer(name, tap, channel_dim) for name in names]

    def _layer(self, name: str, tap: Tap, channel_dim: int | None) -> Layer:
        tensor, notes = self.entries[name]
        batch, channel = notes.get("axes", [0, 1])
        said = tap.channel_dim if tap.channel_dim is not None else channel_dim
        channel = channel if said is None else said % tensor.ndim
        source = Source(name, "", False, (), 0, None, 0, tuple(tensor.shape), channel)
        layer = Layer(source, batch, channel, TARGET if tap.mask is ... else tap.mask)
        patches = Patches(notes["grid"][0], 1, 1) if "grid" in notes else None
        return layer._replace(patches=patches, is_line="line" in notes).told(tap)

    def find_last_layer(self) -> bool:
        return False

    def shape(self, layer: Layer) -> tuple[int, ...]:
        return tuple(layer.view(self.features[layer.source.key], self.given).shape)
