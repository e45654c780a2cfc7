"""What the two runners share: compiling ahead, in parallel, and turning failures into outcomes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from gputune.backend import nvrtc
from gputune.core.errors import InputError
from gputune.core.kernel import GIVEN
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.trial import MEASURED, Failure, Outcome, TrialError
from gputune.runner.jobs import Candidate, Policy, outputs_on_gpu, outputs_on_host
from gputune.runner.pool import Pool
from gputune.runner.user_checks import Outputs
from gputune.templates.source_kernel import SourceTunable
from gputune.templates.tunable import Tunable
from gputune.templates.user import UserKernel

Outcomes = list[Outcome]  # one for each config


@dataclass(frozen=True)
class Origin:
    """Where a runner's times come from."""

    device: str
    evidence: str
    target: Target | None = None
    compiler: str = ""
    cache: str = ""


class Runner(ABC):
    devices: Pool | None = None  # the GPUs, where times are measured

    def __init__(self, origin: Origin, builders: Pool, policy: Policy) -> None:
        assert origin.target is not None
        self.origin = origin
        self.target: Target = origin.target
        self.builders = builders
        self.policy = policy
        # These threads only wait for workers.
        self._followers = ThreadPoolExecutor(256, "gputune")

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many trials in flight keep the workers busy."""

    @abstractmethod
    def submit(self, tunable: Tunable, configs: Sequence[Config], best: float | None) -> list[Future[Outcome]]:
        """Start a trial for each config. `best` is the time to beat."""

    @abstractmethod
    def retime(self, tunable: Tunable, configs: Sequence[Config], everywhere: bool = False) -> Future[list[Outcomes]]:
        """Time configs that have run before, side by side: on one device, or on each."""

    @property
    def measures(self) -> bool:
        """Whether times vary from one trial to the next. Estimates do not."""
        return self.origin.evidence == MEASURED

    def obstacle(self, tunable: Tunable) -> str | None:
        """Why no config of this task can run, if that is known beforehand."""
        needed = sum(b.nbytes for b in tunable.render(tunable.default()).with_role(*GIVEN, "output"))
        if needed > self.target.memory_bytes:
            return (
                f"its tensors are too large: they take {needed / 2**30:.1f} GiB, "
                f"and {self.origin.device} has {self.target.memory_bytes / 2**30:.1f} GiB of memory"
            )
        return None

    def require_fitting_arguments(self, tunables: Sequence[Tunable]) -> None:
        """Arguments that do not suit a SourceKernel are a mistake to mend before any trial."""
        own = [tunable for tunable in tunables if isinstance(tunable, SourceTunable)]
        for build in [self.start_build(tunable, tunable.default()) for tunable in own]:
            try:
                build()
            except TrialError as error:
                if error.failure == Failure.ARGUMENTS:
                    raise InputError(error.message) from error

    def outputs(self, tunable: UserKernel, config: Config) -> Future[Outputs | None]:
        """What a config computes, or None if this runner cannot run it. The result raises TrialError if it fails."""
        build = self.start_build(tunable, config)
        pool, job = (self.devices, outputs_on_gpu) if self.devices else (self.builders, outputs_on_host)
        return self._followers.submit(lambda: pool.submit(job, tunable, build().config, self.policy.timeout).result())

    def start_build(self, tunable: Tunable, config: Config) -> Callable[[], Candidate]:
        """Queue a compile now. Calling the result waits for it, and raises TrialError if it failed."""
        binary: Future[nvrtc.Binary] = Future()
        try:
            kernel = tunable.render(config)
            if kernel.nbytes > self.target.memory_bytes:
                raise TrialError(Failure.MEMORY, f"its buffers take {kernel.nbytes / 2**30:.1f} GiB")
            binary = self.builders.submit(nvrtc.build, kernel, self.target)
        except (InputError, TrialError) as error:
            binary.set_exception(error if isinstance(error, TrialError) else TrialError(Failure.COMPILE, str(error)))
        return lambda: Candidate(config, binary.result().linked(kernel), binary.result())

    def close(self) -> None:
        self.builders.close()
        self._followers.shutdown(cancel_futures=True)
