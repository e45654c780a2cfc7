"""Tuning spaces that were measured exhaustively: one .csv.gz each, with the knobs and `time_ms`."""

import csv
import gzip
import random
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import gputune as gt


@dataclass(frozen=True)
class Table:
    name: str  # KERNEL_GPU
    configs: list[dict[str, Any]]
    space: gt.Space
    seconds: dict[frozenset[Any], float | None]

    @property
    def best(self) -> float:
        return min(filter(None, self.seconds.values()))

    def time_of(self, config: dict[str, Any]) -> float | None:
        return self.seconds[frozenset(config.items())]

    def task(self, count: int = 1) -> gt.FunctionTask:
        """A look-up stands for a measurement."""

        def measure(config: dict[str, Any]) -> float:
            if (seconds := self.time_of(config)) is None:
                raise RuntimeError("it failed on the GPU")
            return seconds

        kernel, _, device = self.name.partition("_")
        return gt.FunctionTask(kernel, self.space, measure, count, device)

    def shuffled(self, seed: int) -> "Table":
        times = random.Random(seed).sample(list(self.seconds.values()), len(self.seconds))
        return replace(self, seconds=dict(zip(self.seconds, times, strict=True)))


@cache
def load_tables(folder: Path) -> list[Table]:
    tables = []
    for path in sorted(folder.glob("*.csv.gz")):
        with gzip.open(path, "rt") as file:
            rows = list(csv.DictReader(file))
        times = [float(text) / 1e3 if (text := row.pop("time_ms")) else None for row in rows]
        configs = [{knob: int(value) if value.isdecimal() else value for knob, value in row.items()} for row in rows]
        seconds = {frozenset(config.items()): time for config, time in zip(configs, times, strict=True)}
        tables.append(Table(path.name.removesuffix(".csv.gz"), configs, gt.Space.from_configs(configs), seconds))
    if not tables:
        raise SystemExit(f"{folder} holds no .csv.gz tables")
    return tables
