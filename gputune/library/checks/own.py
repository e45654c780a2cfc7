"""The check on first use of a user's own kernel."""

import contextlib
from collections.abc import Iterator, Sequence

from gputune.backend.gpu import Gpu
from gputune.core.errors import InputError
from gputune.core.kernel import Kernel, Launcher
from gputune.core.space import Config, config_key
from gputune.core.trial import TrialError
from gputune.runner.check import check_kernel
from gputune.runner.user_checks import answered_by
from gputune.templates.tunable import Case
from gputune.templates.user import UserKernel


def check_own(
    gpu: Gpu, tunable: UserKernel, config: Config, kernel: Kernel, launcher: Launcher, peers: Sequence[Config]
) -> None:
    """Raises TrialError unless the kernel meets its reference, or else agrees with another of the peers."""
    faults = []
    for source, cases in _answers(gpu, tunable, config, peers):
        try:
            for case in cases:
                check_kernel(gpu, kernel, launcher, case, (0, 0))
            return
        except TrialError as error:
            faults.append((error.failure, error.message + source))
    raise TrialError(*faults[0])


def _answers(gpu: Gpu, tunable: UserKernel, own: Config, peers: Sequence[Config]) -> Iterator[tuple[str, list[Case]]]:
    """Where no peer runs, the config can only be held to its own output."""
    cases, is_alone = tunable.cases(), True
    for key, peer in {config_key(peer): peer for peer in peers if peer != own}.items():
        with contextlib.suppress(TrialError, InputError):
            yield f" as with {key}", answered_by(peer, gpu, tunable, cases)
            is_alone = False
    if is_alone:
        yield "", cases if tunable.has_reference else answered_by(own, gpu, tunable, cases)
