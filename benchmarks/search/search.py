"""The search on exhaustively measured spaces: the best time over the best time found, by trials."""

import argparse
import csv
import itertools
import math
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import gputune as gt
from benchmarks.search.tables import Table, load_tables

BUDGETS = (50, 100, 200)
COLD, WARM, MISLED = (
    "gputune",
    "gputune, warm-started from the paired GPU",
    "gputune, warm-started from a shuffled table",
)
PEERS = {"random": "random", "optuna_tpe": "Optuna TPE", "kt_adaptive_tabu_greywolf": "Kernel Tuner's best strategy"}


def curve(table: Table, seed: int, **options: Any) -> list[float]:
    times = []

    def note(event: Any) -> None:
        if event.kind == "trial":
            times.append(event.seconds or math.inf)

    gt.tune([table.task()], trials=BUDGETS[-1], seed=seed, callback=note, **options)
    return [table.best / seconds for seconds in itertools.accumulate(times, min)]


def one_seed(folder: Path, seed: int) -> dict[tuple[str, str], list[float]]:
    tables, curves = load_tables(folder), {}
    with tempfile.TemporaryDirectory() as scratch:
        for table in tables:
            curves[COLD, table.name] = curve(table, seed, records=Path(scratch, f"{table.name}.h5"))
        for table, other in itertools.permutations(tables, 2):
            if table.name.partition("_")[0] == other.name.partition("_")[0]:
                misleading = Path(scratch, f"{other.name} shuffled.h5")
                gt.tune([other.shuffled(seed).task()], misleading, BUDGETS[-1], seed, "replay-func")
                curves[WARM, table.name] = curve(table, seed, warm_start=[Path(scratch, f"{other.name}.h5")])
                curves[MISLED, table.name] = curve(table, seed, warm_start=[misleading])
    return curves


def peer_scores(folder: Path) -> dict[str, list[float]]:
    scores = defaultdict(list)
    if (folder / "peer_scores.csv").exists():
        for row in csv.DictReader((folder / "peer_scores.csv").read_text().splitlines()):
            scores[row["strategy"], int(row["trials"])].append(float(row["mean_fraction_of_optimum"]))
    return {
        label: [float(np.mean(scores[key, n])) for n in BUDGETS]
        for key, label in PEERS.items()
        if scores[key, BUDGETS[0]]
    }


def draw(path: Path, means: dict[str, Any], peers: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label, scores in means.items():
        axes.plot(range(1, len(scores) + 1), scores, label=label)
    for (label, scores), marker in zip(peers.items(), "x^o", strict=False):
        axes.plot(BUDGETS, scores, marker, color="dimgray", label=label)
    axes.set(xlabel="trials", ylabel="best time / best time found", ylim=(0.7, 1.005))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", fontsize=8)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, metavar="TABLES_DIR")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("search.png"))
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
        runs = list(pool.map(one_seed, itertools.repeat(arguments.tables), seeds))

    peers, means, at = peer_scores(arguments.tables), {}, [n - 1 for n in BUDGETS]
    print("| mean over the spaces | " + " | ".join(f"{n} trials" for n in BUDGETS) + " |\n| --- | --- | --- | --- |")
    for label, scores in peers.items():
        print(f"| {label} | " + " | ".join(f"{score:.3f}" for score in scores) + " |")
    for label in dict.fromkeys(label for label, _ in runs[0]):
        by_seed = np.array([[scores for key, scores in run.items() if key[0] == label] for run in runs]).mean(axis=1)
        means[label], errors = by_seed.mean(axis=0), by_seed.std(axis=0) / math.sqrt(max(1, len(runs) - 1))
        print(f"| {label} | " + " | ".join(f"{means[label][n]:.3f} ± {errors[n]:.3f}" for n in at) + " |")
    print()
    for key in runs[0]:
        print(f"{key[1]:18}", np.mean([run[key] for run in runs], axis=0)[at].round(3), key[0])
    draw(arguments.plot, means, peers)


if __name__ == "__main__":
    main()
