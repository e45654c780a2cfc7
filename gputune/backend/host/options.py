"""The host compiler's options for a user's kernel. They bring it near to a GPU, and have it watched for the rest."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

# undefined.h and conversions.h have the handlers.
CHECKS = "alignment bounds shift-exponent integer-divide-by-zero signed-integer-overflow float-cast-overflow"
VOLATILE = ("-fsanitize=thread", "--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0")
# A conversion has to stay behind its check. g++ fuses multiplications with additions only with the last of these.
GCC = ("-fno-tree-loop-im", "-fno-tree-sink", "-fno-move-loop-invariants", "-fexpensive-optimizations")


def user_options(compiler: str, source: str, flags: Sequence[str]) -> list[str]:
    """`flags` are NVRTC's."""
    is_gcc = "clang" not in Path(compiler).resolve().name
    watched = [f"-fsanitize{how}={check}" for check in CHECKS.split() for how in ("", "-recover")]
    watched += VOLATILE if is_gcc and re.search(r"\bvolatile\b", source) else ()
    options = ["-O1", "-fno-wrapv", "-fno-threadsafe-statics", *(GCC if is_gcc else ())]
    options += [f"-Wp,{option}" for option in watched]  # past the driver, which would link the sanitizers' libraries
    options += [f"-ffp-contract={'fast' if is_on('fmad', flags, True) else 'off'}", *(["-mfma"] if _x86_fma() else [])]
    spelt = (flag.replace("--std=", "-std=") for flag in flags)
    return options + [flag for flag in spelt if flag.startswith("-std=c++2")]


def is_on(setting: str, flags: Sequence[str], default: bool) -> bool:
    """One of NVRTC's, such as -ftz=true."""
    values = re.findall(rf"-{setting}[= ](true|false)\b", " ".join(flags))
    return values[-1] == "true" if values else default


@cache
def _x86_fma() -> bool:
    about = Path("/proc/cpuinfo")
    return os.uname().machine == "x86_64" and about.exists() and "fma" in about.read_text(encoding="utf-8").split()
