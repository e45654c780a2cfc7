"""Runs a Plan on the caller's arrays and stream: as one CUDA graph on a GPU, and launch by launch on the CPU."""

import ctypes
import functools
import math
import os
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from gputune.backend.driver import KernelGraph
from gputune.core.errors import Error
from gputune.core.kernel import Launch, Launcher
from gputune.core.shapes import Shape
from gputune.core.trial import TrialError
from gputune.library.arrays import ArrayLibrary
from gputune.library.loader import KernelLoader
from gputune.plan.plan import FAULT_BYTES, Call, Plan, values_of
from gputune.plan.planner import weight_key

KEPT_SIZES = 64
KEPT_ARENA_BYTES = 2**27
_thread = threading.local()
Weights = WeakValueDictionary[Hashable, Any]  # on the device, so that a model's plans share one copy of each


class _Launch(NamedTuple):
    call: Call
    launch: Launch
    buffers: tuple[tuple[int, int, int], ...]  # each one's base, and its offset and bytes there


class _Sequence:
    """The launches of one choice of calls. Addresses count from bases: the ports, the arena, the zeroed pool, and 0."""

    def __init__(self, launches: list[_Launch]) -> None:
        self.launches = launches
        self.users: dict[int, list[int]] = {}  # of each base
        self.sized: dict[tuple[Any, ...], list[int]] = {}  # a network's blocks have the same launches
        for index, (call, launch, buffers) in enumerate(launches):
            for base, _, _ in buffers:
                self.users.setdefault(base, []).append(index)
            if call.sizes:
                self.sized.setdefault((call.kernel, call.sizes, launch), []).append(index)


class _Replay:
    """A graph, and what it was last given."""

    def __init__(self, graph: KernelGraph, launches: list[Launch], sizes: tuple[int, ...], bases: list[int]) -> None:
        self.graph, self.launches, self.sizes, self.bases = graph, launches, sizes, bases


class Scratch:
    """The memory and the graphs that runs use, apart for each stream. For one thread at a time."""

    def __init__(self) -> None:
        self.arenas: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self.of: WeakKeyDictionary[Execution, dict[int, dict[Any, Any]]] = WeakKeyDictionary()

    @classmethod
    def of_thread(cls) -> "Scratch":
        if not hasattr(_thread, "scratch"):
            _thread.scratch = cls()
        scratch: Scratch = _thread.scratch
        return scratch


