"""Follows the values whose length along an axis depends on the data, and the shapes that are taken of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gputune.frontend.onnx import size_arithmetic
from gputune.frontend.onnx.expansions.call import Counted
from gputune.frontend.onnx.padding import Length, largest, real_length
from gputune.graph import constants
from gputune.graph.builder import Builder
from gputune.graph.ir import Node, Value
from gputune.graph.operators import Dims, replaced


class Counts:
    """Its keys are the model's own names: two of them may be one padded value, with different lengths."""

    def __init__(self, to: Builder) -> None:
        self._to = to
        self.values: dict[str, Counted] = {}
        self.sizes: dict[str, Any] = {}  # the small tensors of sizes that have a Length among them

    def shape(self, name: str, value: str) -> Dims:
        shape = self._to.graph.shape(value) if value else ()
        if (counted := self.values.get(name)) is None:
            return shape
        return replaced(shape, counted.axis, Length(counted.length, shape[counted.axis]))

    def as_data(self, sizes: Sequence[Any]) -> str:
        to = self._to
        return to.emit("Concat", *(to.reshaped(real_length(to, size), [1]) for size in sizes), axis=0)

    def moved(self, node: Node, operands: Sequence[Any]) -> Any:
        """The sizes that the node gives, if it only rearranges known ones."""
        shape, dtype = self._to.graph.values.get(node.outputs[0], Value())
        data = len(operands) if node.op == "Concat" else 1
        if shape is None or dtype != "int64" or any(each is None for each in operands):
            return None
        if node.op in ("Identity", "Cast"):
            return operands[0]
        if node.op not in size_arithmetic.MOVES or any(each.dtype == object for each in operands[data:]):
            return None
        sizes = [np.array(each, object) for each in operands[:data]]
        return np.array(constants.MOVES[node.op](node.attributes, shape, *sizes, *operands[data:]), object)

    def report(self, names: Sequence[str]) -> None:
        """Appends the real lengths of the graph's outputs, which have these names, to them."""
        graph, numbers = self._to.graph, dict[str, int]()
        for at, name in enumerate(names):
            if counted := self.values.get(name):
                if counted.length not in numbers:
                    numbers[counted.length] = len(graph.outputs)
                    graph.outputs.append(self._to.reshaped(counted.length, [1]))
                graph.counted[at] = counted.axis, numbers[counted.length]


def padded_sizes(sizes: Any) -> Any:
    return np.array(largest(list(sizes.flat)), object).reshape(sizes.shape)
