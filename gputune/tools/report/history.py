"""The records as histories: what each layer and each network took in each run, on each physical GPU."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gputune.core.trial import MEASURED
from gputune.runner.timing import RETIME_SAMPLES
from gputune.store.record import ACCEPT, DROP, RETIME, TRIAL
from gputune.store.series import Series, all_series
from gputune.store.table import Rows, Table

COMPARABLE = ("workload", "device", "evidence", "cache")  # a template may change from one run to the next
MEDIAN_ERROR = math.sqrt(math.pi / 2) / 1.349  # of one normal sample, over the interquartile range
SETUP = ("driver", "compiler", "template")
ENOUGH_FREEDOM = RETIME_SAMPLES - 1  # in an estimate of the samples' noise
DOUBT = 4  # an estimate with this many degrees of freedom is doubled
EVERY_BOARD = ""  # in a place or an acceptance, in place of a GPU
OUTAGE = "outage"  # in an acceptance, in place of a network
UNLABELLED = "all layers"  # the network of records that name none


class Reading(NamedTuple):
    time: float
    run: str
    seconds: float
    error: float | None  # the standard error, as a share; None where nothing is timed twice, as with estimates
    config: Hashable
    setup: tuple[Hashable, ...]  # in the order of SETUP
    gpu: str  # as in its Place

    @property
    def value(self) -> float:
        return math.log(max(self.seconds, 1e-15))


class Place(NamedTuple):
    device: str
    evidence: str
    cache: str
    gpu: str  # its UUID, or a function's host; empty where the times do not depend on one


class Acceptance(NamedTuple):
    gpu: str  # or a host, for an outage; or EVERY_BOARD
    run: str  # the last one that was seen; a box may have later ones that were yet to be merged
    network: str


@dataclass(eq=False)
class History:
    subject: Hashable  # a workload, or a network's workloads and counts
    name: str
    place: Place
    series: Series  # the latest; for a network, that of one layer
    host: str
    readings: list[Reading] = field(default_factory=list)
    acceptances: Set[Acceptance] = frozenset()  # all those of its layers
    network: str = ""  # its label's hash
    layers: list["History"] = field(default_factory=list)  # a network's

    def is_accepted(self, reading: Reading) -> bool:
        return (reading.gpu, reading.run, self.network) in self.acceptances


class Outage(NamedTuple):
    """A layer that had a time, and no longer works."""

    series: Series
    host: str
    before: float
    since: float
    run: str  # the latest


def describe_place(device: str, host: str, gpu: str) -> str:
    where = ", ".join(filter(None, dict.fromkeys((host, gpu))))
    return f"{device} ({where})" if where else device


def by_layer(table: Table) -> list[list[Series]]:
    """Each layer's series that were tried or dropped, the most recent last."""
    layers: dict[tuple[str, ...], list[Series]] = defaultdict(list)
    for series in all_series(table):
        if len(series.timings) or series.dropped:
            layers[series.values(COMPARABLE)].append(series)
    return [sorted(found, key=lambda series: _verdicts(series)[-1]) for found in layers.values()]


def histories(layers: Sequence[Sequence[Series]]) -> list[History]:
    found: list[History] = []
    labelled: dict[str, tuple[float, str]] = {}  # each network's last record, and its name there
    networks: dict[tuple[str, Place], list[tuple[History, int]]] = defaultdict(list)
    for versions in layers:
        own, counts = _layer_histories(versions), _network_counts(versions)
        found += own
        for history in own:
            for digest, (time, name, count) in counts.items():
                networks[digest, history.place].append((history, count))
                labelled[digest] = max(labelled.get(digest, (0, "")), (time, name))
    return found + [_network(digest, *labelled[digest], members) for (digest, _), members in networks.items()]


