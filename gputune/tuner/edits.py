"""Keeps the records of a user's task true to what that task is now."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gputune.core.digest import digest_of
from gputune.core.errors import InputError
from gputune.core.space import Config, config_from_key
from gputune.core.trial import Outcome
from gputune.core.versions import file_and_source, hashed_part
from gputune.store.log import RunLog
from gputune.store.record import PLACE, REMOVED, RENDERED, RESTORED, Record
from gputune.store.series import Series
from gputune.store.table import Rows
from gputune.templates.source_kernel import SourceTunable
from gputune.templates.user import UserKernel
from gputune.tuner.state import TaskState


def follow_edits(state: TaskState, recorded: Mapping[tuple[str, ...], Series]) -> None:
    """A fingerprint cannot see every edit, such as one to a single config. It gets a number for each that trials show.

    So it does when a config that passed is outvoted, as the others were held to the same output.
    """
    if not isinstance(tunable := state.tunable, UserKernel):
        return
    first = hashed_part(tunable.fingerprint)
    for number in itertools.count(int(tunable.fingerprint.partition("+")[2] or 1) + 1):
        if (series := recorded.get(state.key)) is None or not _is_outdated(series, tunable, state.outvoted):
            return
        tunable.fingerprint = f"{first}+{number}"
        state.base = replace(state.base, template=tunable.fingerprint)


def _is_outdated(series: Series, tunable: UserKernel, outvoted: Collection[str]) -> bool:
    def within(rows: Rows) -> Iterator[tuple[Config, int]]:
        configs = ((config_from_key(series.table.text("config", row)), row) for row in rows)
        return ((config, row) for config, row in configs if config in tunable.space())

    table = series.table
    passed = series.standing[table.equals("failure", "", rows=series.standing)]
    return (
        any(table.text("config", row) in outvoted for row in passed)
        or any(not tunable.renders(config, series.kernel(row)) for config, row in within(series.leader_rows))
        or any(
            _rendering(tunable, config) not in (None, table.text("message", row))
            for config, row in within(series.of_kind(RENDERED))
        )
    )


def note_rendering(state: TaskState, config: Config, run_log: RunLog) -> None:
    """Only leaders keep their source."""
    if isinstance(state.tunable, UserKernel) and (digest := _rendering(state.tunable, config)):
        run_log.add(state.base, RENDERED, config, Outcome(message=digest))


def _rendering(tunable: UserKernel, config: Config) -> str | None:
    with contextlib.suppress(InputError):
        kernel = tunable.render(config)
        return digest_of((kernel, kernel.values))
    return None


def note_place(state: TaskState, series: Series | None, run_log: RunLog) -> None:
    """It tells an edit to a file from another file of the same name."""
    if isinstance(state.tunable, SourceTunable) and file_and_source(state.base.template):
        place = state.tunable.template._place
        if series is None or place not in series.places:
            run_log.add(state.base, PLACE, None, Outcome(message=place))


def with_several_versions(states: Sequence[TaskState], recorded: Sequence[Series]) -> set[TaskState]:
    """These need a record in each run, which shows that their version is the current one."""

    def kernel_of(record: Record) -> str:
        return parts[0] if (parts := file_and_source(record.template)) else record.workload

    versions = defaultdict(set)
    for record in (*(series.latest for series in recorded), *(state.base for state in states)):
        versions[kernel_of(record)].add(record.template)
    return {s for s in states if isinstance(s.tunable, UserKernel) and len(versions[kernel_of(s.base)]) > 1}


def within_space(series: Series, state: TaskState, run_log: RunLog) -> Series:
    """Without the configs that have left the space. The records note those, and any that have come back."""
    if state.tunable and not isinstance(state.tunable, UserKernel):
        return series  # a built-in operator's space only leaves out configs that it does not expect to win
    table, rows = series.table, np.union1d(series.timings, series.set_aside)
    configs, first = np.unique(table.columns["config"][rows], return_index=True)
    was_aside, outside = set(table.columns["config"][series.set_aside]), []
    for number, row in zip(configs, rows[first], strict=True):
        config = config_from_key(table.text("config", row))
        is_outside = config not in state.search.space
        outside += [number] * is_outside
        if is_outside != (number in was_aside):
            run_log.add(state.base, REMOVED if is_outside else RESTORED, config, Outcome())
    return replace(series, timings=rows[~np.isin(table.columns["config"][rows], outside)])
