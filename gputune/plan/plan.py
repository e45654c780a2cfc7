"""A Plan: how to run a network, as plain data. Python and the C runtime run the same one."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gputune.core.kernel import Kernel, Launch
from gputune.core.workload import Array

ALIGNMENT = 256  # of each place in the arena
FAULT_BYTES = 16  # for each check, of which a kernel sets the first 4

# A sum of products of the plan's sizes: each term has a factor, and the indices of its sizes. () is 0.
Terms = tuple[tuple[int, tuple[int, ...]], ...]


def value_of(terms: Terms, sizes: Sequence[int]) -> int:
    return sum(factor * math.prod(sizes[index] for index in indices) for factor, indices in terms)


class Place(NamedTuple):
    """Memory for a kernel's buffer.

    | pool | `at` | belongs to |
    | weight, packed | a number in `Plan.weights`, `Plan.packed` | the model |
    | input, output | a number in `Plan.inputs`, `Plan.outputs` | each context |
    | arena | an offset in bytes | each context |
    | zeroed | an offset in bytes; all zero before the first run, and after a run with no fault | each context |
    """

    pool: str
    at: int
    nbytes: int


class Call(NamedTuple):
    """Of a kernel's launches, it leaves out those that clear counters, which lie in the zeroed pool."""

    kernel: str
    places: tuple[Place | None, ...]  # for each of the kernel's buffers; None where no launch of the call uses it
    sizes: tuple[Terms, ...] = ()  # for each of the kernel's ranges
    repacks: bool = False  # its weight changes from run to run, so the launches marked `once` run too


class Port(NamedTuple):
    """An input or an output. Its elements lie contiguously at the start of a buffer of `nbytes`."""

    name: str
    dtype: str  # as NumPy and ml_dtypes spell it
    nbytes: int


class Route(NamedTuple):
    """The steps for the sizes within `bounds`."""

    bounds: tuple[tuple[int, int], ...]  # each size's lowest and highest
    shapes: tuple[tuple[Terms, ...], ...]  # of the inputs, and then of the outputs
    steps: tuple[tuple[Call, ...], ...]  # of each step's calls, the first runs whose kernel's ranges hold its sizes
    arena_bytes: int


class Signature(NamedTuple):
    """What it takes to run a generated kernel apart from its model, at the highest sizes."""

    dtypes: Mapping[str, str]  # of its inputs and its output, whose buffers are plain bytes
    tables: Mapping[str, Array]  # its constant integers, which it may trust to be indices
    sizes: Mapping[str, int]
    results: int
    per_block: int
    epsilon: float  # of the narrowest float that it rounds to


@dataclass(frozen=True)
class Plan:
    sizes: tuple[tuple[str, int, int], ...]  # those that vary: each one's name, lowest and highest
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    routes: tuple[Route, ...]  # any sizes lie in exactly one
    kernels: Mapping[str, Kernel]
    weights: tuple[Array, ...]  # contiguous and distinct. One that only `setup` reads may be freed after it
    packed: tuple[int, ...]  # the bytes of each repacked weight
    setup: tuple[Call, ...]  # only their launches marked `once` run, at the kernel's highest sizes, and fill `packed`
    zeroed_bytes: int
    checks: tuple[str, ...]  # what went wrong if the int32 at FAULT_BYTES × its number in the zeroed pool is not zero
    signatures: Mapping[str, Signature] = field(default_factory=dict)  # an export has its kernels' checks instead

    @property
    def arena_bytes(self) -> int:
        return max(route.arena_bytes for route in self.routes)

    def route(self, sizes: Sequence[int]) -> Route | None:
        return next((route for route in self.routes if _holds(route.bounds, sizes)), None)

    def with_kernel(self, name: str, kernel: Kernel) -> "Plan":
        """With another kernel for the same workload, which needs no buffers but the inputs and the output."""
        old = self.kernels[name]

        def named(call: Call) -> dict[str, Place]:
            return {buffer.name: place for buffer, place in zip(old.buffers, call.places, strict=True) if place}

        repacks = [named(call) for call in self.setup if call.kernel == name]

        def changed(call: Call) -> Call:
            if call.kernel != name:
                return call
            places = named(call)
            # A weight that was only read to be repacked has its place in the call that did so.
            places |= next((each for each in repacks if places.items() & each.items()), {})
            return Call(name, tuple(places[buffer.name] for buffer in kernel.buffers), call.sizes)

        routes = tuple(r._replace(steps=tuple(tuple(map(changed, step)) for step in r.steps)) for r in self.routes)
        setup = tuple(call for call in self.setup if call.kernel != name)
        return replace(self, routes=routes, setup=setup, kernels={**self.kernels, name: kernel})

    def describe_inputs(self) -> str:
        def axis(terms: Terms) -> str:
            [(factor, indices)] = terms
            return "{}={}..{}".format(*self.sizes[indices[0]]) if indices else str(factor)

        ports = zip(self.inputs, self.routes[0].shapes, strict=False)
        return " and ".join(f"{port.name!r} of shape [{', '.join(map(axis, shape))}]" for port, shape in ports)

    def launches(self, sizes: Sequence[int] = ()) -> Iterator[tuple[Call, Launch]]:
        """Those of one run."""
        route = self.route(sizes)
        assert route is not None
        for step in route.steps:
            options = ((call, [value_of(terms, sizes) for terms in call.sizes]) for call in step)
            call, values = next(
                (call, values)
                for call, values in options
                if _holds([ends[1:] for ends in self.kernels[call.kernel].ranges], values)
            )
            kernel = self.kernels[call.kernel]
            named = {name: value for (name, _, _), value in zip(kernel.ranges, values, strict=True)}
            for launch in kernel.launches:
                if not launch.clears and (call.repacks or not launch.once):
                    yield call, launch.at(named)


def _holds(bounds: Sequence[tuple[int, int]], sizes: Sequence[int]) -> bool:
    return all(low <= size <= high for (low, high), size in zip(bounds, sizes, strict=True))
