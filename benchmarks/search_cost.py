"""CPU time that the search spends on each trial, as the history grows."""

import math
import time
from typing import Any

import gputune as gt
from gputune.target import TARGETS
from gputune.templates.operators import Operator

WINDOW = 96  # the last trials of each run


def cost(task: gt.FunctionTask, trials: int) -> dict[int, float]:
    stamps = {}

    def note(event: Any) -> None:
        stamps[event.trials] = time.process_time()

    gt.tune(task, trials=trials, callback=note)
    return {n: (stamps[n] - stamps[n - WINDOW]) / WINDOW for n in (400, 4000) if n in stamps}


def main() -> None:
    space = gt.Space({f"knob{index}": range(10) for index in range(12)})
    huge = gt.FunctionTask(
        "10^12 configs", space, lambda c: 20 + sum(math.sin(k * v + k) for k, v in enumerate(c.values(), 1))
    )
    conv, v100 = Operator(gt.Conv2d((1, 256, 14, 14), (256, 256, 3, 3), padding=1)), TARGETS["v100"]
    kernel = gt.FunctionTask("a convolution's space", conv.space(v100), lambda c: conv.estimate(c, v100))
    for task, trials in ((huge, 4000), (kernel, 400)):
        print(
            f"{task.name}:",
            ", ".join(f"{seconds * 1e3:.1f} ms a trial at {n}" for n, seconds in cost(task, trials).items()),
        )


if __name__ == "__main__":
    main()
