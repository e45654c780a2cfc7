"""Series: the records whose times can be compared, and which config stands as the best of each."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputune.core.errors import InputError
from gputune.core.kernel import Kernel
from gputune.core.space import Config, config_from_key
from gputune.core.target import Target
from gputune.core.trial import CUSTOM, MEASURED
from gputune.core.versions import file_and_source, hashed_part
from gputune.store.record import (
    ACCEPT,
    DROP,
    IMPORTED,
    NAMES,
    PLACE,
    REMOVED,
    RENDERED,
    RESTORED,
    RETIME,
    SERIES_COLUMNS,
    TRIAL,
    VENDOR,
    Record,
    optional,
)
from gputune.store.table import Rows, Table

NEAR_THE_TOP = 32


@dataclass(frozen=True)
class Series:
    """One workload on one device, with one kind of evidence, template source and cache state."""

    table: Table
    rows: Rows
    timings: Rows  # those of trials and of retimed leaders
    with_kernel: Rows
    set_aside: Rows  # the timings of configs that have left the space

    @cached_property
    def latest(self) -> Record:
        return self.table.record(self.rows[-1])

    @property
    def key(self) -> tuple[str, ...]:
        return self.values(SERIES_COLUMNS)

    def values(self, columns: Sequence[str]) -> tuple[str, ...]:
        return tuple(getattr(self.latest, name) for name in columns)

    @cached_property
    def workload(self) -> dict[str, Any]:
        return dict(self._parsed("workload"))

    @property
    def is_kernel(self) -> bool:
        return bool(self.workload["op"] != "function")

    @property
    def layers(self) -> list[str]:
        return list(self._parsed("layers"))

    @property
    def name(self) -> str:
        return self.layers[0]

    @property
    def target(self) -> Target:
        return Target(**self._parsed("hardware"))

    @cached_property
    def standing(self) -> Rows:
        """Each config's latest timing, in the order in which the configs were first tried."""
        configs = self.table.columns["config"][self.timings]
        _, first = np.unique(configs, return_index=True)
        _, from_end = np.unique(configs[::-1], return_index=True)
        return self.timings[len(configs) - 1 - from_end][np.argsort(first)]

    @cached_property
    def retimings(self) -> Rows:
        return self.timings[self.table.equals("kind", RETIME, rows=self.timings)]

    @cached_property
    def contenders(self) -> Rows:
        """The standing rows that can win. A kernel must have been checked, which is when its source is kept.

        Once a function's leaders have been timed again, only the last run's leaders and later trials count.
        """
        columns = self.table.columns
        rows: Rows = self.standing[~np.isnan(columns["seconds"][self.standing])]
        if self.is_kernel:
            rows = rows[np.isin(columns["config"][rows], columns["config"][self.with_kernel])]
        elif len(self.retimings):
            last = self.retimings[-1]
            rows = rows[
                (rows > last) | (np.isin(rows, self.retimings) & (columns["run"][rows] == columns["run"][last]))
            ]
        return rows

    @cached_property
    def winner_row(self) -> int | None:
        rows = self.contenders
        return int(rows[self.table.columns["seconds"][rows].argmin()]) if len(rows) else None

    @cached_property
    def winner(self) -> Record | None:
        return None if self.winner_row is None else self.table.record(self.winner_row)

    def runners_up(self) -> list[Config]:
        """The second fastest config, and the fastest of another variant if it is not far down the list."""
        seconds = self.table.columns["seconds"]
        rows = self.standing[~np.isnan(seconds[self.standing]) & (self.standing != self.winner_row)]
        ranked = [config for config, _ in self.trials(rows[np.argsort(seconds[rows], kind="stable")[:NEAR_THE_TOP]])]
        variant = self.winner and config_from_key(self.winner.config).get("variant")
        return ranked[:1] + [config for config in ranked[1:] if config.get("variant") != variant][:1]

    @property
    def kernel_row(self) -> int:
        """The row that holds the winner's source."""
        configs = self.table.columns["config"]
        return int(self.with_kernel[configs[self.with_kernel] == configs[self.winner_row]][-1])

    def distinct(self, column: str) -> list[str]:
        """A text column's values, in the order in which they first appear."""
        _, first = np.unique(self.table.columns[column][self.rows], return_index=True)
        return [self.table.text(column, row) for row in self.rows[np.sort(first)]]

    def of_kind(self, *kinds: str) -> Rows:
        rows: Rows = self.rows[self.table.equals("kind", *kinds, rows=self.rows)]
        return rows

    @property
    def places(self) -> set[str]:
        return {self.table.text("message", row) for row in self.of_kind(PLACE)}

    @property
    def leader_rows(self) -> Rows:
        """For each config that has a kernel, a row that holds it."""
        rows: Rows = self.with_kernel[np.unique(self.table.columns["config"][self.with_kernel], return_index=True)[1]]
        return rows

    def kernel(self, row: int | None = None) -> Kernel:
        return Kernel.from_dict(json.loads(self.table.text("kernel", self.kernel_row if row is None else row)))

    def trials(self, rows: Iterable[int] | None = None) -> list[tuple[Config, float | None]]:
        seconds = self.table.columns["seconds"]
        chosen = self.standing if rows is None else rows
        return [(config_from_key(self.table.text("config", row)), optional(seconds[row])) for row in chosen]

    def champions(self, count: int) -> list[str]:
        """The configs with the fastest retimings ever, whatever has been measured since."""
        rows = self.retimings[np.argsort(self.table.columns["seconds"][self.retimings], kind="stable")]
        _, first = np.unique(self.table.columns["config"][rows], return_index=True)
        return [self.table.text("config", row) for row in rows[np.sort(first)[:count]]]

    @property
    def passed_over(self) -> str | None:
        """The fastest trial's config, if it never led and so has no source. What beat it has changed since."""
        columns = self.table.columns
        rows = self.timings[self.table.equals("kind", TRIAL, rows=self.timings)]
        rows = rows[~np.isnan(columns["seconds"][rows])]
        if not self.is_kernel or not len(rows):
            return None
        row = rows[columns["seconds"][rows].argmin()]
        beats_winner = self.winner is None or columns["seconds"][row] < self.winner.seconds
        never_led = row in self.standing and columns["config"][row] not in columns["config"][self.with_kernel]
        return self.table.text("config", row) if beats_winner and never_led else None

    @property
    def default_seconds(self) -> float | None:
        rows = (row for row in self.standing if self.table.text("config", row) == self.latest.default_config)
        return next((optional(self.table.columns["seconds"][row]) for row in rows), None) if self.is_kernel else None

    def vendor_row(self, kind: str) -> int | None:
        """The latest of the kind VENDOR or STOCK."""
        others = np.setdiff1d(self.rows, self.timings, assume_unique=True)
        return next((int(row) for row in others[::-1] if self.table.text("kind", row) == kind), None)

    def vendor_seconds(self, kind: str = VENDOR) -> float | None:
        row = self.vendor_row(kind)
        return None if row is None else optional(self.table.columns["seconds"][row])

    @property
    def dropped(self) -> str | None:
        if self.winner:
            return None
        notes = ACCEPT, NAMES, PLACE, REMOVED, RENDERED, RESTORED
        events = self.rows[~self.table.equals("kind", *notes, rows=self.rows)][-1:]
        return next((self.table.text("message", row) for row in events if self.table.text("kind", row) == DROP), None)

    def _parsed(self, column: str) -> Any:
        try:
            return json.loads(getattr(self.latest, column))
        except ValueError as error:
            raise InputError(f"a record's {column} is damaged: {error}") from error


