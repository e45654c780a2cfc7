"""The check on first use of a user's own kernel."""

import contextlib
from collections.abc import Iterator, Sequence

from gputune.backend.gpu import Gpu
from gputune.core.errors import InputError
from gputune.core.kernel import Kernel, Launcher
from gputune.core.space import Config, config_key
from gputune.core.trial import Failure, TrialError
from gputune.runner.check import check_kernel
from gputune.runner.user_checks import answered_by
from gputune.templates.tunable import Case
from gputune.templates.user import UserKernel


def check_own(
    gpu: Gpu, tunable: UserKernel, config: Config, kernel: Kernel, launcher: Launcher, peers: Sequence[Config]
) -> None:
    """Raises TrialError unless the kernel passes its reference and `verify`, or else agrees with another peer."""
    faults = []
    for source, cases in _answers(gpu, tunable, config, peers):
        try:
            for case in cases:
                check_kernel(gpu, kernel, launcher, case.at(config), (0, 0))
            return
        except TrialError as error:
            if error.failure == Failure.EXCEPTION:  # no verdict to keep
                raise InputError(f"{tunable.name} could not be checked: {error.message}") from None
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
