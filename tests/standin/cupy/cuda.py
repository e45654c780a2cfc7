"""The stand-in's devices, streams, events and graphs."""

import contextlib
import threading
from types import SimpleNamespace

import cupy

_state = threading.local()


def _gpus():
    return cupy.settings()["gpus"]


class runtime:
    class CUDARuntimeError(RuntimeError):
        pass

    @staticmethod
    def getDeviceCount():
        if not _gpus():
            raise runtime.CUDARuntimeError("cudaErrorInsufficientDriver")
        return len(_gpus())

    @staticmethod
    def getDevice():
        return getattr(_state, "device", 0)

    @staticmethod
    def getDeviceProperties(index):
        name, capability = _gpus()[index]
        major, minor = divmod(capability, 10)
        return {
            "name": name.encode(),
            "major": major,
            "minor": minor,
            "totalGlobalMem": 2**34,
            "uuid": bytes([index + 1] * 16),
        }

    @staticmethod
    def driverGetVersion():
        return 12040


class driver:
    class CUDADriverError(RuntimeError):
        pass


class memory:
    class OutOfMemoryError(MemoryError):
        pass


class Device:
    def __init__(self, index):
        self._index = index

    def use(self):
        _state.device = self._index

    def __enter__(self):
        self._before = runtime.getDevice()
        self.use()

    def __exit__(self, *details):
        _state.device = self._before

    @property
    def pci_bus_id(self):
        return f"0000:0{self._index}:00.0"

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": 80,
            "ClockRate": 1530000,
            "MemoryClockRate": 877000,
            "GlobalMemoryBusWidth": 4096,
            "L2CacheSize": 4096,  # tiny, so that few buffers rotate
            "MaxSharedMemoryPerMultiprocessor": 98304,
            "MaxSharedMemoryPerBlockOptin": 98304,
            "MaxThreadsPerMultiProcessor": 2048,
            "MaxBlocksPerMultiprocessor": 32,
        }


class Stream:
    def __init__(self, non_blocking=False):
        self.captured = None
        self.clock = 0.0

    @property
    def ptr(self):
        return 0 if self is _default else id(self)

    def run(self, work):
        work() if self.captured is None else self.captured.append(work)

    def use(self):
        _state.stream = self

    def __enter__(self):
        self._before = get_current_stream()
        self.use()
        return self

    def __exit__(self, *details):
        self._before.use()

    def synchronize(self):
        assert self.captured is None

    def begin_capture(self):
        if self is _default:
            raise runtime.CUDARuntimeError("cudaErrorStreamCaptureUnsupported")
        self.captured = []

    def end_capture(self):
        captured, self.captured = self.captured, None
        return SimpleNamespace(launch=lambda: [work() for work in captured])


_default = Stream()


def get_current_stream():
    return getattr(_state, "stream", _default)


class Event:
    def record(self):
        self._time = get_current_stream().clock

    def synchronize(self):
        pass


def get_elapsed_time(start, end):
    return (end._time - start._time) * 1e3


class MemoryPool:
    def malloc(self, size):
        raise NotImplementedError


def using_allocator(allocator):
    return contextlib.nullcontext()
