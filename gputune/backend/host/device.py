"""The CPU as a device: builds a kernel's source with the host compiler, and launches it on NumPy arrays."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gputune.backend import includes, nvrtc
from gputune.backend.array_kernels import ArrayKernels
from gputune.backend.cache import CompileError, find_compiler, load_library
from gputune.backend.device import Device
from gputune.backend.host.causes import CannotTell
from gputune.backend.host.dialect import for_the_host
from gputune.backend.host.options import is_on, user_options
from gputune.core.errors import Error
from gputune.core.kernel import Kernel, Launch, Launcher, Upload, is_built_in
from gputune.core.trial import Failure, TrialError
from gputune.core.workload import Array

FOLDER = Path(__file__).parent
MAX_BUFFERS = 32
# Without -fno-strict-aliasing, a load through a vector cast can return stale data.
OPTIONS = (
    "-std=c++17",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-w",
    f"-I{FOLDER}",
    f"-I{includes.FOLDER}",
)

_one_launch_at_a_time = threading.Lock()  # the runtime has a single set of fibers


class Traffic(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_longlong)
        for name in ("shared_requests", "bank_conflicts", "global_requests", "global_sectors", "fewest_sectors")
    )


class _LaunchRequest(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("shared_anchor", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_int),
        ("arg_count", ctypes.c_int),
        ("args", ctypes.c_void_p * MAX_BUFFERS),
        ("arg_bytes", ctypes.c_longlong * MAX_BUFFERS),
        ("scalar_bytes", ctypes.c_int * MAX_BUFFERS),
        ("first_block", ctypes.c_longlong),
        ("block_count", ctypes.c_longlong),
        ("backwards", ctypes.c_int),
        ("capability", ctypes.c_int),
        ("flushes", ctypes.c_int),
        ("own_shared", ctypes.c_void_p),
        ("patience", ctypes.c_double),
        ("traffic", Traffic),
        ("doubt", ctypes.c_char_p),
    )


def host_compiler() -> list[str]:
    command = find_compiler("CXX", ("g++", "clang++", "c++"))
    if command is None:
        raise Error("running kernels on the CPU needs a C++ compiler: install g++ 11 or later, or name one in CXX")
    return command


@cache
def _headers() -> tuple[str, ...]:
    return tuple(
        path.read_text(encoding="utf-8") for path in sorted([*FOLDER.glob("*.h"), *includes.FOLDER.glob("*.h")])
    )


@cache
def host_runtime() -> Callable[[Any], bytes | None]:
    source = (FOLDER / "runtime.cpp").read_text(encoding="utf-8")
    launch = load_library([*host_compiler(), *OPTIONS, "-O2"], source, ".cpp", *_headers()).gputune_launch
    launch.restype = ctypes.c_char_p
    return launch


def _exported(entry: str) -> str:
    return entry if entry.isidentifier() else entry.encode().hex()


class HostModule:
    """CUDA source, built for the CPU. With `trace`, launches also count their memory traffic."""

    def __init__(
        self,
        source: str,
        entries: Iterable[str],
        flags: Sequence[str] = (),
        trace: bool = False,
        constants: Iterable[str] = (),
        capability: int = 70,
    ) -> None:
        built_in = is_built_in(source)
        text = "\n".join(
            [
                f'#include "twins.h"\n#line 1 "kernel.cu"\n{source}' if built_in else for_the_host(source, flags),
                *(f"GPUTUNE_EXPORT({_exported(entry)}, {entry})" for entry in sorted(set(entries))),
                *(f"GPUTUNE_VISIBLE void* gputune_find_{name}() {{ return (void*)&{name}; }}" for name in constants),
                "static __thread char gputune_anchor;",
                "GPUTUNE_VISIBLE void* gputune_shared() { return &gputune_anchor; }",
            ]
        )
        options = [*OPTIONS, "-O2", *(["-DGPUTUNE_TRACE"] if trace else [])]
        if not built_in:
            options += [*user_options(host_compiler()[0], source, flags), f"-D__CUDA_ARCH__={10 * capability}"]
            options += map("-D__CUDACC_VER_{}__={}".format, ("MAJOR", "MINOR"), nvrtc.version())
        self._run, self._capability = host_runtime(), capability
        self._flushes = not built_in and is_on("ftz", flags, any("use_fast_math" in flag for flag in flags))
        self.doubt = ""  # why a right output of the launches so far would prove nothing
        try:
            self._library = load_library([*host_compiler(), *options], text, ".cpp", *_headers())
        except CompileError as error:
            raise TrialError(Failure.COMPILE, f"the source does not build for the CPU: {error}") from error
        self._own_shared = None if built_in else self.address_of("gputune_dynamic")

    def address_of(self, variable: str) -> int:
        find = self._library[f"gputune_find_{variable}"]
        find.restype = ctypes.c_void_p
        return int(find())

    def launch(
        self,
        launch: Launch,
        arrays: Sequence[Array],
        backwards: bool = False,
        blocks: range | None = None,
        patience: float = 0,
    ) -> Traffic:
        """`backwards` reverses the order of blocks, warps and lanes. `blocks` runs only those.

        A user's launch that is going to take more seconds than a given `patience` is stopped with CannotTell.
        """
        if isinstance(launch, Upload):
            ctypes.memmove(self.address_of(launch.entry), arrays[0].ctypes.data, arrays[0].nbytes)
            return Traffic()
        arrays = [*arrays, *launch.values]  # type: ignore[list-item]
        if len(arrays) > MAX_BUFFERS:
            raise TrialError(Failure.LAUNCH, f"the CPU runs launches of at most {MAX_BUFFERS} arguments")
        blocks = range(math.prod(launch.grid)) if blocks is None else blocks
        values = [np.asarray(array) for array in arrays]  # which gives a scalar an address
        request = _LaunchRequest(
            entry=ctypes.cast(self._library[f"gputune_call_{_exported(launch.entry)}"], ctypes.c_void_p),
            shared_anchor=ctypes.cast(self._library.gputune_shared, ctypes.c_void_p),
            grid=launch.grid,
            block=launch.block,
            shared_bytes=launch.shared_bytes,
            arg_count=len(arrays),
            args=tuple(array.ctypes.data for array in values),
            arg_bytes=tuple(array.nbytes for array in arrays),
            scalar_bytes=tuple(array.nbytes if isinstance(array, np.generic) else 0 for array in arrays),
            first_block=blocks.start,
            block_count=len(blocks),
            backwards=backwards,
            capability=self._capability,
            flushes=self._flushes,
            own_shared=self._own_shared,
            patience=patience if self._own_shared else 0,
        )
        with _one_launch_at_a_time:
            problem, doubt = self._run(ctypes.byref(request)), request.doubt.decode(errors="replace")
        if doubt:
            self.doubt = f"the CPU cannot tell what a GPU makes of {doubt}"
        if problem == b"":
            raise CannotTell(Failure.FAULT, self.doubt)
        if problem:
            raise TrialError(Failure.FAULT, f"{launch.entry}: {problem.decode()}")
        traffic: Traffic = request.traffic
        return traffic


class HostDevice(Device):
    def __init__(self, backwards: bool = False, capability: int = 70) -> None:
        self.backwards = backwards
        self.doubt = ""  # as in HostModule, for all its kernels
        self.patience = 0.0  # as in HostModule.launch
        self._capability = capability  # for the tensor cores' rounding, and a user's tests of __CUDA_ARCH__

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Aligned like a GPU's allocation."""
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        raw = np.empty(nbytes + 256, np.uint8)
        start = -raw.ctypes.data % 256
        return raw[start : start + nbytes].view(dtype).reshape(shape)

    def upload(self, array: Array, values: Array) -> None:
        array[...] = values

    def download(self, array: Array) -> Array:
        return array

    def holds(self, array: Array) -> bool:
        return array.flags.c_contiguous and array.flags.aligned

    def synchronize(self) -> None:
        pass

    @property
    def arrays(self) -> ArrayKernels:
        return _array_kernels()

    def load(self, kernel: Kernel, cubin: Path | None = None) -> Launcher:
        entries, constants = ([launch.entry for launch in each] for each in (kernel.launches, kernel.uploading))
        module = HostModule(kernel.source, entries, kernel.flags, constants=constants, capability=self._capability)

        def run(launch: Launch, arrays: Sequence[Array]) -> Traffic:
            traffic = module.launch(launch, arrays, self.backwards, patience=self.patience)
            self.doubt = self.doubt or module.doubt
            return traffic

        return run


@cache
def _array_kernels() -> ArrayKernels:
    return ArrayKernels(HostDevice().load)
