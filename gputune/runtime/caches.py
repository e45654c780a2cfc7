"""A decoder's keys and values, which stay on the device between runs."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gputune.core.errors import InputError
from gputune.library.arrays import ArrayLibrary
from gputune.plan.plan import Cache, Plan, values_of


def require_room(cache: Cache, sizes: Sequence[int]) -> None:
    past, [new] = sizes[-1], values_of((cache.new,), sizes)
    if past < 0:
        raise InputError(f"the mask spans {past + new} tokens, which is fewer than the {new} new ones")
    if past + new > cache.length:
        raise InputError(f"{past} past and {new} new tokens do not fit in a cache of {cache.length}")


class Caches(threading.local):
    """Each thread has its own, as each context does in C."""

    def __init__(self) -> None:
        self._arrays: list[Any] = []
        self._batch = self._tokens = 0

    @contextmanager
    def extended(self, plan: Plan, sizes: Sequence[int], arrays: ArrayLibrary) -> Iterator[list[Any]]:
        """For one run. If that fails, they hold only its past tokens."""
        if not plan.cache:
            yield []
            return
        past, (batch, new) = sizes[-1], values_of((plan.cache.batch, plan.cache.new), sizes)
        if past > self._tokens:
            raise InputError(f"the mask spans {past} past tokens, but this thread's cache holds {self._tokens}")
        if past and batch != self._batch:
            raise InputError(f"the cache holds a batch of {self._batch}, which a batch of {batch} cannot continue")
        self._arrays = self._arrays or [arrays.zeros(port.nbytes) for port in plan.inputs[-plan.cache.inputs :]]
        self._batch, self._tokens = batch, past
        yield self._arrays
        self._tokens += new