def outages(versions: Sequence[Series]) -> list[Outage]:
    """For each host, as a healthy one must not hide another."""
    last, accepted = versions[-1], _acceptances(versions)
    table = last.table
    rows = np.unique(np.concatenate([_verdicts(series) for series in versions]))
    hosts, runs, times, seconds = (table.columns[name] for name in ("host", "run", "time", "seconds"))
    good, failed = rows[~np.isnan(seconds[rows])], rows[np.isnan(seconds[rows])]
    if last.winner:  # then only a run in which every leader failed says anything
        failed = failed[table.equals("kind", RETIME, rows=failed) & ~np.isin(runs[failed], runs[good])]
    found = []
    for host in np.unique(hosts[failed]) if len(good) else ():
        # On a cluster, failures have the client's host, which times nothing.
        own, here = good[hosts[good] == host] if host in hosts[good] else good, failed[hosts[failed] == host]
        since = here[here > own[-1]]
        if not len(since) and not last.winner and here[-1] == failed[-1]:
            since = here[-1:]  # it failed on one GPU, and may not be used on any
        name = table.text("host", here[0])
        if len(since) and not any((name, table.text("run", row), OUTAGE) in accepted for row in since):
            before = float(seconds[own[runs[own] == runs[own[-1]]]].min())
            found.append(Outage(last, name, before, float(times[since[0]]), table.text("run", since[-1])))
    return found


def _verdicts(series: Series) -> Rows:
    return series.rows[series.table.equals("kind", TRIAL, RETIME, DROP, rows=series.rows)]


def _layer_histories(versions: Sequence[Series]) -> list[History]:
    last = versions[-1]
    retimed = last.latest.evidence == MEASURED and (last.is_kernel or any(len(one.retimings) for one in versions))
    nights: dict[tuple[str, str], tuple[str, Reading]] = {}
    for series in versions:
        for host, reading in _retimed_winners(series) if retimed else _standing_winners(series):
            # Records that were carried over to another template are there twice.
            host, known = nights.get((reading.gpu, reading.run), (host, reading))
            nights[reading.gpu, reading.run] = host, known._replace(seconds=min(known.seconds, reading.seconds))
    found: dict[str, History] = {}
    for (gpu, _), (host, reading) in sorted(nights.items(), key=lambda night: night[1][1].time):
        if gpu not in found:
            place = Place(last.latest.device, last.latest.evidence, last.latest.cache, gpu)
            found[gpu] = History(last.latest.workload, last.name, place, last, host, acceptances=_acceptances(versions))
        found[gpu].readings.append(reading)
        found[gpu].host = host
    return list(found.values())


def _retimed_winners(series: Series) -> Iterator[tuple[str, Reading]]:
    """For each run and GPU, the fastest of the leaders' last timings. A trial's time is the luckiest of many."""
    table = series.table
    rows = series.retimings
    columns = [table.columns[name][rows].tolist() for name in ("gpu_uuid", "host", "run", "config", "seconds")]
    nights: dict[tuple[int, int, int], dict[int, tuple[float, int]]] = defaultdict(dict)
    for row, gpu, host, run, config, seconds in zip(rows.tolist(), *columns, strict=True):
        if not math.isnan(seconds):
            nights[gpu, host, run][config] = seconds, row
    spreads: list[tuple[float, int]] = []
    for leaders in nights.values():
        seconds, row = min(leaders.values())
        spread, samples = float(table.columns["spread"][row]), int(table.columns["samples"][row]) or RETIME_SAMPLES
        if samples > 1:  # the quartiles of a few samples lie closer together than those of many
            spreads.append((spread / seconds * (samples + 0.5) / (samples - 1) if spread > 0 < seconds else 0, samples))
        error = MEDIAN_ERROR * _likely_spread(spreads) / math.sqrt(samples)
        yield table.text("host", row), _reading(table, row, row, error, _gpu(table, row))


def _likely_spread(spreads: Sequence[tuple[float, int]]) -> float:
    """Of the latest timing. The spread of a few samples is mostly chance, so the timings before make up the number."""
    latest: list[float] = []
    freedom = 0
    for spread, samples in reversed(spreads):
        latest.append(spread)
        if (freedom := freedom + samples - 1) >= ENOUGH_FREEDOM:
            break
    if not latest:
        return 0.0
    own = latest[0] if spreads[-1][1] > DOUBT else 0  # among fewer, one outlier moves the quartiles
    return max(own, statistics.median(latest) * (1 + DOUBT / freedom))


