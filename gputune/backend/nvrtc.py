"""Builds cubins with NVRTC, which needs no GPU.

The library is opened by its path. Loaders that go by name take whichever NVRTC the process already holds,
and PyTorch brings NVRTC 13, which cannot compile for the V100.
"""

import ctypes
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gputune.backend import includes, signature
from gputune.backend.cache import cache_path, read_cached, read_sealed, write_cached, write_sealed
from gputune.backend.implied import with_implied
from gputune.core.errors import Error
from gputune.core.kernel import CONSTANT, USERS_FILE, Kernel, Usage, launch_problem
from gputune.core.macros import KNOBS
from gputune.core.target import Target
from gputune.core.trial import Failure, TrialError

OLDEST = (12, 6)
INSTALL = "pip install 'nvidia-cuda-nvrtc-cu12>=12.6'"
# These change no instruction, and have the compiler write where a records file says.
WRITING_FLAG = re.compile(r"\s*-+([a-z-]*pch|(fdevice-)?time|(Xptxas|ptxas-options).*\W-+(o|output\S*)\b)")
# The last such line before the next error or warning has the outermost use of a template.
INSTANTIATED = r"(?:\n(?!\S.*: (?:error|warning)).*)*\n .*instantiation of .* at line (\d+) of (.+)"
HINTS = (
    *((f'open source file "{start}', f"run: pip install {name}") for start, name in includes.PACKAGES.items()),
    ("open source file", "name its folder in `include`; if only host code needs it, put it inside #ifndef GPUTUNE"),
    (r'identifier "cuda[A-Z]|namespace "std" has no|namespace scope variable', "put host code inside #ifndef GPUTUNE"),
    (
        'namespace "cub.* has no',
        "kernels get CUB's block, warp and thread parts, from the package nvidia-cuda-cccl-cu12",
    ),
    ("texture is not a template", "CUDA 12 has no texture references; pass the array as a pointer"),
    (r'identifier "__shfl(_up|_down|_xor)?" is', "since Volta, shuffles end in _sync and take a mask first"),
    ("expected an identifier", "each knob is a macro, so a variable of its name belongs inside #ifndef"),
)


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    usage: Mapping[str, Usage]  # by entry
    symbols: tuple[tuple[str, str], ...] = ()  # as in Kernel

    def linked(self, kernel: Kernel) -> Kernel:
        return replace(kernel, symbols=self.symbols)

    def file(self, kernel: Kernel) -> Path:
        """The cubin as a file named by its contents, with its source beside it for profilers and debuggers."""
        path = cache_path(".cubin", self.cubin)
        source = kernel.source if kernel.is_built_in else f"{kernel.source}\n// flags: {json.dumps(kernel.flags)}\n"
        for file, data in ((path.with_suffix(".cu"), source.encode()), (path, self.cubin)):
            if read_cached(file) != data:
                write_cached(file, data)
        return path


class _Compiled(NamedTuple):
    image: bytes
    log: str
    mangled: dict[str, str]  # by expression


def _library_path() -> str:
    """The CUDA 12 wheel if it is installed, or else whatever NVIDIA's finder turns up."""
    wheels = [Path(folder, "nvidia/cuda_nvrtc/lib/libnvrtc.so.12") for folder in sys.path]
    if found := next((path for path in wheels if path.exists()), None):
        return str(found)
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError) as error:
        raise Error(f"NVRTC was not found; install it with: {INSTALL}") from error


@cache
def _library() -> ctypes.CDLL:
    path = _library_path()
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise Error(f"NVRTC at {path} does not load ({error}); reinstall it with: {INSTALL}") from error


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    count = ctypes.c_int()
    _library().nvrtcGetNumSupportedArchs(ctypes.byref(count))
    found = (ctypes.c_int * count.value)()
    _library().nvrtcGetSupportedArchs(found)
    return list(found)


def header_folders() -> list[Path]:
    return includes.cuda_folders(Path(_library_path()))


def compiler_name() -> str:
    return "NVRTC {}.{}".format(*version())


def supporting_compiler(target: Target) -> str:
    """The compiler's name. If it lacks the target, one clear error in place of a failure for every trial."""
    if version() < OLDEST:
        raise Error(f"{compiler_name()} is too old; install a newer one with: {INSTALL}")
    if target.capability not in architectures():
        mend = f"install NVRTC 12 with: {INSTALL}" if target.capability < max(architectures()) else "upgrade it"
        raise Error(f"{compiler_name()} cannot compile for {target.name} ({target.arch}); {mend}")
    return compiler_name()


def build(kernel: Kernel, target: Target) -> Binary:
    """The kernel's cubin, from the cache if it is there, checked against the target's limits."""
    supporting_compiler(target)
    _require_launchable(kernel, target, None)
    recipe = _expressions(kernel), () if kernel.is_built_in else (_with_headers(kernel), header_folders())
    path = cache_path(".compiled", kernel.source, kernel.flags, target.arch, version(), recipe)
    if (stored := read_sealed(path)) is None:
        compiled = _compile(kernel, target.arch, "CUBIN")
        write_sealed(path, json.dumps(compiled[1:]).encode() + b"\n" + compiled.image)
    else:
        described, _, cubin = stored.partition(b"\n")
        compiled = _Compiled(cubin, *json.loads(described))
    symbols, figures = _symbols(kernel, compiled), parse_usage(compiled.log)
    usage = {}
    for entry in (launch.entry for launch in kernel.launches):
        if dict(symbols).get(entry, entry) not in figures:
            raise TrialError(Failure.COMPILE, f"ptxas gave no figures for {entry}; is it __global__?")
        usage[entry] = figures[dict(symbols).get(entry, entry)]
    _require_launchable(kernel, target, usage)
    return Binary(compiled.image, usage, symbols)


