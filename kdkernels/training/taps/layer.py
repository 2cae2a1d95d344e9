"""A tapped tensor with every question about it settled, and its view as (N, C, ...)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .. import masks
from ..inputs import SOURCE, TARGET, Given
from ..items import Path
from .tap import Tap


class Source(NamedTuple):
    """Where a tensor is read, and what it was like in the example."""

    key: str  # in `Batch.student_features` or `teacher_features`
    module: str
    input: bool
    items: Path
    call: int
    calls: int | None  # how often the module must run, if the user named no call
    depth: int  # see `hooks.depth_of`
    shape: tuple[int, ...]
    channel_dim: int
    level: int | None = None  # of a pyramid
    changes: bool = False  # the model goes on to change it in place


class Patches(NamedTuple):
    """The tokens are those of a grid on the input image, after a prefix."""

    prefix: int
    height: int  # in pixels
    width: int


class Layer(NamedTuple):
    source: Source
    batch_dim: int
    channel_dim: int
    mask_name: str | None
    prefix_tokens: int = 0
    grid: bool | tuple[int, int] | None = None
    patches: Patches | None = None
    is_line: bool = True  # its tokens are evenly spaced, and so can be resized
    beside_text: bool = False  # its tokens are an image's, which the text's mask leaves alone
    flat: bool = False  # its single position is dropped

    @property
    def position_axes(self) -> int:
        return 0 if self.flat else 2 if self.grid else max(len(self.source.shape) - 2, 0)

    @property
    def stored_mask_key(self) -> str:
        named = "" if self.mask_name in (SOURCE, TARGET) else f" {self.mask_name}"
        return f"{self.source.key}; mask{named}"

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape with the batch and the channels first."""
        axes = (self.batch_dim, self.channel_dim)[: len(shape)]
        return *[shape[k] for k in axes], *[x for k, x in enumerate(shape) if k not in axes]

    def told(self, tap: Tap) -> "Layer":
        """With the user's word on its tokens, which overrules a grid that was found."""
        if (tap.grid or tap.prefix_tokens) and len(self.source.shape) != 3:
            raise ValueError(
                f"prefix_tokens= and grid= are for tokens, and layer {tap.name!r} has the shape "
                f"{self.source.shape}"
            )
        grid = tap.grid if isinstance(tap.grid, bool | None) else (tap.grid[0], tap.grid[1])
        agrees = self.patches and self.patches.prefix == tap.prefix_tokens and grid in (None, True)
        patches = self.patches if agrees or not (tap.prefix_tokens or grid) else None
        is_line = self.is_line or grid is False
        return self._replace(
            prefix_tokens=tap.prefix_tokens, grid=grid, patches=patches, is_line=is_line
        )

    def on_its_grid(self) -> "Layer":
        if self.patches is None or self.grid is not None:
            return self
        return self._replace(prefix_tokens=self.patches.prefix, grid=True)

    def view(self, tensor: Tensor, given: Given) -> Tensor:
        return self._shaped(self._ordered(tensor), given)

    def given_mask(self, given: Given) -> Tensor | None:
        """The mask that applies, as the model has it."""
        name = self.mask_name if given.stored_grids is None else self.stored_mask_key
        mask = given.masks.get(name) if name and self.mask_name else None
        axes = 0 if self.flat else 2 if self.beside_text else len(self.source.shape) - 2
        return mask if mask is not None and masks.applies(mask, axes) else None

    def mask(self, tensor: Tensor, given: Given) -> Tensor | None:
        """Booleans of shape (N, 1, ...)."""
        mask = self.whole_mask(tensor, given)
        return mask if mask is None or tensor.ndim < 2 else self._shaped(mask.unsqueeze(1), given)

    def whole_mask(self, tensor: Tensor, given: Given) -> Tensor | None:
        """Booleans of shape (N, *positions), before any token is dropped."""
        mask = self.given_mask(given)
        if mask is None:
            return None
        shape, mask = self._ordered(tensor).shape, mask.to(tensor.device)
        on_grid = len(shape) == 3 and (self.grid or self.patches)
        if on_grid and mask.ndim > 2 and not masks.is_attention(mask, shape[2]):
            grid = self.grid_of(shape[2], given)
            patches = masks.fitted(mask, (shape[0], *grid)).flatten(1)
            mask = F.pad(patches, (shape[2] - patches.shape[1], 0), value=True)
        sound = given.signal(2)
        is_sound = sound is not None and sound.shape[-1] == mask.shape[-1]
        return masks.fitted(mask, (shape[0], *shape[2:]), pool=is_sound)

    def _ordered(self, tensor: Tensor) -> Tensor:
        if tensor.ndim < 2 or (self.batch_dim, self.channel_dim) == (0, 1):
            return tensor
        return tensor.movedim((self.batch_dim, self.channel_dim), (0, 1))

    def _shaped(self, x: Tensor, given: Given) -> Tensor:
        if self.grid:
            return x[:, :, self.prefix_tokens :].unflatten(2, self.grid_of(x.shape[2], given))
        x = x[:, :, self.prefix_tokens :] if self.prefix_tokens else x
        return x.flatten(1) if self.flat else x

    def grid_of(self, tokens: int, given: Given) -> tuple[int, int]:
        image, prefix = given.signal(4), self.prefix_tokens
        if self.patches and self.source.key in (stored := given.stored_grids or {}):
            prefix, grid = self.patches.prefix, stored[self.source.key]
        elif self.patches and image is not None:
            prefix, height, width = self.patches
            grid = image.shape[-2] // height, image.shape[-1] // width
            if grid[0] * grid[1] != tokens - prefix:  # the model pads a part of a patch
                grid = -(-image.shape[-2] // height), -(-image.shape[-1] // width)
        elif isinstance(self.grid, tuple):
            grid = self.grid
        else:
            grid = (math.isqrt(max(tokens - prefix, 0)),) * 2
        if grid[0] * grid[1] != tokens - prefix:
            raise ValueError(
                f"layer {self.source.key!r} has {tokens} tokens, and not {prefix} and then a grid "
                f"of {grid[0]} x {grid[1]}. Give its Tap prefix_tokens= and grid=(h, w)."
            )
        return grid
