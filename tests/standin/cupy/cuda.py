"""The stand-in's devices, streams, events and graphs."""

import contextlib
import ctypes
import itertools
import threading
import weakref

import numpy as np

import cupy
from gputune.core.trial import TrialError

from ._memory import Freed, owner_of, register

_state = threading.local()
_spoilt = {}  # by device: the error that every later call gives
_contexts = set()  # the devices that this process has used


def _gpus():
    return cupy.settings()["gpus"]


def _uuid(index):
    return bytes.fromhex(cupy.settings().get("uuid", "")) or bytes([index + 1] * 16)


def _check():
    if message := _spoilt.get(runtime.getDevice()):
        raise runtime.CUDARuntimeError(message)


def _allocated(owner, nbytes):
    _contexts.add(runtime.getDevice())
    cupy.counts["allocated"] += nbytes
    weakref.finalize(owner, cupy.counts.subtract, {"allocated": nbytes})


class runtime:
    class CUDARuntimeError(RuntimeError):
        pass

    memcpyDeviceToDevice = 3

    @staticmethod
    def memcpyAsync(dst, src, size, kind, stream):
        assert kind == runtime.memcpyDeviceToDevice
        ExternalStream(stream)._run(lambda: ctypes.memmove(dst, src, size))

    @staticmethod
    def getDeviceCount():
        if not _gpus():
            raise runtime.CUDARuntimeError("cudaErrorInsufficientDriver")
        return len(_gpus())

    @staticmethod
    def getDevice():
        return getattr(_state, "device", 0)

    @staticmethod
    def getDeviceProperties(device):
        _contexts.add(None)
        name, capability = _gpus()[device]
        major, minor = divmod(capability, 10)
        return {
            "name": name.encode(),
            "major": major,
            "minor": minor,
            "totalGlobalMem": 2**34,
            "uuid": (_uuid(device) + b"and on").partition(b"\0")[0],  # read as a C string
        }

    @staticmethod
    def driverGetVersion():
        return cupy.settings().get("driver", 12040)


class driver:
    class CUDADriverError(RuntimeError):
        pass


class nvrtc:
    @staticmethod
    def getVersion():
        return cupy.settings().get("nvrtc", 12), 0

    @staticmethod
    def getSupportedArchs():
        return (75, 80, 90) if nvrtc.getVersion()[0] >= 13 else (70, 75, 80, 90)


class compiler:
    class CompileException(Exception):
        pass


class memory:
    class OutOfMemoryError(MemoryError):
        pass


def malloc_managed(size):
    raise AssertionError("only CuPy calls an allocator")


@contextlib.contextmanager
def using_allocator(allocator=None):
    before, _state.is_managed = _is_managed(), allocator is malloc_managed
    try:
        yield
    finally:
        _state.is_managed = before


def _is_managed():
    return getattr(_state, "is_managed", False)


class Device:
    def __init__(self, device):
        self._index = device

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
            "L2CacheSize": cupy.settings().get("l2", 4096),  # tiny, so that few buffers rotate
            "MaxSharedMemoryPerMultiprocessor": 98304,
            "MaxSharedMemoryPerBlockOptin": 98304,
            "MaxThreadsPerMultiProcessor": 2048,
            "MaxBlocksPerMultiprocessor": 32,
        }


class _Queue:
    """What a stream's handle stands for."""

    def __init__(self):
        self.captured = None
        self.clock = 0.0


_queues = {0: _Queue()}
_handles = itertools.count(1000)


def _stack():
    """The streams of the enclosing `with` blocks. As in CuPy, `use` does not change it."""
    return vars(_state).setdefault("stack", [Stream.null])


class _BaseStream:
    def __init__(self, ptr):
        self.ptr = ptr

    @property
    def _queue(self):
        return vars(_state).setdefault("queue", _Queue()) if self.ptr == 2 else _queues[self.ptr]

    def _run(self, work, seconds=0.0):
        """A fault is not raised here, but by the next call, and by every call after it."""
        if self.is_capturing():
            self._queue.captured.append((work, seconds))
            return
        self._queue.clock += seconds
        try:
            if work and runtime.getDevice() not in _spoilt:
                work()
        except (TrialError, Freed, runtime.CUDARuntimeError) as error:
            _spoilt[runtime.getDevice()] = f"cudaErrorIllegalAddress: {error}"

    def use(self):
        _state.stream = self
        return self

    def __enter__(self):
        _stack().append(self)
        return self.use()

    def __exit__(self, *args):
        _stack().pop()
        _stack()[-1].use()

    def synchronize(self):
        assert not self.is_capturing()
        _check()

    def is_capturing(self):
        return self._queue.captured is not None

    def begin_capture(self):
        if self.ptr == 0:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self._queue.captured = []

    def end_capture(self):
        captured, self._queue.captured = self._queue.captured, None
        return Graph._of(captured)


class Stream(_BaseStream):
    def __init__(self, null=False, non_blocking=False, ptds=False):
        super().__init__(0 if null else 2 if ptds else next(_handles))
        _queues.setdefault(self.ptr, _Queue())


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)


class ExternalStream(_BaseStream):
    def __init__(self, ptr, device_id=-1):
        super().__init__(ptr)


class Graph:
    @classmethod
    def _of(cls, steps):
        graph = cls()
        graph._steps = steps
        return graph

    def launch(self, stream=None):
        _check()
        for work, seconds in self._steps:
            (stream or get_current_stream())._run(work, seconds)
        if cupy.settings().get("replay_once"):  # later replays only take their time
            self._steps = [(None, sum(seconds for _, seconds in self._steps))]


def get_current_stream():
    return getattr(_state, "stream", Stream.null)


class Event:
    def record(self):
        self._time = get_current_stream()._queue.clock

    def synchronize(self):
        _check()


def get_elapsed_time(start_event, end_event):
    return (end_event._time - start_event._time) * 1e3


class MemoryPointer:
    @classmethod
    def _of(cls, array):
        pointer, alive = cls(), weakref.ref(owner := owner_of(array))
        register(owner.ctypes.data, owner.nbytes, lambda: alive() is not None)
        pointer._array, pointer.ptr, pointer.device_id = array.view(np.ndarray), array.ctypes.data, runtime.getDevice()
        return pointer

    def copy_from_device_async(self, src, size, stream=None):
        assert all(each._array.flags.c_contiguous and size <= each._array.nbytes for each in (self, src))
        (stream or get_current_stream())._run(lambda: ctypes.memmove(self.ptr, src.ptr, size))


class MemoryPool:
    def free_all_blocks(self):
        pass
