"""A Plan: how to run a network, as plain data. Python and the C runtime run the same one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import Formula, evaluate, in_c, size_name
from gputune.core.workload import Array

ALIGNMENT = 256  # of each place in the arena
ALIGNED_BYTES = 16  # to which an input has to be aligned
FAULT_BYTES = 16  # for each check, of which a kernel sets the first 4

Sizes = tuple[Formula, ...]  # in the plan's sizes, as `size_name` calls them


def values_of(formulas: Sizes, sizes: Sequence[int]) -> tuple[int, ...]:
    named = {size_name(at): size for at, size in enumerate(sizes)}
    return tuple(evaluate(formula, named) for formula in formulas)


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
    sizes: Sizes = ()  # for each of the kernel's ranges
    repacks: bool = False  # its weight changes from run to run, so the launches marked `once` run too


class Port(NamedTuple):
    """An input or an output. Its elements lie contiguously at the start of a buffer of `nbytes`."""

    name: str
    dtype: str  # as NumPy and ml_dtypes spell it
    nbytes: int
    # Of an output that is padded to its shape: the axis whose length depends on the data, and the number of the output
    # that holds this length, as one int64. Such counts follow the model's own outputs.
    counted: tuple[int, int] | None = None


class Cache(NamedTuple):
    """A decoder's last inputs are its keys and values, which start as zeros and stay from run to run.

    The last size counts the past tokens, after which a run adds its new ones.
    """

    inputs: int
    length: int  # the most tokens, past and new
    batch: Formula
    new: Formula


class Held(NamedTuple):
    """A value of the model that a step leaves in its output buffer."""

    value: str
    dtype: str
    # What turns that buffer into the value: a Reshape to a shape, a Transpose by an order, or a Slice of the last axis,
    # by a start and a length. The first is a Reshape.
    view: tuple[tuple[str, Sizes], ...]


class Origin(NamedTuple):
    """What a step is in the model's own terms. No run needs it."""

    nodes: tuple[str, ...]
    epsilon: float  # of the narrowest float that it rounds to
    moved: Formula = 0  # roughly the bytes that a generated kernel reads and writes
    held: tuple[Held, ...] = ()


class Route(NamedTuple):
    """The steps for the sizes within `bounds`."""

    bounds: tuple[tuple[int, int], ...]  # each size's lowest and highest
    shapes: tuple[Sizes, ...]  # of the inputs, and then of the outputs
    steps: tuple[tuple[Call, ...], ...]  # of each step's calls, the first runs whose kernel's ranges hold its sizes
    arena_bytes: int
    origins: tuple[Origin, ...] = ()  # of the steps; none in an export of format 2


class Signature(NamedTuple):
    """What it takes to run a generated kernel apart from its model, at one of its sizes."""

    dtypes: Mapping[str, str]  # of its inputs and its output, whose buffers are plain bytes
    tables: Mapping[str, Array]  # its constant integers, which it may trust to be indices
    sizes: Mapping[str, int]
    results: int
    per_block: int
    epsilon: float  # of the narrowest float that it rounds to
    scatters: bool = False  # its results go to places that it computes


@dataclass(frozen=True)
class Plan:
    sizes: tuple[tuple[str, int, int], ...]  # those that vary: each one's name, lowest and highest
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    routes: tuple[Route, ...]  # any sizes lie in exactly one
    kernels: Mapping[str, Kernel]
    # Contiguous and distinct arrays, on the host or the device. One that only `setup` reads may be freed after it.
    weights: tuple[Any, ...]
    packed: tuple[int, ...]  # the bytes of each repacked weight
    setup: tuple[Call, ...]  # only their launches marked `once` run, at the kernel's highest sizes, and fill `packed`
    zeroed_bytes: int
    checks: tuple[str, ...]  # what went wrong if the int32 at FAULT_BYTES × its number in the zeroed pool is not zero
    signatures: Mapping[str, Signature] = field(default_factory=dict)  # an export has its kernels' checks instead
    cache: Cache | None = None
    multiples: tuple[int, ...] = ()  # where the model takes only some sizes: for each, what it is a multiple of

    @property
    def given_inputs(self) -> tuple[Port, ...]:
        """Those that the caller fills."""
        return self.inputs[: -self.cache.inputs] if self.cache else self.inputs

    @property
    def given_outputs(self) -> tuple[Port, ...]:
        """Those that the caller gets."""
        return self.outputs[: min((port.counted[1] for port in self.outputs if port.counted), default=None)]

    @property
    def arena_bytes(self) -> int:
        return max(route.arena_bytes for route in self.routes)

    def route(self, sizes: Sequence[int]) -> Route | None:
        if any(size % step for size, step in zip(sizes, self.multiples, strict=False)):
            return None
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
        labels = {size_name(at): "{}={}..{}".format(*size) for at, size in enumerate(self.sizes)}
        for at, step in enumerate(self.multiples):
            labels[size_name(at)] += f" in multiples of {step}" * (step > 1)
        shapes = (", ".join(in_c(size, labels) for size in shape) for shape in self.routes[0].shapes)
        return " and ".join(
            f"{port.name!r} of shape [{shape}]" for port, shape in zip(self.given_inputs, shapes, strict=False)
        )

    def chosen(self, step: Sequence[Call], sizes: Sequence[int]) -> Call:
        """The call that runs."""
        ranges = ([ends[1:] for ends in self.kernels[call.kernel].ranges] for call in step)
        return next(call for call, own in zip(step, ranges, strict=True) if _holds(own, values_of(call.sizes, sizes)))

    def running(self, call: Call) -> list[Launch]:
        return [
            each for each in self.kernels[call.kernel].launches if not each.clears and (call.repacks or not each.once)
        ]

    def sized(self, call: Call, launch: Launch, sizes: Sequence[int]) -> Launch:
        names = (name for name, _, _ in self.kernels[call.kernel].ranges)
        return launch.at(dict(zip(names, values_of(call.sizes, sizes), strict=True)))

    def launches(self, sizes: Sequence[int] = ()) -> Iterator[tuple[Call, Launch]]:
        """Those of one run."""
        route = self.route(sizes)
        assert route is not None
        for call in (self.chosen(step, sizes) for step in route.steps):
            yield from ((call, self.sized(call, launch, sizes)) for launch in self.running(call))


def _holds(bounds: Sequence[tuple[int, int]], sizes: Sequence[int]) -> bool:
    return all(low <= size <= high for (low, high), size in zip(bounds, sizes, strict=True))
