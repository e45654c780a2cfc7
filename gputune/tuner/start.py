"""Prepares each task of a run, and gives it what the records hold."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gputune.core.space import config_key
from gputune.core.trial import DEFAULT, MEASURED, Outcome
from gputune.runner.base import Runner
from gputune.runner.offline import OfflineRunner
from gputune.search.protocol import Strategy
from gputune.store.log import RunLog
from gputune.store.record import NAMES, to_json
from gputune.store.series import Series, all_series, best_series, imported_series
from gputune.store.table import Table
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.user import UserKernel
from gputune.tuner.carry import carried_over
from gputune.tuner.corrections import correct_estimates
from gputune.tuner.edits import follow_edits, note_place, with_several_versions, within_space
from gputune.tuner.experience import share_experience
from gputune.tuner.imported import learn_from_imported
from gputune.tuner.networks import network_labels
from gputune.tuner.result import TaskResult, summarise
from gputune.tuner.retries import plan_retries, resting
from gputune.tuner.state import TaskState
from gputune.tuner.task import FunctionTask, Task, tunable_of
from gputune.tuner.vote import hold_vote


def prepare(
    groups: Sequence[Sequence[Task | FunctionTask]],
    runner: Runner | None,
    strategies: tuple[Strategy, Strategy],
    seed: int,
    run_log: RunLog,
    warm_start: Sequence[Table],
    deadline: float,
) -> list[TaskState]:
    """A state for each group, or none at all if the time runs out. `strategies` are for functions and for kernels."""
    states = []
    for group, networks in zip(groups, network_labels(groups), strict=True):
        if time.monotonic() >= deadline:
            return []
        states.append(TaskState(group, networks, runner, strategies[isinstance(group[0], Task)], seed))
    if runner:
        runner.require_fitting_arguments([state.tunable for state in states if state.tunable])
    recorded = all_series(run_log.earlier)
    built_in = [(state.base, state.tunable) for state in states if isinstance(state.tunable, BuiltInKernel)]
    if len(copies := carried_over(recorded, built_in)):
        run_log.adopt(copies)
        recorded = all_series(run_log.earlier)
    unclaimed = {series.key: series for series in recorded}
    edited = with_several_versions(states, recorded)
    for state in states:
        if time.monotonic() >= deadline:
            return []
        follow_edits(state, unclaimed)
        try:
            _vote(state, runner, unclaimed, deadline)
        except TimeoutError:
            return []
        series = unclaimed.pop(state.key, None)
        note_place(state, series, run_log)
        if series:
            state.resume(current := within_space(series, state, run_log))
            plan_retries(state, current)
            is_named = all(getattr(state.base, name) in series.distinct(name) for name in ("layers", "networks"))
            # A user may have gone back to an earlier version of a kernel, or counted its work since.
            is_counted = (series.latest.flops, series.latest.bytes) == (state.base.flops, state.base.bytes)
            is_changed = not is_named or state in edited or (isinstance(state.tunable, UserKernel) and not is_counted)
            if is_changed or state.doubtful:  # which wait for a number of runs
                run_log.add(state.base, NAMES, None, Outcome())  # the run may have no other record for this task
    older = [series for table in warm_start for series in all_series(table)]
    share_experience(states, [*unclaimed.values(), *older], deadline)
    offered = [series for table in warm_start for series in imported_series(table)]
    learn_from_imported(states, imported_series(run_log.earlier), offered, deadline)
    if isinstance(runner, OfflineRunner):
        correct_estimates(states, runner, [*recorded, *older])
    return states


def _vote(state: TaskState, runner: Runner | None, recorded: Mapping[tuple[str, ...], Series], deadline: float) -> None:
    """Gives a kernel with no reference its witnesses."""
    tunable = state.tunable
    if not runner or not isinstance(tunable, UserKernel) or tunable.has_reference or runner.obstacle(tunable):
        return
    vote = hold_vote(tunable, runner, resting(recorded[state.key]) if state.key in recorded else (), deadline)
    tunable.witnesses, state.obstacle = vote.majority, vote.obstacle
    state.outvoted = set(map(config_key, vote.outvoted))
    state.seeds += [*vote.majority[:1], *vote.outvoted, *(config for config, _ in vote.failed)]  # for the records
    follow_edits(state, recorded)


def as_recorded(tasks: Sequence[Task | FunctionTask], runner: Runner | None, run_log: RunLog) -> list[TaskResult]:
    """The results of a run whose time was up before its tasks were prepared."""
    columns = ("workload", "device", "evidence", "cache")
    recorded = {one.values(columns): one for one in best_series(all_series(run_log.earlier), columns)}
    results = []
    for task in tasks:
        tunable = None
        if isinstance(task, FunctionTask):
            identity, place = task._identity, (task.device, MEASURED, "")
        else:
            assert runner is not None
            tunable, origin = tunable_of(task.workload, runner.target), runner.origin
            identity, place = tunable.identity, (origin.device, origin.evidence, origin.cache)
        if series := recorded.get((to_json(identity), *place)):
            results.append(replace(summarise(series), name=task.name, count=task.count))
            continue
        config, evidence = (tunable.default(), DEFAULT) if tunable else (None, None)
        results.append(
            TaskResult(
                name=task.name,
                count=task.count,
                trials=0,
                config=config,
                seconds=None,
                evidence=evidence,
                dropped=None,
                workload=identity,
                device=place[0],
            )
        )
    return results
