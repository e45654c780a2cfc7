"""Follows a graph's values from kernel to kernel, for one route. A value is only stored where it has to be."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gputune.core.errors import InputError
from gputune.core.kernel import ARRIVALS, Kernel
from gputune.core.symbols import Dim, same
from gputune.core.workload import OUTPUT, Array
from gputune.graph.ir import Graph, Node, Value
from gputune.graph.layer import Layer
from gputune.graph.operand import Change, Operand
from gputune.graph.schedule import Step, reads, writes
from gputune.plan.generated import OPERATORS, PROCEDURES
from gputune.plan.generated.caches import cache_write, checked_start, hiding_the_rest, seen_length
from gputune.plan.generated.code import Storage, Tensor, stored
from gputune.plan.generated.kernel import is_long, work_in
from gputune.plan.generated.moves import sliced
from gputune.plan.generated.operator import Call, cast, constant, expanded, mapped, reshaped, scalar, transposed
from gputune.plan.generated.procedures import Launches
from gputune.plan.origins import NotingGenerator, Origins
from gputune.plan.plan import Signature

# A value that enters or leaves a plan; and the order of its axes in memory, unless that is the usual one.
Laid = tuple[str, Sequence[int] | None]
Kernels = Mapping[str, Kernel]  # by name, those of which one computes a layer at each size
# Gives a copy of some weights, from a function for its key and one for its numbers.
Keep = Callable[[Callable[[], Hashable], Callable[[], Array]], Any]
REFUSING = (ValueError, TypeError, IndexError, ArithmeticError)  # also for settings that ONNX's inference lets through


class Use(NamedTuple):
    """A call of a kernel."""

    name: str
    kernel: Kernel
    storages: dict[str, Storage]  # by buffer
    sizes: Sequence[Dim]


@contextmanager
def _blaming(graph: Graph, what: str) -> Iterator[None]:
    graph.scope.place = f"{what}: "
    try:
        yield
    except InputError:
        raise
    except REFUSING as error:
        raise InputError(f"gputune cannot run {what}: {error}") from error


def generated(graph: Graph, node: Node, tensor_of: Callable[[str], Tensor] | None = None) -> dict[str, Tensor]:
    """Its results, as expressions. Raises ValueError if no kernel can be generated for it."""
    if node.note or node.op not in OPERATORS:
        raise ValueError(node.note or "it is not supported with these settings")
    names = writes(node)
    if any(graph.values[name].shape is None for name in names):
        raise ValueError("its shape or settings depend on the data")
    shapes, dtypes = zip(*(_known(graph.values[name]) for name in names), strict=True)
    tensor_of = tensor_of or (lambda name: stored(Storage("arena", 0), *_known(graph.values[name])))
    call = Call(node.name, node.attributes, shapes, dtypes[0])
    made = OPERATORS[node.op](call, *(tensor_of(name) if name else None for name in node.inputs))
    results = dict(zip(names, made if isinstance(made, list) else [made], strict=True))
    for (name, tensor), shape in zip(results.items(), shapes, strict=True):
        if not same(tensor.shape, shape):
            raise ValueError(f"its result has the shape {list(tensor.shape)}, not {list(shape)}")
        results[name] = cast(tensor, call.dtype)  # each node rounds, so the result does not depend on what fuses
    return results


def refusals(graph: Graph, steps: Sequence[Step]) -> str:
    """All the nodes that cannot run, with the reasons; but not those that only lack a shape because of another."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for node in steps:
        if isinstance(node, Layer) or node.op in ("CacheWrite", *PROCEDURES):
            continue
        try:
            if all(None not in graph.values[name] for name in reads(graph, node)):
                generated(graph, node)
        except REFUSING as error:
            found[f"({node.op}): {error}"][repr(node.name)] = None
    return "; nor ".join(f"node{'s' * (len(names) > 1)} {', '.join(names)} {reason}" for reason, names in found.items())


