"""Trials a second from 1 to 8 devices. Compiling and measuring are STAND-INS that sleep; the rest is the real path."""

import time
from typing import Any
from unittest import mock

import gputune as gt
from gputune.backend.nvrtc import Binary
from gputune.core.target import TARGETS
from gputune.core.trial import Outcome
from gputune.runner.base import Origin
from gputune.runner.cuda import CudaRunner
from gputune.runner.jobs import Policy
from gputune.runner.pool import LocalPool, Slot

MEASURE_SECONDS, COMPILE_SECONDS, CORES = 0.25, 0.35, 16
TRIALS_FOR_EACH = 80


def sleeping_build(kernel: Any, target: Any) -> Binary:
    time.sleep(COMPILE_SECONDS)
    return Binary(b"", {})


def sleeping_measure(tunable: Any, candidates: Any, policy: Any, samples: int, best: Any) -> list[Outcome]:
    time.sleep(MEASURE_SECONDS)
    return [Outcome(tunable.estimate(one.config), kernel=one.kernel) for one in candidates]


def started_pool(size: int) -> LocalPool:
    pool = LocalPool([Slot(str(index)) for index in range(size)])
    for future in [pool.submit(sleeping_build, None, None) for _ in range(2 * size)]:
        future.result()
    return pool


def trials_a_second(devices: int) -> float:
    """From the first trial's end to the last one's, so without starting up."""
    runner = CudaRunner(
        Origin("stand-in", "measured", TARGETS["v100"]), started_pool(CORES), started_pool(devices), Policy(10)
    )
    ends = []
    with (
        mock.patch("gputune.tuner.tune.start_runner", return_value=runner),
        mock.patch("gputune.runner.cuda.measure", sleeping_measure),
        mock.patch("gputune.backend.nvrtc.build", sleeping_build),
    ):
        tasks = gt.load_tasks("resnet18")[:6]
        gt.tune(
            tasks,
            trials=TRIALS_FOR_EACH * devices,
            callback=lambda event: event.kind == "trial" and ends.append(time.monotonic()),
        )
    return (len(ends) - 1) / (ends[-1] - ends[0])


if __name__ == "__main__":
    print(
        f"Stand-ins: a measurement sleeps {MEASURE_SECONDS} s, "
        f"and a compile {COMPILE_SECONDS} s on one of {CORES} workers."
    )
    print("| devices | trials a second | a device waits | scaling |\n| --- | --- | --- | --- |")
    rates = {}
    for count in (1, 2, 4, 8):
        rate = rates[count] = trials_a_second(count)
        print(
            f"| {count} | {rate:.1f} | {max(0, 1 - rate * MEASURE_SECONDS / count):.0%} | {rate / rates[1]:.1f}× |",
            flush=True,
        )
