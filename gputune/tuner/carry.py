"""Keeps trials counting when a template changes, for the configs whose own kernels did not.

Times compare only within one value of `template`, so such records are copied under the new value.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from gputune.core.space import config_from_key
from gputune.store.record import SERIES_COLUMNS, STOCK, VENDOR, Record
from gputune.store.series import Series
from gputune.store.table import Table
from gputune.templates.tunable import Tunable


def carried_over(recorded: Sequence[Series], tasks: Iterable[tuple[Record, Tunable]]) -> Table:
    """The copies that the records do not hold yet. A task comes with the columns that its new records will have."""
    alike: dict[tuple[str, ...], list[Series]] = defaultdict(list)
    for series in recorded:
        alike[_key(series.latest)].append(series)
    copies: list[Record] = []
    for base, tunable in tasks:
        found = alike[_key(base)]
        # A copy keeps its time, which tells it from the other records of its task.
        held = [one.table.columns["time"][one.rows] for one in found if one.latest.template == base.template]
        for series in (one for one in found if one.latest.template != base.template):
            table = series.table
            for row in series.rows[~np.isin(table.columns["time"][series.rows], np.concatenate([[], *held]))]:
                config = table.text("config", row)
                if (
                    tunable.is_unchanged(series.latest.template, config_from_key(config))
                    if config
                    else table.text("kind", row) in (VENDOR, STOCK)
                ):
                    copies.append(_copy(table.record(row), base.template))
    return Table.of(copies)


def _key(record: Record) -> tuple[str, ...]:
    return tuple(getattr(record, name) for name in SERIES_COLUMNS if name != "template")


def _copy(record: Record, template: str) -> Record:
    """With an id that is the same wherever the copy is made, so that merging keeps one."""
    digest = hashlib.sha256(repr((record.run, record.time, template)).encode()).digest()
    return replace(record, template=template, id=int.from_bytes(digest[:8]) >> 1)
