"""The analytic model against real timings that it was not fitted to."""

import argparse
import csv
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import gputune as gt
from benchmarks.search.tables import Table, load_tables
from gputune.core.analytic import Work, estimate, register_cap
from gputune.core.target import MIB, TARGETS
from gputune.search.protocol import hashable
from gputune.templates.built_in import BuiltInKernel
from gputune.tuner.corrections import Factors, Timed

GPUS = {
    "RTX2080Ti": replace(TARGETS["t4"], sms=68, clock_hz=1.545e9, bandwidth=616e9, l2_bytes=11 * MIB // 2),
    "RTX3090": replace(TARGETS["l4"], sms=82, clock_hz=1.695e9, bandwidth=936e9, l2_bytes=6 * MIB, blocks_per_sm=16),
}
SIZE, TILE_K = 4096, 32


def clblast_work(config: dict[str, Any]) -> Work:
    """CLBlast's GEMM: MDIMC × NDIMC threads on an MWG × NWG tile, each with a contiguous patch, and no prefetch."""
    threads = config["MDIMC"] * config["NDIMC"]
    instructions, passes, shared_bytes, sums, operands = 4.0, 0.0, 0, 1, 0  # the first two for each k
    for side, cached, warp_lanes in (("M", config["SA"], config["MDIMC"]), ("N", config["SB"], 32 // config["MDIMC"])):
        tile, width = config[f"{side}WG"], min(4, config[f"VW{side}"])
        own = tile // config[f"{side}DIMC"]
        sums, operands = sums * own, operands + own
        # An access takes a pass for each 128 bytes that the warp's lanes span, and for each two floats of its width.
        passes += own / width * max(1, width / 2, warp_lanes * own * 4 / 128)
        instructions += own / width * (1 if cached else 2)
        if cached:
            loaders = config["MDIMA" if side == "M" else "NDIMB"]
            copies = tile / threads / width
            instructions += 4 * copies
            passes += 2 * copies * max(width, 32 / loaders * tile * 4 / 128)
            shared_bytes += TILE_K * tile * 4
    wanted, tiles = sums + 2 * operands + 20, SIZE // TILE_K
    staged = config["SA"] or config["SB"]
    return Work(
        blocks=SIZE**2 // (config["MWG"] * config["NWG"]),
        threads=threads,
        registers=min(wanted, register_cap(threads)),
        spill_bytes=max(0, wanted - register_cap(threads)) * 8 * TILE_K,
        shared_bytes=shared_bytes,
        memory_bytes=4 * SIZE**2 * (2 + SIZE / config["NWG"] / 4),
        cache_bytes=4 * SIZE * (config["MWG"] + config["NWG"]),
        fmas=sums * SIZE,
        instructions=instructions * SIZE,
        load_store_cycles=passes * SIZE,
        # An operand that is not staged is waited for in every unrolled pair of k.
        trips=tiles if config["SA"] and config["SB"] else SIZE / 2,
        barriers=2 * tiles if staged else 0,
    )


def judge_ranking(folder: Path) -> None:
    for table in (table for table in load_tables(folder) if table.name.startswith("gemm_")):
        target = GPUS[table.name.removeprefix("gemm_")]
        pairs = sorted(
            ((estimate(clblast_work(c), target), table.time_of(c)) for c in table.configs), key=lambda pair: pair[0]
        )
        estimates, times = zip(*pairs, strict=True)
        print(
            f"{table.name}: Spearman {spearmanr(estimates, times).statistic:.2f}, "
            f"best of the top 8 {table.best / min(times[:8]):.2f} of the optimum, "
            f"median estimate / measured {statistics.median(a / b for a, b in zip(estimates, times, strict=True)):.2f}"
        )
        judge_corrections(table, [Timed(c, estimate(clblast_work(c), target), table.time_of(c)) for c in table.configs])


def judge_corrections(table: Table, every: list[Timed], seeds: int = 5) -> None:
    """Factors from the trials of a default search, judged on the configs that it did not try."""
    scores: dict[str, list[tuple[float, float]]] = {"as it is": [], "corrected": []}
    for seed in range(seeds):
        tried: set[Any] = set()
        task = gt.FunctionTask("gemm", table.space, lambda c, to=tried: to.add(hashable(c)) or table.time_of(c))
        gt.tune(task, seed=seed)
        rest = [one for one in every if hashable(one.config) not in tried]
        times = np.array([one.measured for one in rest])
        for found, layers in zip(
            scores.values(), ([], [[o for o in every if hashable(o.config) in tried]]), strict=True
        ):
            correct = Factors(layers).correct
            estimates = [correct(one.config, one.estimated) for one in rest]
            top = times[np.argsort(estimates, kind="stable")[:8]]
            found.append((spearmanr(estimates, times).statistic, np.mean(times.min() / top)))
    for name, found in scores.items():
        print(
            "  on untried configs, {}: Spearman {:.2f}, mean speed of the top 8 {:.2f}".format(name, *np.mean(found, 0))
        )


def deepbench_workload(row: dict[str, str]) -> Any:
    n = {key: int(value) for key, value in row.items() if value.isdecimal()}
    if "m" in n:
        return gt.Dense((n["n"], n["k"]), (n["m"], n["k"]), row["dtype"])
    settings = ((n["stride_h"], n["stride_w"]), (n["pad_h"], n["pad_w"]))
    if row["dtype"] == "float16":
        return gt.Conv2d(
            (n["n"], n["h"], n["w"], n["c"]),
            (n["r"], n["s"], n["c"], n["k"]),
            *settings,
            layout="NHWC",
            dtype="float16",
        )
    return gt.Conv2d((n["n"], n["c"], n["h"], n["w"]), (n["k"], n["c"], n["r"], n["s"]), *settings)


def judge_scale(folder: Path) -> None:
    """Different kernels on each side, so this says whether the scale is sane, and nothing about speed-ups."""
    v100 = TARGETS["v100"]
    for path in sorted(folder.glob("deepbench_*.csv")):
        rows = list(csv.DictReader(path.read_text().splitlines()))
        for dtype in sorted({row["dtype"] for row in rows}):
            ratios, below = [], 0
            for row in (row for row in rows if row["dtype"] == dtype):
                operator = BuiltInKernel(deepbench_workload(row), v100)
                best = min(operator.estimate(config) for config in operator.space().configs() or ())
                ratios.append(best / (float(row["time_ms"]) / 1e3))
                below += best < operator.roofline()
            low, median, high = statistics.quantiles(ratios, n=4)
            print(
                f"{path.stem} {dtype}: estimate / published time {median:.2f} (quartiles {low:.2f} to {high:.2f}) "
                f"over {len(ratios)} rows; {below} below the roofline"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, metavar="TABLES_DIR")
    parser.add_argument("deepbench", type=Path, nargs="?", metavar="DEEPBENCH_DIR")
    arguments = parser.parse_args()
    judge_ranking(arguments.tables)
    if arguments.deepbench:
        judge_scale(arguments.deepbench)
