"""A kernel that is ready to deploy, from records or from an export."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gputune.core.kernel import Kernel, identifier
from gputune.core.space import Config, config_from_key
from gputune.core.target import Target
from gputune.core.trial import DEFAULT, MEASURED
from gputune.library.checks.probe import Probe
from gputune.store.record import STOCK
from gputune.store.series import Series
from gputune.templates.ops import OPERATORS, workload_from_dict
from gputune.templates.tunable import Tunable

GENERATED = "generated"  # the op of a kernel that was written for a model


@dataclass(frozen=True)
class Entry:
    workload: dict[str, Any]
    layers: Sequence[str]
    device: str
    target: Target
    evidence: str
    config: Config
    kernel: Kernel  # the very source that was measured
    template: str
    seconds: float | None = None
    vendor_seconds: float | None = None
    stock_seconds: float | None = None
    check: str = ""
    cubin: bytes | None = None  # for target.arch
    shared_layers: Sequence[str] = ()  # in an export, its layers whose names do not find it
    runners_up: Sequence[Config] = ()
    probes: Sequence[Probe] = ()  # in an export

    @property
    def name(self) -> str:
        """It names files, so one from the records has to be an identifier."""
        if self.workload["op"] in OPERATORS:
            return workload_from_dict(self.workload).name
        return identifier("a stored kernel's name", self.workload.get("name"))

    @property
    def preference(self) -> tuple[bool, bool, int]:
        """Among kernels whose ranges overlap, the lowest serves: the best evidence, and then the narrowest ranges."""
        sizes = math.prod(high - low + 1 for _, low, high in self.kernel.ranges)
        return self.evidence != MEASURED, self.evidence == DEFAULT, sizes

    @classmethod
    def of_series(cls, series: Series) -> "Entry":
        winner = series.winner
        assert winner is not None
        return cls(
            workload=series.workload,
            layers=series.layers,
            device=winner.device,
            target=series.target,
            evidence=winner.evidence,
            config=config_from_key(winner.config),
            kernel=series.kernel(),
            template=winner.template,
            seconds=winner.seconds,
            vendor_seconds=series.vendor_seconds(),
            stock_seconds=series.vendor_seconds(STOCK),
            check=winner.check,
            runners_up=series.runners_up(),
        )

    @classmethod
    def untuned(cls, tunable: Tunable, layers: Sequence[str], device: str, config: Config | None = None) -> "Entry":
        config = config or tunable.default()
        return cls(
            tunable.identity,
            layers,
            device,
            tunable.target,
            DEFAULT,
            config,
            tunable.render(config),
            tunable.fingerprint,
        )