class Execution:
    """A plan with its kernels loaded and its weights on the device. Any threads and streams may run it at once.

    A run uses its thread's scratch memory, unless it is given other.
    """

    def __init__(
        self, plan: Plan, launchers: Mapping[str, Launcher], loader: KernelLoader, arrays: ArrayLibrary, shared: Weights
    ) -> None:
        self._gpu, self._arrays = loader.gpu, arrays
        plan, self._launchers = _loaded(plan, launchers, loader)
        self.plan = replace(plan, weights=())
        self._sequence = functools.cache(self._sequence_of)
        self._at = functools.lru_cache(KEPT_SIZES)(self._prepare)
        keys = list(map(weight_key, plan.weights))
        self._pools = {"weight": [self._shared(shared, *pair) for pair in zip(keys, plan.weights, strict=True)]}
        packed = {}
        for call in plan.setup:
            places = list(filter(None, call.places))
            read = (plan.kernels[call.kernel], *(keys[place.at] for place in places if place.pool == "weight"))
            for number, (pool, at, nbytes) in enumerate(places):
                if pool == "packed":
                    packed[at] = self._shared(shared, (number, *read), np.zeros(nbytes, "uint8"))
        self._pools["packed"] = [packed.get(at) for at in range(len(plan.packed))]
        setup = [self._bound(call, each) for call in plan.setup for each in plan.kernels[call.kernel].repacking]
        with arrays.stream()[1]:
            self._launch_each(setup, [each.launch for each in setup], [0], {})
        arrays.wait()
        calls = (call for route in plan.routes for step in route.steps for call in step)
        used = {place.at for call in calls for place in call.places if place and place.pool == "weight"}
        # A weight that came from the device stays, as its id is a key.
        self._pools["weight"] = [
            w if at in used or w is plan.weights[at] else None for at, w in enumerate(self._pools["weight"])
        ]

    def shapes(self, sizes: tuple[int, ...]) -> list[Shape]:
        """Of the inputs, and then of the outputs."""
        route = self.plan.route(sizes)
        assert route is not None
        return [values_of(shape, sizes) for shape in route.shapes]

    def run(self, sizes: tuple[int, ...], addresses: list[int], scratch: Scratch | None = None) -> Any:
        """On contiguous inputs and outputs. Gives the words of the plan's checks, which `fault` reads."""
        arrays, (sequence, arena_bytes) = self._arrays, self._at(sizes)
        stream, on_stream = arrays.stream()
        with on_stream:
            # Captured graphs may replay at any time, so each gets scratch of its own.
            scratch = Scratch() if (is_capturing := arrays.is_capturing()) else scratch or Scratch.of_thread()
            own = scratch.of.setdefault(self, {}).setdefault(stream, {})
            if self.plan.zeroed_bytes and "zeroed" not in own:
                own["zeroed"] = arrays.zeros(self.plan.zeroed_bytes)
            pools = self._arena(scratch, own, stream, arena_bytes), own.get("zeroed")
            bases = [*addresses, *(0 if each is None else arrays.address(each) for each in pools), 0]
            if self._gpu and sequence.launches and not is_capturing:
                own[sequence] = replay = self._updated(own.pop(sequence, None), sequence, sizes, bases)
                replay.graph.launch(stream)
            else:
                ports = zip(
                    (*self.plan.inputs, *self.plan.outputs), () if self._gpu else self.shapes(sizes), strict=False
                )
                limits = {
                    at: math.prod(shape) * np.dtype(port.dtype).itemsize for at, (port, shape) in enumerate(ports)
                }
                self._launch_each(sequence.launches, self._sized(sequence, sizes), bases, limits)
        return own["zeroed"][: FAULT_BYTES * len(self.plan.checks)] if self.plan.checks else None

    def alone(self, call: Call, sizes: tuple[int, ...], addresses: Sequence[int]) -> Callable[[], None]:
        """What makes one call's launches, on the inputs, the outputs, the arena and the zeroed pool at `addresses`."""
        sequence = _Sequence([self._bound(call, launch) for launch in self.plan.running(call)])
        return functools.partial(
            self._launch_each, sequence.launches, self._sized(sequence, sizes), [*addresses, 0], {}
        )

    def fault(self, words: Any, scratch: Scratch | None = None) -> str | None:
        """What went wrong, from a copy of the checks' words on the host. The next run on that scratch starts afresh."""
        if not (found := np.flatnonzero(words)).size:
            return None
        (scratch or Scratch.of_thread()).of.pop(self, None)
        return self.plan.checks[int(found[0]) // FAULT_BYTES]

    def _arena(self, scratch: Scratch, own: dict[Any, Any], stream: int, nbytes: int) -> Any:
        """A small one is kept, as a new address changes every launch; all the plans of a scratch and stream share it.

        A large one goes back to the allocator after each run, which hands it on only in the stream's order.
        """
        if not 0 < nbytes <= KEPT_ARENA_BYTES:
            return self._arrays.empty((nbytes,), "uint8") if nbytes else None
        if (arena := scratch.arenas.get(key := (self._arrays, stream))) is None or arena.nbytes < nbytes:
            arena = scratch.arenas[key] = self._arrays.empty((nbytes,), "uint8")
        own["arena"] = arena
        return arena

    def _updated(
        self, replay: _Replay | None, sequence: _Sequence, sizes: tuple[int, ...], bases: list[int]
    ) -> _Replay:
        if replay is None:
            assert self._gpu
            launches = self._sized(sequence, sizes)
            nodes = (
                (self._launchers[call.kernel], launch, [bases[base] + offset for base, offset, _ in buffers])
                for (call, _, buffers), launch in zip(sequence.launches, launches, strict=True)
            )
            return _Replay(self._gpu.graph(list(nodes)), launches, sizes, bases)
        changed: set[int] = set()
        if bases != replay.bases:
            for base, (old, new) in enumerate(zip(replay.bases, bases, strict=True)):
                if old != new:
                    changed.update(sequence.users.get(base, ()))
        for indices in sequence.sized.values() if sizes != replay.sizes else ():
            if (launch := self.plan.sized(*sequence.launches[indices[0]][:2], sizes)) != replay.launches[indices[0]]:
                changed.update(indices)
                for index in indices:
                    replay.launches[index] = launch
        for index in changed:
            addresses = [bases[base] + offset for base, offset, _ in sequence.launches[index].buffers]
            replay.graph.update(index, replay.launches[index], addresses)
        replay.sizes, replay.bases = sizes, bases
        return replay

    def _launch_each(
        self, bound: Sequence[_Launch], launches: Sequence[Launch], bases: Sequence[int], limits: Mapping[int, int]
    ) -> None:
        """The CPU checks each access, against the `limits` of the ports at these sizes."""
        try:
            for (call, _, buffers), launch in zip(bound, launches, strict=True):
                spans = ((bases[base] + offset, limits.get(base, nbytes)) for base, offset, nbytes in buffers)
                self._launchers[call.kernel](launch, [span[0] if self._gpu else _bytes_at(*span) for span in spans])
        except TrialError as error:
            raise Error(f"the kernel failed: {error}") from error

    def _sized(self, sequence: _Sequence, sizes: tuple[int, ...]) -> list[Launch]:
        return [self.plan.sized(call, launch, sizes) if call.sizes else launch for call, launch, _ in sequence.launches]

    def _prepare(self, sizes: tuple[int, ...]) -> tuple[_Sequence, int]:
        route = self.plan.route(sizes)
        assert route is not None
        choices = tuple(step.index(self.plan.chosen(step, sizes)) for step in route.steps if len(step) > 1)
        return self._sequence(
            next(at for at, each in enumerate(self.plan.routes) if each is route), choices
        ), route.arena_bytes

    def _sequence_of(self, route: int, choices: tuple[int, ...]) -> _Sequence:
        rest = iter(choices)
        calls = [step[next(rest) if len(step) > 1 else 0] for step in self.plan.routes[route].steps]
        return _Sequence([self._bound(call, launch) for call in calls for launch in self.plan.running(call)])

    def _bound(self, call: Call, launch: Launch) -> _Launch:
        places = {b.name: p for b, p in zip(self.plan.kernels[call.kernel].buffers, call.places, strict=True) if p}
        buffers = []
        for pool, at, nbytes in map(places.__getitem__, launch.args):
            if pool in ("input", "output"):
                buffers.append((at + len(self.plan.inputs) * (pool == "output"), 0, nbytes))
            elif pool in ("arena", "zeroed"):
                buffers.append((len(self.plan.inputs) + len(self.plan.outputs) + (pool == "zeroed"), at, nbytes))
            else:
                buffers.append((-1, self._arrays.address(self._pools[pool][at]), nbytes))
        return _Launch(call, launch, tuple(buffers))

    def _shared(self, shared: Weights, key: Hashable, array: Any) -> Any:
        if type(array) is not np.ndarray:
            return array
        if (found := shared.get(key)) is None:
            found = shared[key] = self._arrays.put(array.reshape(-1).view("uint8"))
        return found


def _loaded(plan: Plan, launchers: Mapping[str, Launcher], loader: KernelLoader) -> tuple[Plan, dict[str, Launcher]]:
    """With a launcher for each kernel. One that fails its check gives way to another."""
    if loader.gpu and loader.gpu.is_capturing():  # which the threads below cannot see
        raise Error("a model cannot be prepared and checked while a CUDA graph is being captured; call it once before")
    rest = {name: kernel for name, kernel in plan.kernels.items() if name not in launchers}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        loaded = dict(
            zip(rest, threads.map(loader.given, rest, rest.values(), map(plan.signatures.get, rest)), strict=True)
        )
    for name, (kernel, _) in loaded.items():
        plan = plan if kernel == rest[name] else plan.with_kernel(name, kernel)
    return plan, {**launchers, **{name: launcher for name, (_, launcher) in loaded.items()}}


def _bytes_at(address: int, nbytes: int) -> Any:
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))
