"""Calls a FunctionTask's `measure`: once for a trial, and several times for its leaders."""

import math
import numbers
import time
from collections.abc import Sequence

from gputune.core.space import Config
from gputune.core.trial import Failure, Outcome
from gputune.runner.timing import RETIME_SAMPLES, Timing
from gputune.tuner.task import FunctionTask

FEWEST_SAMPLES = 3
PATIENCE_SECONDS = 3  # after which the fewest will do
AGREEMENT = 0.15  # between two samples


def measure(task: FunctionTask, config: Config) -> Outcome:
    try:
        seconds = task.measure(dict(config))
    except Exception as error:
        return Outcome(failure=Failure.EXCEPTION, message=f"{type(error).__name__}: {error}")
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 <= float(seconds) < math.inf:
        return Outcome(failure=Failure.EXCEPTION, message=f"measure returned {seconds!r}, which is not a time")
    return Outcome(float(seconds))


def retime(task: FunctionTask, configs: Sequence[Config], trials: int, deadline: float) -> list[Outcome]:
    """At least once each, whatever the deadline. Samples are interleaved, so that a drift treats all alike.

    By default the configs share the square root of the task's trials. Two calls each are the fewest that show noise,
    and a third decides between two that disagree.
    """
    samples = RETIME_SAMPLES if task.retime else min(RETIME_SAMPLES, max(2, math.ceil(trials**0.5 / len(configs))))
    enough_at = time.monotonic() + PATIENCE_SECONDS
    rounds: list[list[Outcome]] = []
    while len(rounds) < samples or (len(rounds) < FEWEST_SAMPLES and any(map(_disagree, *rounds))):
        rounds.append([measure(task, config) for config in configs])
        is_hopeless = all(outcome.failure for outcomes in rounds for outcome in outcomes)
        now = time.monotonic()
        if now >= deadline or (len(rounds) >= FEWEST_SAMPLES and (is_hopeless or now >= enough_at)):
            break
    return [_summary(samples) for samples in zip(*rounds, strict=True)]


def _disagree(one: Outcome, other: Outcome) -> bool:
    return not math.isclose(one.seconds or 0, other.seconds or 0, rel_tol=AGREEMENT)


def _summary(samples: Sequence[Outcome]) -> Outcome:
    """A failure now and then does not unseat a leader."""
    times = [sample.seconds for sample in samples if sample.seconds is not None]
    if 2 * len(times) < len(samples):
        return next(sample for sample in samples if sample.failure)
    taken = Timing.of(times)
    return Outcome(taken.seconds, spread=taken.spread, samples=taken.samples)
