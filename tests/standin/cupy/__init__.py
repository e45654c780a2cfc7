"""A stand-in for CuPy that launches on the CPU, so that the GPU path runs in tests. It proves nothing about CuPy.

Time is made up: each launch advances a counter by an amount that depends on its source. Settings come from the JSON
file named in STANDIN, which is read afresh when it changes, so that a test can break a device in the middle of a run.
"""

import ctypes
import functools
import json
import os
import re
import subprocess
import time
import zlib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gputune.backend import driver
from gputune.backend.array_kernels import ENTRIES
from gputune.backend.host.device import HostDevice, HostModule
from gputune.core.kernel import Launch

from . import cuda
from ._memory import Borrowed, mapped, returned

__version__ = "stand-in"

counts = Counter()  # bytes "transferred" to and from the host, those "allocated", and each entry's launches


def __getattr__(name):
    return getattr(np, name)


def settings():
    return _parsed(os.environ["STANDIN"], os.stat(os.environ["STANDIN"]).st_mtime_ns)  # noqa: PTH116 (quicker)


@functools.lru_cache(1)
def _parsed(path, version):
    return json.loads(Path(path).read_text())


def _plain(value):
    return mapped(lambda array: array.view(np.ndarray), ndarray, value)


def _compile():
    """What CuPy does for each of its own operators."""
    if settings()["gpus"][cuda.runtime.getDevice()][1] < min(cuda.nvrtc.getSupportedArchs()):
        raise cuda.compiler.CompileException("nvrtc: error: invalid value for --gpu-architecture (-arch)")


def _operation(function, *args, **kwargs):
    """Runs a NumPy function. Under capture, replays will run it again into the same result."""
    result = function(*_plain(args), **kwargs)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    if args and isinstance(args[0], np.ndarray) and np.may_share_memory(result, _plain(args[0])):
        return result.view(ndarray)
    _compile()
    values, result = result, empty(result.shape, result.dtype)
    _plain(result)[...] = values
    if (stream := cuda.get_current_stream()).is_capturing():
        to, given = mapped(Borrowed, ndarray, (result, args))
        stream._run(lambda: np.copyto(to.get(), function(*returned(given), **kwargs)))
    return result


def _transfer(nbytes):
    assert not cuda.get_current_stream().is_capturing(), "a transfer cannot be captured"
    cuda._check()
    counts["transferred"] += nbytes


