"""Which layer names find which kernel of an export."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gputune.core.ranges import Range
from gputune.library.entry import Entry
from gputune.store.record import to_json
from gputune.store.series import Series
from gputune.templates.ops import OPERATORS, workload_from_dict

Claim = tuple[str, dict[str, Any]]  # a layer's name, and the workload of a kernel that computes it


def family(workload: dict[str, Any]) -> str:
    """The same for the pieces of a workload, and for any others that differ from them only in their ranges' ends."""
    if workload["op"] in OPERATORS and '{"range"' in to_json(workload):
        piece = workload_from_dict(workload)
        workload = piece.within({name: Range(*[piece.least_sizes()[name]] * 2) for name in piece.ranges}).to_dict()
    return to_json(workload)


def with_layer_names(entries: Sequence[Entry], recorded: Iterable[Series], from_tasks: list[Claim]) -> list[Entry]:
    """A name stays in `layers` only if it stands for one family: in the tasks, or if they lack it, in the records."""
    from_records = [claim for series in recorded for claim in _recorded_claims(series)]
    meanings: dict[str, dict[str, None]] = {}
    for claims in (from_records, from_tasks, [(entry.name, entry.workload) for entry in entries]):
        meanings |= _grouped((name, family(workload)) for name, workload in claims)
    names = _grouped((to_json(workload), name) for name, workload in from_records + from_tasks)
    named = []
    for entry in entries:
        workload, listed = family(entry.workload), names.get(to_json(entry.workload), {})
        own = [name for name in listed if meanings[name].keys() == {workload}]
        shared = [name for name in listed if meanings[name].keys() != {workload}]
        named.append(replace(entry, layers=own or [entry.name], shared_layers=shared))
    if ambiguous := sorted({name for entry in named for name in entry.shared_layers if len(meanings[name]) > 1}):
        logging.getLogger("gputune").warning(
            "These layer names stand for several workloads, and so find no kernel: %s%s. "
            "Use the kernels' own names, or export --for one network at one batch size.",
            ", ".join(ambiguous[:5]),
            f" and {len(ambiguous) - 5} more" if len(ambiguous) > 5 else "",
        )
    return named


def _recorded_claims(series: Series) -> list[Claim]:
    """Of every run, the latest first: networks that share a workload each give it their own names."""
    rows = series.rows[::-1]
    _, firsts = np.unique(series.table.columns["layers"][rows], return_index=True)
    runs = (replace(series, rows=rows[at : at + 1]) for at in np.sort(firsts))
    return [(name, series.workload) for run in runs for name in run.layers]


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, dict[str, None]]:
    """Each key's distinct values, in order."""
    groups: dict[str, dict[str, None]] = {}
    for key, value in pairs:
        groups.setdefault(key, {})[value] = None
    return groups
