"""The one loop: the scheduler picks a task, its strategy proposes configs, a runner tries them, the log keeps them."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from gputune.core.space import Config
from gputune.core.trial import Outcome
from gputune.runner.base import Runner
from gputune.scheduler.policies import Objective, Scheduler, total
from gputune.scheduler.progress import GIVE_UP_TRIALS
from gputune.store.log import RunLog
from gputune.store.record import DROP, TRIAL
from gputune.tuner import functions
from gputune.tuner.edits import note_rendering
from gputune.tuner.result import Event
from gputune.tuner.retiming import Retimer, save_and_wait
from gputune.tuner.retries import retry
from gputune.tuner.state import TaskState

GIVE_UP_BLOCKED = 16  # trials in a row that found too little free memory
RETRY_SHARE = 0.5  # of the time that is left
RETIME_SHARE = 0.1  # of a time limit, at most, is kept for timing the leaders again
RETIME_SECONDS = 3  # for each task

log = logging.getLogger("gputune")


@dataclass(frozen=True)
class Limits:
    budget: int | None
    deadline: float  # on the monotonic clock
    batch_size: int
    early_stopping: int | None
    task_early_stopping: int | None


@dataclass(eq=False)
class Round:
    state: TaskState
    configs: list[Config]
    waiting: dict[Future[Outcome], Config] = field(default_factory=dict)


class TuningLoop:
    def __init__(
        self,
        states: Sequence[TaskState],
        runner: Runner | None,
        scheduler: Scheduler,
        objective: Objective | None,
        run_log: RunLog,
        limits: Limits,
        callback: Callable[[Event], object] | None,
    ) -> None:
        self.states = states
        self.runner = runner
        self.scheduler = scheduler
        self.objective = objective
        self.run_log = run_log
        self.limits = limits
        self.callback = callback
        self.trials = self.earlier_trials = sum(len(state.outcomes) for state in states)
        self.recovered: list[TaskState] = []  # those in which a config that had failed now works
        self._started = self.trials
        self._open = deque(states)  # those at its head that have closed are taken off
        self._unstarted: deque[TaskState] = deque()
        self._rounds: list[Round] = []
        self._deadline = limits.deadline
        self._best_total = (0, -math.inf)  # tasks with a time, and the negated objective
        self._last_gain = self.trials

    def emit(self, kind: str, **details: Any) -> None:
        if self.callback:
            self.callback(Event(kind=kind, trials=self.trials, budget=self.limits.budget, **details))

    def run(self) -> str:
        """Returns why it stopped."""
        self.emit("start")
        for state in self.states:
            if time.monotonic() >= self._deadline:
                return "time_limit"
            if self.runner and state.tunable and (obstacle := state.obstacle or self.runner.obstacle(state.tunable)):
                self._review(state, obstacle)
        states = [state for state in self.states if not state.dropped]
        retimer = Retimer(self.runner, self.run_log, self._deadline)
        retimer.retime({state: [state.passed_over] for state in states if state.passed_over})
        noisy = {state: len(state.outcomes) for state in states if retimer.applies_to(state)}
        rechecked = [state for state in states if state.outdated and state.contenders]
        retimer.confirm_winners(list(dict.fromkeys([*noisy, *rechecked])), warn=True)
        until = time.monotonic() + RETRY_SHARE * (self._deadline - time.monotonic())
        self.recovered = retry(states if self.limits.budget != 0 else [], self.runner, self.run_log, until)
        for state in self.states:
            self._review(state)
        self._unstarted.extend(state for state in self._open_states() if not state.outcomes)
        self._deadline -= min(RETIME_SHARE * max(0, self._deadline - time.monotonic()), RETIME_SECONDS * len(noisy))
        reason = self._search()
        retimer.confirm_winners(
            [state for state, before in noisy.items() if len(state.outcomes) > before or state in self.recovered]
        )
        return reason

    def _search(self) -> str:
        while True:
            if time.monotonic() >= self._deadline:
                return "time_limit"
            reason = self._stop_reason()
            if reason is None and self._has_room() and self._start_round():
                continue
            if not self._rounds:
                assert reason is not None
                return reason
            self._collect()

    def _open_states(self) -> list[TaskState]:
        return [state for state in self._open if not state.closed and not state.dropped]

    def _remaining(self) -> float:
        return math.inf if self.limits.budget is None else self.limits.budget - self._started

    def _stop_reason(self) -> str | None:
        if self._remaining() <= 0:
            return "budget"
        while self._open and (self._open[0].closed or self._open[0].dropped):
            self._open.popleft()
        if not self._open:
            return "early_stopping" if any(state.closed == "early_stopping" for state in self.states) else "exhausted"
        patience = self.limits.early_stopping
        if (
            patience
            and self.trials - self._last_gain >= patience
            and all(state.best is not None for state in self._open_states())
        ):
            return "early_stopping"
        return None

    def _has_room(self) -> bool:
        """Kernels compile and run while the search goes on. A FunctionTask's round has finished by now."""
        if self.runner and self.runner.measures:
            return sum(len(round.waiting) for round in self._rounds) < self.runner.capacity
        return not self.runner or sum(len(round.configs) for round in self._rounds) < self.runner.capacity

    def _start_round(self) -> bool:
        """False if the scheduler would rather wait."""
        size = min(self.limits.batch_size, self._remaining())
        if self._unstarted:
            if self.limits.budget is not None:  # a small one still reaches every task that it can
                size = min(size, math.ceil(self._remaining() / len(self._unstarted)))
            state, reason = self._unstarted.popleft(), "its first round"
        else:
            open_states = {state.progress: state for state in self._open_states()}
            choice = self.scheduler.choose(list(open_states), [state.progress for state in self.states])
            if choice is None:
                return False
            state, reason = open_states[choice[0]], choice[1]
        progress = state.progress
        if progress.best is None:
            size = min(size, max(1, GIVE_UP_TRIALS - progress.started))
        round = Round(state, state.propose(int(size)))
        self._started += len(round.configs)
        if not round.configs:
            state.closed = "exhausted"
            self._review(state)
            return True
        log.info("%d trials go to %s: %s", len(round.configs), state.name, reason)
        self.emit("round", task=state.name, reason=reason, size=len(round.configs))
        if self.runner and state.tunable:
            futures = self.runner.submit(state.tunable, round.configs, state.best)
            round.waiting = dict(zip(futures, round.configs, strict=True))
            self._rounds.append(round)
            return True
        assert state.function is not None
        for config in round.configs:
            if time.monotonic() >= self._deadline:
                return True
            self._record(state, config, functions.measure(state.function, config))
        self._settle(round)
        return True

    def _collect(self) -> None:
        # Estimates are taken in order, so that a seed fixes the run. Measurements are taken as they come.
        watched = [(round, future) for round in self._rounds for future in round.waiting]
        watched = watched if self.runner and self.runner.measures else watched[:1]
        save_and_wait(self.run_log, (future for _, future in watched), self._deadline)
        for round, future in watched:
            if not future.done():
                continue
            self._record(round.state, round.waiting.pop(future), future.result())
            if not round.waiting:
                self._rounds.remove(round)
                self._settle(round)

    def _record(self, state: TaskState, config: Config, outcome: Outcome) -> None:
        self.trials += 1
        note_rendering(state, config, self.run_log)
        self.run_log.add(state.base, TRIAL, config, state.note(config, outcome))
        failure = f"{outcome.failure}: {outcome.message}" if outcome.failure else ""
        self.emit("trial", task=state.name, seconds=outcome.seconds, reason=failure)

    def _settle(self, round: Round) -> None:
        round.state.settle(round.configs)
        self._review(round.state)
        tasks = [state.progress for state in self.states] if self.limits.early_stopping else []
        if timed := sum(task.best is not None for task in tasks):
            standing = (timed, -total(tasks, self.objective))
            if standing > self._best_total:
                self._best_total, self._last_gain = standing, self.trials

    def _review(self, state: TaskState, obstacle: str | None = None) -> None:
        """Stop a task that has stalled, and drop one that has no valid schedule."""
        progress, patience = state.progress, self.limits.task_early_stopping
        if patience and progress.best is not None and len(progress.curve) - progress.last_gain >= patience:
            state.closed = "early_stopping"
        if state.blocked_in_a_row >= GIVE_UP_BLOCKED and not state.closed:
            state.closed = "exhausted"
            log.warning("%s stops for this run, as the GPU has too little free memory for it", state.name)
        if not state.dropped and (reason := obstacle or state.drop_reason()):
            state.dropped = reason
            log.warning("Dropped %s: %s", state.name, reason)
            self.run_log.add(state.base, DROP, None, Outcome(message=reason))
            self.emit("drop", task=state.name, reason=reason)
