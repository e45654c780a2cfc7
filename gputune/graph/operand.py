"""How a graph's value becomes a kernel's buffer, or the reverse."""

from typing import Any, NamedTuple

from gputune.core.shapes import Shape
from gputune.graph.ir import Graph, Value


class Change(NamedTuple):
    """Reshape, Expand, Not, Transpose (by an order), Slice (from a start on the last axis), Fill (a number where true).

    For a cache: Hide (a mask's further keys), Length (what a mask sees), Position (within a length, if it may wrap).
    """

    op: str
    result: Value
    setting: Any = None


class Operand(NamedTuple):
    name: str
    start: Value
    changes: tuple[Change, ...] = ()

    @classmethod
    def of(cls, graph: Graph, name: str) -> "Operand":
        return cls(name, graph.values[name])

    @property
    def value(self) -> Value:
        return self.changes[-1].result if self.changes else self.start

    @property
    def shape(self) -> Shape:
        return self.value.shape or ()

    def then(self, op: str, shape: Shape, setting: Any = None, dtype: str | None = None) -> "Operand":
        return self._replace(changes=(*self.changes, Change(op, Value(shape, dtype or self.value.dtype), setting)))

    def reshaped(self, shape: Shape) -> "Operand":
        before = self._replace(changes=self.changes[:-1]) if self.changes and self.changes[-1].op == "Reshape" else self
        return before if before.shape == shape else before.then("Reshape", shape)

    def transposed(self, order: Shape) -> "Operand":
        return self.then("Transpose", tuple(self.shape[at] for at in order), order)
