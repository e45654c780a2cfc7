"""All the tables as one run of 300 trials, with counts 1, 2, 4 ... rotated: the excess over the best total latency."""

import argparse
import itertools
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gputune as gt
from benchmarks.search.tables import load_tables


def excess(folder: Path, scheduler: str, seed: int) -> float:
    tables = load_tables(folder)
    counts = [2 ** ((index + seed) % len(tables)) for index in range(len(tables))]
    result = gt.tune(
        [table.task(count) for table, count in zip(tables, counts, strict=True)],
        trials=300,
        seed=seed,
        scheduler=scheduler,
    )
    assert result.total_seconds is not None and not result.left_out
    return result.total_seconds / sum(table.best * count for table, count in zip(tables, counts, strict=True)) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, metavar="TABLES_DIR")
    parser.add_argument("--seeds", type=int, default=18)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    means, seeds = {}, range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    with ProcessPoolExecutor() as pool:
        for scheduler in ("gradient", "round-robin"):
            runs = list(pool.map(excess, itertools.repeat(arguments.tables), itertools.repeat(scheduler), seeds))
            means[scheduler] = statistics.fmean(runs)
            print(f"{scheduler}: {means[scheduler]:.1%} ± {statistics.stdev(runs) / len(runs) ** 0.5:.1%}")
    print(f"ratio: {means['gradient'] / means['round-robin']:.2f}")


if __name__ == "__main__":
    main()
