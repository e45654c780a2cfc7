"""Configs as points, so that the distance of two says how differently they may perform."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from gputune.core.space import Config, Space
from gputune.search.gaussian import Floats

DISTINCT_VALUES = 32  # a knob with more values than this is only ordinal
DIFFERS = 0.4  # the squared distance of any two values, where the ends of a knob's order lie 1 apart
POWER_OF_TWO = 0.6  # hardware favours such sizes, so they resemble each other more than their neighbours


class Embedding:
    def __init__(self, space: Space) -> None:
        self._knobs = [
            (knob, {value: at for at, value in enumerate(values)}, _rows(values))
            for knob, values in space.knobs.items()
        ]
        # The columns of a group share a length scale. A knob of three values or more has one for its order, and
        # another for the rest.
        self.groups: list[int] = []
        for _, positions, rows in self._knobs:
            first = max(self.groups, default=-1) + 1
            self.groups += [first] + [first + (len(positions) > 2)] * (rows.shape[1] - 1)

    def __call__(self, configs: Sequence[Config]) -> Floats:
        columns = [
            rows[[positions[config[knob]] if knob in config else -1 for config in configs]]
            for knob, positions, rows in self._knobs
        ]
        return np.hstack(columns)

    def spread(self, configs: Sequence[Config], known: Sequence[Config], count: int) -> list[Config]:
        """Those of `configs` that lie farthest from the `known` ones, and from each other."""
        points = self([*configs, *known])
        points, others = points[: len(configs)], points[len(configs) :]
        closeness = np.exp(-cdist(points, others, "sqeuclidean")).sum(axis=1)
        taken: list[int] = []
        for _ in range(min(count, len(configs))):
            closeness[taken] = np.inf
            taken.append(int(closeness.argmin()))
            closeness += np.exp(-((points - points[taken[-1]]) ** 2).sum(axis=1))
        return [configs[index] for index in taken]


def _rows(values: Sequence[Any]) -> Floats:
    """A row for each value, and a last one for configs without the knob."""
    ordered = all(isinstance(value, int | float | tuple) for value in values)
    position: Floats = np.append(np.linspace(0, 1, len(values)), 0.5) * ordered
    if ordered and len(values) > DISTINCT_VALUES:
        return position[:, None]
    roundness = np.zeros(len(values) + 1)
    if all(isinstance(value, int) and value > 0 for value in values):
        roundness[:-1] = [POWER_OF_TWO * (value.bit_count() == 1) for value in values]
    return np.column_stack([position, roundness, np.eye(len(values) + 1, len(values)) * math.sqrt(DIFFERS / 2)])
