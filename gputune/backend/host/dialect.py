"""The few changes that make a user's CUDA source C++ for the host compiler."""

import re
from collections.abc import Sequence

from gputune.backend.cache import cache_path, read_cached, write_cached
from gputune.backend.includes import INCLUDE, stand_in, without_knobs

# The header of ours for each of CUDA's. ordinary.h has all that the first ones declare.
TWINS = {
    **dict.fromkeys(("cuda_runtime.h", "device_launch_parameters.h", "device_functions.h"), "ordinary.h"),
    **dict.fromkeys(("vector_types.h", "vector_functions.h", "math_constants.h"), "ordinary.h"),
    **dict.fromkeys(("cuda_fp16.h", "cuda_bf16.h"), "halves.h"),
    **dict.fromkeys(("cooperative_groups.h", "cooperative_groups/reduce.h"), "groups.h"),
    "cuComplex.h": "complex_numbers.h",
}
ALIGNED = r"(?:__align__|alignas)\s*\((?:[^()]|\([^()]*\))*\)"
ALIGNAS = re.compile(r"(?<=__shared__ )alignas\s*\(")
EXTERN_SHARED = re.compile(r"(?:\bvolatile\s+)?\b(?:extern|__shared__)\b([^;{}=\[]*?)(\w+)\s*\[\s*\]([^;{}=]*);")


def for_the_host(source: str) -> str:
    """Any other header is made to fail: one of a CUDA toolkit that is installed would declare what nothing defines."""
    source = INCLUDE.sub(lambda match: f'#include "{_twin(match[1], source)}"', source)
    source = EXTERN_SHARED.sub(_as_pointer, source)
    return ALIGNAS.sub("__align__(", source)  # which, unlike alignas, may follow __shared__


def _twin(header: str, source: str) -> str:
    """A file that includes it without the knobs, so that each line of the source keeps its number."""
    if not (twin := TWINS.get(header) or stand_in(header)):
        return f"no twin of {header}"
    text = without_knobs(f"#include <{twin}>\n", source).encode()
    if read_cached(path := cache_path(".h", text)) != text:
        write_cached(path, text)
    return str(path)


def _as_pointer(match: re.Match[str]) -> str:
    """C++ has no array of unknown size that the launch sizes."""
    if not {"extern", "__shared__"} <= set(re.findall(r"\w+", match[0])):
        return match[0]
    element, rows = (re.sub(rf"{ALIGNED}|\b(?:extern|__shared__|__device__)\b", "", part) for part in match.group(1, 3))
    return f"auto* const {match[2]} = reinterpret_cast<{element} (*){rows}>(gputune_dynamic);"


def shared_options(flags: Sequence[str]) -> list[str]:
    """Those of NVRTC's that the host compiler needs too."""
    spelt = (re.sub("^--define-macro=", "-D", flag).replace("--std=", "-std=") for flag in flags)
    return [flag for flag in spelt if flag.startswith(("-D", "-U", "-std=c++2"))]
