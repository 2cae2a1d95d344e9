"""What travels from a loss's function to its formula or its kernels, all by name."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

# A loss's inputs are a named tuple of tensors. Planning holds their layouts in the same tuple.
T = TypeVar("T", covariant=True)
Layer = TypeVar("Layer", bound=tuple[Any, ...])
Options = TypeVar("Options", bound=tuple[Any, ...])


class Pair(NamedTuple, Generic[T]):
    """The inputs of a loss that is symmetric in the two models."""

    student: T
    teacher: T
    weight: T | None = None


class NoOptions(NamedTuple):
    pass


class Job(NamedTuple, Generic[Layer, Options]):
    """A call's checked arguments. Its value is the sum over layers, or their vector."""

    layers: Sequence[Layer]
    options: Options
    per_layer: bool = False


class Composite(NamedTuple):
    """A call whose arguments describe their tensors, and which makes jobs of its own."""

    value: Callable[[], Tensor]
    reference: Callable[[], Tensor]


class Setup(NamedTuple, Generic[Options]):
    """What the kernels are told beside the tensors."""

    options: Options
    per_layer: bool
    dtype: torch.dtype  # of the loss
    needs: tuple[bool, ...]  # for each tensor of each layer in turn, whether it gets a gradient


class Call(Protocol):
    """A loss's kernels, from one forward to its first backward: `loss`, then `gradients`.

    Whenever that state is gone, a new call is given `prepare` in place of `loss`.
    """

    scratch: Tensor  # all that forward leaves for backward, unless the loss takes one pass

    def loss(self) -> Tensor: ...

    def prepare(self, upstream: Tensor) -> None: ...

    def gradients(self, upstream: Tensor) -> Sequence[tuple[Tensor | None, ...]]:
        """For each layer, its named inputs with a gradient or None in each place."""


EXPECTED: ContextVar[Tensor | None] = ContextVar("expected_upstream", default=None)


@contextmanager
def expected_upstream(upstream: Tensor) -> Iterator[None]:
    """Spare the one-pass kernels in the block their guess. A wrong value costs only time."""
    token = EXPECTED.set(upstream)
    try:
        yield
    finally:
        EXPECTED.reset(token)


def by_layer(inputs: type[Layer], flat: Sequence[Any]) -> list[Layer]:
    """Name the values that autograd or a cache key had to have flat."""
    each = len(inputs.__annotations__)
    return [inputs(*flat[start : start + each]) for start in range(0, len(flat), each)]


def is_unreduced(options: object) -> bool:
    return getattr(options, "reduction", None) == "none"