def all_series(table: Table) -> list[Series]:
    """Of our own runs, in the order of their first records."""
    return _grouped(table, ~table.equals("kind", IMPORTED))


def imported_series(table: Table) -> list[Series]:
    """Of other tuners' results. These have no timings, and so no winner."""
    return _grouped(table, table.equals("kind", IMPORTED))


def _grouped(table: Table, wanted: NDArray[np.bool_]) -> list[Series]:
    if not wanted.any():
        return []
    key = np.zeros(len(table), np.int64)
    for name in SERIES_COLUMNS:
        key = key * len(table.labels[name]) + table.columns[name]
    order = np.argsort(key, kind="stable")
    order = order if wanted.all() else order[wanted[order]]
    timing, has_kernel = table.equals("kind", TRIAL, RETIME), ~table.equals("kernel", "")
    groups = sorted(np.split(order, np.flatnonzero(np.diff(key[order])) + 1), key=lambda rows: rows[0])
    moves = table.equals("kind", REMOVED, RESTORED)

    def series(rows: Rows) -> Series:
        timings, configs = rows[timing[rows]], table.columns["config"]
        last = {configs[row]: table.text("kind", row) for row in rows[moves[rows]]}
        if not last:
            return Series(table, rows, timings, rows[has_kernel[rows]], rows[:0])
        aside = np.isin(configs[timings], [config for config, kind in last.items() if kind == REMOVED])
        return Series(table, rows, timings[~aside], rows[has_kernel[rows]], timings[aside])

    return list(map(series, groups))


