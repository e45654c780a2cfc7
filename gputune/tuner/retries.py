"""Tries again the configs whose failure the machine may have caused, and less often each time that they fail."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import numpy as np

from gputune.core.space import Config, config_from_key
from gputune.core.trial import Failure, Outcome, is_final
from gputune.runner.base import Runner
from gputune.store.log import RunLog
from gputune.store.record import TRIAL
from gputune.store.series import Series
from gputune.store.table import Rows
from gputune.templates.user import UserKernel
from gputune.tuner import functions
from gputune.tuner.retiming import save_and_wait
from gputune.tuner.state import TaskState

WAITS = (1, 1, 3, 9, 27)  # runs until the next try, by the number of runs in a row in which it has failed
SCOUTS = 4  # the configs that show whether a task in which nothing worked has recovered
BY_ITS_DATA = (Failure.WRONG, Failure.UNWRITTEN, Failure.FAULT)  # no version shows a change to a user's arrays


def plan_retries(state: TaskState, series: Series) -> None:
    """Those that have waited longest come first."""
    table, timings = series.table, series.timings
    is_stuck = state.was_stuck = not state.works
    doubted = BY_ITS_DATA if is_stuck and isinstance(state.tunable, UserKernel) else ()
    failed = {}
    for row in np.sort(series.standing[np.isnan(table.columns["seconds"][series.standing])]):
        outcome = state.outcomes[key := table.text("config", row)]
        is_open = outcome.failure in doubted or not is_final(outcome.failure, outcome.message)
        if is_open and config_from_key(key) in state.search.space:
            failed[key] = table.columns["config"][row]
    state.doubtful = list(failed)
    if not is_stuck:
        configs = table.columns["config"][timings]
        state.due = [key for key, number in failed.items() if _is_due(series, timings[configs == number])]
    elif failed and _is_due(series, timings):
        state.due = state.doubtful[:SCOUTS]
    else:
        state.due = [key for key in failed if state.outcomes[key].failure != Failure.TIMEOUT][:1]


def resting(series: Series) -> list[str]:
    """The configs that have timed out, and are not due for another try."""
    table, configs = series.table, series.table.columns["config"]
    rows = series.standing[table.equals("failure", Failure.TIMEOUT, rows=series.standing)]
    timings = {table.text("config", row): series.timings[configs[series.timings] == configs[row]] for row in rows}
    return [key for key, own in timings.items() if not _is_due(series, own)]


def _is_due(series: Series, timings: Rows) -> bool:
    """For timings that end in a failure."""
    runs, worked = series.table.columns["run"], timings[~np.isnan(series.table.columns["seconds"][timings])]
    streak = len(np.unique(runs[timings[timings > worked.max(initial=-1)]]))
    waited = len(np.unique(runs[series.rows[series.rows >= timings[-1]]]))
    return waited >= WAITS[min(streak, len(WAITS)) - 1]


def retry(states: Sequence[TaskState], runner: Runner | None, run_log: RunLog, deadline: float) -> list[TaskState]:
    """Returns the tasks in which a config has recovered."""

    def attempt(keys: Mapping[TaskState, Sequence[str]]) -> None:
        waiting: dict[Future[Outcome], tuple[TaskState, Config]] = {}
        for state, own in keys.items():
            configs = [config_from_key(key) for key in own if state.outcomes[key].failure]
            if runner and state.tunable and configs and time.monotonic() < deadline:
                futures = runner.submit(state.tunable, configs, state.best)
                waiting |= {future: (state, config) for future, config in zip(futures, configs, strict=True)}
            for config in configs:
                if state.function and time.monotonic() < deadline:
                    note(state, config, functions.measure(state.function, config))
        while waiting and time.monotonic() < deadline:
            save_and_wait(run_log, [future := next(iter(waiting))], deadline)
            if future.done():
                note(*waiting.pop(future), future.result())

    def note(state: TaskState, config: Config, outcome: Outcome) -> None:
        run_log.add(state.base, TRIAL, config, state.note(config, outcome))
        if outcome.seconds is not None:
            state.relearn(config, outcome.seconds)
            recovered[state] = None

    recovered: dict[TaskState, None] = {}
    attempt({state: state.due for state in states})
    attempt({s: [key for key in s.doubtful if key not in s.due] for s in states if s.was_stuck and s.works})
    return list(recovered)
