"""CPU time that the search spends on each trial, as the history grows."""

import math
import statistics
import time
from typing import Any

import gputune as gt

WINDOW = 12  # rounds


class Timed(gt.Evolutionary):
    def __init__(self) -> None:
        super().__init__()
        self.costs: list[float] = []  # of a trial, in each round

    def ask(self, task: Any, count: int) -> Any:
        start = time.thread_time()
        batch = super().ask(task, count)
        self.costs.append((time.thread_time() - start) / count)
        return batch

    def at(self, trials: int) -> str:
        return f"{statistics.fmean(self.costs[: trials // 8][-WINDOW:]) * 1e3:.1f} ms a trial at {trials}"


def waves(config: dict[str, int]) -> float:
    return 20 + sum(math.sin(k * value + k) for k, value in enumerate(config.values(), 1))


def main() -> None:
    space, search = gt.Space({f"knob{index}": range(10) for index in range(12)}), Timed()
    gt.tune(gt.FunctionTask("waves", space, waves), trials=4000, strategy=search)
    print(f"10^12 configs: {search.at(400)}, {search.at(4000)}", flush=True)

    layers = [gt.Conv2d((1, c, size, size), (c, c, 3, 3), padding=1) for c, size in ((128, 28), (256, 14))]
    gt.tune(layers, trials=800, strategy=(search := Timed()), scheduler="round-robin", runner="offline")
    print(f"two convolutions that learn from each other and from the estimate: {search.at(800)} in all")


if __name__ == "__main__":
    main()