def not_outdated(series: Sequence[Series], by: tuple[str, ...] = ("workload", "target")) -> list[Series]:
    """Without the versions of users' kernels that have been edited since. `by` starts with the workload.

    Each target has its own, as a kernel may be written differently for each.
    """
    own = sorted((one for one in series if one.workload["op"] == CUSTOM), key=lambda one: one.rows[-1])
    versions = {one.values(by): hashed_part(one.latest.template) for one in own}
    outdated = {one.key for one in own if versions[one.values(by)] != hashed_part(one.latest.template)}
    files: dict[tuple[str, ...], dict[str, list[Series]]] = {}
    for one in own:
        if parts := file_and_source(one.latest.template):
            files.setdefault((parts[0], *one.values(by[1:])), {}).setdefault(parts[1], []).append(one)
    outdated |= {one.key for sources in files.values() for one in _edited_since(list(sources.values()))}
    return [one for one in series if one.key not in outdated]


def _edited_since(sources: Sequence[Sequence[Series]]) -> Iterator[Series]:
    """Of files with one name and entry, each source's series in order of time.

    Two sources are different files if one run had both, or if they are known to lie in different folders.
    """
    places = [set().union(*(one.places for one in source)) for source in sources]
    for source, ours in zip(sources, places, strict=True):
        later = (
            other[-1] for other, theirs in zip(sources, places, strict=True) if ours & theirs or not (ours and theirs)
        )
        if any(one.rows[-1] > source[-1].rows[-1] and one.latest.run != source[-1].latest.run for one in later):
            yield from source


def best_series(series: Iterable[Series], by: tuple[str, ...] = ("workload", "device")) -> list[Series]:
    """One for each value of the columns `by`: with a winner if possible, then measured, then the most recent.

    Of a user's kernel, only the version that ran last for its target counts.
    """
    series = not_outdated(list(series))
    ordered = sorted(series, key=lambda one: one.rows[-1])
    versions = {one.values(by): one.latest.template for one in ordered if one.workload["op"] == CUSTOM}

    def rank(one: Series) -> tuple[bool, bool, bool, int]:
        is_current = versions.get(one.values(by)) == one.latest.template
        last = one.timings[-1] if len(one.timings) else -1
        return is_current, one.winner is not None, one.latest.evidence == MEASURED, last

    best: dict[tuple[str, ...], Series] = {}
    for one in series:
        key = one.values(by)
        best[key] = max(best.get(key, one), one, key=rank)
    return list(best.values())


def on_one_device(series: Sequence[Series], device: str | None, target: str | None) -> list[Series]:
    """Those of one GPU model. The estimates for its target go with it, for layers that it has not measured."""
    found = [one for one in series if target is None or one.latest.target == str(target).lower()]
    measured = {one.latest.device: one.latest.target for one in found if one.latest.evidence == MEASURED}
    choices = {
        one.latest.device: one.latest.target for one in found if one.latest.target not in measured.values()
    } | measured
    if device is not None:
        choices = {one.latest.device: one.latest.target for one in found if one.latest.device == device}
    if len(choices) != 1:
        listed = sorted({f"{one.latest.device!r} (target {one.latest.target})" for one in series})
        problem = "the records are of several devices" if choices else f"there are no records for {device or target}"
        raise InputError(f"{problem}; choose with --device or --target among {', '.join(listed)}")
    [names] = choices.items()
    return [one for one in found if one.latest.device in names]
