"""The regression gate on simulated nights: its false alarms, and how soon it catches a slowdown."""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from itertools import groupby
from unittest.mock import patch

import numpy as np

import gputune as gt
from gputune.runner.timing import RETIME_SAMPLES
from gputune.store.record import RETIME, Record, to_json
from gputune.store.table import Table
from gputune.tools.report.gate import Verdict
from gputune.tools.report.history import History, by_layer, histories
from gputune.tools.report.verdicts import replay

LAYERS = 50
GATE = 1.05
SAMPLE_NOISE, OUTLIERS, SCATTER = 0.04, 0.02, 0.03
BOARD_SPREAD = 0.03  # a board's speed lies within this of its model's
TRIALS = 128  # of a function, before its first night here

Nights = Callable[[np.random.Generator, np.ndarray], Table]  # takes each layer's slowdown on each night


def noise(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.normal(1, SAMPLE_NOISE, shape) * np.where(rng.random(shape) < OUTLIERS, rng.uniform(1.5, 5, shape), 1)


def layer_nights(rng: np.random.Generator, slowdowns: np.ndarray, boards: int | None = 1) -> Table:
    """Each night lands on one of the `boards` by chance, or with None on a new one. Times span a factor of 30."""
    nights, layers = slowdowns.shape
    board = np.arange(nights) if boards is None else rng.integers(boards, size=nights)
    speeds = rng.uniform(1 - BOARD_SPREAD, 1 + BOARD_SPREAD, board.max() + 1)[board, None]
    times = 1e-5 * 30 ** rng.random(layers) * rng.normal(1, SCATTER, slowdowns.shape) * slowdowns * speeds
    samples = times[..., None] * noise(rng, nights, layers, RETIME_SAMPLES)
    low, median, high = np.percentile(samples, (25, 50, 75), axis=-1)
    return Table.of(
        [
            Record(
                *(to_json({"op": "function", "name": str(layer)}), "gpu", "measured"),
                **{"kind": RETIME, "config": "{}", "layers": f'["{layer}"]', "gpu_uuid": f"GPU-{board[night]}"},
                **{"seconds": median[night, layer], "spread": high[night, layer] - low[night, layer]},
                samples=RETIME_SAMPLES,
                run=str(night),
                time=86400.0 * night + layer,
            )
            for night, layer in np.ndindex(nights, layers)
        ]
    )


class MemoryFile:
    """Stands for a record file, as thousands of runs would spend their time writing one."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.table = Table.of([])

    def open(self) -> Table:
        self.table.absorb(Table.of(self.records))
        self.records.clear()
        return self.table

    def append(self, records: list[Record]) -> None:
        self.records += records

    def publish(self) -> None:
        pass


def function_nights(rng: np.random.Generator, slowdowns: np.ndarray, trials: int, hosts: bool = False) -> Table:
    """Real runs of one function under default settings, which spends its trials on the first night."""
    file, space = MemoryFile(), gt.Space({"a": range(TRIALS)})
    for night, slowdown in enumerate(slowdowns[:, 0]):
        speed = slowdown * rng.normal(1, SCATTER) * (1 + hosts * rng.uniform(-BOARD_SPREAD, BOARD_SPREAD))
        task = gt.FunctionTask("f", space, lambda c, speed=speed: speed * (1 + c["a"] / TRIALS) * noise(rng, 1).item())
        with (
            patch("gputune.store.log.RecordFile", lambda _: file),
            patch("socket.gethostname", lambda name=f"host{night * hosts}": name),
        ):
            gt.tune(task, "memory.h5", trials, seed=int(rng.integers(2**31)), strategy="replay-func")
    return file.open()


def failing(table: Table) -> np.ndarray:
    """Whether the gate fails on each night."""

    def is_slower(verdict: Verdict | None) -> bool:
        return verdict is not None and verdict.since is not None and verdict.after > GATE * verdict.before

    found = [history for history in histories(by_layer(table)) if len(history.layers) != 1]
    slower: set[History] = set()
    fails, steps = [], sorted(replay(found), key=lambda step: step.reading.time)
    for night in (list(run) for _, run in groupby(steps, lambda step: step.reading.run)):
        slower -= {step.history for step in night}
        slower |= {step.history for step in night if is_slower(step.own)}
        fails.append(bool(slower) or any(is_slower(step.shared) for step in night))
    return np.array(fails)


OF_LAYERS = (("one layer", 1, 1.2), ("the network", LAYERS, 1.1))
OF_A_FUNCTION = (("the function", 1, 1.2), ("the function", 1, 1.5))
CASES: dict[str, tuple[Nights, int, tuple[tuple[str, int, float], ...]]] = {
    "one-board": (layer_nights, LAYERS, OF_LAYERS),
    "8-boards": (partial(layer_nights, boards=8), LAYERS, OF_LAYERS),
    "new-boards": (partial(layer_nights, boards=None), LAYERS, OF_LAYERS),
    "function": (partial(function_nights, trials=TRIALS), 1, OF_A_FUNCTION),
    "function-4-trials": (partial(function_nights, trials=4), 1, OF_A_FUNCTION),
    "function-new-hosts": (partial(function_nights, trials=TRIALS, hosts=True), 1, OF_A_FUNCTION),
}


def measure(case: str, arguments: argparse.Namespace) -> None:
    (nights, width, slowed), rng = CASES[case], np.random.default_rng(0)

    def after(slowdowns: list[float], layers: int) -> np.ndarray:
        factors = np.ones((arguments.quiet + len(slowdowns), width))
        factors[arguments.quiet :, :layers] = np.reshape(slowdowns, (-1, 1))
        return np.array([failing(nights(rng, factors))[arguments.quiet :] for _ in range(arguments.slowdowns)])

    alarms = np.array([failing(nights(rng, np.ones((200, width)))).mean() for _ in range(arguments.histories)])
    print(f"{case}\n  false alarms: {alarms.mean():.1%} of the nights, and {alarms.max():.1%} in the worst history")
    for subject, layers, slowdown in slowed:
        shares = after([slowdown] * 5, layers).mean(0)
        print(f"  {subject} {slowdown - 1:.0%} slower fails on nights 1 to 5:", *(f"{x:.1%}" for x in shares))
    for subject, layers in dict.fromkeys(each[:2] for each in slowed):
        fails = after([1.02**night for night in range(1, 11)], layers)
        print(
            f"  {subject} 2% slower each night: {fails.any(axis=1).mean():.1%} caught within 10 nights, "
            f"typically on night {np.median(fails[fails.any(axis=1)].argmax(axis=1)) + 1:g}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated (default: all)")
    parser.add_argument("--histories", type=int, default=20, help="of 200 quiet nights")
    parser.add_argument("--slowdowns", type=int, default=200, help="of each kind")
    parser.add_argument("--quiet", type=int, default=20, help="nights before a slowdown")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for case in arguments.case or CASES:
        measure(case, arguments)


if __name__ == "__main__":
    main()
