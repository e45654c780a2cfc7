"""A decoder's keys and values, which stay on the device between runs."""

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


class Caches:
    """Those of one context."""

    def __init__(self) -> None:
        self._arrays: list[Any] = []
        self._batch = self._tokens = 0  # once its runs have finished
        self._sound_tokens = 0  # the first of those, which no run has written since the last wait

    @contextmanager
    def extended(self, plan: Plan, sizes: Sequence[int], arrays: ArrayLibrary) -> Iterator[list[Any]]:
        """For one run. If that fails, they hold only its past tokens."""
        if not plan.cache:
            yield []
            return
        past, (batch, new) = sizes[-1], values_of((plan.cache.batch, plan.cache.new), sizes)
        if past > self._tokens:
            raise InputError(f"the mask spans {past} past tokens, but the cache holds {self._tokens}")
        if past and batch != self._batch:
            raise InputError(f"the cache holds a batch of {self._batch}, which a batch of {batch} cannot continue")
        self._arrays = self._arrays or [arrays.zeros(port.nbytes) for port in plan.inputs[-plan.cache.inputs :]]
        self._batch, self._tokens = batch, past
        self._sound_tokens = min(self._sound_tokens, past)
        yield self._arrays
        self._tokens += new

    def settle(self, is_sound: bool) -> None:
        """After a wait. Bad data loses the tokens of all runs since the one before."""
        self._tokens = self._sound_tokens = self._tokens if is_sound else self._sound_tokens
