"""Connects each task to the trials that it can learn from: the run's other tasks, and older records."""

import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from gputune.core.space import Config, config_from_key
from gputune.search.protocol import Experience, Kin, Trial
from gputune.store.series import Series
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS, workload_from_dict
from gputune.tuner.state import TaskState

T = TypeVar("T")

MOST_TRIALS = 2000  # from one series: its best, and an even spread of the rest


class Recorded(Experience):
    """Read when a search first needs it."""

    def __init__(self, series: Series) -> None:
        super().__init__()
        self._series = series

    @property
    def size(self) -> int:
        return len(self._series.standing)

    @cached_property
    def trials(self) -> list[Trial]:
        series = self._series
        order = np.argsort(series.table.columns["seconds"][series.standing], kind="stable")
        trials = series.trials(thinned(series.standing[order].tolist()))
        if series.workload["op"] not in OPERATORS:
            return trials
        operator = BuiltInKernel(workload_from_dict(series.workload), series.target)
        self.describe = operator.features
        return [trial for trial in trials if operator.problem(trial[0]) is None]


def share_experience(states: Sequence[TaskState], older: Sequence[Series], deadline: float) -> None:
    """Built-in kernels learn from all of their operator; other tasks from those with the same knobs."""
    kin: dict[Hashable, Kin] = defaultdict(Kin)
    by_workload: dict[str, list[TaskState]] = defaultdict(list)
    for state in states:
        state.search._kin = kin[_kind(state.identity["op"], state.search.space.knobs)]
        state.search._kin.members.append(state.search._own)
        by_workload[state.base.workload].append(state)
    for series in older:
        if time.monotonic() >= deadline:
            return
        if not len(series.standing):
            continue
        op, experience = series.workload["op"], Recorded(series)
        knobs = set() if op in OPERATORS else {knob for config, _ in experience.trials for knob in config}
        kin[_kind(op, knobs)].members.append(experience)
        for state in by_workload[series.latest.workload]:
            state.search._elsewhere.append(experience)
            if series.winner and series.latest.device == state.base.device:
                state.seeds.append(config_from_key(series.winner.config))  # it won before the template changed


def _kind(op: str, knobs: Config | set[str]) -> Hashable:
    return op if op in OPERATORS else (op, frozenset(knobs))


def thinned(ranked: Sequence[T]) -> list[T]:
    half = MOST_TRIALS // 2
    return [*ranked[:half], *ranked[half :: max(1, len(ranked) // half)]]
