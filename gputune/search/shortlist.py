"""The offline strategy: where times come from the analytic model, its own ranking is the best there is."""

from weakref import WeakKeyDictionary

from gputune.core.space import Config
from gputune.search.protocol import NewConfigFilter, SearchTask

SAMPLED = 4096  # of a space too large to list


class Shortlist:
    def __init__(self) -> None:
        self._rankings: WeakKeyDictionary[SearchTask, list[Config]] = WeakKeyDictionary()

    def ask(self, task: SearchTask, count: int) -> list[Config]:
        assert task.estimate is not None
        if task not in self._rankings:
            configs = task.space.configs() or NewConfigFilter(task).sample(SAMPLED, thorough=False)
            self._rankings[task] = sorted(configs, key=task.estimate)
        unseen = NewConfigFilter(task)
        batch = unseen.take(self._rankings[task], count)
        return batch + unseen.sample(count - len(batch))

    def tell(self, task: SearchTask, config: Config, seconds: float | None) -> None:
        pass
