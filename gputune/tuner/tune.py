"""`tune`: checks its arguments, assembles a run and closes it."""

import logging
import math
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from gputune.core.errors import InputError, one_of, positive_number, whole_number
from gputune.core.files import PathLike
from gputune.core.trial import ESTIMATED, UNCHECKED
from gputune.core.workload import Workload
from gputune.runner.choose import start_runner
from gputune.runner.options import RunnerOptions
from gputune.scheduler.policies import Gradient, Objective, RoundRobin, over_pieces
from gputune.search.evolutionary import Evolutionary
from gputune.search.protocol import Strategy
from gputune.search.replay import ReplayFunc, ReplayTrace
from gputune.search.shortlist import Shortlist
from gputune.store.file import path_list, read_results
from gputune.store.log import RunLog
from gputune.tuner.loop import Limits, TuningLoop
from gputune.tuner.result import Event, TuneResult, joined
from gputune.tuner.start import as_recorded, prepare
from gputune.tuner.task import FunctionTask, Task, pieces_of, task_list

STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "evolutionary": Evolutionary,
    "replay-func": ReplayFunc,
    "replay-trace": ReplayTrace,
}
SCHEDULERS = ("gradient", "round-robin")
MEASURED_TRIALS = 128  # for each task, when neither trials nor a time limit is given
ESTIMATED_TRIALS = 8
MOST_IN_A_ROUND = 1024

log = logging.getLogger("gputune")


def tune(
    tasks: Iterable[Task | FunctionTask | Workload] | Task | FunctionTask | Workload,
    records: PathLike | None = None,
    trials: int | None = None,
    seed: int = 0,
    strategy: str | Strategy = "evolutionary",
    scheduler: str = "gradient",
    runner: str = "auto",
    target: str | None = None,
    warm_start: Iterable[PathLike] | None = (),
    *,
    time_limit: float | None = None,
    batch_size: int = 8,
    objective: Objective | None = None,
    early_stopping: int | None = None,
    task_early_stopping: int | None = None,
    callback: Callable[[Event], object] | None = None,
    devices: Iterable[int] | None = None,
    cache: str = "cold",
    timeout: float = 10.0,
    cluster: Any = None,
    priority: int = 0,
) -> TuneResult:
    """Search for each task's fastest config. docs/tuning.md describes the arguments.

    `trials` is the total for these tasks, including what `records` already holds, so the same call resumes.
    """
    deadline = time.monotonic() + (math.inf if time_limit is None else positive_number("time_limit", time_limit))
    wholes = task_list(tasks)
    pieces = list(map(pieces_of, wholes))
    given = [piece for listed in pieces for piece in listed]
    groups = _group(given)
    trials = None if trials is None else whole_number("trials", trials, 0)
    seed, batch_size = whole_number("seed", seed, 0), min(whole_number("batch_size", batch_size, 1), MOST_IN_A_ROUND)
    for name, patience in (("early_stopping", early_stopping), ("task_early_stopping", task_early_stopping)):
        if patience is not None:
            whole_number(name, patience, 1)
    for name, function in (("objective", objective), ("callback", callback)):
        if function is not None and not callable(function):
            raise InputError(f"{name} must be a function, not {function!r}")
    if objective and len({group[0].name for group in groups}) < len(groups):
        raise InputError("objective gets the tasks' times by name, so their names must differ")
    if objective and given != wholes:
        objective = over_pieces(
            objective, {whole.name: [each.name for each in own] for whole, own in zip(wholes, pieces, strict=True)}
        )
    if isinstance(strategy, type) or not isinstance(strategy, Strategy):
        one_of("strategy, unless it is an object with ask and tell,", strategy, STRATEGIES)
    chooser = (
        Gradient(batch_size, objective) if one_of("scheduler", scheduler, SCHEDULERS) == "gradient" else RoundRobin()
    )
    options = RunnerOptions(runner, target, devices, cache, timeout, cluster, priority)
    paths = path_list("warm_start", warm_start or ())
    older = [read_results(path) for path in paths if time.monotonic() < deadline]

    with ExitStack() as cleanup:
        kernel_runner = None
        if any(isinstance(task, Task) for task in given):
            kernel_runner = start_runner(options)
            cleanup.callback(kernel_runner.close)
        run_log = RunLog(records)
        searcher = STRATEGIES[strategy]() if isinstance(strategy, str) else strategy
        offline = kernel_runner is not None and not kernel_runner.measures
        strategies = (searcher, Shortlist() if offline and strategy == "evolutionary" else searcher)
        states = prepare(groups, kernel_runner, strategies, seed, run_log, older, deadline)
        if trials is None and time_limit is None:
            trials = sum(ESTIMATED_TRIALS if state.base.evidence == ESTIMATED else MEASURED_TRIALS for state in states)
        limits = Limits(trials, deadline, batch_size, early_stopping, task_early_stopping)
        loop = TuningLoop(states, kernel_runner, chooser, objective, run_log, limits, callback)
        state_of = {id(task): state for group, state in zip(groups, states, strict=bool(states)) for task in group}

        def finish(reason: str) -> TuneResult:
            results = (
                [state_of[id(task)].result(task) for task in given]
                if states
                else as_recorded(given, kernel_runner, run_log)
            )
            result = TuneResult(tasks=results, new_trials=loop.trials - loop.earlier_trials, stop_reason=reason)
            _advise(result, loop.trials, bool(loop.recovered))
            each = iter(results)
            pairs = zip(wholes, pieces, strict=True)
            result = replace(result, tasks=[joined(task, [next(each) for _ in own]) for task, own in pairs])
            loop.emit("finish", reason=reason, result=result)
            return result

        try:
            try:
                reason = loop.run()
            finally:
                run_log.close()
        except KeyboardInterrupt:
            finish("interrupted")
            raise
    return finish(reason)


def _group(tasks: Sequence[Task | FunctionTask]) -> list[list[Task | FunctionTask]]:
    """Tasks with one workload share their trials."""
    if not tasks:
        raise InputError("there are no tasks to tune")
    groups: dict[Hashable, list[Task | FunctionTask]] = {}
    for task in tasks:
        key = (task.name, task.device) if isinstance(task, FunctionTask) else task.workload.name
        group = groups.setdefault(key, [])
        if group and (isinstance(task, FunctionTask) or task.workload != group[0].workload):  # type: ignore[union-attr]
            raise InputError(
                f"two different tasks are both known as {key!r}, and their records would mix; name them apart"
            )
        group.append(task)
    return list(groups.values())


def _advise(result: TuneResult, trials: int, has_recovered: bool) -> None:
    untried = [task.name for task in result.tasks if not task.trials and not task.dropped]
    if not (result.new_trials or has_recovered) and result.stop_reason == "budget" and trials:
        log.warning(
            "Nothing to do: the records already hold %d trials for these tasks. To go on, raise trials "
            "(--trials), or give time_limit (--time) alone.",
            trials,
        )
    for task in result.tasks:
        if task.failure and not task.dropped:
            log.warning("%s has no working config so far: %s", task.name, task.failure)
        elif (task.check or "").startswith(UNCHECKED):
            log.warning("The winner of %s is %s. A GPU checks any kernel.", task.name, task.check)
    if untried:
        log.warning(
            "%d of %d tasks are untried (%s). To go on, run again with more trials (--trials) or time (--time).",
            len(untried),
            len(result.tasks),
            ", ".join(untried[:3]) + (", ..." if len(untried) > 3 else ""),
        )
