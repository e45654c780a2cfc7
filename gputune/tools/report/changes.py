"""What got faster or slower, against its own history or another file; and accepting it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gputune.core.errors import InputError
from gputune.core.files import PathLike
from gputune.core.trial import MEASURED, Outcome
from gputune.store.file import read_records
from gputune.store.log import RunLog
from gputune.store.record import ACCEPT, BLOCKED, RETIME, TRIAL
from gputune.store.series import Series
from gputune.store.table import Table
from gputune.tools.report.gate import FLOOR
from gputune.tools.report.history import (
    COMPARABLE,
    EVERY_BOARD,
    OUTAGE,
    History,
    Outage,
    by_layer,
    describe_place,
    histories,
    outages,
)
from gputune.tools.report.verdicts import against, standing

Layers = Sequence[Sequence[Series]]

TASK = ("workload", "target")  # the same, whether it is measured or estimated


@dataclass(frozen=True)
class Change:
    name: str
    device: str
    evidence: str
    before: float
    after: float | None  # None if no config works any more
    noise: float  # as a share of `before`
    kind: str  # "layer" or "network"
    host: str
    gpu: str
    since: float | None  # when it left the noise, if it has
    history: History | Outage = field(repr=False)

    @property
    def share(self) -> float:
        """Positive where it got slower."""
        return math.inf if self.after is None else self.after / self.before - 1

    @property
    def place(self) -> str:
        return describe_place(self.device, self.host, self.gpu)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "history"}


class Unjudged(NamedTuple):
    name: str
    device: str
    reason: str


class Comparison(NamedTuple):
    changes: list[Change]  # for each layer and network that has something to be compared with, on each GPU
    unjudged: list[Unjudged]
    histories: list[History]


def compare(table: Table, older: Table | None = None) -> Comparison:
    layers = by_layer(table)
    every = histories(layers)
    found = [history for history in every if len(history.layers) != 1]  # such a network is only its layer again
    broken = [outage for versions in layers for outage in outages(versions)]
    if older is None:
        verdicts = standing(found)
    else:
        earlier = by_layer(older)
        verdicts, broken = against(found, histories(earlier)), _outages_against(layers, broken, earlier)
    failing = {(outage.series.latest.workload, outage.series.latest.device, outage.host) for outage in broken}
    changes = [
        Change(
            *(history.name, history.place.device, history.place.evidence, *verdict[:3]),
            *("network" if history.network else "layer", history.host, history.place.gpu, verdict.since, history),
        )
        for history, verdict in verdicts.items()
        if verdict and (history.subject, history.place.device, history.host) not in failing
    ]
    working = [versions for versions in layers if all(outage.series is not versions[-1] for outage in broken)]
    unjudged = list(_unjudged(working, found, verdicts.keys(), older is not None))
    return Comparison(changes + list(map(_failure, broken)), unjudged, every)


def regressions(changes: Sequence[Change], percent: float) -> list[Change]:
    return [change for change in changes if change.since is not None and change.share * 100 > percent]


def accept(records: PathLike, names: Sequence[str], gpu: str | None) -> list[Change]:
    """Makes the present times the baseline of the named regressions, or of all. A network's layers go with it."""
    changes = regressions(compare(read_records(records)).changes, 0)
    slower = [change for change in changes if gpu is None or gpu in (change.gpu, change.host)]
    unknown = [f"of {name!r}" for name in names if not any(name in _names(change) for change in slower)]
    if unknown or (gpu is not None and not slower):
        asked = " ".join(unknown[:1] + [f"on {gpu!r}"] * (gpu is not None))
        listed = "; ".join(sorted({f"{change.name} on {change.place}" for change in changes})) or "nothing"
        raise InputError(f"there is no regression {asked}. Slower now: {listed}")
    chosen = [change for change in slower if not names or set(names) & set(_names(change))]
    run_log = RunLog(records)
    for subject in (change.history for change in chosen):
        if isinstance(subject, Outage):
            marks = [(subject.series, subject.host, "", f"{subject.run} {OUTAGE}")]
        else:
            marks = [
                (each.series, each.host, each.place.gpu, f"{each.readings[-1].run} {each.network}".strip())
                for each in (subject, *subject.layers)
            ]
            if gpu is None:
                marks += [(series, "", EVERY_BOARD, message) for series, host, _, message in marks if host]
        for series, host, uuid, message in marks:
            base = replace(series.latest, networks="{}")
            run_log.add(base, ACCEPT, None, Outcome(message=message, gpu=(host, uuid, "")))
    run_log.close()
    return chosen


def _names(change: Change) -> list[str]:
    """A network also goes by its source alone, without the options."""
    if change.kind == "layer":
        return change.history.series.layers
    return [change.name, re.sub(r"( \S+=\S+)+$", "", change.name)]


def _unjudged(layers: Layers, found: Sequence[History], judged: Set[History], by_file: bool) -> Iterator[Unjudged]:
    """The tasks whose latest run was not compared with anything."""
    own: dict[tuple[str, ...], list[History]] = defaultdict(list)
    for history in (history for history in found if not history.network):
        own[history.series.key].append(history)
    newest = {last.values(TASK): last.latest for *_, last in sorted(layers, key=lambda each: each[-1].rows[-1])}
    for *_, last in layers:
        table, is_measured = last.table, last.latest.evidence == MEASURED
        attempts = last.rows[table.equals("kind", TRIAL, RETIME, BLOCKED, rows=last.rows)]
        latest = own[last.key]
        if is_measured and last.winner and not by_file:  # an estimate does not age
            run = table.text("run", attempts[-1])
            latest = [each for each in latest if each.readings[-1].run == run and each.readings[-1].error is not None]
        if not last.winner:
            reason = "no config works"
        elif is_measured and newest[last.values(TASK)].evidence != MEASURED:
            reason = "its latest run had no GPU, and only estimated its time"
        elif not latest:
            reason = "its latest run did not time its winner again"
        elif judged.isdisjoint(latest):
            reason = "it has no earlier time to be compared with"
        else:
            continue
        yield Unjudged(last.name, last.latest.device, reason)


def _outages_against(layers: Layers, broken: Sequence[Outage], earlier: Layers) -> list[Outage]:
    """Of the layers that work in the older file: those in `broken`, and those that have never worked in this one."""
    winners = {last.values(COMPARABLE): last.winner for *_, last in earlier if last.winner}
    never = [
        Outage(last, last.latest.host, 0, last.latest.time, last.latest.run)
        for *_, last in layers
        if not last.winner and all(outage.series is not last for outage in broken)
    ]
    return [
        outage._replace(before=winner.seconds)
        for outage in (*broken, *never)
        if (winner := winners.get(outage.series.values(COMPARABLE)))
    ]


def _failure(outage: Outage) -> Change:
    series, host, before, since, _ = outage
    device, evidence = series.latest.device, series.latest.evidence
    return Change(series.name, device, evidence, before, None, FLOOR, "layer", host, "", since, outage)
