"""Judges each run against those before it, and remembers a slowdown until it goes away or is accepted.

Times are logarithms here, so that noise is a share of the time.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gputune.tools.report.history import Reading

FLOOR = 0.02  # a smaller change is never news
FIRST_SCATTER = 0.02  # between nights, until the history says otherwise
FIRST_WEIGHT = 2  # as many nights
TRUSTED = 12  # degrees of freedom
LEAST_SCATTER = 0.005
SPANS = (1, 2, 4, 8, 16)  # of the latest runs, each set against those before
MOST_FALSE_ALARMS = 0.004  # for one watch: where there are few, little is known of their scatter
FIRST_CUTS = (1, 2)  # a change this early may only stand out once the scatter is known
LONG_SPAN_SHARE = 0.05  # of the false alarms, for each span of several runs
HOLDS = 2.5  # standard errors within which a departure has not turned back
PROOF = (2, 7)  # further runs that have to bear out a gain that nothing explains: half the baseline's, within these


class Mean(NamedTuple):
    value: float
    variance: float

    def beyond(self, other: "Mean", errors: float) -> float:
        """How far it lies above the other, in units of what noise may do."""
        return (self.value - other.value) / self.noise(other, errors)

    def noise(self, other: "Mean", errors: float) -> float:
        return max(math.log1p(FLOOR), errors * math.sqrt(self.variance + other.variance))


class Level:
    """Runs that agree with each other."""

    def __init__(self, readings: Sequence[Reading] = ()) -> None:
        self.readings: list[Reading] = []
        self._sums = [(0.0, 0.0)]  # of the values and the squared errors so far
        for reading in readings:
            self.add(reading)

    def __len__(self) -> int:
        return len(self.readings)

    def add(self, reading: Reading) -> None:
        values, errors = self._sums[-1]
        self.readings.append(reading)
        self._sums.append((values + reading.value, errors + (reading.error or 0) ** 2))

    def mean(self, scatter: float, start: int = 0, end: int | None = None) -> Mean:
        """`scatter` is the variance between nights, on top of each median's own."""
        count = (end := len(self) if end is None else end) - start
        (values, errors), (earlier_values, earlier_errors) = self._sums[end], self._sums[start]
        return Mean((values - earlier_values) / count, (scatter + (errors - earlier_errors) / count) / count)

    def split(self, scatter: float, rise: tuple[float, float], fall: tuple[float, float]) -> "Level | None":
        """Takes off the latest runs, if they differ from the rest. The limits are for one run, and for several."""
        strongest, start = 1.0, 0
        for cut in sorted({cut for cut in (*FIRST_CUTS, *(len(self) - span for span in SPANS)) if 0 < cut < len(self)}):
            latest, rest = self.mean(scatter, cut), self.mean(scatter, 0, cut)
            limit = (rise if latest.value > rest.value else fall)[cut < len(self) - 1]
            if (strength := abs(latest.beyond(rest, limit))) > strongest:
                strongest, start = strength, cut
        if not start:
            return None
        taken = Level(self.readings[start:])
        del self.readings[start:], self._sums[start + 1 :]
        return taken


class Verdict(NamedTuple):
    before: float
    after: float
    noise: float  # as a share
    since: float | None  # when it moved, if it has


