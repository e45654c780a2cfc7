"""What is particular to checking a user's kernel: it may have no reference, and the CPU may be unable to run it."""

import contextlib
import re
from collections.abc import Mapping, Sequence

import numpy as np

from gputune.backend.device import Device
from gputune.backend.host.causes import CannotTell, why_unbuilt
from gputune.backend.host.device import MAX_BUFFERS, HostDevice
from gputune.core.kernel import WRITTEN, Kernel
from gputune.core.space import Config, config_from_key, config_key
from gputune.core.trial import AS_REFERENCE, Failure, TrialError
from gputune.runner.check import CHANGED_INPUT, SLOWEST_HOST_FLOPS, check_within
from gputune.templates.expected import Expected, is_all_nan
from gputune.templates.tunable import Case, Tunable
from gputune.templates.user import UserKernel
from gputune.templates.user_source import only_code

MOST_HOST_FLOPS = 1e10  # of a user's kernel, which cannot be shrunk
WITNESS_SECONDS = 30
AGAINST = ", against the output of "

Outputs = list[Mapping[str, Expected]]  # for each case


def cases_on(device: Device, tunable: Tunable) -> list[Case]:
    """A user's kernel that has no reference is held to what its first witness computes."""
    if not isinstance(tunable, UserKernel) or tunable.has_reference:
        return tunable.cases()
    cases, witness = tunable.cases(), tunable.witness
    try:
        return answered_by(witness, device, tunable, cases)
    except CannotTell:
        raise
    except TrialError as error:
        raise TrialError(error.failure, f"{config_key(witness)}, {AS_REFERENCE}: {error.message}") from error


def answered_by(
    config: Config, device: Device, tunable: UserKernel, cases: Sequence[Case], timeout: float = WITNESS_SECONDS
) -> list[Case]:
    """The cases, with that config's outputs as the right ones."""
    kernel, completed = tunable.render(config), []
    launcher = device.load(kernel)
    for case in cases:
        limit = timeout + (tunable.flops + kernel.nbytes) / SLOWEST_HOST_FLOPS
        own = case.at(config)
        try:
            arrays = check_within(limit, device, kernel, launcher, own, (0, 0)).arrays
        except TrialError as error:
            if (name := error.message.removeprefix(CHANGED_INPUT)) in own.inputs.keys() - case.inputs.keys():
                cause = f"it writes {name}, which depends on the config, so it needs a reference or verify"
                raise TrialError(error.failure, cause) from None
            raise
        answers = {b.name: np.array(device.download(arrays[b.name])) for b in kernel.with_role(*WRITTEN)}
        if _layout(kernel) != _layout(tunable.render(tunable.default())):
            raise TrialError(Failure.LAUNCH, "its outputs' names, types or shapes differ from the default config's")
        changed = [a for n, a in answers.items() if n not in case.inputs or a.tobytes() != case.inputs[n].tobytes()]
        if not changed:
            raise TrialError(Failure.UNWRITTEN, "it changes no array")
        if is_all_nan(changed):
            raise TrialError(Failure.WRONG, "it gives nothing but NaN")
        completed.append(tunable.expecting(case, answers))
    return completed


def _layout(kernel: Kernel) -> set[tuple[str, str, tuple[int, ...]]]:
    return {(buffer.name, buffer.dtype, buffer.shape) for buffer in kernel.with_role(*WRITTEN)}


def are_alike(ours: Outputs, theirs: Outputs) -> bool:
    return all(case[name].is_met_by(own[name]) for own, case in zip(ours, theirs, strict=True) for name in case)


def described(check: str, tunable: Tunable, config: Config) -> str:
    """With no reference, it names other configs that give the same output."""
    if not isinstance(tunable, UserKernel):
        return check
    if tunable.has_reference:
        return check + ", with verify" * tunable.has_verify
    if others := [each for each in tunable.witnesses if each != config]:
        return f"{check}{AGAINST}{' and '.join(map(config_key, others[:2]))}"
    return f"{check}, with no other config to compare"


def witnesses_in(check: str) -> list[Config]:
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # it comes from a file
        return list(map(config_from_key, re.split("(?<=}) and (?={)", check.partition(AGAINST)[2])))
    return []


def why_not_on_host(tunable: UserKernel, config: Config, device: HostDevice) -> str | None:
    kernel = tunable.render(config)
    if tunable.flops > MOST_HOST_FLOPS or max(len(launch.args) for launch in kernel.launches) > MAX_BUFFERS:
        return f"it is past the CPU's limits of 10^10 FLOPs and {MAX_BUFFERS} arguments"
    try:
        device.load(kernel)
    except TrialError as error:  # NVRTC has taken it, so it uses what only a GPU has
        if re.search(r"\b(asm|__asm__|__asm)\b", only_code(kernel.source)):
            return "the CPU cannot run inline PTX"
        return why_unbuilt(error.message)
    return None