class Router:
    """`steps` has, for each step, the calls of which one runs."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        kernels: Mapping[Layer, Kernels],
        inputs: Sequence[Laid],
        outputs: Sequence[Laid],
        keep: Keep = lambda key, numbers: numbers(),
    ) -> None:
        self.steps: list[list[Use]] = []
        self.signatures: dict[str, Signature] = {}  # of the generated kernels
        self.counted = graph.counted
        self.bounds, self.multiples = graph.scope.box, graph.scope.multiples
        self._graph = graph
        self._keep = keep
        self.origins = Origins(graph, self.steps)
        self._generator = NotingGenerator(graph, self._add_generated, self.origins)
        self._tensors: dict[str, Tensor] = {}
        self._operands: dict[Operand, Storage] = {}
        self._shared = _shared_values(graph, steps, [name for name, _ in outputs])
        self._orders = {  # in which layers read values
            operand.name: operand.changes[0].setting
            for step in steps
            if isinstance(step, Layer)
            for operand in step.operands(graph).values()
            if operand.changes and operand.changes[0].op == "Transpose"
        } | dict(outputs)
        self.inputs = [self._input(at, *port) for at, port in enumerate(inputs)]
        for step in steps:
            node = step.head if isinstance(step, Layer) else step
            try:
                with _blaming(graph, f"node {node.name!r} ({node.op})"), self.origins.serving(node.name):
                    self._add_layer(step, kernels[step]) if isinstance(step, Layer) else self._add_node(step)
            except InputError as error:
                if refused := refusals(graph, steps):
                    raise InputError(f"gputune cannot run {refused}") from error
                raise
        self.outputs = [self._output(at, *port) for at, port in enumerate(outputs)]

    def _input(self, number: int, name: str, order: Sequence[int] | None) -> Tensor:
        with _blaming(self._graph, f"input {name!r}"):
            shape, dtype = _known(self._graph.values[name])
            tensor = stored(
                storage := Storage("input", 0, number), tuple(shape[at] for at in order or ()) or shape, dtype
            )
        storage.nbytes = tensor.nbytes
        self._tensors[name] = transposed(tensor, np.argsort(order).tolist()) if order else tensor
        return tensor

    def _output(self, number: int, name: str, order: Sequence[int] | None) -> Tensor:
        """Its kernel writes it in place, unless it is an input, a weight or another output."""
        with _blaming(self._graph, f"output {name!r}"), self.origins.serving(name):
            tensor = transposed(self._tensor(name), order) if order else self._tensor(name)
            if (storage := self._generator.store(tensor)).pool != "arena":
                storage = self._generator.copy(tensor)
        storage.pool, storage.content = "output", number
        return tensor

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors and name in self._graph.constants:
            self._tensors[name] = constant(self._graph.array(name))
        elif name not in self._tensors:
            self._tensors[name] = stored(self._copy(Operand.of(self._graph, name)), *_known(self._graph.values[name]))
        return self._tensors[name]

    def _add_node(self, node: Node) -> None:
        if node.op == "CacheWrite":
            cache, rows, start = map(self._tensor, node.inputs)
            written = cache_write(cache, rows, start, node.attributes["axis"], node.attributes.get("wraps", False))
            self.origins.made(node, "", written, self._tensors)
            self._generator.copy(written, cache.storage)
            self._tensors[node.outputs[0]] = cache
            return
        if node.op in PROCEDURES:
            shape, dtype = _known(self._graph.values[node.outputs[0]])
            result = stored(Storage("arena", 0), shape, dtype)
            if 0 not in shape:
                launches, call = (
                    Launches(self._generator, self._add_generated),
                    Call(node.name, node.attributes, [shape], dtype),
                )
                result = PROCEDURES[node.op](launches, call, *(self._tensor(x) if x else None for x in node.inputs))
            self._tensors[node.outputs[0]] = reshaped(result, shape)
            return
        for name, tensor in generated(self._graph, node, self._tensor).items():
            self.origins.made(node, name, tensor, self._tensors)
            if is_long(tensor) or (name in self._shared and work_in(tensor)):
                order = self._orders.get(name) or range(len(tensor.shape))
                self.origins.turned(turned := transposed(tensor, order), name, order)
                self._generator.store(turned)
                tensor = transposed(turned, np.argsort(order).tolist())
            self._tensors[name] = tensor

    def _add_layer(self, layer: Layer, kernels: Kernels) -> None:
        graph, workload, results = self._graph, layer.workload(self._graph), layer.results(self._graph)
        repacked = {arg for kernel in kernels.values() for launch in kernel.repacking for arg in launch.args}
        storages = {key: self._operand(each, key in repacked) for key, each in layer.operands(graph).items()}
        parameters = functools.cache(lambda owner: owner.parameters(graph))
        for name in [name for name in workload.input_shapes if name not in storages]:
            owner, key = layer.owner_of(name)
            kept = self._keep(lambda: (key, owner.parameters_key(graph)), lambda: parameters(owner)[key])  # noqa: B023 (called at once)
            storages[name] = Storage("weight", kept.nbytes, kept)
        result = stored(storage := Storage("arena", 0), *_known(results[layer.output].start))
        storages[OUTPUT], storage.nbytes = storage, result.nbytes
        scratch: dict[str, Storage] = {}  # only one of the kernels runs, so they share it
        uses = []
        for name, kernel in kernels.items():
            repacked = {arg for launch in kernel.repacking for arg in launch.args}
            is_fixed = all(storages[arg].pool == "weight" for arg in repacked & storages.keys())
            own = {buffer.name: storages[buffer.name] for buffer in kernel.buffers if buffer.name in storages}
            for buffer in (buffer for buffer in kernel.buffers if buffer.name not in storages):
                if buffer.name in repacked and is_fixed:
                    own[buffer.name] = Storage("packed", buffer.nbytes)
                    continue
                pool = ARRIVALS if buffer.name == ARRIVALS else "arena"
                own[buffer.name] = shared = scratch.setdefault(buffer.name, Storage(pool, 0))
                shared.nbytes = max(shared.nbytes, buffer.nbytes)
            uses.append(Use(name, kernel, own, [workload.free_sizes()[size] for size, _, _ in kernel.ranges]))
        self.steps.append(uses)
        self.origins.add_layer(layer, workload, result, results)
        self._tensors |= {name: _changed(result, operand.changes) for name, operand in results.items()}
        self._tensors |= {name: self._tensor(layer.sources[key].name) for name, key in layer.updates.items()}

    def _operand(self, operand: Operand, is_repacked: bool) -> Storage:
        """A constant is laid out ahead, unless it is an input that already lies as the kernel reads it."""
        if self._graph.is_constant(operand.name) and all(c.op in ("Reshape", "Transpose") for c in operand.changes):
            given = self._tensors.get(operand.name) if operand.name in self._graph.weights else None
            if is_repacked or not (given and _changed(given, operand.changes).is_stored):
                return self._copy(operand)
        if all(change.op == "Reshape" for change in operand.changes):
            return self._generator.store(self._tensor(operand.name))
        if operand not in self._operands:
            self.origins.changed(tensor := _changed(self._tensor(operand.name), operand.changes), operand)
            self._operands[operand] = self._generator.store(tensor)
        return self._operands[operand]

    def _copy(self, operand: Operand) -> Storage:
        def laid_out() -> Array:
            array = self._graph.array(operand.name)
            for op, result, setting in operand.changes:
                array = array.transpose(setting) if op == "Transpose" else array.reshape(_known(result)[0])
            return array

        kept = self._keep(lambda: (self._graph.key(operand.name), operand.changes), laid_out)
        return Storage("weight", kept.nbytes, kept)

    def _add_generated(
        self, name: str, kernel: Kernel, signature: Signature, storages: Sequence[Storage], sizes: Sequence[Dim]
    ) -> None:
        self.signatures[name] = signature
        named = {buffer.name: storage for buffer, storage in zip(kernel.buffers, storages, strict=True)}
        self.steps.append([Use(name, kernel, named, sizes)])


def _known(value: Value) -> tuple[Any, str]:
    if value.shape is None or value.dtype is None:
        raise ValueError("its shape or type is unknown")
    return tuple(value.shape), value.dtype


def _changed(x: Tensor, changes: Sequence[Change]) -> Tensor:
    for op, result, setting in changes:
        shape, dtype = _known(result)
        if op == "Reshape":
            x = reshaped(x, shape)
        elif op == "Transpose":
            x = transposed(x, setting)
        elif op == "Slice":
            x = sliced(x, shape, {len(shape) - 1: (setting, 1)})
        elif op == "Expand":
            x = expanded(x, shape)
        elif op == "Hide":
            x = hiding_the_rest(x, shape)
        elif op == "Length":
            x = seen_length(x)
        elif op == "Position":
            x = reshaped(cast(checked_start(x, 1, *setting), dtype), shape)
        elif op == "Not":
            x = mapped("!{0}", x)
        else:
            x = cast(mapped("{0} ? {1} : 0", x, scalar(setting, "float32"), dtype="float32"), dtype)
    return x


def _shared_values(graph: Graph, steps: Sequence[Step], outputs: Sequence[str]) -> set[str]:
    """Those that several kernels would each compute. A node goes into the kernel of its readers, if they have one."""
    kernels: dict[str, set[object]] = defaultdict(set, {name: {name} for name in outputs})
    for index, step in reversed(list(enumerate(steps))):
        readers = set().union(*(kernels[name] for name in writes(step)))
        own = readers if isinstance(step, Node) and len(readers) <= 1 else {index}
        for name in reads(graph, step):
            kernels[name] |= own
    return {name for name, readers in kernels.items() if len(readers) > 1}
