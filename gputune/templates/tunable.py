"""What the runners and the tuner need to know about a kernel, whether built in or a user's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gputune.core import analytic
from gputune.core.analytic import Work
from gputune.core.errors import Error
from gputune.core.kernel import Kernel, Usage
from gputune.core.space import Config, Space
from gputune.core.target import Target
from gputune.core.workload import Array, Tolerance
from gputune.templates.expected import Expected


@dataclass(frozen=True)
class Case:
    inputs: Mapping[str, Array]
    expected: Any  # the output in float64; or for a user's kernel, an Expected for each buffer that is checked
    integers: bool = False  # as in CheckInputs
    sizes: Mapping[str, int] | None = None  # for a kernel with ranges
    changed: Mapping[str, Array] = field(default_factory=dict)  # what a built-in kernel leaves in its inputs
    verify: Callable[[Mapping[str, Array]], None] | None = None  # a user's check of all written buffers, on the host
    remake: Callable[["Case", Config], "Case"] | None = None  # adds what depends on the config

    def at(self, config: Config) -> "Case":
        return self.remake(self, config) if self.remake else self

    def outputs(self, kernel: Kernel, tolerance: Tolerance) -> Mapping[str, Expected]:
        is_named = isinstance(self.expected, Mapping)
        return self.expected if is_named else {kernel.output.name: Expected(self.expected, tolerance)}

    def moved(self, move: Callable[[Array], Any]) -> "Case":
        inputs, expected = {name: move(array) for name, array in self.inputs.items()}, self.expected
        if not isinstance(expected, Mapping):
            return replace(
                self, inputs=inputs, expected=move(expected), changed={n: move(a) for n, a in self.changed.items()}
            )
        return replace(
            self, inputs=inputs, expected={n: e._replace(values=move(e.values)) for n, e in expected.items()}
        )

    @property
    def nbytes(self) -> int:
        sizes: list[int] = []
        self.moved(lambda array: sizes.append(array.nbytes))
        return sum(sizes)


class DataNeeded(Error):
    """A worker was sent a task without its arrays, and does not have them yet."""


class Tunable(ABC):
    name: str  # a C identifier
    identity: dict[str, Any]  # the `workload` of records and manifests
    target: Target
    flops: float
    family: str | None = None  # those of one family can reach about the same FLOP/s

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """The `template` of records and manifests."""

    def is_unchanged(self, template: str, config: Config) -> bool:
        """Whether the config's kernel is still what it was under that fingerprint, so that its trial counts."""
        return template == self.fingerprint

    @abstractmethod
    def space(self) -> Space: ...

    @abstractmethod
    def default(self) -> Config: ...

    @abstractmethod
    def render(self, config: Config) -> Kernel: ...

    @abstractmethod
    def cases(self) -> list[Case]: ...

    @abstractmethod
    def tolerance(self, config: Config, case: Case) -> Tolerance: ...

    @abstractmethod
    def work(self, config: Config) -> list[Work]:
        """A description of each launch that runs on every call."""

    @abstractmethod
    def roofline(self) -> float: ...

    @property
    @abstractmethod
    def work_done(self) -> tuple[float, float]:
        """The FLOPs and the bytes of the call that is timed."""

    @property
    def cases_key(self) -> tuple[str, str]:
        """The same for two that have the same cases."""
        return self.name, self.fingerprint

    def without_data(self) -> "Tunable":
        """One that is quick to send to a worker that has its cases already. Its own `cases` may raise DataNeeded."""
        return self

    def smaller(self) -> tuple["Tunable", str]:
        """A stand-in that takes the same configs and is quick to run on a CPU, and how much of the task that is."""
        return self, "whole"

    def host_obstacle(self) -> str | None:
        """Why even that stand-in cannot be checked on a CPU, if that is known beforehand."""
        return None

    def compiled_work(self, config: Config, usage: Mapping[str, Usage]) -> list[Work]:
        """`work`, with the compiler's figures in place of guesses."""
        figures = [usage[launch.entry] for launch in self.render(config).computing]
        return [
            replace(
                work,
                registers=used.registers,
                spill_bytes=used.spill_bytes,
                shared_bytes=work.shared_bytes + used.static_shared_bytes,
            )
            for work, used in zip(self.work(config), figures, strict=True)
        ]

    def features(self, config: Config) -> dict[str, float]:
        """Figures that mean the same for any shape and device, for the cost model to learn across tasks."""
        launches = self.work(config)
        times = [analytic.estimate(work, self.target) for work in launches]
        main = launches[times.index(max(times))]
        multiplies = main.fmas + main.tensor_fmas / 8 + 1
        return {
            "log slowdown": math.log(sum(times) / (self.roofline() + analytic.LAUNCH_SECONDS)),
            "log blocks per SM": math.log(main.blocks / self.target.sms),
            "resident warps": analytic.occupancy(main, self.target) * main.threads / 32,
            "launches": len(launches),
            "threads": main.threads,
            "registers": main.registers,
            "log trips": math.log(main.trips),
            "log overhead": math.log((main.instructions + 1) / multiplies),
            "log cache intensity": math.log((main.cache_bytes + 1) / (multiplies * main.threads)),
        }

    def estimate(self, config: Config, usage: Mapping[str, Usage] | None = None) -> float:
        launches = self.compiled_work(config, usage) if usage else self.work(config)
        return max(sum(analytic.estimate(work, self.target) for work in launches), self.roofline())
