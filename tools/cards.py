"""The cards that the kernels are compiled and emulated for, without being there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from kdkernels.core import backends
from kdkernels.kernels.runtime import planning, tuning


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # that one program may use
    capability: tuple[int, int]


CARDS = {
    "sm_75": Card(40, 64 * 1024, (7, 5)),
    "sm_80": Card(108, 163 * 1024, (8, 0)),
    "sm_86": Card(82, 99 * 1024, (8, 6)),
    "sm_89": Card(128, 99 * 1024, (8, 9)),
    "sm_90": Card(132, 227 * 1024, (9, 0)),
    "sm_100": Card(148, 227 * 1024, (10, 0)),
    "gfx942": Card(304, 64 * 1024, (9, 4)),
}


@contextmanager
def planned_for(target: str) -> Iterator[None]:
    """Make the choices in the block that this card would get."""
    card = CARDS[target]
    with (
        fresh_schedules(),
        tuning.force(tuning.Settings(card.multiprocessors, card.shared_bytes)),
        mock.patch.object(backends, "capability", lambda device: card.capability),
    ):
        yield


@contextmanager
def fresh_schedules() -> Iterator[None]:
    """A schedule keeps its compiled kernels, so none may pass into or out of a stand-in's block."""
    planning.schedule_for.cache_clear()
    try:
        yield
    finally:
        planning.schedule_for.cache_clear()
