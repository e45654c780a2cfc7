"""Evolutionary search: breeds candidates from the best trials, and lets the cost model choose among them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from gputune.core.errors import InputError, whole_number
from gputune.core.space import Config
from gputune.search.mutators import Mutator, crossover, redraw_knob, step_knob
from gputune.search.protocol import Kin, NewConfigFilter, PostProcessor, SearchTask
from gputune.search.shortlist import Shortlist

if TYPE_CHECKING:
    from gputune.search.cost_model import CostModel
    from gputune.search.forecasts import Teachers

FIRST_TRIALS = 12  # before the model is fitted
OPENING_POOL = 64  # random configs, of which the farthest apart are tried first
DOUBT_FROM = 64  # from this many trials on, every other round ignores the forecasts, which may hide the optimum
GENERATIONS = 3
CROSSOVER_SHARE = 0.25
CHILDREN = 16  # attempts for each member of the population, in each generation
IMMIGRANTS = 1024  # random configs that join the first generation
FINALISTS = 192
MOST_POPULATION = 1024
RECENT_TASKS = 32  # that keep their forests and forecasts


class _Models:
    """What the search keeps for one task."""

    def __init__(self, task: SearchTask, teachers: "WeakKeyDictionary[Kin, Teachers]") -> None:
        # Importing scikit-learn takes a second, which runs that never search should not pay.
        from gputune.search.cost_model import CostModel
        from gputune.search.embedding import Embedding
        from gputune.search.forecasts import Forecasts, Teachers

        self.embedding = Embedding(task.space)
        self.forecasts = Forecasts(task, teachers.setdefault(task._kin, Teachers()))
        self._informed, self._plain = CostModel(self.embedding, self.forecasts), CostModel(self.embedding, None)
        self._doubting = False

    def next(self, task: SearchTask) -> "CostModel":
        self._doubting = bool(self.forecasts) and len(task.history) >= DOUBT_FROM and not self._doubting
        return self._plain if self._doubting else self._informed


class Evolutionary:
    """A mutator maps (config, space, rng) to a config or None. `random_share` of the trials ignore the model."""

    def __init__(
        self,
        population: int = 32,
        random_share: float = 0.03,
        mutators: Iterable[Mutator] = (redraw_knob, step_knob),
        post_processors: Iterable[PostProcessor] = (),
    ) -> None:
        self._population = min(whole_number("population", population, 1), MOST_POPULATION)
        if not isinstance(random_share, int | float) or not 0 <= random_share <= 1:
            raise InputError(f"random_share must lie between 0 and 1, not {random_share!r}")
        self._random_share = random_share
        self._mutators = tuple(mutators)
        self._post_processors = tuple(post_processors)
        self._models: WeakKeyDictionary[SearchTask, _Models] = WeakKeyDictionary()
        self._teachers: WeakKeyDictionary[Kin, Teachers] = WeakKeyDictionary()
        self._recent: list[_Models] = []

    def ask(self, task: SearchTask, count: int) -> list[Config]:
        guided = count - sum(task.rng.random() < self._random_share for _ in range(count))
        batch = self._guided(task, guided) if guided and task.space.knobs else []
        unseen = NewConfigFilter(task, self._post_processors)
        unseen.exclude(batch)
        return batch + unseen.sample(count - len(batch))

    def tell(self, task: SearchTask, config: Config, seconds: float | None) -> None:
        """The model is fitted to `task.history` when it is next needed."""

    def _guided(self, task: SearchTask, count: int) -> list[Config]:
        from gputune.search.cost_model import one_thread

        models = self._models[task] = self._models.get(task) or _Models(task, self._teachers)
        self._recent = [*(other for other in self._recent if other is not models), models]
        if len(self._recent) > RECENT_TASKS:
            self._recent.pop(0).forecasts.forget()
        with one_thread():
            models.forecasts.catch_up(task)
            if len(task.history) >= FIRST_TRIALS and any(seconds is not None for _, seconds in task.history):
                return self._evolve(task, models.next(task), count)
            return self._open(task, models, count)

    def _open(self, task: SearchTask, models: _Models, count: int) -> list[Config]:
        """Before there is anything to fit: other devices' winners, offline leaders, forecasts, and a wide spread."""
        is_first = len(task.history) <= 1  # the default config may have come before
        leaders = Shortlist().ask(task, count // 2) if task.estimate and is_first else []
        batch = NewConfigFilter(task, self._post_processors).take([*_winners_elsewhere(task, 1), *leaders], count // 2)

        def sample(size: int) -> list[Config]:
            unseen = NewConfigFilter(task, self._post_processors)
            unseen.exclude(batch)
            return unseen.sample(size, thorough=False)

        if models.forecasts and is_first:
            pool = sample(int(2 * IMMIGRANTS / task.space._width))
            order = np.argsort(models.forecasts.on(pool).sum(axis=1), kind="stable")
            # Ever further down the ranking's first eighth, as the forecasts may be wrong.
            places = np.geomspace(1, max(1, len(pool) / 8), count - len(batch)).astype(int) - 1
            batch += [pool[order[place + at]] for at, place in enumerate(places) if place + at < len(pool)]
        known = [*batch, *task.pending, *(config for config, _ in task.history)]
        return batch + models.embedding.spread(sample(OPENING_POOL), known, count - len(batch))

    def _evolve(self, task: SearchTask, model: "CostModel", count: int) -> list[Config]:
        model.fit(task)
        unseen = NewConfigFilter(task, self._post_processors)
        parents = _best(task.history, self._population)
        newcomers = unseen.take(_winners_elsewhere(task, 16), IMMIGRANTS) + unseen.sample(
            int(IMMIGRANTS / task.space._width), thorough=False
        )
        candidates: list[Config] = []
        promise = np.empty(0)
        for _ in range(GENERATIONS):
            newcomers += unseen.take(self._children(task, parents), self._population * CHILDREN)
            if newcomers:
                candidates += newcomers
                promise = np.append(promise, model.promise(newcomers))
            ranking = [candidates[index] for index in np.argsort(-promise, kind="stable")[: max(FINALISTS, count)]]
            parents, newcomers = ranking[: self._population] + _best(task.history, 4), []
        return model.choose(ranking, task.pending, count) if ranking else []

    def _children(self, task: SearchTask, parents: Sequence[Config]) -> Iterator[Config | None]:
        rng = task.rng
        for _ in range(int(self._population * CHILDREN / task.space._width)):
            # The better of two random members.
            parent = parents[min(rng.randrange(len(parents)), rng.randrange(len(parents)))]
            if rng.random() < CROSSOVER_SHARE or not self._mutators:
                yield crossover(parent, rng.choice(parents), rng)
            else:
                yield rng.choice(self._mutators)(dict(parent), task.space, rng)


def _winners_elsewhere(task: SearchTask, each: int) -> list[Config]:
    return [config for other in task._elsewhere for config in _best(other.trials, each)]


def _best(trials: Sequence[tuple[Config, float | None]], count: int) -> list[Config]:
    timed = sorted((seconds, index) for index, (_, seconds) in enumerate(trials) if seconds is not None)
    return [trials[index][0] for _, index in timed[:count]]
