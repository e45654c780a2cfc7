"""What is known of a config before it is tried: the analytic estimate, and what related tasks suggest."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from gputune.core.space import Config
from gputune.search import transfer
from gputune.search.gaussian import Floats
from gputune.search.protocol import SearchTask, hashable

REGROWTH = 1.25  # the forest is fitted again when its data has grown by this factor
REMEMBERED = 4096  # configs, for each task

Key = frozenset[tuple[str, Any]]


class Forecasts:
    def __init__(self, task: SearchTask) -> None:
        # Nothing here may refer to the task itself: it is the weak key under which this object is kept.
        self._own, estimate = task._own, task.estimate
        self._transfer: transfer.Transfer | None = None
        self._predictions: dict[Key, float] = {}
        self._estimate = estimate and lru_cache(REMEMBERED)(lambda key: math.log(estimate(dict(key))) / 2)

    def __bool__(self) -> bool:
        return bool(self._transfer or self._estimate)

    def catch_up(self, task: SearchTask) -> None:
        related = transfer.usable(task._related)
        known = self._transfer.trials if self._transfer else 0
        if sum(len(experience.trials) for experience in related) > known * REGROWTH:
            self._transfer = transfer.Transfer(related, task.rng)
            self._predictions.clear()

    def on(self, configs: Sequence[Config]) -> Floats:
        """One column for each source, on a scale of about 1; lower is faster."""
        keys, columns = [hashable(config) for config in configs], []
        if self._transfer:
            if len(self._predictions) > REMEMBERED:
                self._predictions.clear()
            if missing := [key for key in keys if key not in self._predictions]:
                predictions = self._transfer.predict([transfer.describe(self._own, dict(key)) for key in missing])
                self._predictions.update(zip(missing, predictions, strict=True))
            columns.append([self._predictions[key] for key in keys])
        if self._estimate:
            columns.append([self._estimate(key) for key in keys])
        return np.array(columns, dtype=np.float64).reshape(len(columns), len(keys)).T
