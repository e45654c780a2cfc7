"""Packs buffers with lifetimes into one arena."""

from collections.abc import Sequence
from typing import NamedTuple

from gputune.plan.plan import ALIGNMENT


class Life(NamedTuple):
    nbytes: int
    first: int  # both steps are included
    last: int


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def pack(lives: Sequence[Life]) -> list[int]:
    """Their offsets. The largest go first, each to the lowest gap among those that live at the same time."""
    offsets: dict[int, int] = {}
    for index in sorted(range(len(lives)), key=lambda index: -lives[index].nbytes):
        own, offset = lives[index], 0
        beside = (at for at in offsets if lives[at].first <= own.last and own.first <= lives[at].last)
        for other in sorted(beside, key=offsets.__getitem__):
            if offset + own.nbytes <= offsets[other]:
                break
            offset = max(offset, aligned(offsets[other] + lives[other].nbytes))
        offsets[index] = offset
    return [offsets[index] for index in range(len(lives))]
