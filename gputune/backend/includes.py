"""What `#include <...>` finds in a user's kernel. NVRTC has no standard headers, and does not know where CUDA's are."""

import fnmatch
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from gputune.core.macros import KNOBS, defines, knobs_in

FOLDER = Path(__file__).parent / "headers"
INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.M)
UNDEF = re.compile(r"#[ \t]*undef[ \t]+(\w+)")
_C_MATHS = "math.h float.h limits.h stddef.h stdlib.h stdio.h string.h assert.h stdbool.h time.h"
_CPP_MATHS = "cmath cfloat climits cstddef cstdlib cstdio cstring cassert ctime"
# The file of ours that stands in for each.
STANDARD = {
    **dict.fromkeys(f"{_C_MATHS} {_CPP_MATHS}".split(), "gputune_maths.h"),
    **dict.fromkeys(("stdint.h", "cstdint", "inttypes.h", "cinttypes"), "gputune_integers.h"),
    **dict.fromkeys(("type_traits", "limits", "utility", "array", "tuple"), "gputune_library.h"),
    "algorithm": "gputune_algorithm.h",
}
# The package of each of NVIDIA's libraries, by how the names of its headers start.
PACKAGES = {"(cub|cuda|nv|thrust)/": "nvidia-cuda-cccl-cu12", "curand_": "nvidia-curand-cu12"}
USES_LIBCUDACXX = re.compile("|".join([*PACKAGES, "cooperative_groups", "cuda_awbarrier", "cuda_pipeline"]))
# The parts of Thrust and CUB that NVRTC compiles.
THRUST_FOR_KERNELS = re.compile(r"thrust/(functional|pair|tuple|version|iterator/\w+)\.h")
CUB_FOR_KERNELS = re.compile(
    r"^#include <cub/(?:block/|warp/|thread/|util_ptx|util_type|.*(?:modified|counting)_input).*\n", re.M
)
# A knob of such a name is meant for a library.
LIBRARY_SETTING = re.compile(r"_[A-Z_]|(CCCL|CUB|CUDA|LIBCUDACXX|THRUST)_|NDEBUG$")


@cache
def _stand_ins() -> dict[str, str]:
    own = {path.name: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.h"))}
    return own | {name: f"#include <{file}>\n" for name, file in STANDARD.items()}


@cache
def _of_the_host() -> re.Pattern[str]:
    patterns = re.sub("#.*", "", (FOLDER / "of_the_host.txt").read_text(encoding="utf-8")).split()
    return re.compile("|".join(map(fnmatch.translate, patterns)))


def stand_in(header: str) -> str | None:
    """The file of ours that takes its place, if any."""
    return STANDARD.get(header, "gputune_host.h" if _of_the_host().match(header) else None)


def is_found(header: str, folders: Sequence[Path]) -> bool:
    """What NVRTC answers to `__has_include`."""
    return header in _stand_ins() or any((folder / header).is_file() for folder in folders)


def without_knobs(text: str, source: str) -> str:
    """Text that does not see the knobs of `source`, which may be named like a library's own words."""
    undefined = UNDEF.findall(source)  # NVRTC has no push_macro, so these could not be put back as they were
    knobs = {k: v for k, v in knobs_in(source).items() if k not in undefined and not LIBRARY_SETTING.match(k)}
    hidden = "".join(f"#undef {knob}\n" for knob in knobs)
    return f'{hidden}{text}{hidden}#line 1 "{KNOBS}"\n{defines(knobs)}'


def for_nvrtc(source: str, folders: Sequence[Path]) -> tuple[str, dict[str, str]]:
    """The source with each library's #include sent through a header of ours, and the text of all of ours.

    Every line keeps its number, and the compiler reports a header that nobody has.
    """
    headers, uses_thrust = dict(_stand_ins()), bool(re.search(r"\bthrust\s*(::|;)", source))

    def redirected(include: re.Match[str]) -> str:
        if (text := _library_text(include[1], folders, uses_thrust)) is None:
            return include[0]
        headers[name := f"gputune/{include[1]}"] = without_knobs(f'extern "C++" {{\n{text}}}\n', source)
        return f"#include <{name}>"

    return INCLUDE.sub(redirected, source), headers


def _library_text(header: str, folders: Sequence[Path], uses_thrust: bool) -> str | None:
    if not (uses_thrust and THRUST_FOR_KERNELS.fullmatch(header)) and (ours := stand_in(header)):
        return f"#include <{ours}>\n"
    path = next((folder / header for folder in folders if (folder / header).is_file()), None)
    if path is None:
        return None
    text = f"#include <{header}>\n"
    if header == "cub/cub.cuh":
        text = "".join(CUB_FOR_KERNELS.findall(path.read_text(encoding="utf-8")))
    return f"#include <gputune_nvidia.h>\n{text}" if USES_LIBCUDACXX.match(header) else text


def cuda_folders(nvrtc_library: Path) -> list[Path]:
    """Those that came with this NVRTC, as wheels or as a toolkit. If they lack CUB, Thrust and libcu++, CuPy's too."""
    home = nvrtc_library.resolve().parents[1]
    # Not by import, which gives whatever stands in for CuPy. A wheel for CUDA 12 may lie in another site than NVRTC's.
    sites = [home.parents[1], *map(Path, sys.path)] if home.name == "cuda_nvrtc" else []
    wheels = ("cuda_runtime", "cuda_nvcc", "cuda_cccl", "curand")
    found = [site / "nvidia" / wheel / "include" for wheel in wheels for site in sites]
    found += [home / "include", home / "include/cccl"]
    if not any((folder / "cub").is_dir() for folder in found):
        parts = ("libcudacxx", "cub", "thrust")
        found += [Path(site, "cupy/_core/include/cupy/_cccl", part) for site in sys.path for part in parts]
    return [folder for folder in dict.fromkeys(found) if folder.is_dir()]
