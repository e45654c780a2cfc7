"""What other tuners found guides the search: their fastest configs are tried first, and the rest teach it."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Collection, Sequence
from typing import Any

from gputune.core.space import Config
from gputune.search.protocol import Experience, Trial
from gputune.store.series import Series
from gputune.templates.built_in import BuiltInKernel
from gputune.tuner.experience import thinned
from gputune.tuner.state import TaskState

SEEDS = 3  # from each series

log = logging.getLogger("gputune")


def learn_from_imported(
    states: Sequence[TaskState], recorded: Sequence[Series], offered: Sequence[Series], deadline: float
) -> None:
    """Those `offered` were named for this run, so it is worth a warning if no task can use one."""
    own = [state for state in states if not isinstance(state.tunable, BuiltInKernel)]
    seeds: dict[TaskState, list[list[Config]]] = {state: [] for state in own}
    for series in {one.key: one for one in (*(recorded if own else ()), *offered)}.values():
        if time.monotonic() >= deadline:
            return
        ranked = _ranked(series)
        first = ranked[0][0]
        varied = {knob for knob in first if any(config.get(knob) != first[knob] for config, _ in ranked)}
        fitting = [state for state in own if _fits(state, first, varied)]
        if not fitting and any(series is one for one in offered):
            log.warning("No task has the knobs of the results for %s (%s).", series.name, ", ".join(first))
        for state in [state for state in fitting if state.name == series.name] or fitting:
            experience, best = _adapted(state, ranked)
            state.search._elsewhere.append(experience)
            seeds[state].insert(0 if series.latest.device == state.base.device else len(seeds[state]), best)
    for state, lists in seeds.items():
        at = int(state.tunable is not None)  # after a kernel's default config
        state.seeds[at:at] = [config for rank in itertools.zip_longest(*lists) for config in rank if config]


def _ranked(series: Series) -> list[Trial]:
    """Each config's latest result, from the fastest to the failures."""
    latest = {series.table.columns["config"][row]: row for row in series.rows}
    return sorted(series.trials(latest.values()), key=lambda trial: trial[1] or math.inf)


def _fits(state: TaskState, knobs: Collection[str], varied: Collection[str]) -> bool:
    """A knob with a single value may be missing on either side."""
    ours = state.search.space.knobs
    needed = {*varied, *(knob for knob, values in ours.items() if len(values) > 1)}
    return bool(needed) and needed <= ours.keys() & knobs


def _adapted(state: TaskState, ranked: Sequence[Trial]) -> tuple[Experience, list[Config]]:
    """The trials with the task's knobs, and the fastest configs that lie in its space."""
    space = state.search.space
    fixed = {knob: values[0] for knob, values in space.knobs.items() if len(values) == 1}

    def adapted(config: Config) -> Config:
        return fixed | {knob: _among(space.knobs[knob], value) for knob, value in config.items() if knob in space.knobs}

    experience = Experience()
    experience.trials = [(adapted(config), seconds) for config, seconds in thinned(ranked)]
    working = (adapted(config) for config, seconds in ranked if seconds)
    return experience, list(itertools.islice(filter(space.__contains__, working), SEEDS))


def _among(values: Sequence[Any], value: Any) -> Any:
    """KTT writes each value as text, and True as "1"."""
    if isinstance(value, str) and value not in values:
        with contextlib.suppress(ValueError):
            value = float(value)
    return values[values.index(value)] if value in values else value
