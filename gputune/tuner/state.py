"""One task's state during a run: what has been tried, what stands as best, and whether to go on."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace

from gputune.core.errors import InputError
from gputune.core.space import Config, config_from_key, config_key
from gputune.core.trial import DEFAULT, MEASURED, Failure, Outcome, is_final
from gputune.runner.base import Runner
from gputune.scheduler.progress import GIVE_UP_TRIALS, Progress
from gputune.search.protocol import Experience, SearchTask, Strategy, hashable
from gputune.store.record import SERIES_COLUMNS, Record, to_json
from gputune.store.series import Series
from gputune.templates.tunable import Tunable
from gputune.templates.user import UserKernel
from gputune.tuner.result import TaskResult, billions_a_second, why_none_works
from gputune.tuner.task import FunctionTask, Task, tunable_of

CHAMPIONS = 2
ASK_ATTEMPTS = 3  # for a strategy that proposes nothing new


def base_record(tunable: Tunable, layers: Sequence[str], count: int, runner: Runner) -> Record:
    """The columns that all of a kernel task's records share."""
    origin = runner.origin
    return Record(
        workload=to_json(tunable.identity),
        device=origin.device,
        evidence=origin.evidence,
        template=tunable.fingerprint,
        cache=origin.cache,
        layers=to_json(list(layers)),
        count=count,
        roofline=tunable.roofline(),
        flops=tunable.work_done[0],
        bytes=tunable.work_done[1],
        default_config=config_key(tunable.default()),
        target=runner.target.name,
        hardware=to_json(asdict(runner.target)),
        compiler=origin.compiler,
    )


