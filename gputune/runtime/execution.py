"""Runs a Plan: launch by launch on the CPU, and as a CUDA graph on a GPU."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gputune.backend.device import Device
from gputune.backend.gpu import Gpu
from gputune.backend.host.device import HostDevice
from gputune.core.errors import Error, InputError
from gputune.core.kernel import DeviceArray, Launch, Launcher
from gputune.core.shapes import Shape
from gputune.core.trial import TrialError
from gputune.core.workload import Array
from gputune.library.arrays import ArrayLibrary
from gputune.plan.plan import FAULT_BYTES, Call, Plan, Port, value_of
from gputune.plan.planner import content_key

KEPT_SIZES = 64  # whose launches are kept ready


def _bytes(array: Array) -> Array:
    return np.asarray(array, order="C").reshape(-1).view("uint8")


class Memory:
    """What all the plans of a model share: one copy of each weight, and one arena."""

    def __init__(self, gpu: Gpu | None) -> None:
        self.gpu = gpu
        self.device: Device = gpu or HostDevice()
        self.arena = self.empty(0)
        self.weights: WeakValueDictionary[Hashable, DeviceArray] = WeakValueDictionary()
        self.ready = functools.lru_cache(KEPT_SIZES)(lambda execution, sizes: execution.prepared(sizes))

    def empty(self, nbytes: int) -> DeviceArray:
        return self.device.empty((nbytes,), "uint8")

    def zeros(self, nbytes: int) -> DeviceArray:
        return self.device.put(np.zeros(nbytes, "uint8"))

    def weight(self, array: Array) -> DeviceArray:
        if (found := self.weights.get(key := content_key(data := _bytes(array)))) is None:
            found = self.weights[key] = self.device.put(data)
        return found

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.arena.nbytes:
            self.ready.cache_clear()  # they point into the old one
            self.arena = self.empty(0)
            self.arena = self.empty(nbytes)


class Execution:
    """A plan with its weights on the device. One run at a time, among all that share the memory."""

    def __init__(self, plan: Plan, launchers: Mapping[str, Launcher], memory: Memory, arrays: ArrayLibrary) -> None:
        self.plan = replace(plan, weights=())
        self._launchers = launchers
        self._memory = memory
        self._arrays = arrays
        self._zeroed = memory.zeros(plan.zeroed_bytes)
        self._pools: dict[str, list[DeviceArray]] = {
            "weight": list(map(memory.weight, plan.weights)),
            "packed": list(map(memory.zeros, plan.packed)),
            "input": [memory.empty(port.nbytes) for port in plan.inputs],
            "output": [memory.empty(port.nbytes) for port in plan.outputs],
        }
        self._launch([self._bound(call, each) for call in plan.setup for each in plan.kernels[call.kernel].repacking])
        memory.device.synchronize()
        calls = (call for route in plan.routes for step in route.steps for call in step)
        read = {place.at for call in calls for place in call.places if place and place.pool == "weight"}
        self._pools["weight"] = [array if at in read else None for at, array in enumerate(self._pools["weight"])]
        self._pools["packed"] = [memory.weight(memory.device.download(array)) for array in self._pools["packed"]]
        memory.reserve(plan.arena_bytes)

    def sizes_of(self, shapes: Sequence[Shape]) -> tuple[int, ...] | None:
        """None unless it serves inputs of these shapes."""
        wanted = self.plan.routes[0].shapes[: len(shapes)]
        if list(map(len, wanted)) != list(map(len, shapes)):
            return None
        pairs = [pair for ours, theirs in zip(wanted, shapes, strict=True) for pair in zip(ours, theirs, strict=True)]
        sizes = tuple(dict(pairs)[((1, (at,)),)] for at in range(len(self.plan.sizes)))
        return sizes if self.plan.route(sizes) and all(value_of(terms, sizes) == n for terms, n in pairs) else None

    def prepared(self, sizes: tuple[int, ...]) -> Callable[[], object]:
        """What makes one run's launches."""
        launches = [self._bound(*pair) for pair in self.plan.launches(sizes)]
        work = functools.partial(self._launch, launches)
        return self._memory.gpu.record(work) if self._memory.gpu and launches else work

    def run(self, inputs: Sequence[Any], sizes: tuple[int, ...]) -> list[Any]:
        gpu, device, route = self._memory.gpu, self._memory.device, self.plan.route(sizes)
        assert route is not None
        for port, array in zip(self.plan.inputs, inputs, strict=True):
            if array.dtype != port.dtype:
                raise InputError(f"input {port.name!r} must be {port.dtype}, not {array.dtype}")
        self._memory.reserve(self.plan.arena_bytes)  # a larger one may have failed
        work = self._memory.ready(self, sizes)
        for buffer, array in zip(self._pools["input"], inputs, strict=True):
            if gpu and gpu.holds(array):
                gpu.copy_bytes(buffer, self._contiguous(array), array.nbytes)
            else:
                device.upload(buffer[: array.nbytes], _bytes(array))
        work()
        on_gpu = gpu is not None and any(map(gpu.holds, inputs))
        shapes = [tuple(value_of(terms, sizes) for terms in shape) for shape in route.shapes[len(inputs) :]]
        ports = zip(self.plan.outputs, self._pools["output"], shapes, strict=True)
        outputs = [self._result(*port, on_gpu) for port in ports]
        device.synchronize()  # the next run, on any stream, reuses the buffers
        self._raise_faults()
        return outputs

    def _contiguous(self, array: DeviceArray) -> DeviceArray:
        if self._arrays.address(array):
            return array
        self._arrays.copy(copy := self._memory.device.empty(array.shape, array.dtype.name), array)
        return copy

    def _result(self, port: Port, buffer: DeviceArray, shape: Shape, on_gpu: bool) -> Any:
        gpu, nbytes = self._memory.gpu, math.prod(shape) * np.dtype(port.dtype).itemsize
        if gpu and on_gpu:
            gpu.copy_bytes(result := gpu.empty(shape, port.dtype), buffer, nbytes)
            return result
        return np.array(self._memory.device.download(buffer[:nbytes])).view(port.dtype).reshape(shape)

    def _raise_faults(self) -> None:
        if not self.plan.checks:
            return
        device, words = self._memory.device, self._zeroed[: FAULT_BYTES * len(self.plan.checks)]
        if (found := np.flatnonzero(device.download(words))).size:
            device.upload(words, np.zeros(words.shape, "uint8"))
            device.synchronize()
            raise InputError(self.plan.checks[found[0] // FAULT_BYTES])

    def _bound(self, call: Call, launch: Launch) -> tuple[Launcher, Launch, list[DeviceArray]]:
        places = {b.name: p for b, p in zip(self.plan.kernels[call.kernel].buffers, call.places, strict=True) if p}
        flat = {"arena": self._memory.arena, "zeroed": self._zeroed}
        arrays = [
            flat[pool][at : at + nbytes] if pool in flat else self._pools[pool][at][:nbytes]
            for pool, at, nbytes in map(places.__getitem__, launch.args)
        ]
        return self._launchers[call.kernel], launch, arrays

    @staticmethod
    def _launch(launches: Sequence[tuple[Launcher, Launch, list[DeviceArray]]]) -> None:
        try:
            for launcher, launch, arrays in launches:
                launcher(launch, arrays)
        except TrialError as error:
            raise Error(f"the kernel failed: {error}") from error
