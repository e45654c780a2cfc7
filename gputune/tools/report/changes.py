"""What got faster or slower, against an earlier run or another file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gputune.store.record import RETIME, TRIAL, Record
from gputune.store.series import Series, all_series, best_series
from gputune.store.table import Table

NOISE_FLOOR = 0.02
COMPARABLE = ("workload", "device", "evidence", "cache")  # a template may change between the two


@dataclass(frozen=True)
class Change:
    name: str
    device: str
    evidence: str
    before: float
    after: float | None  # None if no config works any more
    noise: float  # as a share of `before`

    @property
    def share(self) -> float:
        """Positive where it got slower."""
        if self.after is None or (self.after and not self.before):
            return math.inf
        return self.after / self.before - 1 if self.before else 0

    @property
    def beyond_noise(self) -> bool:
        return abs(self.share) > self.noise


def before_latest_runs(table: Table) -> Table:
    """The records without the latest run on each device."""
    columns, timing = table.columns, table.equals("kind", TRIAL, RETIME)
    keep = np.ones(len(table), bool)
    for device in np.unique(columns["device"][timing]):
        on_device = columns["device"] == device
        keep &= ~(on_device & (columns["run"] == columns["run"][on_device & timing][-1]))
    return table.take(np.flatnonzero(keep))


def compare(table: Table, older: Table) -> list[Change]:
    """One for each task that had a winner before, and has been tried in `table` on the same device."""
    earlier = {_key(series): series.winner for series in best_series(all_series(older), COMPARABLE)}
    # The most recent series, even one without a winner: an older template's winner would hide that nothing works now.
    current = {
        _key(s): s for s in sorted((s for s in all_series(table) if len(s.timings)), key=lambda s: s.timings[-1])
    }
    return [_change(series, before) for key, series in current.items() if (before := earlier.get(key))]


def regressions(changes: Sequence[Change], percent: float) -> list[Change]:
    return [change for change in changes if change.beyond_noise and change.share * 100 > percent]


def _key(series: Series) -> tuple[str, ...]:
    return tuple(getattr(series.latest, name) for name in COMPARABLE)


def _change(series: Series, before: Record) -> Change:
    after = series.winner
    spreads = float(np.nansum([before.spread, after.spread if after else 0]))
    noise = max(NOISE_FLOOR, spreads / before.seconds if before.seconds else 0)
    return Change(series.name, before.device, before.evidence, before.seconds, after.seconds if after else None, noise)
