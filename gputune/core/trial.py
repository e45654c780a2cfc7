"""What trying one config comes to."""

import re
from dataclasses import dataclass
from enum import StrEnum

from gputune.core.kernel import Kernel

MEASURED = "measured"
ESTIMATED = "estimated"
DEFAULT = "default"
CUSTOM = "custom"  # the op of a user's kernel
UNCHECKED = "unchecked"  # starts the `check` of a kernel that the CPU cannot run


class Failure(StrEnum):
    COMPILE = "compile"  # the source did not render or compile
    ARGUMENTS = "arguments"  # they do not suit the kernel's parameters
    LAUNCH = "launch"  # it asks for more than the GPU allows
    MEMORY = "memory"  # its buffers do not fit the device
    BUSY = "busy"  # they would, but too little memory was free: no verdict on the config
    WRONG = "wrong"  # the output differs from the reference
    UNWRITTEN = "unwritten"  # some or all of the output was never written
    FAULT = "fault"  # an illegal access, or a crash
    TIMEOUT = "timeout"
    EXCEPTION = "exception"  # a FunctionTask's measure raised, or returned no time


AS_REFERENCE = "which serves as the reference"  # in the message of a failure that is another config's
# Where a reason may be the config's or the machine's, the messages that show it to be the config's.
ITS_OWN = {
    Failure.COMPILE: r".*(\(\d+\): error|#error|ptxas.* error|is not in the source|is it __global__)",
    Failure.MEMORY: "its buffers take",
    Failure.FAULT: r"(?!the worker process died|cuda_?error)|cuda_?error_?(illegal|misaligned|assert)",
}


def is_final(failure: str | None, message: str) -> bool:
    """Whether the config itself caused the failure. It goes by what records hold, so it serves for old ones too."""
    if failure in (Failure.BUSY, Failure.TIMEOUT, Failure.EXCEPTION) or AS_REFERENCE in message:
        return False
    return failure not in ITS_OWN or re.match(ITS_OWN[Failure(failure)], message, re.IGNORECASE) is not None


class TrialError(Exception):
    """A candidate failed, and the run goes on."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(failure, message)
        self.failure = failure
        self.message = message

    def __str__(self) -> str:
        return f"{self.failure}: {self.message}"


@dataclass(frozen=True)
class Outcome:
    """Either `seconds` or `failure` is set."""

    seconds: float | None = None
    failure: Failure | None = None
    message: str = ""
    spread: float | None = None  # interquartile range of the samples, in seconds
    samples: int = 0  # how many there were, where that is known
    repack_seconds: float | None = None  # the launches marked `once`
    check: str = ""  # how the output was checked; empty if it was not
    kernel: Kernel | None = None
    gpu: tuple[str, str, str] | None = None  # the host, UUID and driver of the GPU that timed it

    @classmethod
    def of(cls, error: TrialError) -> "Outcome":
        return cls(failure=error.failure, message=error.message)
