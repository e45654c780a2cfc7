"""estimates.py RECORDS: sets the analytic model's estimates against the times that were measured, as Markdown.

Each layer is corrected by factors that were fitted to the other layers alone.
"""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from scipy.stats import spearmanr

from gputune.store.file import read_records
from gputune.store.series import all_series
from gputune.tuner.corrections import Factors, Timed, timed_layers

HEAD = ("operator", "type", "variant", "trials", "measured / estimated", "Spearman", "corrected")
HEAD += ("speed of the first choice", "corrected")
FEWEST = 4  # trials of a layer that make a ranking


def corrected(layers: Sequence[list[Timed]]) -> list[list[Timed]]:
    fitted = (Factors([other for other in layers if other is not layer]) for layer in layers)
    return [
        [trial._replace(estimated=factors.correct(trial.config, trial.estimated)) for trial in layer]
        for layer, factors in zip(layers, fitted, strict=True)
    ]


def scores(layers: Sequence[list[Timed]]) -> tuple[str, str]:
    """Means over the layers: the rank correlation, and the best time over that of the config with the best estimate."""
    ranked = [list(zip(*layer, strict=True))[1:] for layer in layers if len(layer) >= FEWEST]
    if not (ranked := [columns for columns in ranked if all(len(set(column)) > 1 for column in columns)]):
        return "-", "-"
    correlation = statistics.mean(spearmanr(*columns).statistic for columns in ranked)
    speed = statistics.mean(min(times) / times[estimates.index(min(estimates))] for estimates, times in ranked)
    return f"{correlation:.2f}", f"{speed:.2f}"


def rows(records: Path) -> list[tuple[str, ...]]:
    """For the GPU that was used last."""
    series, found = all_series(read_records(records)), []
    for kind, layers in sorted(timed_layers(series, series[-1].latest.target).items()):
        both = (layers, corrected(layers))
        variants = sorted({trial.config["variant"] for layer in layers for trial in layer})
        for name in ["all"] * (len(variants) > 1) + variants:
            plain, mended = (
                [[t for t in one if name in ("all", t.config["variant"])] for one in each] for each in both
            )
            ratios = [trial.measured / trial.estimated for layer in plain for trial in layer]
            paired = (score for pair in zip(scores(plain), scores(mended), strict=True) for score in pair)
            found.append((*kind, name, str(len(ratios)), f"{statistics.median(ratios):.2f}", *paired))
    return found


def markdown(head: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *lines))


if __name__ == "__main__":
    print(markdown(HEAD, rows(Path(sys.argv[1]))))
