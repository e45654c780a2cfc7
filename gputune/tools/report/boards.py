"""Joins the histories of the boards of one GPU model, or of a function's hosts, whose speeds differ a little."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from gputune.tools.report.gate import HOLDS, Verdict, Watch
from gputune.tools.report.history import EVERY_BOARD, History, Reading, by_run

BOARD_SCATTER = 0.02  # between healthy boards, at the least
MOST_BOARD_EFFECT = 0.08  # what all layers share beyond this is no longer put down to the board
FEWEST_LAYERS = 8  # that tell a board's speed from a change in one of them
OWN_SHARE = 1 / 3  # of a slowdown, which a board that ran before it began has to show against itself
OWN_RUNS = 4


def join(found: Iterable[History]) -> dict[History, dict[str, History]]:
    """A history for each layer and network that ran on several boards, with theirs by GPU.

    A run counts with its slowest board, as a healthy one must not hide another.
    """
    groups: dict[Hashable, dict[str, History]] = defaultdict(dict)
    for history in found:
        if history.readings and history.place.gpu:
            groups[history.subject, history.network, history.place[:-1]][history.place.gpu] = history
    joined = {}
    for boards in (boards for boards in groups.values() if len(boards) > 1):
        runs = by_run((reading, 0) for history in boards.values() for reading in history.readings)
        readings = [max((reading for reading, _ in run), key=lambda reading: reading.seconds) for run in runs]
        last = boards[readings[-1].gpu]
        joined[replace(last, place=last.place._replace(gpu=EVERY_BOARD), host="", readings=readings)] = boards
    return joined


def from_another_board(reading: Reading, boards: int = 1) -> Reading:
    """With the doubt that comes of the unknown speeds of so many boards."""
    if reading.error is None:
        return reading
    return reading._replace(error=math.sqrt(reading.error**2 + boards * BOARD_SCATTER**2))


def level_out(joined: Sequence[History]) -> None:
    """Takes from the layers' readings what a run's layers have in common. Networks keep it, and answer for it."""
    moves: dict[Hashable, list[float]] = defaultdict(list)
    for layer in (history for history in joined if not history.network):
        earlier: dict[Hashable, tuple[float, int]] = {}  # a new winner or driver says nothing of the board
        for reading in layer.readings:
            total, count = earlier.get((reading.config, reading.setup), (0, 0))
            earlier[reading.config, reading.setup] = total + reading.value, count + 1
            if count:
                moves[layer.place, reading.run].append(reading.value - total / count)
    effects = {
        run: max(-MOST_BOARD_EFFECT, min(statistics.median(found), MOST_BOARD_EFFECT))
        for run, found in moves.items()
        if len(found) >= FEWEST_LAYERS
    }
    for history in joined:
        history.readings = [
            from_another_board(reading)
            if history.network or (effect := effects.get((history.place, reading.run))) is None
            else reading._replace(seconds=reading.seconds / math.exp(effect))
            for reading in history.readings
        ]


def beyond_boards(watch: Watch, board: History) -> Verdict | None:
    """The verdict of a joined history's watch, with no change where the boards' own speeds explain it."""
    verdict = watch.verdict
    if not verdict or verdict.since is None or not watch.departure:
        return verdict
    change = math.log(verdict.after / verdict.before)
    counts = [len({reading.gpu for reading in level.readings}) for level in (watch.baseline, watch.departure)]
    runs = {reading.run for reading in watch.departure.readings}
    before = [each.value for each in board.readings if each.time < verdict.since and each.run not in runs][-OWN_RUNS:]
    after = [each.value for each in board.readings if each.run in runs]
    is_small = abs(change) < HOLDS * BOARD_SCATTER * math.sqrt(sum(1 / count for count in counts))
    is_its_way = before and after and (statistics.fmean(after) - statistics.fmean(before)) / change < OWN_SHARE
    return verdict._replace(since=None) if is_small or is_its_way else verdict
