"""What a user's file gets from nvcc without asking, or by way of a header that is skipped here."""

import re
from collections.abc import Sequence

from gputune.backend.includes import INCLUDE, stand_in
from gputune.templates.user_source import only_code

LONG_LONG = re.compile(
    r"\blong\s+long\s+(?:\w+\s+){0,2}u?int(?:64|ptr)_t\s*;|\bu?int64_t\s*=[\w\s]*long\s+long[\w\s]*;"
)
DECLARED = re.compile(r"\b(?:define|struct|class)\s+(\w+)|(?:\btypedef\b[^;<{]*\W|}\s*)(\w+)\s*;|\b(\w+)\s*=(?!=)")
# How the name of a header that the file includes has to start, the words that the file uses, and what they need.
IMPLIED = (
    ("", r"u?int(?:\d+|ptr)_t|U?INT\d+_(?:MAX|MIN|C)", "#include <stdint.h>"),
    ("", "ulong", "typedef unsigned long ulong;"),
    ("", "ssize_t", "typedef long ssize_t;"),
    ("", "(?<=std::)(?:numeric_limits|is_same|is_same_v|enable_if|pair|make_pair|array)", "#include <utility>"),
    ("", "(?<=std::)(?:min|max)", "#include <algorithm>"),
    ("cublas", r"(?:__)?half\w*", "#include <cuda_fp16.h>"),
    ("cublas", r"__nv_bfloat16\w*", "#include <cuda_bf16.h>"),
    (("cublas", "cufft", "cusolver", "cusparse"), r"cu(?:fft)?(?:Float|Double)?Complex", "#include <cuComplex.h>"),
    ("cufft", "cufft(?:Double)?Complex", "typedef float2 cufftComplex; typedef double2 cufftDoubleComplex;"),
    ("cufft", "cufft(?:Double)?Real", "typedef float cufftReal; typedef double cufftDoubleReal;"),
)


def with_implied(source: str, flags: Sequence[str]) -> str:
    """Only what it uses and does not declare, as a file that was written for NVRTC may have its own."""
    code, headers = only_code(source), INCLUDE.findall(source)
    own = {name for names in DECLARED.findall(code) for name in names} | set(re.findall(r"-D(\w+)", " ".join(flags)))
    if re.search(r"\bnamespace\s+std\s*{", code):
        code = code.replace("std::", "")
    included = _files(source)
    lines = ["#define GPUTUNE_LONG_LONG"] * bool(LONG_LONG.search(code))
    for header, words, line in IMPLIED:
        is_implied = not _files(line) & included and any(each.startswith(header) for each in headers)
        if is_implied and set(re.findall(rf"\b(?:{words})\b", code)) - own:
            lines.append(line)
    return "\n".join([*lines, '#line 1 "kernel.cu"', source])


def _files(source: str) -> set[str]:
    return {stand_in(header) or header for header in INCLUDE.findall(source)}
