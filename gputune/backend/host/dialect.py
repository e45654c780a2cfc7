"""The few changes that make a user's CUDA source C++ for the host compiler."""

import re
from collections.abc import Iterator, Sequence

from gputune.backend.implied import with_implied
from gputune.backend.includes import INCLUDE, is_found, stand_in
from gputune.backend.nvrtc import header_folders
from gputune.core.macros import HAS_INCLUDE

# The header of ours for each of CUDA's. ordinary.h has all that the first ones declare.
TWINS = {
    **dict.fromkeys(("cuda_runtime.h", "device_launch_parameters.h", "device_functions.h"), "ordinary.h"),
    **dict.fromkeys(("vector_types.h", "vector_functions.h", "math_constants.h"), "ordinary.h"),
    **dict.fromkeys(("cuda_fp16.h", "cuda_bf16.h"), "halves.h"),
    **dict.fromkeys(("cooperative_groups.h", "cooperative_groups/reduce.h"), "groups.h"),
    "cuComplex.h": "complex_numbers.h",
}
# So that the file's #ifs take the branches that a GPU runs.
AS_NVRTC = ("-D__CUDACC_RTC__", "-U__GNUC__", "-U__clang__", "-U__linux__", "-U__unix__", "-U__x86_64__")
ARGUMENT = r"\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
ALIGNAS = re.compile(rf"\b(__shared__\s+)(alignas{ARGUMENT})")  # which C++ wants first
NOT_THE_TYPE = re.compile(
    rf"\b(?:__align__|__builtin_align__|__attribute__|alignas){ARGUMENT}|\b(?:extern|__shared__|__device__)\b"
)
EXTERN_SHARED = re.compile(r"(\bvolatile\s+)?\b(?:extern|__shared__)\b([^;{}=\[]*?)(\w+)\s*\[\s*\]([^;{}=]*);")


def for_the_host(source: str, flags: Sequence[str]) -> str:
    """Our headers come first, out of the reach of the user's macros.

    Any other header is made to fail: one of a CUDA toolkit that is installed would declare what nothing defines.
    """
    source = with_implied(source, flags)
    source = HAS_INCLUDE.sub(lambda match: str(int(is_found(match[2], header_folders()))), source)
    twins = {header: TWINS.get(header) or stand_in(header) for header in INCLUDE.findall(source)}
    first = [f'#include "{twin}"' for twin in ("ordinary.h", *twins.values()) if twin]
    source = INCLUDE.sub(lambda match: "" if twins[match[1]] else f'#include "no twin of {match[1]}"', source)
    source = ALIGNAS.sub(r"\2 \1", EXTERN_SHARED.sub(_as_pointer, source))
    settings = re.findall(r"\A#define GPUTUNE_LONG_LONG", source)
    return "\n".join([*settings, *first, *_macros([*AS_NVRTC, *flags]), source])


def _as_pointer(match: re.Match[str]) -> str:
    """C++ has no array of unknown size that the launch sizes."""
    if not {"extern", "__shared__"} <= set(re.findall(r"\w+", match[0])):
        return match[0]
    element, rows = (NOT_THE_TYPE.sub("", part) for part in ((match[1] or "") + match[2], match[4]))
    return f"auto* const {match[3]} = reinterpret_cast<{element} (*){rows}>(gputune_dynamic);"


def _macros(flags: Sequence[str]) -> Iterator[str]:
    """NVRTC's -D and -U, as directives."""
    for flag in flags:
        if found := re.fullmatch(r"(?:-D|--define-macro=)\s*([^=]+)(?:=(.*))?", flag):
            yield f"#define {found[1]} {'1' if found[2] is None else found[2]}"
        elif found := re.fullmatch(r"(?:-U|--undefine-macro=)\s*(\w+)", flag):
            yield f"#undef {found[1]}"
