"""The runner for machines with no GPU: compile for real, estimate, and check each new leader on the CPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from gputune.core.kernel import Usage
from gputune.core.space import Config
from gputune.core.trial import Outcome, TrialError
from gputune.runner.base import Origin, Outcomes, Runner
from gputune.runner.jobs import Candidate, Policy, check_on_host
from gputune.runner.pool import Pool
from gputune.templates.tunable import Tunable
from gputune.templates.user import UserKernel


class OfflineRunner(Runner):
    def __init__(self, origin: Origin, builders: Pool, policy: Policy) -> None:
        super().__init__(origin, builders, policy)
        self.corrections: dict[str, Callable[[Config, float], float]] = {}  # of a config's estimate, by task

    def estimate(self, tunable: Tunable, config: Config, usage: Mapping[str, Usage] | None = None) -> float:
        correct, seconds = self.corrections.get(tunable.name), tunable.estimate(config, usage)
        return correct(config, seconds) if correct else seconds

    @property
    def capacity(self) -> int:
        # The same on all but large machines, so that a seed fixes the sequence of trials.
        return 32 if self.builders.size <= 32 else 128

    def obstacle(self, tunable: Tunable) -> str | None:
        return super().obstacle(tunable) or tunable.host_obstacle()

    def submit(self, tunable: Tunable, configs: Sequence[Config], best: float | None) -> list[Future[Outcome]]:
        judged = self._start(tunable, configs, math.inf if best is None else best)
        return [self._followers.submit(lambda index: judged.result()[index], index) for index in range(len(configs))]

    def retime(self, tunable: Tunable, configs: Sequence[Config], everywhere: bool = False) -> Future[list[Outcomes]]:
        judged = self._start(tunable, configs, math.inf)
        return self._followers.submit(lambda: [judged.result()])

    def _start(self, tunable: Tunable, configs: Sequence[Config], best: float) -> Future[list[Outcome]]:
        return self._followers.submit(self._judge, tunable, [self.start_build(tunable, c) for c in configs], best)

    def _judge(self, tunable: Tunable, builds: Sequence[Callable[[], Candidate]], best: float) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        built = []
        for index, build in enumerate(builds):
            try:
                candidate = build()
            except TrialError as error:
                outcomes[index] = Outcome.of(error)
            else:
                built.append((self.estimate(tunable, candidate.config, candidate.binary.usage), index, candidate))
        # A user's kernel is run offline to find its mistakes, and its estimates say little about which config leads.
        checks_all = isinstance(tunable, UserKernel)
        for seconds, index, candidate in sorted(built, key=lambda entry: entry[:2]):
            outcomes[index] = Outcome(seconds)
            if seconds < best or checks_all:
                try:
                    job = self.builders.submit(
                        check_on_host, tunable, candidate.config, self.policy.timeout, priority=1
                    )
                    outcomes[index] = replace(outcomes[index], check=job.result(), kernel=candidate.kernel)
                    best = min(best, seconds)
                except TrialError as error:
                    outcomes[index] = Outcome.of(error)
        return [outcomes[index] for index in range(len(builds))]