class Watch:
    """One layer or network on one GPU."""

    def __init__(self) -> None:
        self.baseline = Level()
        self.departure: Level | None = None
        self.verdict: Verdict | None = None  # on the latest run
        self.steps = 0  # from one night to the next, where nothing changed
        self.squares = 0.0  # their estimates of the scatter, added up
        self._last: Reading | None = None
        self._seen = self._departed = 0  # runs so far, and when the departure was noticed
        self._known: set[Hashable] = set()

    def accept(self, afresh: bool = True) -> None:
        """The present times become the baseline. `afresh` forgets the old one even if they have not left it."""
        if self.departure or (afresh and self._last):
            self.baseline = self.departure or Level(self.baseline.readings[-1:])
        self.departure = self.verdict = None

    def see(self, reading: Reading, scatter: float, limits: tuple[float, float]) -> None:
        previous, self._last, self._seen = self._last, reading, self._seen + 1
        is_new = (reading.config, reading.setup) not in self._known
        self._known.add((reading.config, reading.setup))
        scatter = 0 if reading.error is None else scatter
        (self.departure or self.baseline).add(reading)
        if previous is None:
            return
        departure = self.departure
        moved = self._follow(scatter, limits)
        if self.departure is not departure:
            self._departed = self._seen
        if reading.error is not None and not moved and not (is_new and reading.seconds < previous.seconds):
            self._learn(previous, reading, scatter)

        if self.departure:
            before, after = self.baseline.mean(scatter), self.departure.mean(scatter)
        else:
            before, after = self.baseline.mean(scatter, 0, -1 % len(self.baseline)), Level([reading]).mean(scatter)
        since = self.departure.readings[0].time if self.departure else None
        noise = math.expm1(after.noise(before, limits[0]))
        self.verdict = Verdict(math.exp(before.value), math.exp(after.value), noise, since)
        if self.departure and after.value < before.value:
            # The runs that made a gain stand out may be lucky ones, which would make all later ones look slow.
            proof = Level(self.departure.readings[self._departed - self._seen :] if self._seen > self._departed else [])
            if is_new or self._seen == 2:
                self.baseline, self.departure = Level([reading]), None
            elif (
                len(proof) >= np.clip(len(self.baseline) // 2, *PROOF) and before.beyond(proof.mean(scatter), HOLDS) > 1
            ):
                self.baseline, self.departure = proof, None

    def _follow(self, scatter: float, limits: tuple[float, float]) -> bool:
        """Whether the latest run has started a departure, or taken one further."""
        if not self.departure:
            self.departure = self.baseline.split(scatter, limits, limits)
            return bool(self.departure)
        baseline = self.baseline.mean(scatter)
        earlier = self.departure.mean(scatter, 0, -1 % len(self.departure)).value - baseline.value
        back = (HOLDS, HOLDS)
        latest = self.departure.split(scatter, *((limits, back) if earlier > 0 else (back, limits)))
        self.departure = latest or self.departure
        now = self.departure.mean(scatter)
        further = (now.value - baseline.value) / earlier
        if abs(now.beyond(baseline, limits[0])) <= 1:
            for reading in self.departure.readings:
                self.baseline.add(reading)
            self.departure = None
        return bool(latest) and abs(further) > 1

    def _learn(self, previous: Reading, reading: Reading, scatter: float) -> None:
        """Steps, unlike distances from a mean, do not take a drift for scatter. A huge one counts as a large one."""
        own = ((previous.error or 0) ** 2 + (reading.error or 0) ** 2) / 2
        self.squares += min((reading.value - previous.value) ** 2 / 2, 9 * (scatter + own)) - own
        self.steps += 1


def judge(watches: Sequence[Watch], night: Mapping[int, Reading], false_alarms: float) -> None:
    """Shows one run's readings to some of a GPU's watches. `false_alarms` is the chance of any among them all."""
    scatters, freedom = _scatters(watches)
    each = min(false_alarms / len(watches), MOST_FALSE_ALARMS)
    single, long = (-NormalDist().inv_cdf(share * each) for share in (1, LONG_SPAN_SHARE))
    for index, reading in night.items():
        # To first order, Student's t: the scatter is an estimate too.
        limits = [z * (1 + (z * z + 1) / (4 * freedom[index])) for z in (single, long)]
        watches[index].see(reading, scatters[index], (limits[0], limits[1]))


def _scatters(watches: Sequence[Watch]) -> tuple[list[float], list[float]]:
    """Each one's variance between nights, and its degrees of freedom.

    They borrow from each other, the more so the less they differ beyond chance.
    """
    steps, squares = np.array([(watch.steps, watch.squares) for watch in watches]).T
    total = steps.sum() + FIRST_WEIGHT
    common = max((squares.sum() + FIRST_WEIGHT * FIRST_SCATTER**2) / total, LEAST_SCATTER**2)
    seen = steps > 0
    by_chance = 3 * common**2  # the variance of one step's estimate
    unlike = np.mean((squares[seen] / steps[seen] - common) ** 2 - by_chance / steps[seen]) if seen.any() else 0
    borrowed = np.minimum(total - steps, by_chance / unlike if unlike > 0 else np.inf)
    scatters = np.maximum((squares + borrowed * common) / (steps + borrowed), LEAST_SCATTER**2)
    # While it is all there is, the first guess is trusted, or a second night could hardly fail.
    return scatters.tolist(), (steps + borrowed if seen.any() else steps + TRUSTED).tolist()
