"""Operators that launch kernels of their own, as their threads work together or their steps follow one another."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from gputune.core.digest import digest_of
from gputune.core.dtype import FLOAT32
from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.ranges import Range, ceil_div
from gputune.core.symbols import Dim, ends, hinted
from gputune.graph.operators import GATES, Dims
from gputune.plan.generated.code import Storage, Tensor, stored, weight
from gputune.plan.generated.kernel import FLAGS, PREFIX, Emit, Generator
from gputune.plan.generated.operator import Call
from gputune.plan.generated.types import element_of
from gputune.plan.plan import Signature
from gputune.templates.source import expand

CHECKED_STEPS = 2  # with random weights, more of them would blow up the rounding errors
TILE = 256  # the boxes that suppression looks at together


class Launches:
    def __init__(self, generator: Generator, emit: Emit) -> None:
        self._generator, self._emit = generator, emit

    def stored(self, x: Tensor) -> Tensor:
        if x.number is not None:
            return weight(np.full(x.shape, x.number, x.dtype))
        self._generator.store(x)
        return x

    def run(
        self,
        file: str,
        constants: Mapping[str, object],
        inputs: Mapping[str, Tensor | None],
        sizes: Mapping[str, Dim],
        result: Callable[[Mapping[str, Dim]], Dims],
        dtype: str,
        shared_bytes: int,
        checked: Mapping[str, int] | None = None,
    ) -> Tensor:
        """A file of templates/procedures, in `sizes["blocks"]` blocks of THREADS, which each fill a part of `y`.

        `result` gives that part's shape at some sizes. The check on first use runs at the sizes in `checked`.
        """
        given = {name: self.stored(x) for name, x in inputs.items() if x}
        types = {name: element_of(x.dtype).stored for name, x in given.items()}
        parameters = [f"const {c_type}* __restrict__ {name}" for name, c_type in types.items()]
        parameters += [f"{element_of(dtype).stored}* y", *(f"long long {name}" for name in sizes)]
        lines = [
            f"#define {name} {value}" for name, value in {**constants, "PARAMETERS": ", ".join(parameters)}.items()
        ]
        lines += [f"constexpr const float* {name} = nullptr;" for name in inputs if name not in given]
        source = "\n".join([*lines, expand(f"procedures/{file}.cu")])

        y = stored(storage := Storage("arena", 0), (sizes["blocks"], *result(sizes)), dtype)
        storage.nbytes, storages = y.nbytes, [x.storage for x in given.values() if x.storage]
        buffers = [Buffer(name, "uint8", (each.nbytes,)) for name, each in zip(given, storages, strict=True)]
        buffers.append(Buffer("y", "uint8", (storage.nbytes,), "output"))
        ranges = tuple((name, 1, ends(size)[1]) for name, size in sizes.items())
        entry, grid = PREFIX + digest_of(source, 16), Range(1, ends(y.shape[0])[1]).named("blocks")
        launch = Launch(entry, (grid,), (int(str(constants["THREADS"])),), tuple(b.name for b in buffers), shared_bytes)
        launch = replace(launch, scalars=tuple((name, high) for name, _, high in ranges))
        kernel = Kernel(source.replace("ENTRY", entry), tuple(buffers), (launch,), FLAGS, ranges=ranges)

        at = {name: hinted(size) for name, size in sizes.items()} | dict(checked or {})
        dtypes, per_block = {name: x.dtype for name, x in given.items()} | {"y": dtype}, math.prod(result(at))
        signature = Signature(dtypes, {}, at, at["blocks"] * per_block, per_block, FLOAT32.epsilon)
        name = PREFIX + digest_of((source, buffers, ranges), 16)
        self._emit(name, kernel, signature, [*storages, storage], list(sizes.values()))
        return y


# Each is a function of the Launches, a Call and its inputs. Its result may have another shape with as many elements.
PROCEDURES: dict[str, Callable[..., Tensor]] = {}


def _suppression(launches: Launches, call: Call, *operands: Tensor) -> Tensor:
    inputs = dict(zip(("boxes", "order", "candidates", "limit", "overlap"), operands, strict=True))
    (images, classes, length), most = inputs["order"].shape, call.get("most")
    constants = {"THREADS": TILE, "MOST": most, "CENTRED": int(call.get("centred"))}
    sizes = {"blocks": images * classes, "classes": classes, "length": length}
    return launches.run("suppression", constants, inputs, sizes, lambda _: (most,), "int64", 20 * TILE)


def _recurrence(launches: Launches, call: Call, *operands: Tensor | None) -> Tensor:
    names = ("gates", "weights", "bias", "first_state", "first_cell", "peepholes", "lengths")
    (batch, ways, rows, hidden), gates = call.shape, GATES[call.get("cell")]
    constants = {
        "THREADS": min(1024, 32 * ceil_div(gates * hidden, 32)),
        "GATES": gates,
        "HIDDEN": hidden,
        "WAYS": ways,
    }
    constants |= {"REVERSED": int(call.get("reversed")), "RESETS_LAST": int(call.get("resets_last"))}
    constants |= dict(zip(("FIRST", "SECOND", "THIRD"), call.get("activations") * 3, strict=False))
    inputs, sizes = dict(zip(names, operands, strict=True)), {"blocks": batch * ways, "steps": rows - 2}
    shared_bytes, checked = 4 * (2 + gates) * hidden, {"steps": min(hinted(rows - 2), CHECKED_STEPS)}
    return launches.run(
        "recurrence", constants, inputs, sizes, lambda at: (at["steps"] + 2, hidden), "float32", shared_bytes, checked
    )


PROCEDURES |= {"Suppression": _suppression, "Recurrence": _recurrence}
