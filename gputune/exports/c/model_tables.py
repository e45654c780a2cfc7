"""A Plan as the tables that c/model.c declares."""

import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from gputune.core.errors import InputError
from gputune.core.ranges import in_c, size_name
from gputune.exports.c.text import array, row, string
from gputune.exports.model_files import WEIGHTS, weight_spans
from gputune.library.entry import Entry
from gputune.plan.plan import ALIGNED_BYTES, ALIGNMENT, FAULT_BYTES, Cache, Call, Place, Plan, Port, Route, Sizes


class _Table:
    """Rows, in which a run that is added again is shared: most steps are the same on many routes."""

    def __init__(self) -> None:
        self.rows: list[str] = []
        self._starts: dict[tuple[str, ...], int] = {}

    def add(self, rows: Iterable[str]) -> int:
        run = tuple(rows)
        if run and run not in self._starts:
            self._starts[run] = len(self.rows)
            self.rows += run
        return self._starts.get(run, 0)


class _Layout:
    """Where the weights lie on the GPU: in the pool that is kept, or in the one that is freed after the setup."""

    def __init__(self, plan: Plan) -> None:
        calls = (call for route in plan.routes for step in route.steps for call in step)
        read = {place.at for call in calls for place in call.places if place and place.pool == "weight"}
        self.bytes = {"KEPT": 0, "FREED": 0}
        self.weights = [self._add("KEPT" if at in read else "FREED", one.nbytes) for at, one in enumerate(plan.weights)]
        self.packed = [self._add("KEPT", nbytes) for nbytes in plan.packed]

    def _add(self, pool: str, nbytes: int) -> str:
        start = self.bytes[pool]
        self.bytes[pool] += -(-nbytes // ALIGNMENT) * ALIGNMENT
        return row(pool, f"{start}u")


class _Steps:
    """Fills the tables that calls and routes refer to."""

    def __init__(self, plan: Plan, numbers: dict[str, int], layout: _Layout) -> None:
        self._plan, self._numbers, self._layout = plan, numbers, layout
        self.places, self.calls, self.steps, self.bounds, self.shapes = (_Table() for _ in range(5))
        self.formulas: dict[str, int] = {}

    def route(self, route: Route) -> str:
        nodes = [max(len(self._plan.running(call)) for call in step) for step in route.steps]
        steps = [
            row(self.calls.add(map(self.call, step)), len(step), count)
            for step, count in zip(route.steps, nodes, strict=True)
        ]
        bounds = self.bounds.add(row(low, high) for low, high in route.bounds)
        shapes = self.shapes.add(str(self.formula(shape)) for shape in route.shapes)
        return row(bounds, shapes, self.steps.add(steps), len(steps), sum(nodes))

    def call(self, call: Call) -> str:
        places = self.places.add(map(self._place, call.places))
        return row(self._numbers[call.kernel], int(call.repacks), places, self.formula(call.sizes))

    def _place(self, place: Place | None) -> str:
        if place is None:
            return row("NOWHERE", 0)
        if place.pool in ("weight", "packed"):
            return (self._layout.weights if place.pool == "weight" else self._layout.packed)[place.at]
        if place.pool in ("input", "output"):
            return row(f"PORTS + {place.at + (len(self._plan.inputs) if place.pool == 'output' else 0)}", 0)
        return row(place.pool.upper(), f"{place.at}u")

    def formula(self, values: Sizes) -> int:
        sizes = {size_name(at): f"sizes[{at}]" for at in range(len(self._plan.sizes))}
        text = "".join(f"values[{at}] = {in_c(value, sizes)}; " for at, value in enumerate(values))
        return self.formulas.setdefault(f"{text}return {len(values)};", len(self.formulas))


def model_tables(plan: Plan, entries: Sequence[Entry], prefix: str, weights_file: bytes) -> str:
    assert all(place.pool in ("weight", "packed") for call in plan.setup for place in call.places if place)
    numbers = {entry.name: number for number, entry in enumerate(entries)}
    layout = _Layout(plan)
    steps = _Steps(plan, numbers, layout)
    routes, setup = list(map(steps.route, plan.routes)), list(map(steps.call, plan.setup))
    ports, ranks = (*plan.inputs, *plan.outputs), _ranks(plan)
    kernels = plan.kernels.values()
    spans = weight_spans(weights_file)
    in_file_order = sorted(zip(spans, layout.weights, strict=True), key=lambda pair: pair[0].start)
    header = len(weights_file) - sum(map(len, spans))
    parts = [row(f"{header}u", row("NOWHERE", 0)), *(row(f"{len(span)}u", place) for span, place in in_file_order)]
    pools = (0, *layout.bytes.values(), plan.arena_bytes, plan.zeroed_bytes, *(port.nbytes for port in ports))
    cache, past = plan.cache or Cache(0, 0, 0, 0), max(0, len(plan.sizes) - 1)
    counts = {
        "INPUT_COUNT": len(plan.inputs),
        "CACHE_COUNT": cache.inputs,
        "CACHE_USE": steps.formula((cache.batch, size_name(past) if plan.cache else 0, cache.new)),
        "PAST_SIZE": past,
        "PORT_COUNT": len(ports),
        "LENGTH_COUNT": len(plan.outputs) - len(plan.given_outputs),
        "POOL_COUNT": len(pools),
        "MODEL_SIZE_COUNT": len(plan.sizes),
        "MODEL_KERNEL_COUNT": len(kernels),
        "ROUTE_COUNT": len(routes),
        "SETUP_COUNT": len(setup),
        "PART_COUNT": len(parts),
        "CHECK_COUNT": len(plan.checks),
        "FAULT_BYTES": FAULT_BYTES,
        "ALIGNED_BYTES": ALIGNED_BYTES,
        "MOST_BUFFERS": max([1, *(len(kernel.buffers) for kernel in kernels)]),
        "MOST_VALUES": max([3, *ranks, *(len(kernel.ranges) for kernel in kernels)]),
        "MOST_SHARED_BYTES": max([0, *(launch.shared_bytes for kernel in kernels for launch in kernel.launches)]),
        "CAPABILITY": entries[0].target.capability if entries else 0,
    }
    port_rows = list(map(_port, ports, ranks))
    lengths = [port.counted[1] - len(plan.given_outputs) if port.counted else -1 for port in ports]
    size_rows = [row(string(name), low, high) for name, low, high in plan.sizes]
    return "\n\n".join(
        [
            "enum {\n" + ",\n".join(f"    {name} = {count}" for name, count in counts.items()) + "\n};",
            f"static const char WEIGHTS_FILE[] = {string(WEIGHTS)};\n"
            f"static const uint32_t WEIGHTS_CRC = {zlib.crc32(weights_file)}u;\n"
            f"static const long long CACHE_LENGTH = {cache.length};\n"
            f"static const size_t POOL_BYTES[] = {row(*(f'{nbytes}u' for nbytes in pools))};\n"
            f"static const int MODEL_KERNELS[] = {row(*sorted(numbers[name] for name in plan.kernels) or [0])};",
            array(f"{prefix}_port PORT_LIST", port_rows, row("NULL", "NULL", 0, 0, 0, 0)),
            f"static const int LENGTH_OF[] = {row(*lengths or [0])};",
            f"static const long long MULTIPLES[] = {row(*plan.multiples or [1] * len(plan.sizes), 1)};",
            array(f"{prefix}_size MODEL_SIZES", size_rows, row("NULL", 0, 0)),
            array("char* const CHECKS", list(map(string, plan.checks)), '""'),
            array("part_info PARTS", parts, ""),
            "static int evaluate(int formula, const long long* sizes, long long* values) {\n    switch (formula) {\n"
            + "".join(f"    case {number}: {text}\n" for text, number in steps.formulas.items())
            + "    default: (void)sizes, (void)values; return 0;\n    }\n}",
            array("int SHAPES", steps.shapes.rows, "0"),
            array("bound_info BOUNDS", steps.bounds.rows, row(0, 0)),
            array("place_info PLACES", steps.places.rows, row(0, 0)),
            array("call_info SETUP", setup, row(0, 0, 0, 0)),
            array("call_info CALLS", steps.calls.rows, row(0, 0, 0, 0)),
            array("step_info STEPS", steps.steps.rows, row(0, 0, 0)),
            array("route_info ROUTES", routes, ""),
        ]
    )


def _port(port: Port, rank: int) -> str:
    axis = port.counted[0] if port.counted else -1
    return row(string(port.name), string(port.dtype), rank, np.dtype(port.dtype).itemsize, f"{port.nbytes}u", axis)


def _ranks(plan: Plan) -> list[int]:
    for at, port in enumerate((*plan.inputs, *plan.outputs)):
        if len({len(route.shapes[at]) for route in plan.routes}) > 1:
            raise InputError(f"the number of axes of {port.name} depends on the sizes, which the C runtime cannot list")
    return [len(shape) for shape in plan.routes[0].shapes]
