"""Picks tensors from what a module returns: tuples, lists, mappings and dataclasses."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

Path = tuple[str, ...]
_LOGITS = "logits", "out"  # the second is that of torchvision's segmentation models
_FEATURES = *_LOGITS, "last_hidden_state"


def children(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping):
        return {str(key): value for key, value in output.items()}
    if isinstance(output, list | tuple):
        names = getattr(output, "_fields", None) or map(str, range(len(output)))
        return dict(zip(names, output, strict=True))
    return {
        name: getattr(output, name, None) for name in getattr(output, "__dataclass_fields__", ())
    }


def path_of(item: str | int) -> Path:
    return tuple(str(item).split(":"))


def pick(output: Any, path: Path) -> Any:
    """Follow names or numbers down. Return None if one is not there."""
    for key in path:
        found = children(output)
        numbered = key not in found and key.lstrip("-").isdigit()
        if numbered and -len(found) <= int(key) < len(found):
            key = list(found)[int(key)]
        output = found.get(key)
    return output


def tensors(output: Any, path: Path = ()) -> list[tuple[Path, Tensor]]:
    if isinstance(output, Tensor):
        return [(path, output)]
    return [each for key, x in children(output).items() for each in tensors(x, (*path, key))]


def describe(output: Any) -> str:
    shapes = {":".join(path): tuple(x.shape) for path, x in tensors(output)[:12]}
    return f"a tensor of shape {shapes['']}" if "" in shapes else f"the items {shapes}"


def _arrays(output: Any, names: tuple[str, ...]) -> list[tuple[Path, Tensor]]:
    """The tensor with the first of these names, or else all that are no scalars."""
    found = [(path, x) for path, x in tensors(output) if x.ndim or not path]
    named: list[tuple[Path, Tensor]] = [
        (path, x) for name in names for path, x in found if path == (name,)
    ]
    return named[:1] or found


def main_feature(output: Any) -> Tensor | None:
    found = _arrays(output, _FEATURES)
    return found[0][1] if found else None


def rivals(output: Any) -> list[tuple[Path, Tensor]]:
    """The main feature, and the tensors with as many axes, any of which could be meant."""
    found = _arrays(output, _FEATURES)
    return [(path, x) for path, x in found if x.ndim == found[0][1].ndim]


def logits(output: Any) -> Tensor | None:
    """The logits, if they are named or there is nothing else."""
    if isinstance(output, Tensor):
        return output
    found = _arrays(output, _LOGITS)
    return found[0][1] if len(found) == 1 and found[0][0] != _FEATURES[-1:] else None


def own_loss(output: Any) -> Tensor | None:
    """The item `loss`, the sum of a mapping of losses, or the only scalar."""
    if isinstance(named := pick(output, ("loss",)), Tensor):
        return named
    found = [x for _, x in tensors(output)]
    scalars = [x for x in found if x.numel() == 1 and x.ndim <= 1 and x.is_floating_point()]
    if scalars and len(scalars) == len(found):
        return sum(scalars[1:], scalars[0]).reshape(())
    scalars = [x for x in scalars if not x.ndim]
    return scalars[0] if len(scalars) == 1 else None