def _standing_winners(series: Series) -> Iterator[tuple[str, Reading]]:
    """The best so far, at the end of each run."""
    table, rows = series.table, series.timings
    seconds = np.nan_to_num(table.columns["seconds"][rows], nan=np.inf)
    if series.is_kernel:
        seconds[~np.isin(rows, series.with_kernel)] = np.inf
    _, from_end = np.unique(table.columns["run"][rows][::-1], return_index=True)
    for end in (len(rows) - from_end).tolist():
        if seconds[best := seconds[:end].argmin()] < np.inf:
            yield "", _reading(table, rows[end - 1], rows[best], None, EVERY_BOARD)


def _reading(table: Table, last: int, winner: int, error: float | None, gpu: str) -> Reading:
    time, seconds = float(table.columns["time"][last]), float(table.columns["seconds"][winner])
    setup = tuple(table.text(name, last) for name in SETUP)
    return Reading(time, table.text("run", last), seconds, error, table.text("config", winner), setup, gpu)


def _gpu(table: Table, row: int) -> str:
    return table.text("gpu_uuid", row) or table.text("host", row)


def _acceptances(versions: Sequence[Series]) -> set[Acceptance]:
    table, rows = versions[0].table, np.concatenate([series.rows for series in versions])
    return {
        Acceptance(_gpu(table, row), *table.text("message", row).partition(" ")[::2])
        for row in rows[table.equals("kind", ACCEPT, rows=rows)]
    }


def _network_counts(versions: Sequence[Series]) -> dict[str, tuple[float, str, int]]:
    """By each network's hash: the time of the layer's last record in it, its name, and the layer's count."""
    table, rows = versions[0].table, np.sort(np.concatenate([series.rows for series in versions]))
    counts = {}
    for row in np.sort(rows[::-1][np.unique(table.columns["networks"][rows[::-1]], return_index=True)[1]]):
        for label, count in json.loads(table.text("networks", row)).items():
            digest, _, name = label.partition(" ")
            counts[digest] = float(table.columns["time"][row]), name, count
    return counts or {UNLABELLED: (math.inf, UNLABELLED, versions[-1].latest.count)}


def _network(digest: str, end: float, name: str, members: Sequence[tuple[History, int]]) -> History:
    """A reading whenever most of the network's time has been taken afresh, until its last run at `end`.

    Before its first reading a layer counts with that one, or its arrival would look like a slowdown.
    """
    layers, counts = [history for history, _ in members], np.array([count for _, count in members])
    subject = frozenset((history.subject, count) for history, count in members)
    network = History(subject, name, layers[0].place, layers[0].series, layers[0].host, network=digest, layers=layers)
    network.acceptances = {each for layer in layers for each in layer.acceptances}
    now, fresh = [history.readings[0] for history in layers], np.zeros(len(layers), bool)
    for night in by_run((reading, index) for index, layer in enumerate(layers) for reading in layer.readings):
        if min(night)[0].time > end:
            break
        for reading, index in night:
            now[index], fresh[index] = reading, True
        seconds = counts * np.array([reading.seconds for reading in now])
        if 2 * seconds[fresh].sum() < seconds.sum():
            continue
        total, errors = float(seconds.sum()), seconds * np.array([reading.error or 0 for reading in now])
        error = None if all(reading.error is None for reading in now) else float(np.linalg.norm(errors)) / (total or 1)
        last = max(night)[0]
        setup = (*last.setup[:-1], hash(tuple(reading.setup[-1] for reading in now)))
        config = hash(tuple(reading.config for reading in now))
        network.readings.append(last._replace(seconds=total, error=error, config=config, setup=setup))
        fresh[:] = False
    return network


def by_run(readings: Iterable[tuple[Reading, int]]) -> list[list[tuple[Reading, int]]]:
    """In the order in which the runs ended."""
    runs: dict[str, list[tuple[Reading, int]]] = defaultdict(list)
    for pair in readings:
        runs[pair[0].run].append(pair)
    return sorted(runs.values(), key=lambda night: max(reading.time for reading, _ in night))
