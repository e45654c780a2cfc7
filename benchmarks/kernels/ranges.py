"""A kernel for a range of sizes, against one that is tuned for just one size: by estimates, or on a GPU."""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import numpy as np

import gputune as gt
from gputune.core.target import TARGETS
from gputune.runner.choose import start_runner
from gputune.runner.jobs import Candidate, measure
from gputune.runner.options import RunnerOptions
from gputune.templates.built_in import BuiltInKernel

WEIGHTS = ((3072, 768), (768, 3072))


def dense(rows: int, weight: tuple[int, int]) -> gt.Dense:
    return gt.Dense((rows, weight[1]), weight, "float16", bias=True)


def estimated(weight: tuple[int, int]) -> list[float]:
    """At five sizes of each piece."""
    ratios = []
    for piece in dense(gt.Range(1, 512), weight).pieces():
        ranged, rows = BuiltInKernel(piece, TARGETS["v100"]), piece.ranges["rows"]
        winner = min(ranged.space().configs(), key=ranged.estimate)
        for size in np.unique(np.linspace(rows.low, rows.high, 5).astype(int)).tolist():
            fixed = BuiltInKernel(dense(size, weight), TARGETS["v100"])
            ratios.append(min(map(fixed.estimate, fixed.space().configs())) / fixed.estimate(winner))
    return ratios


def measured(weight: tuple[int, int], seconds: float) -> list[float]:
    """Side by side, at sizes that neither end nor halve a piece."""
    sizes, ratios = (3, 23, 75, 150, 300, 470), []
    with tempfile.TemporaryDirectory() as folder:
        records = Path(folder, "records.h5")
        layers = [dense(rows, weight) for rows in (gt.Range(1, 512), *sizes)]
        gt.tune(layers, records, runner="cuda", time_limit=seconds, scheduler="round-robin")
        ranged = gt.load(records, "offline")._loader.catalog
    runner = start_runner(RunnerOptions("cuda"))
    try:
        for layer in layers[1:]:
            piece = next(piece for piece in layers[0].pieces() if piece.serves(layer))
            fixed, candidates = BuiltInKernel(layer, runner.target), []
            for operator in (fixed, BuiltInKernel(piece, runner.target)):
                built = runner.start_build(operator, ranged.find(operator).config)()
                candidates.append(
                    Candidate(built.config, built.kernel.at(layer.free_sizes(), layer.shapes), built.binary)
                )
            own, shared = runner.devices.submit(measure, fixed, candidates, runner.policy, 21, None).result()
            ratios.append(own.seconds / shared.seconds)
    finally:
        runner.close()
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, help="of tuning on a GPU, for each of the two weights")
    seconds = parser.parse_args().seconds
    logging.disable(logging.WARNING)
    ratios = [ratio for weight in WEIGHTS for ratio in (measured(weight, seconds) if seconds else estimated(weight))]
    summary = {"mean": np.mean(ratios), "worst": min(ratios), "share_at_0.9": np.mean(np.array(ratios) >= 0.9)}
    print(json.dumps({"evidence": "measured" if seconds else "estimated", "sizes": len(ratios), **summary}))


if __name__ == "__main__":
    main()
