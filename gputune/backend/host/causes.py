"""Why the CPU cannot judge a user's kernel, in the user's words."""

import re

from gputune.core.trial import TrialError

# What the host compiler's first error may mention, and what that belongs to.
LACKING = (
    (r"no twin of (cub/\S+?):", "CUB"),
    (r"no twin of (curand\S+?):", "cuRAND"),
    (r"no twin of (mma\.h):", "WMMA"),
    (r"'(cuda(?:Texture|Surface)Object_t|texture|(?:tex|surf)(?:[123]D|Cubemap)\w*)'", "textures and surfaces"),
)


class CannotTell(TrialError):
    """The kernel does something whose result on a GPU the CPU does not know. That is no verdict on the kernel."""


def why_unbuilt(message: str) -> str:
    """From the host compiler's errors about a source that NVRTC has taken."""
    error = message.split("failed: ", 1)[-1].splitlines()[0]
    for pattern, feature in LACKING:
        if found := re.search(pattern, error):
            return f"the CPU cannot run {feature} ({found[1]})"
    if found := re.search(r"no twin of (\S+?):|'(\w+)' (?:was not declared|is not a member|does not name)", error):
        return f"the CPU lacks {found[1] or found[2]}"
    return f"the CPU cannot run it ({error[:200]})"
