"""Takes the histories through the gate: each board against its own past, and against its model's other boards."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gputune.tools.report import boards
from gputune.tools.report.gate import Verdict, Watch, judge
from gputune.tools.report.history import EVERY_BOARD, Acceptance, History, Reading, by_run

# The chance, in each run and on each device model, that noise alone starts an alarm.
LAYER_FALSE_ALARMS = 0.012
NETWORK_FALSE_ALARMS = 0.003
LUCK = 3  # how much further than a median the luckiest of many trials may stray


class Step(NamedTuple):
    history: History
    reading: Reading
    own: Verdict | None  # against its board's past; it stands until that board runs again
    shared: Verdict | None  # against all the boards'; it stands until any of them does


def replay(found: Sequence[History]) -> Iterator[Step]:
    """Each reading, as it was judged after its run."""
    joined = boards.join(found)
    boards.level_out(list(joined))
    shared: dict[tuple[History, str], Verdict | None] = {}
    waiting: dict[History, set[str]] = {}  # the boards that have not run since an acceptance for them all
    for history, reading, watch in _watch(list(joined)):
        board = joined[history][reading.gpu]
        shared[board, reading.run] = verdict = boards.beyond_boards(watch, board)
        if (EVERY_BOARD, reading.run, history.network) in history.acceptances:
            waiting[history] = set(joined[history])
        for gpu in [gpu for gpu in waiting.get(history, ()) if _ran(joined[history][gpu], reading.run)]:
            waiting[history].remove(gpu)
            if verdict and not _slowdown(watch.verdict):
                each = joined[history][gpu]
                each.acceptances = {*each.acceptances, Acceptance(gpu, reading.run, history.network)}
    for history, reading, watch in _watch(found):
        yield Step(history, reading, watch.verdict, shared.get((history, reading.run)))


def standing(found: Sequence[History]) -> dict[History, Verdict | None]:
    """The verdict on each history that could be judged; None where it has just been accepted."""
    last = {step.history: step for step in replay(found)}
    latest = {own[joined.readings[-1].gpu] for joined, own in boards.join(found).items()}
    verdicts: dict[History, Verdict | None] = {}
    for history, (_, reading, own, shared) in last.items():
        if history.is_accepted(reading):
            verdicts[history] = None
        elif shared and history in latest and (own is None or _slowdown(shared) > _slowdown(own)):
            verdicts[history] = shared
        elif own:
            verdicts[history] = own
    return verdicts


def against(found: Sequence[History], older: Sequence[History]) -> dict[History, Verdict | None]:
    """The latest readings, as if they followed the older file's: those of the same GPU, or else the last one's."""
    earlier = {history: watch for history, _, watch in _watch(older)}
    known: dict[tuple[Any, ...], History] = {}
    for history in sorted(earlier, key=lambda each: each.readings[-1].time):
        known[history.subject, *history.place] = known[history.subject, *history.place[:-1]] = history
    watches, latest = {}, {}
    for history in found:
        old = known.get((history.subject, *history.place)) or known.get((history.subject, *history.place[:-1]))
        if old and history.readings:
            watches[history] = copy.deepcopy(earlier[old])
            watches[history].accept(afresh=False)
            reading = history.readings[-1]
            if reading.error and old.readings[-1].error is None:
                reading = reading._replace(error=LUCK * reading.error)
            latest[history] = reading if old.place == history.place else boards.from_another_board(reading, 2)
    for group, false_alarms in _groups(watches):
        judge([watches[history] for history in group], dict(enumerate(latest[each] for each in group)), false_alarms)
    return {history: watch.verdict for history, watch in watches.items()}


def _ran(history: History, run: str) -> bool:
    return any(reading.run == run for reading in history.readings)


def _slowdown(verdict: Verdict | None) -> float:
    return max(0, verdict.after / verdict.before - 1) if verdict and verdict.since is not None else 0


def _groups(found: Iterable[History]) -> Iterable[tuple[list[History], float]]:
    """Those that share their scatter, and their share of the false alarms."""
    groups: dict[tuple[Any, ...], list[History]] = defaultdict(list)
    sizes: dict[tuple[Any, ...], int] = defaultdict(int)
    for history in found:
        groups[bool(history.network), *history.place].append(history)
        sizes[bool(history.network), *history.place[:-1]] += 1
    for key, group in groups.items():
        yield group, (NETWORK_FALSE_ALARMS if key[0] else LAYER_FALSE_ALARMS) * len(group) / sizes[key[:-1]]


def _watch(found: Sequence[History]) -> Iterator[tuple[History, Reading, Watch]]:
    """Each reading, with its history's watch just after it has been judged."""
    for group, false_alarms in _groups(found):
        watches = [Watch() for _ in group]
        for night in by_run((reading, index) for index, each in enumerate(group) for reading in each.readings):
            judge(watches, {index: reading for reading, index in night}, false_alarms)
            for reading, index in night:
                if group[index].is_accepted(reading):
                    watches[index].accept()
                yield group[index], reading, watches[index]
