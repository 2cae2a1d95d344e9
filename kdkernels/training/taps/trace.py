"""Follows the batch and channel axes through the example run, one operation at a time.

A convolution puts the channels second and a linear layer puts them last. A view moves an axis to
wherever its stride goes, and most other operations leave it where it is.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...core.torch_private import tree_leaves

IMAGE, TEXT = "image", "text"
_CHANNELS_SECOND = "conv", "batch_norm", "group_norm", "instance_norm"  # as beginnings of names
_LINEAR = "linear", "addmm"
_ATTENTION, _RECURRENT = "multi_head_attention_forward", ("lstm", "gru", "rnn_tanh", "rnn_relu")
_CHANNELS_LAST = *_LINEAR, "embedding", _ATTENTION, *_RECURRENT


class Axes(NamedTuple):
    """Where a tensor has the inputs' first two axes and its channels, as far as is known."""

    first: int | None = None
    second: int | None = None
    channel: int | None = None
    decoded: bool = False  # its positions are those of a decoder's sequence
    origins: frozenset[str] = frozenset()  # the kinds of input that it depends on


class Trace(TorchFunctionMode):
    def __init__(self, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.known = WeakIdKeyDictionary()
        self.sequence_first = False  # the inputs are (L, N, ...)
        self.decoding = False
        self.inputs: frozenset[str] = frozenset()
        self.used: set[nn.Parameter] = set()
        self.changed: list[Callable[[], object]] = []  # weak references to storages
        self.grids: list[tuple[int, int]] = []  # of the convolutions' outputs
        self.joined: set[tuple[int, int]] = set()  # lengths after and before tokens went in front
        for name, value in inputs.items():
            for x in _tensors(value):
                if x.ndim and "mask" not in name:
                    decoded = name.startswith(("decoder", "tgt", "label"))
                    self.known[x] = Axes(0, 1 if x.ndim > 1 else None, None, decoded, _kind(x))
                    self.inputs |= _kind(x)

    def axes(self, tensor: Tensor) -> Axes:
        return self.known.get(tensor, Axes(decoded=self.decoding))

    def was_changed(self, tensor: Tensor, since: int) -> bool:
        return any(each() is _storage(tensor) for each in self.changed[since:])

    def batch_axis(self, axes: Axes) -> int | None:
        return axes.second if self.sequence_first else axes.first

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, given = function(*args, **kwargs or {}), _tensors((args, kwargs))
        sources, name = [x for x in given if x in self.known], getattr(function, "__name__", "")
        # Dropout changes its input only in training, but says so in eval mode too.
        in_place = re.fullmatch(r"[a-z]\w*_|__i(?!n)\w+__|__setitem__", name) or (kwargs or {}).get(
            "inplace"
        )
        target = (kwargs or {}).get("out", given[0] if in_place and given else None)
        if type(target) is Tensor:
            self.changed.append(weakref.ref(target.untyped_storage()))
        if sources:
            self.used.update(x for x in given if isinstance(x, nn.Parameter))
            self._note_sequence_first(name, args, sources[0])
        outputs = [x for x in _tensors(result) if x.ndim] if sources else []
        for k, output in enumerate(outputs):
            if not any(output is each for each in sources):
                self.known[output] = self._axes_after(name if k == 0 else "", sources, output)
        if outputs and name == "conv2d" and outputs[0].ndim == 4:
            self.grids.append((outputs[0].shape[2], outputs[0].shape[3]))
        if outputs and name.startswith(("cat", "concat")) and outputs[0].ndim == 3:
            self.joined.add((outputs[0].shape[1], given[-1].shape[1]))
        return result

    def _note_sequence_first(self, name: str, args: Any, source: Tensor) -> None:
        """These operations say which of their input's axes is the batch."""
        if source.ndim == 3 and (name == _ATTENTION or (name in _RECURRENT and not args[-1])):
            self.sequence_first |= self.known[source][:2] == (0, 1)

    def _axes_after(self, name: str, sources: list[Tensor], output: Tensor) -> Axes:
        is_view = _storage(sources[0]) is _storage(output)
        inputs = sources[:1] if is_view or name in _CHANNELS_LAST else sources
        largest = max(each.numel() for each in inputs)
        inputs = [x for x in inputs if x.numel() == largest or name.startswith(("cat", "concat"))]
        first, second, channel = (
            _agreed([_moved(self.known[x][role], x, output, is_view, name) for x in inputs])
            for role in range(3)
        )
        channel = None if channel == first else channel  # axes of length 1 look alike
        if name.startswith(_CHANNELS_SECOND) and output.ndim > 1:
            channel = 1
        elif name in _CHANNELS_LAST or (name in ("layer_norm", "rms_norm") and channel is None):
            channel = output.ndim - 1
        # A decoder's keys and values are projections of the encoder's positions.
        keeps = (is_view or name in _LINEAR) and sources[0].is_floating_point()
        decoded = any(self.known[x].decoded for x in sources) or (self.decoding and not keeps)
        origins = frozenset[str]().union(*[self.known[x].origins for x in sources])
        return Axes(None if first == channel else first, second, channel, decoded, origins)


def _kind(x: Tensor) -> frozenset[str]:
    if x.is_floating_point():
        return frozenset([IMAGE] if x.ndim > 3 else [])
    return frozenset([TEXT] if x.ndim == 2 else [])


def _moved(axis: int | None, x: Tensor, output: Tensor, is_view: bool, name: str) -> int | None:
    """Where that axis of `x` is in `output`."""
    if axis is None:
        return None
    if x.ndim == output.ndim and not is_view and name != "reshape":
        return axis
    found = [k for k in range(output.ndim) if output.shape[k] == x.shape[axis]]
    if is_view and x.shape[axis] > 1:
        found = list(range(output.ndim)) if x.ndim == output.ndim else found  # a slice is shorter
        found = [k for k in found if output.stride(k) == x.stride(axis) and output.shape[k] > 1]
    if len(found) > 1:  # then it may have kept the axes before it, or those after it
        from_end = axis - x.ndim
        leading = output.shape[: axis + 1] == x.shape[: axis + 1]
        trailing = output.shape[from_end:] == x.shape[from_end:]
        found = [axis] if leading else [output.ndim + from_end] * trailing
    return found[0] if found else None


def _agreed(axes: Sequence[int | None]) -> int | None:
    known = set(axes) - {None}
    return known.pop() if len(known) == 1 else None


def _tensors(tree: Any) -> list[Tensor]:
    tensors = [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
    return [x for x in tensors if x.layout == torch.strided and not x.is_nested]


def _storage(tensor: Tensor) -> object:
    return tensor.untyped_storage() if type(tensor) in (Tensor, nn.Parameter) else object()
