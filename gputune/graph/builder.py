"""What both readers use to add nodes to a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gputune.core.errors import InputError
from gputune.core.symbols import Dim, Scope, varies
from gputune.graph import constants, convolutions, windows
from gputune.graph.ir import Graph, Node, Value, Weight
from gputune.graph.operators import SHAPES, Dims

NEWEST_OPSET = 23  # whose meanings the operators have, where a node names no other


class Builder:
    def __init__(self, scope: Scope) -> None:
        self.graph = Graph(scope)
        self.label = ""  # the name that new nodes get

    def constant(self, array: Any, name: str | None = None) -> str:
        name = name or self.new_name()
        array = self.graph.constants[name] = np.asarray(array)
        self.graph.values[name] = Value(array.shape, array.dtype.name)
        return name

    def sizes(self, sizes: Any, dtype: str) -> str:
        """Symbolic sizes as data."""
        return self.emit("Sizes", dtype=dtype, sizes=np.array(sizes, object))

    def emit(self, op: str, *inputs: str, dtype: str | None = None, **attributes: Any) -> str:
        """A node with one result, which by default has the dtype of its first input."""
        graph, name = self.graph, self.new_name()
        shapes = [graph.values[source].shape for source in inputs if source]
        shape = None if None in shapes else SHAPES[op](attributes, *shapes)
        value = graph.values[name] = Value(shape, dtype or graph.values[inputs[0]].dtype)
        node = Node(op, self.label, list(inputs), [name], {"opset": NEWEST_OPSET} | attributes)
        sizes = [*(shape or ()), *(size for each in attributes.values() if isinstance(each, list) for size in each)]
        if op in constants.FUNCTIONS and inputs and all(map(graph.is_weight, inputs)) and not varies(*sizes):
            if all(source in graph.constants for source in inputs):
                return self.constant(self.computed(node, value), name)
            key = (op, value, repr(attributes), *map(graph.key, inputs))
            graph.weights[name] = Weight(key, lambda: self.computed(node, value))
        graph.nodes.append(node)
        return name

    def computed(self, node: Node, result: Value) -> Any:
        sources = (self.graph.constants.get(name) for name in node.inputs)
        arrays = [self.graph.array(n) if each is None else each for n, each in zip(node.inputs, sources, strict=True)]
        return constants.computed(node, result, arrays)

    def cast(self, name: str, dtype: str | None) -> str:
        return name if dtype == self.graph.values[name].dtype else self.emit("Cast", name, dtype=dtype)

    def reshaped(self, name: str, shape: Sequence[Dim]) -> str:
        is_same = self.graph.values[name].shape == tuple(shape)
        return name if is_same else self.emit("Reshape", name, shape=list(shape), allowzero=1)

    def expanded(self, name: str, shape: Sequence[Dim]) -> str:
        return name if self.graph.shape(name) == tuple(shape) else self.emit("Expand", name, shape=list(shape))

    def transposed(self, name: str, order: Sequence[int]) -> str:
        return name if list(order) == sorted(order) else self.emit("Transpose", name, perm=list(order))

    def sliced(self, name: str, axis: int, start: Dim, end: Dim) -> str:
        return self.emit("Slice", name, starts=[start], ends=[end], axes=[axis])

    def along(self, vector: str, axis: int, rank: int) -> str:
        """So that it broadcasts along that axis of a value with this many."""
        return self.reshaped(vector, (*self.graph.shape(vector), *[1] * (rank - axis - 1)))

    def scalar(self, value: Any, dtype: str | None = "int64") -> str:
        return self.sizes(value, dtype or "") if varies(value) else self.constant(np.array(value, dtype))

    def counting(self, count: Dim) -> str:
        return self.emit("Range", dtype="int64", start=0, limit=count, delta=1)

    def coordinates(self, shape: Dims, axis: int) -> str:
        return self.along(self.counting(shape[axis]), axis, len(shape))

    def test(self, op: str, *inputs: str) -> str:
        return self.emit(op, *inputs, dtype="bool")

    def within(self, index: str, size: str) -> str:
        return self.test("And", self.test("GreaterOrEqual", index, self.scalar(0)), self.test("Less", index, size))

    def where(self, condition: str, a: str, b: str) -> str:
        return self.emit("Where", condition, a, b, dtype=self.graph.values[a].dtype)

    def from_end(self, index: str, size: str) -> str:
        """A negative index counts from the end."""
        return self.where(self.test("Less", index, self.scalar(0)), self.emit("Add", index, size), index)

    def masked(self, name: str, axis: int, length: str, fill: str) -> str:
        """With `fill` from that length on."""
        return self.where(self.test("Less", self.coordinates(self.graph.shape(name), axis), length), name, fill)

    def required(self, name: str, condition: str, failure: str) -> str:
        """A run in which the condition fails reports that the node did what `failure` says."""
        return self.emit("Require", name, condition, failure=failure)

    def swapped(self, name: str) -> str:
        """With the last two axes exchanged."""
        if (rank := len(self.graph.shape(name))) < 2:
            return name
        return self.emit("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])

    def convolution(self, node: Node) -> None:
        """Turns a Conv or a ConvTranspose into a Conv2d, or gives it a note."""
        x, w = (self.graph.values[name].shape for name in node.inputs[:2])
        if not x or not w or len(x) not in (3, 4) or len(w) != len(x):
            node.note = "only 1-D and 2-D convolutions are supported" if x and w else "its shapes are unknown"
            return
        get, ones = node.attributes.get, [1] * (len(x) - 2)
        if node.op == "Conv":
            padding = windows.window_padding(node.attributes, x[2:], w[2:])
            if varies(*padding):  # as SAME does under a stride
                pads = [0, 0, *padding[: len(ones)], 0, 0, *padding[len(ones) :]]
                node.inputs[0], padding = self.emit("Pad", node.inputs[0], pads=pads), [0] * len(padding)
            node.op = "Conv2d"
            node.attributes = convolutions.plain(get("strides", ones), padding, get("dilations", ones), get("group", 1))
            return
        try:
            self._transposed_convolution(node, node.attributes, (x[0], int(x[1]), *x[2:]), tuple(map(int, w)))
        except InputError as error:
            node.note = str(error)

    def _transposed_convolution(self, node: Node, settings: Mapping[str, Any], x: Dims, w: Dims) -> None:
        graph, (image, weight, bias), ones = self.graph, [*node.inputs, ""][:3], [1] * (len(x) - 2)
        y, before = convolutions.cropping(settings, x, w)
        strides, dilations = settings.get("strides", ones), settings.get("dilations", ones)
        made = convolutions.transposed(x, w, y, strides, before, dilations, settings.get("group", 1))
        if bias and graph.shape(bias) != y[1:2]:
            raise InputError("its bias is not one value for each output channel")
        weight = self.emit("Pad", self.reshaped(weight, (*w[:2], int(np.prod(w[2:])))), pads=[0, 0, 0, 0, 0, 1])
        weight = self.reshaped(self.emit("Gather", weight, self.constant(made.taps), axis=2), made.grouped)
        weight = self.reshaped(self.emit("Transpose", weight, perm=[0, 2, 1, 3]), made.weight)
        bias = bias and self.emit("Gather", bias, self.constant(made.channels), axis=0)
        node.op, node.inputs, node.attributes = "Conv2d", [image, weight, bias], made.attributes
        graph.values[node.outputs[0]] = Value(y, graph.values[image].dtype)

    def new_name(self) -> str:
        return f"\0{len(self.graph.values)}"
