"""Time and memory of runs with many tasks. Each runs in a process of its own."""

import itertools
import logging
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gputune as gt
from gputune.core.target import find_target
from gputune.core.trial import ESTIMATED, Outcome
from gputune.runner.base import Origin
from gputune.runner.jobs import Policy
from gputune.runner.offline import OfflineRunner
from gputune.runner.pool import LocalPool
from gputune.tuner import tune as tuning

ROUNDS = 3  # the third is the first that fits the cost model


class Uncompiled(OfflineRunner):
    """Compiling would take hours, and happens in other processes."""

    def _start(self, tunable: Any, configs: Any, best: float) -> Any:
        return self._followers.submit(
            lambda: [Outcome(tunable.estimate(config), kernel=tunable.render(config)) for config in configs]
        )


def searched(count: int, strategy: Any) -> None:
    origin = Origin("v100", ESTIMATED, find_target("v100"))
    tuning.start_runner = lambda _: Uncompiled(origin, LocalPool([]), Policy(10))
    sizes = itertools.product((1, 8, 32), (7, 14, 28, 56), (32, 64, 128, 256), (64, 128, 256, 512), (1, 3), (0, 1))
    layers = [
        gt.Conv2d((n, c, h, h), (k, c, r, r), padding=r // 2, dtype="float16" if half else "float32")
        for n, h, c, k, r, half in random.Random(0).sample(list(sizes), count)
    ]
    result = gt.tune(
        layers, trials=8 * ROUNDS * count, strategy=strategy() if strategy else "evolutionary", scheduler="round-robin"
    )
    assert all(task.trials == 8 * ROUNDS for task in result.tasks)


def functions(count: int, device: str) -> list[gt.FunctionTask]:
    space = gt.Space({"a": range(20), "b": range(20)})
    return [
        gt.FunctionTask(f"t{i}", space, lambda c, i=i: 1 + abs(c["a"] - i % 7) + c["b"], device=device)
        for i in range(count)
    ]


def record(count: int, path: Path) -> None:
    gt.tune(functions(count, "old"), path, 8 * count, strategy="replay-func", scheduler="round-robin")


def warm_start(count: int, path: Path, trials: int) -> None:
    gt.tune(functions(count, "new"), trials=trials, warm_start=[path])


def measured(job: Callable[..., None], *arguments: Any) -> tuple[float, float, float]:
    """Seconds of CPU time, and MiB at the start and at the peak."""
    logging.disable(logging.WARNING)
    warm = gt.FunctionTask("imports", gt.Space({"a": range(9)}), lambda config: 1)
    gt.tune(warm, trials=8)
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    job(*arguments)
    return time.process_time() - started, before / 1024, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool, tempfile.TemporaryDirectory() as folder:

        def show(label: str, *job: Any) -> None:
            seconds, before, peak = pool.submit(measured, *job).result()
            print(f"{label}: {seconds:.2f} s; {peak:.0f} MiB, of which {before:.0f} are the imports", flush=True)

        for count in (500, 5000):
            path = Path(folder, f"{count}.h5")
            pool.submit(record, count, path).result()
            show(f"a warm start of {count} tasks", warm_start, count, path, 0)
            show("the same, with a first trial for each", warm_start, count, path, count)
        show("500 convolutions, each searched as on a GPU", searched, 500, gt.Evolutionary)
        show("500 convolutions, each searched as offline", searched, 500, None)


if __name__ == "__main__":
    main()
