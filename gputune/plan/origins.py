"""Keeps track, while a graph is routed, of the nodes that each step computes and of the values that it stores."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager

import numpy as np

from gputune.core.dtype import DTYPES
from gputune.core.ranges import Formula
from gputune.core.symbols import Dim, formula, most_elements
from gputune.core.workload import Workload
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer
from gputune.graph.operand import Change, Operand
from gputune.plan.generated.code import Storage, Tensor
from gputune.plan.generated.kernel import Emit, Generator, parts
from gputune.plan.plan import Held, Origin

View = Sequence[tuple[str, Sequence[Dim]]]  # as in `Held`


class Origins:
    """`found` has one for each of the `steps`, which a router appends to."""

    def __init__(self, graph: Graph, steps: Sized) -> None:
        self.found: list[Origin] = []
        self._served = ""
        self._graph, self._steps = graph, steps
        self._names = {name: given for given, name in reversed(graph.aliases.items()) if name.startswith("\0")}
        self._makers: dict[Tensor, Node] = {}
        self._values: dict[Tensor, tuple[str, View]] = {}

    @contextmanager
    def serving(self, name: str) -> Iterator[None]:
        """The steps that compute no node are there for the sake of this node or output."""
        self._served = self._names.get(name, name).replace("\0", "value ")
        yield
        self._add(Origin((self._served,), 0))

    def made(self, node: Node, name: str, tensor: Tensor, known: Mapping[str, Tensor]) -> None:
        """All that lies between the node's result and its inputs is its own."""
        inputs, waiting = {known.get(each) for each in node.inputs}, [tensor]
        while waiting:
            if (part := waiting.pop()) not in inputs and part not in self._makers:
                self._makers[part] = node
                waiting += part.sources
        self._values.setdefault(tensor, (name, ()))

    def turned(self, tensor: Tensor, name: str, order: Sequence[int]) -> None:
        """The tensor is the value with its axes in this order."""
        self._values.setdefault(tensor, (name, [("Transpose", np.argsort(order).tolist())]))

    def changed(self, tensor: Tensor, operand: Operand) -> None:
        """The tensor is the operand."""
        if all(change.op in ("Reshape", "Transpose") for change in operand.changes):
            before = (operand.start, *(change.result for change in operand.changes))
            view = [
                (op, np.argsort(setting).tolist() if op == "Transpose" else value.shape or ())
                for (op, _, setting), value in zip(operand.changes, before, strict=False)
            ]
            self._values.setdefault(tensor, (operand.name, view[::-1]))

    def add_layer(self, layer: Layer, workload: Workload, result: Tensor, values: Mapping[str, Operand]) -> None:
        held = [
            self._held(name, result, list(map(_viewed, operand.changes)))
            for name, operand in values.items()
            if all(change.op in ("Reshape", "Transpose", "Slice") for change in operand.changes)
        ]
        epsilon = max(workload.operand_type.epsilon, _epsilon(result.dtype))
        self._add(Origin(self._labels(layer.covered), epsilon, held=tuple(filter(None, held))))

    def add_kernel(self, tensor: Tensor) -> None:
        """Of a generated kernel that has just written the tensor."""
        every = list(parts(tensor))
        nodes = (self._makers[part] for part in every if part in self._makers and not part.is_stored)
        name, view = self._values.get(tensor, ("", ()))
        held = tuple(filter(None, [self._held(name, tensor, view)]))
        self._add(Origin(self._labels(nodes), max(_epsilon(part.dtype) for part in every), _moved(tensor, every), held))

    def _add(self, origin: Origin) -> None:
        """Where that took several steps, the last has its values."""
        if missing := len(self._steps) - len(self.found):
            self.found += [origin._replace(held=())] * (missing - 1) + [origin]

    def _labels(self, nodes: Iterable[Node]) -> tuple[str, ...]:
        ordered = sorted(nodes, key=lambda node: self._graph.positions.get(node, math.inf))
        return tuple(dict.fromkeys(node.name for node in ordered)) or (f"a copy for {self._served}",)

    def _held(self, name: str, tensor: Tensor, view: View) -> Held | None:
        """Only a value that the model names can be looked for."""
        if not (name := self._names.get(name, name)) or name.startswith("\0"):
            return None
        steps = (("Reshape", tensor.shape), *view)
        return Held(name, tensor.dtype, tuple((op, tuple(map(formula, sizes))) for op, sizes in steps))


class NotingGenerator(Generator):
    def __init__(self, graph: Graph, emit: Emit, origins: Origins) -> None:
        super().__init__(graph.scope, emit)
        self._origins = origins

    def copy(self, tensor: Tensor, into: Storage | None = None) -> Storage:
        storage = super().copy(tensor, into)
        self._origins.add_kernel(tensor)
        return storage


def _viewed(change: Change) -> tuple[str, Sequence[Dim]]:
    op, shape = change.op, change.result.shape or ()
    return op, shape if op == "Reshape" else change.setting if op == "Transpose" else (change.setting, shape[-1])


def _epsilon(dtype: str) -> float:
    return DTYPES[dtype].epsilon if dtype in DTYPES else 0


def _moved(tensor: Tensor, every: Sequence[Tensor]) -> Formula:
    """Unless it reduces, it reads no more elements of a buffer than it writes, however large that is."""
    most, reduces = max(1, most_elements(tensor.shape)), any(part.team or part.rereads for part in every)
    read = {part.storage: part for part in every if part.is_stored}.values()
    nbytes = sum(part.nbytes if reduces else min(part.nbytes, most * np.dtype(part.dtype).itemsize) for part in read)
    return "*", formula(tensor.count), round((nbytes + tensor.nbytes) / most)
