"""Builds an exported model's C code over a mock driver, which runs each launch on the CPU emulator."""

import functools
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gputune.backend.cache import load_library
from gputune.backend.host import device
from gputune.exports.folder import read_folder
from gputune.library.checks.verdicts import code_digest
from gputune.plan.plan import values_of

DATA = Path(__file__).parents[1] / "data"
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def cuda_include():
    places = [Path(entry, "nvidia", part, "include") for entry in sys.path for part in ("cuda_runtime", "cu13")]
    return next(place for place in [*places, Path("/usr/local/cuda/include")] if (place / "cuda.h").exists())


def emulator():
    """The path of the library that mock_gpu.c needs."""
    included = [path.read_text() for pattern in ("*.h", "*.cpp") for path in sorted(device.FOLDER.glob(pattern))]
    # An export has a gputune_launch too, which must not take the place of the emulator's.
    command = [*device.host_compiler(), *device.OPTIONS, "-O2", "-Wl,-Bsymbolic"]
    return load_library(command, (DATA / "mock_emulator.cpp").read_text(), ".cpp", *included)._name


def as_checked(folder, cache, names=None):
    """The environment in which these of an export's kernels, or all, have passed on the mock drivers' GPU before."""
    cache.mkdir(exist_ok=True)
    for entry in read_folder(folder).entries:
        if names is None or entry.name in names:
            (cache / f"{code_digest(entry.kernel, entry.cubin)}.{zlib.crc32(b'Mock GPU'):08x}.passed").touch()
    return {"GPUTUNE_CACHE": str(cache)}


class CModel:
    """An export's example, or another `main`, built in the folder `work`. `faults` are as for the stand-in."""

    def __init__(self, folder, work, sanitize=False, main=None, faults=()):
        self.faults = faults
        self.folder, self.work = Path(folder).absolute(), Path(work).absolute()
        entries, self.plan = read_folder(self.folder)
        self.kernels = {entry.name: entry.kernel for entry in entries}
        self.probed = {entry.name for entry in entries if entry.probes}
        self.target, self.program = entries[0].target, self.work / "program"
        [header] = self.folder.glob("*_model.h")
        runtime = self.folder / header.name.replace("_model.h", ".c")
        gcc = ["gcc", f"-I{cuda_include()}", f"-I{self.folder}", f"-I{DATA}"]
        gcc += SANITIZERS if sanitize else ["-O1"]
        counted = ["-Dmalloc=mock_malloc", "-Dcalloc=mock_calloc"]
        subprocess.run([*gcc, *counted, "-c", runtime, "-o", self.work / "runtime.o"], check=True)
        sources = [main or self.folder / "model_example.c", DATA / "mock_gpu.c", self.work / "runtime.o", emulator()]
        subprocess.run([*gcc, *sources, "-o", self.program, "-pthread", "-ldl"], check=True)

    def sizes_of(self, inputs):
        shapes = [np.shape(inputs[port.name]) for port in self.plan.inputs]
        lengths = {length for shape in shapes for length in shape}
        for sizes in itertools.product(lengths, repeat=len(self.plan.sizes)):
            route = self.plan.route(sizes)
            if route and shapes == [values_of(each, sizes) for each in route.shapes[: len(shapes)]]:
                return sizes
        raise ValueError(f"the model takes no inputs of the shapes {shapes}")

    def write_inputs(self, inputs, folder):
        paths = [folder / f"input{at}.bin" for at in range(len(self.plan.inputs))]
        for port, path in zip(self.plan.inputs, paths, strict=True):
            path.write_bytes(np.asarray(inputs[port.name], port.dtype).tobytes())
        return paths

    def start(self, *arguments, expected=(), **settings):
        """Runs the program to its end. Only the kernels that the plan has for the `expected` sizes can be launched."""
        used = {call.kernel for sizes in expected for call, _ in self.plan.launches(sizes)}
        used |= {call.kernel for call in self.plan.setup}
        # Two kernels with the same cubin are one to the driver, which takes the first.
        names = sorted(self.kernels, key=lambda name: name not in used)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            (self.work / "index").write_text("".join(threads.map(lambda name: self._lines(name, name in used), names)))
        # GCC 12's leak check misjudges where a loaded library's thread-local storage lies, and crashes.
        settings["ASAN_OPTIONS"] = "intercept_tls_get_addr=0"
        settings = as_checked(self.folder, self.work / "cache", self.kernels.keys() - (used & self.probed)) | settings
        gpu = {"MOCK_CAPABILITY": self.target.capability, "MOCK_SHARED_BYTES": self.target.shared_per_block}
        settings = {name: str(value) for name, value in ({"MOCK_INDEX": self.work / "index"} | gpu | settings).items()}
        command = [self.program, *map(str, arguments)]
        return subprocess.run(command, env=settings, capture_output=True, text=True, errors="replace", check=False)

    def _lines(self, name, used):
        kernel = self.kernels[name]
        entries = {
            launch.entry: f"{launch.entry} {len(launch.args)} {len(launch.scalars)}" for launch in kernel.launches
        }
        source = functools.reduce(lambda text, fault: text.replace(*fault), self.faults, kernel.source)
        library = device.HostModule(source, entries, kernel.flags)._library._name if used else "-"
        return "".join(
            f"{line}\n" for line in (self.folder / f"{name}.cubin", library, len(entries), *entries.values())
        )

    def run(self, inputs):
        """The example's outputs, in the shapes that it prints."""
        sizes = self.sizes_of(inputs)
        named = [f"{name}={size}" for (name, _, _), size in zip(self.plan.sizes, sizes, strict=True)]
        files = self.write_inputs(inputs, self.work)
        done = self.start(self.folder, *files, *named, "--out", self.work, "--runs", 0, expected=[sizes])
        assert (done.returncode, done.stderr) == (0, ""), f"status {done.returncode}: {done.stderr}"
        return [
            np.fromfile(self.work / f"output{at}.bin", dtype).reshape(json.loads(shape))
            for at, dtype, shape in re.findall(r"^output (\d+): (\w+) (\[.*?\])", done.stdout, re.MULTILINE)
        ]


def run_in_c(export_folder, inputs, sanitize=False):
    with tempfile.TemporaryDirectory() as work:
        return CModel(export_folder, work, sanitize).run(inputs)


def serve(folder, work, requests):
    """Runs model_service.c under the sanitizers. Gives its figures, and each request's answer from each thread."""
    service = CModel(folder, work, sanitize=True, main=DATA / "model_service.c")
    plan, sizes = service.plan, list(map(service.sizes_of, requests))
    places = [work / f"request{number}" for number in range(len(requests))]
    for place, inputs, values in zip(places, requests, sizes, strict=True):
        place.mkdir()
        service.write_inputs(inputs, place)
        np.array(values, np.int64).tofile(place / "sizes.bin")
    done = service.start(folder, *places, expected=sizes)
    assert (done.returncode, done.stderr) == (0, ""), f"status {done.returncode}: {done.stderr}"

    def answer(place, values, thread):
        if (error := place / f"thread{thread}_error.txt").exists():
            return error.read_text()
        shapes = plan.route(values).shapes[len(plan.inputs) :]
        return [
            np.fromfile(place / f"thread{thread}_output{at}.bin", port.dtype).reshape(values_of(shape, values))
            for at, (port, shape) in enumerate(zip(plan.outputs, shapes, strict=True))
        ]

    figures = {name: int(value) for name, value in map(str.split, done.stdout.splitlines())}
    return figures, [[answer(*each, thread) for thread in (0, 1)] for each in zip(places, sizes, strict=True)]