class TaskState:
    """Stands for all the tasks of a run that have one workload."""

    def __init__(
        self, tasks: Sequence[Task | FunctionTask], networks: str, runner: Runner | None, strategy: Strategy, seed: int
    ) -> None:
        first, count = tasks[0], sum(task.count for task in tasks)
        self.name = first.name
        self.strategy = strategy
        self.tunable: Tunable | None = None
        self.function: FunctionTask | None = None
        self.progress = Progress(self.name, count)
        if isinstance(first, FunctionTask):
            self.function = first
            self.identity = first._identity
            self.base = Record(to_json(self.identity), first.device, MEASURED, layers=to_json([self.name]), count=count)
            self.search = SearchTask(self.name, first.space, random.Random())
        else:
            assert runner is not None
            tunable = self.tunable = tunable_of(first.workload, runner.target)
            self.identity = tunable.identity
            layers = dict.fromkeys(
                layer for task in tasks if isinstance(task, Task) for layer in (task.name, *task.layers)
            )
            self.base = base_record(tunable, list(layers), count, runner)
            own = Experience(tunable.features)
            self.search = SearchTask(self.name, tunable.space(), random.Random(), tunable.estimate, _own=own)
            self.progress = Progress(self.name, count, tunable.flops, tunable.family, self.base.roofline)
        self.base = replace(self.base, networks=networks)
        self._seed = seed
        self.search.rng.seed(f"{seed} {self.base.workload}")
        self.outcomes: dict[str, Outcome] = {}  # the latest, by config
        self.contenders: dict[str, float] = {}  # the times of those that can win: kernels need their source kept
        self._timed_in_this_run: set[str] = set()
        self._retimed_in_this_run: set[str] = set()
        self._champions: list[str] = []  # the configs with the fastest retimings of any earlier run
        self.passed_over: Config | None = None  # has to be checked and timed again before it can win
        # Whether recorded leaders have to be tried again. No fingerprint shows an edit to a reference's own arrays.
        self.outdated = isinstance(self.tunable, UserKernel)
        self.doubtful: list[str] = []  # the configs whose recorded failure may not be their own
        self.due: list[str] = []  # those of them that this run tries again
        self.was_stuck = False  # no recorded config works
        self.outvoted: set[str] = set()  # with no reference, the configs whose output was not the majority's
        self.obstacle: str | None = None  # why no config can win in this run, where that is known before any trial
        self.blocked_in_a_row = 0
        self.seeds: list[Config] = [self.tunable.default()] if self.tunable else []  # tried before any search
        self.dropped: str | None = None
        self.closed: str | None = None  # "exhausted" or "early_stopping"

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(getattr(self.base, name) for name in SERIES_COLUMNS)

    @property
    def winner(self) -> str | None:
        return min(self.contenders, key=self.contenders.__getitem__, default=None)

    @property
    def best(self) -> float | None:
        return min(self.contenders.values(), default=None)

    @property
    def works(self) -> bool:
        return any(outcome.seconds is not None for outcome in self.outcomes.values())

    def resume(self, series: Series) -> None:
        table = series.table
        can_win = {table.text("config", row) for row in series.contenders}
        for row, (config, seconds) in zip(series.standing, series.trials(), strict=True):
            key, failure = config_key(config), table.text("failure", row)
            self.outcomes[key] = Outcome(
                seconds,
                Failure(failure) if failure else None,
                table.text("message", row),
                check=table.text("check", row),
            )
            if seconds is not None and key in can_win:
                self.contenders[key] = seconds
            self.search._taken.add(hashable(config))
            self._learn(config, seconds)
        self._champions = series.champions(CHAMPIONS)
        self.passed_over = config_from_key(series.passed_over) if series.passed_over else None
        # Otherwise every night would start by drawing the first night's samples again.
        self.search.rng.seed(f"{self._seed} {self.base.workload} {len(self.outcomes)}")

    def propose(self, count: int) -> list[Config]:
        batch: list[Config] = []

        def accept(configs: Sequence[Config]) -> None:
            for config in configs:
                if len(batch) < count and self.search.is_new(config):
                    # In the space's own spelling: 1.0 and a NumPy integer both stand for 1.
                    space = self.search.space
                    batch.append({knob: space.knobs[knob][space._positions[knob][v]] for knob, v in config.items()})
                    self.search._taken.add(hashable(batch[-1]))
                    self.search.pending.append(batch[-1])

        accept(self.seeds)
        for _ in range(ASK_ATTEMPTS):
            asked = self.strategy.ask(self.search, count - len(batch)) if len(batch) < count else []
            asked = list(asked) if isinstance(asked, Iterable) else asked
            if not isinstance(asked, list) or not all(isinstance(config, dict) for config in asked):
                raise InputError(f"a strategy's ask must return a list of dicts, not {asked!r}")
            accept(asked)
            if not asked:
                break
        self.progress.pending += len(batch)
        return batch

    def note(self, config: Config, outcome: Outcome, leader: bool = False) -> Outcome:
        """Take in a result. Returns it as it is to be stored: only leaders keep their source."""
        key, best = config_key(config), self.best
        if key in self.outvoted and not outcome.failure:
            outcome = Outcome(failure=Failure.WRONG, message="its output varies, and has differed from most configs'")
        self.contenders.pop(key, None)
        self.blocked_in_a_row = self.blocked_in_a_row + 1 if outcome.failure == Failure.BUSY else 0
        if outcome.seconds is not None:
            self._timed_in_this_run.add(key)
        if leader and self.function:
            # Only a fresh timing can win: an older one may be luck, or from better days.
            self._retimed_in_this_run.add(key)
            self.contenders = {k: seconds for k, seconds in self.contenders.items() if k in self._retimed_in_this_run}
        checked = self.function is not None or outcome.kernel is not None
        if outcome.seconds is not None and checked and (leader or best is None or outcome.seconds < best):
            self.contenders[key] = outcome.seconds
        else:
            outcome = replace(outcome, kernel=None)
        self.outcomes[key] = replace(outcome, kernel=None)
        return outcome

    def settle(self, configs: Sequence[Config]) -> None:
        """Tell the strategy and the scheduler about a finished round, in the order in which it was proposed."""
        for config in configs:
            self.search.pending.remove(config)
            self.progress.pending -= 1
            self._learn(config, self.outcomes[config_key(config)].seconds)

    def relearn(self, config: Config, seconds: float) -> None:
        """A config that had failed now works."""
        trials = self.search._own.trials
        trials[trials.index((config, None))] = config, seconds
        self.strategy.tell(self.search, dict(config), seconds)
        self.progress.revise(self.best)

    def leaders(self, count: int) -> list[Config]:
        """The fastest among those that can win and those of this run, or failing both, among all.

        The champions follow, or a bad moment while they were timed would unseat them for good.
        """
        keys = (self.contenders.keys() | self._timed_in_this_run) or self.outcomes.keys()
        timed = sorted((seconds, key) for key in keys if (seconds := self.outcomes[key].seconds) is not None)
        champions = [key for key in self._champions if key in self.contenders]
        if self.function or not timed:  # they may have failed on bad nights; one that was ever wrong stays out
            failed = ((key, self.outcomes[key]) for key in self._champions)
            champions = [
                key for key, outcome in failed if not (outcome.failure and is_final(outcome.failure, outcome.message))
            ]
        return [config_from_key(key) for key in dict.fromkeys([*(key for _, key in timed[:count]), *champions])]

    def drop_reason(self) -> str | None:
        """Why the task has no valid schedule, once that is settled."""
        if self.progress.pending or self.works:
            return None
        if not self.outcomes:
            return self.closed and self._why_untried()
        if not self.closed and (len(self.outcomes) < GIVE_UP_TRIALS or any(map(self.search.is_new, self.seeds))):
            return None
        return self._failure()

    def _failure(self) -> str | None:
        return why_none_works([(outcome.failure, outcome.message) for outcome in self.outcomes.values()])

    def result(self, task: Task | FunctionTask) -> TaskResult:
        winner = self.winner
        config, evidence = (config_from_key(winner), self.base.evidence) if winner else (None, None)
        if self.tunable and not self.outcomes and not self.dropped:
            config, evidence = self.tunable.default(), DEFAULT
        return TaskResult(
            name=task.name,
            count=task.count,
            trials=len(self.outcomes),
            config=config,
            seconds=self.best,
            evidence=evidence,
            dropped=self.dropped,
            workload=self.identity,
            device=self.base.device,
            default_seconds=self.outcomes.get(self.base.default_config, Outcome()).seconds,
            check=(self.outcomes[winner].check or None) if winner else None,
            failure=self._failure(),
            gflops=billions_a_second(self.base.flops, self.best),
            gbps=billions_a_second(self.base.bytes, self.best),
        )

    def _why_untried(self) -> str:
        space = self.search.space
        if space.sample(random.Random(0)) is not None:
            return "the strategy proposed no config"
        if space.configs() is None:
            return (
                "its space is empty, or too sparse to sample: no random config passed the constraints; "
                "list the valid ones with Space.from_configs"
            )
        return "its space is empty: no config passes the constraints"

    def _learn(self, config: Config, seconds: float | None) -> None:
        self.progress.add(seconds)
        if config in self.search.space:
            self.search._own.trials.append((config, seconds))
            self.strategy.tell(self.search, dict(config), seconds)
