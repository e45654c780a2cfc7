"""Connects each task to the trials that it can learn from: the run's other tasks, and older records."""

from collections.abc import Hashable, Sequence

import numpy as np

from gputune.core.space import Config, config_from_key
from gputune.search.protocol import Experience
from gputune.store.series import Series
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS, workload_from_dict
from gputune.tuner.state import TaskState

MOST_TRIALS = 2000  # from one series: its best, and an even spread of the rest


def share_experience(states: Sequence[TaskState], older: Sequence[Series]) -> None:
    """Built-in kernels learn from all of their operator; other tasks from those with the same knobs."""
    kinds = {state: _kind(state.identity["op"], state.search.space.knobs) for state in states}
    for state in states:
        state.search._related += [
            other.search._own for other in states if other is not state and kinds[other] == kinds[state]
        ]
    for series in older:
        if not len(series.standing):
            continue
        op = series.workload["op"]
        trials = series.trials(_thinned(series))
        kind = _kind(op, {knob for config, _ in trials for knob in config})
        experience = Experience(None, trials)
        if op in OPERATORS:
            operator = BuiltInKernel(workload_from_dict(series.workload), series.target)
            valid = [trial for trial in trials if operator.problem(trial[0]) is None]
            experience = Experience(operator.features, valid)
        for state in states:
            same_task = series.workload == state.identity
            if same_task or kinds[state] == kind:
                state.search._related.append(
                    Experience(experience.describe, experience.trials, same_task, experience.described)
                )
            if same_task and series.winner and series.latest.device == state.base.device:
                state.seeds.append(config_from_key(series.winner.config))  # it won before the template changed


def _kind(op: str, knobs: Config | set[str]) -> Hashable:
    return op if op in OPERATORS else (op, frozenset(knobs))


def _thinned(series: Series) -> list[int]:
    rows = series.standing[np.argsort(series.table.columns["seconds"][series.standing], kind="stable")]
    half = MOST_TRIALS // 2
    return [*rows[:half], *rows[half :: max(1, len(rows) // half)]]
