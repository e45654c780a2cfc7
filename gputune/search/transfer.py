"""What other tasks, nights and devices say about a config: a forest fitted to their trials."""

import math
import random
from collections.abc import Sequence

import numpy as np
from scipy.stats import rankdata
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.feature_extraction import DictVectorizer

from gputune.core.space import Config
from gputune.search.gaussian import Floats
from gputune.search.protocol import Experience, Features

FEWEST_TRIALS = 8  # a ranking of fewer says little
MOST_ROWS = 1500
SAME_TASK_WEIGHT = 4


def standings(seconds: Sequence[float | None]) -> Floats:
    """Each trial's rank, from near 0 for the best to near 1. Failures share the last place.

    Ranks compare across tasks, and a few very slow configs cannot drown the differences among the fast ones.
    """
    ranks: Floats = rankdata([math.inf if value is None else value for value in seconds])
    return (ranks - 0.5) / len(ranks)


def usable(related: Sequence[Experience]) -> list[Experience]:
    return [experience for experience in related if len(experience.trials) >= FEWEST_TRIALS]


class Transfer:
    def __init__(self, related: Sequence[Experience], rng: random.Random) -> None:
        self.trials = sum(len(experience.trials) for experience in related)
        rows, targets, weights = [], [], []
        shares = [SAME_TASK_WEIGHT * len(related) if experience.same_task else 1 for experience in related]
        for experience, share in zip(related, shares, strict=True):
            ranks = standings([seconds for _, seconds in experience.trials])
            for index in best_and_others(ranks, max(FEWEST_TRIALS, MOST_ROWS * share // sum(shares)), rng):
                if index not in experience.described:
                    experience.described[index] = describe(experience, experience.trials[index][0])
                rows.append(experience.described[index])
                targets.append(math.sqrt(ranks[index]))
                weights.append(SAME_TASK_WEIGHT if experience.same_task else 1)
        self._columns = DictVectorizer(sparse=False, dtype=np.float32)
        self._forest = ExtraTreesRegressor(32, max_features=0.7, random_state=rng.getrandbits(32))
        self._forest.fit(self._columns.fit_transform(rows), targets, sample_weight=weights)

    def predict(self, features: Sequence[Features]) -> Floats:
        """Between 0 and 1; lower is faster."""
        predictions: Floats = self._forest.predict(self._columns.transform(features))
        return predictions


def describe(experience: Experience, config: Config) -> Features:
    """The knobs by name, so that tasks with other values can be compared, and the template's own features."""
    features = experience.describe(config) if experience.describe else {}
    for knob, value in config.items():
        if isinstance(value, int | float):
            features[f"knob {knob}"] = math.asinh(value)
        else:
            features[f"knob {knob} = {value!r}"] = 1.0
    return features


def best_and_others(ranks: Floats, most: int, rng: random.Random) -> list[int]:
    """At most `most` trials: the best ones, and a random half from the rest."""
    order: list[int] = np.argsort(ranks, kind="stable").tolist()
    return order if len(order) <= most else order[: most // 2] + rng.sample(order[most // 2 :], most - most // 2)
