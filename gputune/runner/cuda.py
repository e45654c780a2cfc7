"""The runner for GPUs: each candidate is checked and timed on one of a pool of like devices."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future

from gputune.core.space import Config
from gputune.core.trial import Outcome, TrialError
from gputune.runner import timing
from gputune.runner.base import Origin, Runner
from gputune.runner.jobs import Candidate, Policy, measure
from gputune.runner.pool import Pool
from gputune.templates.tunable import Tunable

RETIME_SAMPLES = 21


class CudaRunner(Runner):
    devices: Pool

    def __init__(self, origin: Origin, builders: Pool, devices: Pool, policy: Policy) -> None:
        super().__init__(origin, builders, policy)
        self.devices = devices

    @property
    def capacity(self) -> int:
        return min(128, 12 + 4 * self.devices.size)

    def submit(self, tunable: Tunable, configs: Sequence[Config], best: float | None) -> list[Future[Outcome]]:
        return [self._followers.submit(self._try, tunable, self.start_build(tunable, c), best) for c in configs]

    def retime(self, tunable: Tunable, configs: Sequence[Config]) -> Future[list[Outcome]]:
        """On one device, and with more samples."""
        return self._followers.submit(self._retime, tunable, [self.start_build(tunable, c) for c in configs])

    def close(self) -> None:
        self.devices.close()
        super().close()

    def _try(
        self, tunable: Tunable, build: Callable[[], Candidate], best: float | None, samples: int = timing.SAMPLES
    ) -> Outcome:
        try:
            return self.devices.submit(measure, tunable, [build()], self.policy, samples, best).result()[0]
        except TrialError as error:
            return Outcome.of(error)

    def _retime(self, tunable: Tunable, builds: Sequence[Callable[[], Candidate]]) -> list[Outcome]:
        try:
            candidates = [build() for build in builds]
            return self.devices.submit(
                measure, tunable, candidates, self.policy, RETIME_SAMPLES, None, priority=1
            ).result()
        except TrialError:
            # One by one, to find out which is to blame.
            return [self._try(tunable, build, None, RETIME_SAMPLES) for build in builds]