class ndarray(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(type(value) is np.ndarray for value in inputs):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        return _operation(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return _operation(function, *args, **kwargs)

    def __setitem__(self, index, value):
        _compile()
        to, source = mapped(Borrowed, ndarray, (self, value))
        cuda.get_current_stream()._run(lambda: to.get().__setitem__(index, returned(source)))

    def fill(self, value):
        self[...] = value

    def astype(self, dtype, *, copy=True):
        return _operation(np.ndarray.astype, self, dtype, copy=copy)

    def reshape(self, *shape):
        return _operation(np.ndarray.reshape, self, *shape)

    def copy(self):
        return _operation(np.ndarray.copy, self)

    @property
    def data(self):
        return cuda.MemoryPointer._of(self)

    def get(self):
        if not self.flags.c_contiguous:
            _compile()
        _transfer(self.nbytes)
        return np.array(_plain(self))

    def set(self, arr):
        assert type(arr) is np.ndarray and (arr.shape, arr.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        _transfer(self.nbytes)
        _plain(self)[...] = arr


def empty(shape, dtype=float):
    nbytes, now = int(np.prod(shape)) * np.dtype(dtype).itemsize, settings()
    room = min(now.get("free", np.inf), now.get("memory", np.inf) - counts["allocated"])
    if nbytes > (now.get("managed", np.inf) if cuda._is_managed() else room):
        raise cuda.memory.OutOfMemoryError("Out of memory")
    array = HostDevice().empty(shape, dtype)
    cuda._allocated(array.base, nbytes)
    return array.view(ndarray)


def get_default_memory_pool():
    return cuda.MemoryPool()


def full(shape, fill_value, dtype=None):
    array = empty(shape, dtype)
    array[...] = fill_value
    return array


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def asarray(a):
    array = empty(np.shape(a), np.asarray(a).dtype)
    array.set(np.asarray(_plain(a)))
    return array


class RawModule:
    def __init__(self, *, path=None):
        assert isinstance(path, str)
        self._path = path
        assert cuda.runtime.getDevice() == settings().get("loads_on", cuda.runtime.getDevice())

    def get_function(self, name):
        return _function(self._path, name, cuda.runtime.getDevice())

    def get_global(self, name):
        memory = _constants.setdefault(self._path, {}).setdefault(name, np.zeros(2**16, np.uint8))
        return cuda.MemoryPointer._of(memory)


_constants = {}  # each module's, by its path


def _demangled(symbol):
    """The function's name, with its template's arguments."""
    if not symbol.startswith("_Z"):
        return symbol
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return demangle(symbol.encode(), None, None, None).decode().removeprefix("void ").rpartition("(")[0]


@functools.cache
def _function(path, name, device):
    """CuPy loads a path once, so all who load it share its functions."""
    cubin = Path(path).read_bytes()
    # The source lies beside an equal cubin, in the compile cache or in an export.
    folders = (os.environ["GPUTUNE_CACHE"], *settings().get("exports", ()))
    for others in ([Path(path)], (other for folder in folders for other in Path(folder).glob("*.cubin"))):
        for other in others:
            if other.stat().st_size == len(cubin) and other.with_suffix(".cu").exists() and other.read_bytes() == cubin:
                code, _, flags = other.with_suffix(".cu").read_text().partition("\n// flags: ")
                return RawKernel(code, name, json.loads(flags) if flags else _exported_flags(other))._in(path)
    raise cuda.driver.CUDADriverError("CUDA_ERROR_INVALID_IMAGE")


def _exported_flags(cubin):
    manifest = cubin.with_name("manifest.json")
    kernels = json.loads(manifest.read_text())["kernels"] if manifest.exists() else ()
    return next((each["flags"] for each in kernels if each["cubin"] == cubin.name), ())


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, code, name, options=()):
        self._code, self._name, self._pace = code, _demangled(name), 1 + zlib.crc32(code.encode()) % 100 / 100
        self._options, self._constants = options, {}

    @property
    def kernel(self):
        return SimpleNamespace(ptr=_handle(self))

    def _in(self, path):
        self._constants = _constants.setdefault(path, {})
        return self

    @functools.cached_property
    def _preprocessed(self):
        return subprocess.check_output(["g++", "-E", "-P", "-w", "-x", "c++", "-"], input=self._code, text=True)

    @functools.cached_property
    def _module(self):
        entries = ENTRIES if "count_differences" in self._code else [self._name]
        sizes = "".join(f"GPUTUNE_VISIBLE long size_{name}() {{ return sizeof {name}; }}" for name in self._constants)
        code = self._code
        for right, faulty in settings().get("faults", ()):  # as if this GPU executed other code
            code = code.replace(right, faulty)
        return HostModule(code + sizes, entries, self._options, constants=self._constants)

    def __call__(self, grid, block, args, **kwargs):
        assert all(isinstance(value, tuple) for value in (grid, block, args)) and set(kwargs) <= {"shared_mem"}
        args = tuple(value.flat[0] if type(value) is np.ndarray and value.size == 1 else value for value in args)
        assert all(isinstance(value, ndarray | int | np.generic) for value in args)
        cuda._check()
        if kwargs.get("shared_mem", 0) > self.max_dynamic_shared_size_bytes:
            raise cuda.driver.CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        stream, now = cuda.get_current_stream(), settings()
        if not counts[self._name]:
            time.sleep(now.get("first_launch_seconds", {}).get(self._name, 0))
        counts[self._name] += 1
        if now.get("skip_launches"):
            return stream._run(None, now["launch_seconds"])
        launch = Launch(self._name, grid, block, (), kwargs.get("shared_mem", 0))
        arrays, module = mapped(Borrowed, ndarray | int, args), self._module
        seconds = now.get("launch_seconds", 0.02) * self._pace * now.get("slowdown", 1)

        def run():
            if cuda.runtime.getDevice() in settings().get("broken", ()):
                raise cuda.runtime.CUDARuntimeError("the GPU is broken")
            if self._name not in settings().get("idle_kernels", ()):
                for name, memory in self._constants.items():
                    ctypes.memmove(module.address_of(name), memory.ctypes.data, module._library[f"size_{name}"]())
                module.launch(launch, returned(arrays))

        return stream._run(run, seconds)


_objects = {}  # the driver's, by handle


def _handle(thing):
    _objects[id(thing)] = thing
    return id(thing)


def _node(pointer):
    """The driver copies a node's parameters. It knows their number and types from the function."""
    params = pointer.contents
    function = _objects[params.func]
    declared = re.search(rf"{function._name}\(([^)]*)\)", function._preprocessed)[1].split(",")
    values = [ctypes.c_int64.from_address(params.kernel_params[at]).value for at in range(len(declared))]
    args = tuple(value if "*" in text else np.int64(value) for value, text in zip(values, declared, strict=True))
    return function, tuple(params.grid), tuple(params.block), args, params.shared_bytes


class _Libcuda:
    """The driver's own library, as far as gputune calls it."""

    def cuDeviceGetByPCIBusId(self, device, bus_id):
        device[0] = int(bus_id.split(b":")[1])
        return 0 if cuda._contexts else 3  # CUDA_ERROR_NOT_INITIALIZED

    def cuDeviceGetUuid_v2(self, uuid, device):
        ctypes.memmove(uuid, cuda._uuid(device.value), 16)
        return 0

    def cuGraphCreate(self, graph, flags):
        graph[0] = _handle([])
        return 0

    def cuGraphAddKernelNode(self, node, graph, before, count, params):
        nodes = _objects[graph.value]
        assert [before[at] for at in range(count.value)] == [len(nodes)][: len(nodes)], "each waits for the one before"
        nodes.append(_node(params))
        node[0] = len(nodes)
        return 0

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        executable[0] = _handle([] if settings().get("idle_graphs") else list(_objects[graph.value]))
        return 0

    def cuGraphExecKernelNodeSetParams(self, executable, node, params):
        counts["graph updates"] += 1
        if _objects[executable.value]:
            _objects[executable.value][node.value - 1] = _node(params)
        return 0

    def cuGraphLaunch(self, executable, stream):
        before, chosen = cuda.get_current_stream(), cuda.ExternalStream(stream.value or 0)
        assert not chosen.is_capturing(), "a graph's launch cannot be captured"
        counts["graph launches"] += 1
        chosen.use()
        try:
            for function, grid, block, args, shared in _objects[executable.value]:
                function(grid, block, args, shared_mem=shared)
        finally:
            before.use()
        return 0

    def cuGraphDestroy(self, graph):
        del _objects[graph.value]
        return 0

    cuGraphExecDestroy = cuGraphDestroy

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return 0

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        active[0] = device.value in cuda._contexts
        return 0


driver._library = _Libcuda

if settings().get("torch") and "STANDIN_OWNER" in os.environ and int(os.environ["STANDIN_OWNER"]) != os.getpid():
    import torch_gpu

    torch_gpu.install(setattr, available=True)
