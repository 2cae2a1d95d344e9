"""Settles what each tap means, from the user's word or else from one traced run of a model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import hugging_face, items
from ..inputs import SOURCE, TARGET, Given, decoders
from . import hooks, last_layer
from .layer import Layer, Patches, Source
from .tap import Tap, Unsaid
from .trace import IMAGE, TEXT, Trace
from .wiring import Wiring

_MOST_PREFIX_TOKENS = 16


class _Seen(NamedTuple):
    value: Any
    grids: int  # how many convolutions had run
    changes: int  # and how many operations in place


class Example:
    """One model's run on the example inputs."""

    def __init__(self, model: nn.Module, wiring: Wiring, given: Given) -> None:
        self.role, self.rules, self.given = wiring.role, wiring.rules, given
        self.model = model
        self.last_layer: last_layer.LastLayer | None = None
        names = self.rules.names + tuple(map(str, range(len(given.args))))
        self.trace = trace = Trace(dict(zip(names, given.args, strict=False)) | given.kwargs)
        self.hooks: dict[tuple[str, bool], hooks.Hook] = {}

        def keep(value: Any, call: int) -> _Seen:
            return _Seen(value, len(trace.grids), len(trace.changed))

        self.depths: dict[tuple[str, bool], int] = {}
        uses = Counter(module for _, module in model.named_modules(remove_duplicate=False))
        for path, input in dict.fromkeys((x.name.partition(":")[0], x.input) for x in wiring.taps):
            module = hooks.find(model, path, self.role)
            depth = self.depths[path, input] = 0 if input else hooks.depth_of(module, uses)
            self.hooks[path, input] = hooks.Hook(hooks.descend(module, depth), input, keep)
        starts = [
            hooks.Hook(each, True, lambda *_: setattr(trace, "decoding", True))
            for each in decoders(hooks.unwrapped(model)[-1])
        ]
        with trace:
            self.output = hooks.run(
                model, (given.args, given.kwargs), [*starts, *self.hooks.values()], True
            )

    def find_last_layer(self) -> bool:
        logits = items.logits(self.output)
        self.last_layer = (
            None if logits is None else last_layer.find(self.model, self.given, logits)
        )
        return self.last_layer is not None

    def has_containers(self) -> bool:
        seen = [each.value for hook in self.hooks.values() if not hook.input for each in hook.kept]
        return not all(isinstance(each, Tensor) for each in seen)

    def layers(self, tap: Tap, channel_dim: int | None) -> list[Layer]:
        """One layer, or one for each level of a pyramid."""
        path, *written = tap.name.split(":")
        hook, key = self.hooks[path, tap.input], tap.key
        runs = [items.main_feature(items.pick(each.value, tuple(written))) for each in hook.kept]
        # A head that the levels of a pyramid share has weights, unlike a ReLU that is used again.
        shared = _are_levels(runs) and any(True for _ in hook.module.parameters())
        expected = None if tap.call is not None else len(runs) if shared else 1
        hooks.check_calls(key, tap.call or 0, expected, len(runs), self.role)
        layers = []
        for call in [tap.call] if tap.call is not None else range(len(runs)):
            seen, suffix = hook.kept[call], f" call {call}" * (expected != 1)
            for more, tensor in self._meant(tap, hook, seen.value, tuple(written)):
                batch, channel = self._axes(tap, tensor, channel_dim)
                name, found = ":".join([key, *more]) + suffix, (*written, *more)
                depth, shape = self.depths[path, tap.input], tuple(tensor.shape)
                source = Source(name, path, tap.input, found, call, expected, depth, shape, channel)
                source = source._replace(changes=self.trace.was_changed(tensor, seen.changes))
                layer = Layer(source, batch, channel, self._mask_name(tap, tensor))
                layers.append(self._with_tokens(layer, tap, tensor, seen).told(tap))
        if len(layers) > 1:
            return [x._replace(source=x.source._replace(level=k)) for k, x in enumerate(layers)]
        return layers

    def _meant(
        self, tap: Tap, hook: hooks.Hook, value: Any, path: items.Path
    ) -> list[tuple[items.Path, Tensor]]:
        picked = items.pick(value, path)
        found, layer = items.rivals(picked), f"the {self.role}'s layer {tap.name!r}"
        if not found:
            lacks = f"no item {':'.join(path)!r}" if path else "no tensor"
            raise ValueError(f"{layer} has {lacks}: its module gives {items.describe(value)}")
        is_pair = len(found) == 2 and not isinstance(picked, list | Mapping)  # as (x, skip)
        if _are_levels([x for _, x in found]) and not (is_pair or tap.input):
            return found
        ordered = isinstance(hook.module, nn.RNNBase | nn.MultiheadAttention) or tap.input
        if len(found) == 1 or (not path and (ordered or hugging_face.is_own(hook.module))):
            return [((), found[0][1])]
        one = ":".join([tap.name, *found[0][0]])
        raise ValueError(f"{layer} gives {items.describe(picked)}. Name one, as in {one!r}.")

    def batch_dim(self, tensor: Tensor) -> int:
        return self.trace.batch_axis(self.trace.axes(tensor)) or 0

    def _axes(self, tap: Tap, tensor: Tensor, channel: int | None) -> tuple[int, int]:
        if tensor.ndim < 2:
            return 0, 1
        unsaid, traced = isinstance(tap.batch_dim, Unsaid), self.trace.axes(tensor).channel
        batch = self.batch_dim(tensor) if unsaid else tap.batch_dim
        channel = tap.channel_dim if tap.channel_dim is not None else channel
        if channel is None and tensor.ndim == 3 and traced is None:
            raise ValueError(
                f"the {self.role}'s layer {tap.name!r} has shape {tuple(tensor.shape)}: give it "
                "channel_dim=-1 for tokens (N, L, C), or channel_dim=1 for (N, C, L)"
            )
        if channel is None:
            channel = traced if traced is not None and tensor.ndim > 2 else int(batch != 1)
        both = batch % tensor.ndim, channel % tensor.ndim
        if both[0] == both[1] or not all(-tensor.ndim <= x < tensor.ndim for x in (batch, channel)):
            raise ValueError(
                f"the {self.role}'s layer {tap.name!r} has shape {tuple(tensor.shape)}, of which "
                f"batch_dim={batch} and channel_dim={channel} are not two axes"
            )
        return both

    def _mask_name(self, tap: Tap, tensor: Tensor) -> str | None:
        if tap.mask is ...:
            encodes = self.rules.two_sequences and not self.trace.axes(tensor).decoded
            return SOURCE if encodes else TARGET
        if tap.mask is not None and tap.mask not in (*self.rules.names, *self.given.kwargs):
            known = [*self.rules.names, *self.given.kwargs]
            raise ValueError(f"the {self.role} has no argument {tap.mask!r}, only {known}")
        return tap.mask

    def _with_tokens(self, layer: Layer, tap: Tap, tensor: Tensor, seen: _Seen) -> Layer:
        if tensor.ndim != 3:
            return layer
        tokens, origins = layer.sizes(tensor.shape)[2], self.trace.axes(tensor).origins
        patches = self._patches(tokens, seen) if IMAGE in origins else None
        beside_text = origins == {IMAGE} and TEXT in self.trace.inputs and tap.mask is ...
        sound = self.given.signal(2) is not None and self.given.signal(4) is None
        is_line = sound or (layer.channel_dim == 1 and not patches)
        return layer._replace(patches=patches, is_line=is_line, beside_text=beside_text)

    def _patches(self, tokens: int, seen: _Seen) -> Patches | None:
        """The grid of a convolution that these tokens come from, or one that was halved since."""
        image = self.given.signal(4)
        for height, width in reversed(self.trace.grids[: seen.grids]):
            for halved in (1, 2, 4, 8):
                h, w = -(-height // halved), -(-width // halved)
                prefix, joined = tokens - h * w, (tokens, h * w) in self.trace.joined
                if image is not None and (
                    prefix == 0 or (joined and prefix <= _MOST_PREFIX_TOKENS)
                ):
                    return Patches(prefix, round(image.shape[-2] / h), round(image.shape[-1] / w))
        return None

    def shape(self, layer: Layer) -> tuple[int, ...]:
        """The layer's, as (N, C, ...)."""
        source = layer.source
        seen = self.hooks[source.module, source.input].kept[source.call].value
        tensor: Any = items.main_feature(items.pick(seen, source.items))
        return tuple(layer.view(tensor, self.given).shape)


def _are_levels(maps: Sequence[Tensor | None]) -> bool:
    """Maps of a pyramid, which are of several sizes."""
    sizes = [x.shape[2:] for x in maps if x is not None and x.ndim > 3]
    return len(sizes) == len(maps) and len(set(sizes)) > 1
