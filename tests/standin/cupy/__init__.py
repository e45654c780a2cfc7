"""A stand-in for CuPy that launches on the CPU, so that the GPU path runs in tests. It proves nothing about CuPy.

Time is made up: each launch advances a counter by an amount that depends on its source. Settings come from the JSON
file named in STANDIN, which is read afresh each time, so that a test can break a device in the middle of a run.
"""

import json
import os
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gputune.kernel import Launch
from gputune.runner.host.device import HostDevice, HostModule
from gputune.trial import TrialError

from . import cuda

__version__ = "stand-in"


def __getattr__(name):
    return getattr(np, name)


def settings():
    return json.loads(Path(os.environ["STANDIN"]).read_text())


def _plain(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_plain, value))
    return value.view(np.ndarray) if isinstance(value, ndarray) else value


def _operation(function, *args, **kwargs):
    """Runs a NumPy function. Under capture, replays will run it again into the same result."""
    args = _plain(args)
    result = function(*args, **kwargs)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    if not (args and isinstance(args[0], np.ndarray) and np.may_share_memory(result, args[0])):
        values, result = result, HostDevice().empty(result.shape, result.dtype)
        result[...] = values
        if (captured := cuda.get_current_stream().captured) is not None:
            captured.append(lambda: np.copyto(result, function(*args, **kwargs)))
    return result.view(ndarray)


class ndarray(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        if any(type(value) is np.ndarray for value in inputs):
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        return _operation(getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return _operation(function, *args, **kwargs)

    def __setitem__(self, index, value):
        cuda.get_current_stream().run(lambda: _plain(self).__setitem__(index, _plain(value)))

    def astype(self, dtype, copy=True):
        return _operation(np.ndarray.astype, self, dtype, copy=copy)

    def reshape(self, *shape):
        return _operation(np.ndarray.reshape, self, *shape)

    def copy(self):
        return _operation(np.ndarray.copy, self)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data, device_id=cuda.runtime.getDevice())

    def get(self):
        assert cuda.get_current_stream().captured is None, "a transfer cannot be captured"
        return np.array(_plain(self))

    def set(self, values):
        assert cuda.get_current_stream().captured is None, "a transfer cannot be captured"
        assert type(values) is np.ndarray and (values.shape, values.dtype) == (self.shape, self.dtype)
        _plain(self)[...] = values


def empty(shape, dtype):
    if np.prod(shape) * np.dtype(dtype).itemsize > settings().get("free", np.inf):
        raise cuda.memory.OutOfMemoryError("Out of memory")
    return HostDevice().empty(shape, dtype).view(ndarray)


def full(shape, value, dtype):
    array = empty(shape, dtype)
    array[...] = value
    return array


def zeros(shape, dtype):
    return full(shape, 0, dtype)


def asarray(values):
    return _operation(np.array, values)


class RawModule:
    def __init__(self, code=None, *, path=None, options=()):
        assert (code is None) != (path is None) and isinstance(options, tuple) and isinstance(code or path, str)
        self._code = code or self._source_of(Path(path).read_bytes())
        self._options = options
        assert cuda.runtime.getDevice() == settings().get("loads_on", cuda.runtime.getDevice())

    @staticmethod
    def _source_of(cubin):
        """From beside an equal cubin, in the compile cache or in an export."""
        for folder in (os.environ["GPUTUNE_CACHE"], *settings().get("exports", ())):
            for path in Path(folder).glob("*.cubin"):
                if path.stat().st_size == len(cubin) and path.read_bytes() == cubin:
                    return path.with_suffix(".cu").read_text()
        raise cuda.driver.CUDADriverError("CUDA_ERROR_INVALID_IMAGE")

    def get_function(self, name):
        return RawKernel(HostModule(self._code, [name], self._options), name, zlib.crc32(self._code.encode()))


class RawKernel:
    max_dynamic_shared_size_bytes = 48 * 1024

    def __init__(self, module, name, salt):
        self._module, self._name, self._seconds = module, name, 0.02 * (1 + salt % 100 / 100)

    def __call__(self, grid, block, args, *, shared_mem=0):
        assert all(isinstance(value, tuple) for value in (grid, block, args))
        assert all(isinstance(array, ndarray) for array in args)
        if shared_mem > self.max_dynamic_shared_size_bytes:
            raise cuda.driver.CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        cuda.get_current_stream().run(lambda: self._run(Launch(self._name, grid, block, (), shared_mem), _plain(args)))

    def _run(self, launch, arrays):
        now = settings()
        if cuda.runtime.getDevice() in now.get("broken", ()):
            raise cuda.runtime.CUDARuntimeError("cudaErrorLaunchFailure")
        try:
            self._module.launch(launch, arrays)
        except TrialError as error:
            raise cuda.runtime.CUDARuntimeError(f"cudaErrorIllegalAddress: {error}") from None
        cuda.get_current_stream().clock += self._seconds * now.get("slowdown", 1)
