"""Times the leaders again until each winner has held up: its time may be luck, or from an older driver."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from gputune.core.space import Config, config_from_key, config_key
from gputune.core.trial import Failure, Outcome
from gputune.runner.base import Outcomes, Runner
from gputune.store.log import RunLog
from gputune.store.record import BLOCKED, RETIME
from gputune.tuner import functions
from gputune.tuner.state import TaskState

LEADERS = 3  # side by side
PASSES = 16
CLEARLY = 1.25  # more than the luck of the best among many trials
FUNCTIONS_SHARE = 1 / 3  # of the time that is left, for one pass over them

log = logging.getLogger("gputune")


def save_and_wait(run_log: RunLog, futures: Iterable[Future[Any]], deadline: float) -> None:
    run_log.save()
    wait(list(futures), min(60, max(0, deadline - time.monotonic())), FIRST_COMPLETED)


class Retimer:
    def __init__(self, runner: Runner | None, run_log: RunLog, deadline: float) -> None:
        self._runner = runner
        self._run_log = run_log
        self._deadline = deadline
        self._retimed: dict[TaskState, set[str]] = defaultdict(set)  # in this run

    def applies_to(self, state: TaskState) -> bool:
        if state.function:  # by default for the gate's sake, which needs records
            return self._run_log.keeps_records if state.function.retime is None else state.function.retime
        return bool(self._runner and self._runner.measures)

    def confirm_winners(self, states: Sequence[TaskState], warn: bool = False) -> None:
        """The first pass is on every GPU, as the report judges each by its own history."""
        for turn in range(PASSES):
            unsure = {state: configs for state in states if (configs := self._unsure(state, is_first=not turn))}
            self.retime(unsure, warn and not turn, everywhere=not turn)
            for state, configs in unsure.items():
                self._retimed[state].update(map(config_key, configs))
            states = list(unsure)

    def _unsure(self, state: TaskState, is_first: bool) -> list[Config]:
        """What the next pass times. By default a function spares its calls for its winner and its best ever,
        unless the winner has become clearly slower than another config was."""
        retimed = self._retimed[state]
        if state.function and not state.function.retime:
            wanted = {config_key(config): config for config in state.leaders(1)[:1] + state.leaders(0)[:1]}
            if state.best is None or state.winner not in retimed:
                return [config for key, config in wanted.items() if key not in retimed]
            others = ((o.seconds, key) for key, o in state.outcomes.items() if o.seconds and key not in retimed)
            seconds, key = min(others, default=(state.best, ""))
            return [config_from_key(key)] if CLEARLY * seconds < state.best and len(retimed) < LEADERS else []
        leaders = state.leaders(LEADERS)
        return leaders if leaders and (is_first or config_key(leaders[0]) not in retimed) else []

    def retime(self, configs: Mapping[TaskState, list[Config]], warn: bool = False, everywhere: bool = False) -> None:
        waiting: dict[Future[list[Outcomes]], TaskState] = {}
        started, skipped = time.monotonic(), []
        for turn, (state, leaders) in enumerate(configs.items(), 1):
            if time.monotonic() >= self._deadline:
                skipped.append(state)
            elif state.function:
                until = started + FUNCTIONS_SHARE * (self._deadline - started) * turn / len(configs)
                outcomes = functions.retime(state.function, leaders, len(state.outcomes), until)
                self._note(state, leaders, [outcomes], warn)
            elif self._runner and state.tunable:
                waiting[self._runner.retime(state.tunable, leaders, everywhere)] = state
        while waiting and time.monotonic() < self._deadline:
            save_and_wait(self._run_log, waiting, self._deadline)
            for future in [future for future in waiting if future.done()]:
                state = waiting.pop(future)
                self._note(state, configs[state], future.result(), warn)
        if warn and (missed := [*skipped, *waiting.values()]):
            log.warning("The time ran out before %d tasks' winners were timed again.", len(missed))
            for state in missed:  # so that the gate does not take an older time for this run's
                self._run_log.add(state.base, BLOCKED, None, Outcome(message="the time ran out"))

    def _note(self, state: TaskState, configs: list[Config], by_device: list[Outcomes], warn: bool) -> None:
        """The last outcome stands: that of a GPU where a leader failed, or else of the fastest."""
        by_device.sort(
            key=lambda outcomes: (
                any(outcome.failure not in (None, Failure.BUSY) for outcome in outcomes),
                -sum(outcome.seconds or 0 for outcome in outcomes),
            )
        )
        before = state.outcomes[config_key(configs[0])].seconds if warn else None
        for outcomes in by_device:
            for config, outcome in zip(configs, outcomes, strict=True):
                if outcomes is by_device[-1]:
                    _warn_of_change(state.name, before if config is configs[0] else None, outcome)
                if outcome.failure != Failure.BUSY:
                    outcome = state.note(config, outcome, leader=True)
                self._run_log.add(state.base, RETIME, config, outcome)
        state.progress.revise(state.best)


def _warn_of_change(name: str, before: float | None, now: Outcome) -> None:
    if now.failure == Failure.BUSY:
        log.warning("%s: a leader keeps its old time, as the GPU has too little free memory (%s)", name, now.message)
    elif now.failure:
        log.warning("%s: a leader now fails (%s: %s)", name, now.failure, now.message)
    elif before and now.seconds and now.seconds - (now.spread or 0) > 1.1 * before:
        log.warning("%s: its winner took %.3g s, and now takes %.3g s", name, before, now.seconds)
