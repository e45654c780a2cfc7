"""Corrects the analytic model by what was measured on the same kind of GPU: a factor for each variant and knob's value.

They are fitted afresh from the records, so they never outlive a change to the model or to a kernel.
"""

import functools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gputune.core.space import Config
from gputune.core.trial import MEASURED
from gputune.runner.offline import OfflineRunner
from gputune.store.series import Series, best_series
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import OPERATORS, workload_from_dict
from gputune.tuner.state import TaskState

DOUBT = 32  # the ridge's penalty: a factor needs dozens of trials behind it
ESTIMATE_WEIGHT = 3

Kind = tuple[str, str]  # an operator, and the type that it multiplies

log = logging.getLogger("gputune")


class Timed(NamedTuple):
    config: Config
    estimated: float
    measured: float


class Factors:
    """A ridge regression of log(measured / estimated). What all of a layer's trials share cannot change its ranking."""

    def __init__(self, layers: Sequence[Sequence[Timed]]) -> None:
        described = [[_traits(trial.config, trial.estimated) for trial in layer] for layer in layers]
        names = list(dict.fromkeys(name for layer in described for traits in layer for name in traits))
        gram, moments = DOUBT * np.eye(len(names)), np.zeros(len(names))
        for layer, traits in zip(layers, described, strict=True):
            values = np.array([[each.get(name, 0) for name in names] for each in traits])
            values -= values.mean(axis=0)
            gram += values.T @ values
            moments += values.T @ np.log([trial.measured / trial.estimated for trial in layer])
        self._logs = dict(zip(names, np.linalg.solve(gram, moments).tolist(), strict=True))

    def correct(self, config: Config, estimated: float) -> float:
        """On a scale of its own, so only for comparing."""
        logs = (self._logs.get(name, 0) * value for name, value in _traits(config, estimated).items())
        return estimated * math.exp(sum(logs))

    def anchored(self, config: Config, estimated: float) -> Callable[[Config, float], float]:
        """`correct`, on the scale on which that config keeps its estimate."""
        scale = estimated / self.correct(config, estimated)
        return lambda other, seconds: scale * self.correct(other, seconds)


def _traits(config: Config, estimated: float) -> dict[Hashable, float]:
    """The estimate itself is one, as the model may make too much or too little of every difference."""
    knobs: dict[Hashable, float] = {(config.get("variant"), knob, value): 1 for knob, value in config.items()}
    return knobs | {"estimate": ESTIMATE_WEIGHT * math.log(estimated)}


def kind_of(operator: BuiltInKernel) -> Kind:
    return operator.workload.op, operator.workload.operand_type.name


def timed_layers(recorded: Iterable[Series], target: str) -> dict[Kind, list[list[Timed]]]:
    """The trials of today's kernels on such a GPU, with their data starting in DRAM as the model has it."""
    wanted = (MEASURED, target, "cold")
    alike = [one for one in recorded if one.values(("evidence", "target", "cache")) == wanted]
    found: dict[Kind, list[list[Timed]]] = defaultdict(list)
    for series in best_series(one for one in alike if one.workload["op"] in OPERATORS):
        operator = BuiltInKernel(workload_from_dict(series.workload), series.target)
        layer = [
            Timed(config, operator.estimate(config), seconds)
            for config, seconds in series.trials()
            if seconds and operator.is_unchanged(series.latest.template, config)
        ]
        if layer:
            found[kind_of(operator)].append(layer)
    return dict(found)


def correct_estimates(states: Sequence[TaskState], runner: OfflineRunner, recorded: Iterable[Series]) -> None:
    """A default config keeps its estimate, so that corrected ones stay on the scale of all others."""
    layers = timed_layers(recorded, runner.target.name)
    factors = {kind: Factors(found) for kind, found in layers.items()}
    for state in states:
        if isinstance(operator := state.tunable, BuiltInKernel) and (kind := kind_of(operator)) in factors:
            log.info("%s: %d measured trials correct its estimates", state.name, sum(map(len, layers[kind])))
            default = operator.default()
            runner.corrections[operator.name] = factors[kind].anchored(default, operator.estimate(default))
            state.search.estimate = functools.partial(runner.estimate, operator)
            state.outdated = True
