"""Decides how much of a chain of operators one kernel computes, and writes that kernel."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gputune.core.digest import digest_of
from gputune.core.dtype import DTYPES, FLOAT32
from gputune.core.kernel import FLAGS as USUAL_FLAGS
from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.ranges import Range, ceil_div
from gputune.core.symbols import Dim, Scope, ends, hinted, most_elements, varies
from gputune.core.workload import MAX_ELEMENTS
from gputune.plan.generated.code import Code, Position, Storage, Tensor, stored
from gputune.plan.generated.sharing import THREADS, Sharing, shared_out
from gputune.plan.generated.types import element_of
from gputune.plan.plan import Signature
from gputune.templates.source import NARROW_INDEX_LIMIT, expand

PREFIX = "generated_"
FLAGS = (*USUAL_FLAGS, "--fmad=false")  # so that a product is rounded before it is added, as ONNX has it
CHEAP = 8  # operations that are rather repeated than stored
MOST_BUFFERS = 16
MOST_TENSORS = 64  # in a chain, counted as often as they are read

Emit = Callable[[str, Kernel, Signature, Sequence[Storage], Sequence[Dim]], object]  # with its buffers, and its sizes


def parts(tensor: Tensor) -> Iterator[Tensor]:
    """It and all that it is computed from, as often as they are read."""
    waiting = [tensor]
    while waiting:
        yield (part := waiting.pop())
        waiting += part.sources


def work_in(tensor: Tensor) -> int:
    return sum(part.work for part in parts(tensor))


def is_long(tensor: Tensor) -> bool:
    return any(count > MOST_TENSORS for count, _ in enumerate(parts(tensor)))


def _buffer_count(tensor: Tensor) -> int:
    """A tensor with a check has that check's word among its sources."""
    return len({part.storage for part in parts(tensor)} - {None})


class Generator:
    def __init__(self, scope: Scope, emit: Emit) -> None:
        self._scope = scope
        self._emit = emit

    def store(self, tensor: Tensor) -> Storage:
        """From here on, whatever is computed from the tensor reads it there."""
        if not tensor.is_stored:
            vars(tensor).update(vars(stored(self.copy(tensor), tensor.shape, tensor.dtype)))
        assert tensor.storage
        return tensor.storage

    def copy(self, tensor: Tensor, into: Storage | None = None) -> Storage:
        """In new memory, unless its elements have places."""
        if most_elements(tensor.shape) > MAX_ELEMENTS:
            raise ValueError(f"a value of shape {list(tensor.shape)} is past the limit of 2^40 elements")
        storage = into or Storage("arena", tensor.nbytes)
        if all(size > 0 for size in tensor.shape):
            self._cut(tensor)
            while _buffer_count(tensor) > MOST_BUFFERS:
                self.store(max(tensor.sources, key=_buffer_count))
            self._write(tensor, storage)
        return storage

    def _cut(self, tensor: Tensor) -> None:
        """Stores the parts that would be computed too often, and any reduction inside another."""
        for source in tensor.sources:
            grows = most_elements(tensor.shape) > most_elements(source.shape)
            repeats = tensor.rereads or (grows and not tensor.partial)
            reduces = any(part.team for part in parts(source))
            if (repeats and work_in(source) > CHEAP) or (reduces and (tensor.team or grows)):
                self.store(source)
            else:
                self._cut(source)

    def _write(self, tensor: Tensor, storage: Storage) -> None:
        code, element = Code(), element_of(tensor.dtype)
        value = code.value(tensor, Position(tensor.shape, "own"))
        place = tensor.place and code.index(tensor.place(code, Position(tensor.shape, "own")))
        code.reach = max(code.reach, storage.nbytes // np.dtype(tensor.dtype).itemsize)
        team = max(1, *(part.team for part in parts(tensor)))
        sharing = shared_out(tensor, code, value, place, team)
        is_sized, most = varies(sharing.count), sharing.most
        used = sorted({int(at) for at in re.findall(r"\b(?:given_)?size(\d+)", sharing.body)})
        sizes = {"count": ((1, most), sharing.count)} if is_sized else {}
        sizes |= {f"size{at}": (self._scope.box[at], self._scope.sizes[at]) for at in used}
        parameters = [f"{c_type}* __restrict__ {name}" for name, c_type in code.parameters.values()]
        parameters += [f"{element.stored}* __restrict__ y", *(f"long long given_{name}" for name in sizes)]
        index = "long long" if code.reach >= NARROW_INDEX_LIMIT else "int"
        source = TEMPLATE.format(
            index=index,
            team=team,
            threads=THREADS,
            header=expand("cores/packs.cuh" if sharing.has_packs else "cores/generated.cuh"),
            parameters=", ".join(parameters),
            sizes=", ".join(
                [*([] if is_sized else [f"count = {most}"]), *(f"{name} = given_{name}" for name in sizes)]
            ),
            body=sharing.body,
        )
        buffers = [
            Buffer(name, "uint8", (max(1, each.nbytes),), "scratch" if each.pool == "zeroed" else "input")
            for each, (name, _) in code.parameters.items()
        ]
        buffers.append(Buffer("y", "uint8", (storage.nbytes,), "output"))
        ranges = tuple((name, *span) for name, (span, _) in sizes.items())
        entry = PREFIX + digest_of(source, 16)  # so other bounds need no new compile
        blocks = ceil_div(Range(1, most).named("count") if is_sized else most, sharing.per_block)
        launch = Launch(entry, (blocks,), (THREADS,), tuple(b.name for b in buffers), 8 * team // 32 * (team > 32))
        launch = replace(launch, scalars=tuple((name, high) for name, _, high in ranges))
        kernel = Kernel(source.replace("ENTRY", entry), tuple(buffers), (launch,), FLAGS, ranges=ranges)
        values = {name: size for name, (_, size) in sizes.items()}
        signature = self._signature(tensor, code, values, sharing)
        self._emit(
            PREFIX + digest_of((source, buffers, ranges), 16),
            kernel,
            signature,
            [*code.parameters, storage],
            list(values.values()),
        )

    def _signature(self, tensor: Tensor, code: Code, sizes: Mapping[str, Dim], sharing: Sharing) -> Signature:
        dtypes = {part.storage: part.dtype for part in parts(tensor)}
        inputs = {name: storage for storage, (name, _) in code.parameters.items() if storage.pool != "zeroed"}
        # Within a range of sizes, the highest may together overflow a cache.
        at: Callable[[Dim], int] = (
            (lambda size: ends(size)[0]) if tensor.place and not self._scope.keeps_guards else hinted
        )
        return Signature(
            dtypes={name: dtypes[storage] for name, storage in inputs.items()} | {"y": tensor.dtype},
            tables={
                n: s.content for n, s in inputs.items() if isinstance(s.content, np.ndarray) and dtypes[s][:3] == "int"
            },
            sizes={name: at(size) for name, size in sizes.items()},
            results=at(tensor.count),
            per_block=sharing.per_block,
            epsilon=max(DTYPES.get(part.dtype, FLOAT32).epsilon for part in parts(tensor)),
            scatters=bool(tensor.place) or sharing.is_tiled,
        )


TEMPLATE = """// Generated by gputune for the operators between a network's layers.
using index_t = {index};
using uindex_t = unsigned {index};
constexpr int TEAM = {team};
{header}
// Threads past the end repeat the last element: a team has to reach its shuffles whole, and loads can all come first.
extern "C" __global__ void __launch_bounds__({threads})
ENTRY({parameters}) {{
    const index_t {sizes};
{body}
}}
"""
