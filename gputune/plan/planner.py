"""Makes a Plan of some routes, by giving each of their buffers a place."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from gputune.core.kernel import ARRIVALS, Kernel
from gputune.core.symbols import formula
from gputune.graph.ir import content_key
from gputune.plan import arena
from gputune.plan.generated.code import Storage
from gputune.plan.plan import FAULT_BYTES, Call, Place, Plan, Port, Route, Signature, Sizes
from gputune.plan.routing import Router, Use


def weight_key(array: Any) -> Hashable:
    return content_key(array) if type(array) is np.ndarray else id(array)


class Planner:
    """All its routes share one copy of each weight."""

    def __init__(
        self, sizes: Sequence[tuple[str, int, int]], inputs: Mapping[str, Sizes], output_names: Sequence[str]
    ) -> None:
        self._inputs = inputs
        self._sizes = tuple(sizes)
        self._output_names = output_names
        self._routes: list[Route] = []
        self._ports: dict[tuple[str, int], Port] = {}
        self._kernels: dict[str, Kernel] = {}
        self._signatures: dict[str, Signature] = {}
        self._weights: dict[Hashable, tuple[int, Any]] = {}
        self._setup: dict[Hashable, Call] = {}
        self._packed: list[int] = []
        self._checks: dict[str, int] = {}
        self._counter_bytes = 0
        self._multiples = (1,) * len(sizes)

    def add(self, router: Router) -> None:
        places = _in_arena(router.steps)
        arena_bytes = max((place.at + place.nbytes for place in places.values()), default=0)
        self._signatures |= router.signatures
        self._multiples = tuple(map(math.lcm, self._multiples, router.multiples))
        steps = tuple(tuple(self._call(use, places) for use in step) for step in router.steps)
        counts = [f"count {at}" for at in range(len(self._output_names), len(router.outputs))]
        for pool, names, tensors, counted in (
            ("input", self._inputs, router.inputs, {}),
            ("output", [*self._output_names, *counts], router.outputs, router.counted),
        ):
            for at, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
                known = self._ports.get((pool, at), Port(name, tensor.dtype, 0, counted.get(at)))
                self._ports[pool, at] = known._replace(nbytes=max(known.nbytes, tensor.nbytes))
        shapes = (*self._inputs.values(), *(tuple(map(formula, tensor.shape)) for tensor in router.outputs))
        self._routes.append(Route(router.bounds, shapes, steps, arena_bytes, tuple(router.origins.found)))

    def plan(self) -> Plan:
        # The counters follow the checks' words, whose number is only known now.
        start = arena.aligned(FAULT_BYTES * len(self._checks))

        def placed(call: Call) -> Call:
            counters = Place("zeroed", start, self._counter_bytes)
            return call._replace(places=tuple(counters if p and p.pool == ARRIVALS else p for p in call.places))

        routes = [r._replace(steps=tuple(tuple(map(placed, step)) for step in r.steps)) for r in self._routes]
        inputs, outputs = (tuple(p for key, p in self._ports.items() if key[0] == pool) for pool in ("input", "output"))
        return Plan(
            sizes=self._sizes,
            inputs=inputs,
            outputs=outputs,
            routes=tuple(routes),
            kernels=self._kernels,
            weights=tuple(array for _, array in self._weights.values()),
            packed=tuple(self._packed),
            setup=tuple(self._setup.values()),
            zeroed_bytes=start + self._counter_bytes,
            checks=tuple(self._checks),
            signatures=self._signatures,
            multiples=self._multiples if set(self._multiples) - {1} else (),
        )

    def _call(self, use: Use, known: dict[Storage, Place]) -> Call:
        kernel = self._kernels.setdefault(use.name, use.kernel)
        for storage in use.storages.values():
            if storage not in known and storage.pool != "packed":
                known[storage] = self._place(storage)
        places = {name: known[storage] for name, storage in use.storages.items() if storage.pool != "packed"}
        repacks = bool(kernel.repacking) and len(places) == len(use.storages)
        if kernel.repacking and not repacks:
            places |= self._repacked(use, places)
        running = {name for launch in kernel.computing + kernel.repacking * repacks for name in launch.args}
        return Call(use.name, _ordered(kernel, places, running), tuple(map(formula, use.sizes)), repacks)

    def _repacked(self, use: Use, places: Mapping[str, Place]) -> dict[str, Place]:
        """The places of a kernel's packed buffers, which are filled once."""
        read = {name for launch in use.kernel.repacking for name in launch.args}
        packed = {name: storage for name, storage in use.storages.items() if storage.pool == "packed"}
        if (key := (use.name, _ordered(use.kernel, places, read))) not in self._setup:
            made = {}
            for name, storage in packed.items():
                made[name] = Place("packed", len(self._packed), storage.nbytes)
                self._packed.append(storage.nbytes)
            self._setup[key] = Call(use.name, _ordered(use.kernel, {**places, **made}, read))
        pairs = zip(use.kernel.buffers, self._setup[key].places, strict=True)
        return {buffer.name: place for buffer, place in pairs if place and buffer.name in packed}

    def _place(self, storage: Storage) -> Place:
        at: Any = storage.content
        if storage.pool == "weight":
            array = np.asarray(at, order="C") if type(at) is np.ndarray else at
            at = self._weights.setdefault(weight_key(array), (len(self._weights), array))[0]
        elif storage.pool == "zeroed":
            at = FAULT_BYTES * self._checks.setdefault(storage.content, len(self._checks))
        elif storage.pool == ARRIVALS:  # each kernel leaves its counters at zero, so all share them
            self._counter_bytes = max(self._counter_bytes, storage.nbytes)
        return Place(storage.pool, at, storage.nbytes)


def _ordered(kernel: Kernel, places: Mapping[str, Place], used: set[str]) -> tuple[Place | None, ...]:
    return tuple(places.get(buffer.name) if buffer.name in used else None for buffer in kernel.buffers)


def _in_arena(steps: Sequence[Sequence[Use]]) -> dict[Storage, Place]:
    lives: dict[Storage, arena.Life] = {}
    for index, step in enumerate(steps):
        for storage in (storage for use in step for storage in use.storages.values() if storage.pool == "arena"):
            lives[storage] = lives.get(storage, arena.Life(storage.nbytes, index, index))._replace(last=index)
    offsets = arena.pack(list(lives.values()))
    return {storage: Place("arena", at, storage.nbytes) for storage, at in zip(lives, offsets, strict=True)}