def build_ptx(kernel: Kernel) -> Binary:
    """For a GPU that is newer than the compiler: the driver translates it."""
    compiled = _compile(kernel, f"compute_{max(architectures())}", "PTX")
    return Binary(compiled.image.rstrip(b"\0"), {}, _symbols(kernel, compiled))


def _user_names(kernel: Kernel) -> list[str]:
    names = [*(launch.entry for launch in kernel.launches), *(buffer.name for buffer in kernel.with_role(CONSTANT))]
    return [] if kernel.is_built_in else list(dict.fromkeys(names))


def _expressions(kernel: Kernel) -> list[str]:
    """Those whose mangled names are needed."""
    return [expression for name in _user_names(kernel) for expression in (f"&{name}", signature.probe(name))]


def _symbols(kernel: Kernel, compiled: _Compiled) -> tuple[tuple[str, str], ...]:
    """Raises unless the arguments suit the parameters."""
    names, mangled = _user_names(kernel), compiled.mangled
    found = {name: signature.parameters(mangled[signature.probe(name)]) for name in names}
    if found and (problem := signature.mismatch(kernel, found)):
        raise TrialError(Failure.ARGUMENTS, problem)
    return tuple((name, mangled[f"&{name}"]) for name in names if mangled[f"&{name}"] != name)


def parse_usage(log: str) -> dict[str, Usage]:
    usage = {}
    for section in log.split("Compiling entry function '")[1:]:
        registers = re.search(r"Used (\d+) registers", section)
        spills = re.search(r"(\d+) bytes spill stores, (\d+) bytes spill loads", section)
        shared = re.search(r"(\d+) bytes smem", section)
        if registers and spills:
            entry = section.partition("'")[0]
            usage[entry] = Usage(int(registers[1]), int(spills[1]) + int(spills[2]), int(shared[1]) if shared else 0)
    return usage


def _require_launchable(kernel: Kernel, target: Target, usage: Mapping[str, Usage] | None) -> None:
    if problem := launch_problem(kernel, target, usage):
        raise TrialError(Failure.LAUNCH, problem)


def _texts(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = list(map(os.fsencode, texts))
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _with_headers(kernel: Kernel) -> tuple[str, dict[str, str]]:
    if kernel.is_built_in:
        return kernel.source, {}
    return includes.for_nvrtc(with_implied(kernel.source, kernel.flags), header_folders())


def _compile(kernel: Kernel, arch: str, product: str) -> _Compiled:
    library, program = _library(), ctypes.c_void_p()
    options = [
        *(flag for flag in kernel.flags if not WRITING_FLAG.match(flag)),
        f"--gpu-architecture={arch}",
        "--ptxas-options=-v",
    ]
    if version() >= (12, 9):
        options.append("--no-cache")  # a hit in NVRTC's own cache prints no ptxas figures
    source, headers = _with_headers(kernel)
    if headers:
        options += ["--pre-include=gputune_types.h"]
        options += [f"--include-path={folder}" for folder in header_folders()]

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        library[f"nvrtcGet{what}"](program, data)
        return data.raw

    def mangled(expression: str) -> str:
        name = ctypes.c_char_p()
        library.nvrtcGetLoweredName(program, expression.encode(), ctypes.byref(name))
        return (name.value or b"").decode()

    given = (source.encode(), b"kernel.cu", len(headers), _texts(headers.values()), _texts(headers))
    if status := library.nvrtcCreateProgram(ctypes.byref(program), *given):
        raise TrialError(Failure.COMPILE, f"NVRTC refused the source with status {status}")
    try:
        for expression in _expressions(kernel):
            library.nvrtcAddNameExpression(program, expression.encode())
        status = library.nvrtcCompileProgram(program, len(options), _texts(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            errors = _errors(log, kernel.source.startswith(USERS_FILE))
            raise TrialError(Failure.COMPILE, errors or f"NVRTC failed with status {status}")
        if clash := re.search(rf'^(.*): warning.* macro "(\w+)" \(declared at line \d+ of {KNOBS}\)', log, re.M):
            raise TrialError(Failure.COMPILE, f"{clash[1]}: error: it defines the knob {clash[2]}; put that in #ifndef")
        log = re.sub(r".*Compile time.*\n?", "", log)  # so that the cache's file is the same each time
        return _Compiled(fetch(product), log, {each: mangled(each) for each in _expressions(kernel)})
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _errors(log: str, is_users_file: bool) -> str:
    """The first few, without the lines of source that they quote. One about a name that we asked for says so."""
    lines = [line for line in log.splitlines() if re.match(r"\S.*\b(error|fatal)\b.*:", line)]
    in_source = [line for line in lines if not line.startswith("__nv_name_map")]
    asked = [f"the entry or a constant is not in the source: {line.partition('error: ')[2]}" for line in lines[:1]]
    if in_source and (use := re.match(INSTANTIATED, log.partition(in_source[0])[2])):
        in_source[0] += f" (in a template that is used at {use[2]}({use[1]}))"
    if in_source and is_users_file:
        in_source[0] += next((f" ({hint})" for pattern, hint in HINTS if re.search(pattern, in_source[0])), "")
    return "\n".join(in_source[:5] or asked) or log
