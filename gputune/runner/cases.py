"""A GPU worker's inputs and references, kept so that a trial neither computes nor uploads them."""

from collections import OrderedDict
from collections.abc import Callable

from gputune.backend.device import Device
from gputune.templates.tunable import Case, Tunable

HOST_BYTES = 2 * 2**30
DEVICE_SHARE = 0.4  # of a GPU's memory

Key = tuple[str, str]


class _Shelf:
    """Forgets what was used longest ago."""

    def __init__(self) -> None:
        self._cases: OrderedDict[Key, list[Case]] = OrderedDict()

    @property
    def nbytes(self) -> int:
        return sum(map(_nbytes, self._cases.values()))

    def get(self, key: Key) -> list[Case] | None:
        if key in self._cases:
            self._cases.move_to_end(key)
        return self._cases.get(key)

    def add(self, key: Key, cases: list[Case]) -> list[Case]:
        self._cases[key] = cases
        return cases

    def trim(self, nbytes: float) -> None:
        while self._cases and self.nbytes > nbytes:
            self._cases.popitem(last=False)


class CaseStore:
    def __init__(
        self,
        device: Device,
        device_bytes: float,
        make: Callable[[Tunable], list[Case]] = lambda tunable: tunable.cases(),
    ) -> None:
        self._make = make
        self._device = device
        self._device_bytes = device_bytes
        self._on_device, self._on_host = _Shelf(), _Shelf()

    def cases(self, tunable: Tunable) -> list[Case]:
        """On the device, unless they would take more than their share of it."""
        key = tunable.cases_key
        if cases := self._on_device.get(key):
            return cases
        cases = self.host_cases(tunable)
        if _nbytes(cases) > self._device_bytes:
            return cases
        self._on_device.trim(self._device_bytes - _nbytes(cases))
        return self._on_device.add(key, [case.moved(self._device.put) for case in cases])

    def host_cases(self, tunable: Tunable) -> list[Case]:
        key = tunable.cases_key
        if cases := self._on_host.get(key):
            return cases
        cases = self._make(tunable)
        self._on_host.trim(HOST_BYTES - _nbytes(cases))
        return self._on_host.add(key, cases)

    def give_way(self) -> None:
        """Frees the device's memory, which has run out, and keeps less there from now on."""
        self._device_bytes /= 2
        self._on_device.trim(0)


def _nbytes(cases: list[Case]) -> int:
    return sum(case.nbytes for case in cases)
