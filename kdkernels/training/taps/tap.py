"""What a user can say about a tapped tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import EllipsisType
from typing import Any


class Unsaid(int):
    """A default, which evidence may overrule."""


@dataclass(frozen=True)
class Tap:
    """A layer's output, by the name that `named_modules()` gives. Items nest: `"head:1:logits"`.

    Whatever is left out is found from the example run, or raises if that allows two readings.
    """

    name: str
    _: KW_ONLY
    call: int | None = None  # which run of a module that runs several times
    input: bool = False  # the module's input, and not its output
    channel_dim: int | None = None
    batch_dim: int = Unsaid(0)
    prefix_tokens: int = 0  # to drop
    grid: bool | tuple[int, int] | None = None  # the rest as a square, as (h, w), or as a line
    mask: str | EllipsisType | None = ...  # the model's argument that masks this layer

    @property
    def key(self) -> str:
        return self.name + " input" * self.input


Name = str | Tap
Layers = Name | Sequence[Name | tuple[Name, Name]] | Mapping[Any, Name | Sequence[Name]]


def pairs_of(layers: Layers) -> list[tuple[Tap, Tap]]:
    """The (student, teacher) pairs in any way of writing them."""
    if isinstance(layers, Mapping):
        layers = [(own, each) for own, theirs in layers.items() for each in _listed(theirs)]
    pairs = [(x, x) if isinstance(x, Name) else x for x in _listed(layers)]
    return [(_tap(student), _tap(teacher)) for student, teacher in pairs]


def _listed(layers: Name | Sequence) -> Sequence:
    return [layers] if isinstance(layers, Name) else layers


def _tap(name: Name) -> Tap:
    if not isinstance(name, Name):
        raise TypeError(f"a layer is a name or a Tap, not a {type(name).__name__}")
    return Tap(name) if isinstance(name, str) else name
