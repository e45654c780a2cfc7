"""What a user may say about where and how a run's kernels are tried."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gputune.backend.gpu import RUNNERS
from gputune.core.errors import InputError, one_of, positive_number, whole_number
from gputune.core.target import find_target
from gputune.runner.jobs import Policy

CACHE_STATES = ("cold", "warm")


@dataclass(frozen=True)
class RunnerOptions:
    runner: str = "auto"
    target: str | None = None
    devices: Iterable[int] | None = None
    cache: str = "cold"
    timeout: float = 10.0
    cluster: Any = None
    priority: int = 0

    def __post_init__(self) -> None:
        one_of("runner", self.runner, RUNNERS)
        one_of("cache", self.cache, CACHE_STATES)
        positive_number("timeout", self.timeout)
        whole_number("priority", self.priority, -(10**6))
        find_target(self.target)
        if self.devices is None:
            return
        if not isinstance(self.devices, Iterable) or not (listed := list(self.devices)):
            raise InputError(f"devices must be a list of GPU numbers, not {self.devices!r}")
        object.__setattr__(self, "devices", sorted({whole_number("each of devices", index, 0) for index in listed}))
        if self.runner == "offline" or self.cluster is not None:
            raise InputError("devices chooses among this machine's GPUs, so it goes with neither offline nor cluster")

    @property
    def policy(self) -> Policy:
        return Policy(self.timeout, self.cache == "cold")
