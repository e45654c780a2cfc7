"""Where each element of a value comes from, through nodes that only move data. This is what proves a layout."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gputune.core.shapes import Shape
from gputune.core.symbols import divides
from gputune.graph.ir import Graph, Node
from gputune.graph.operators import RESHAPES, cuts

Axis = tuple[tuple[int, int], ...]  # the sizes and strides of its factors, outermost first; none has size 1

MOVES = (*RESHAPES, "Cast", "Transpose", "Expand", "Slice", "Split", "Gather")
LONGEST_CHAIN = 24


class View(NamedTuple):
    """Positions in another value, counted in row-major order. Equal views hold the same elements."""

    axes: tuple[Axis, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: Shape, order: Sequence[int] | None = None) -> "View":
        """Of a value that has these axes in that order."""
        order = list(range(len(shape)) if order is None else order)
        strides = (math.prod(shape[inner] for inner in order[order.index(at) + 1 :]) for at in range(len(shape)))
        return cls.strided(shape, strides)

    @classmethod
    def strided(cls, shape: Shape, strides: Iterable[int], offset: int = 0) -> "View":
        return cls(tuple(_merged([pair]) for pair in zip(shape, strides, strict=True)), offset)

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(size for size, _ in axis) for axis in self.axes)

    def transposed(self, order: Sequence[int]) -> "View":
        return View(tuple(self.axes[at] for at in order), self.offset)

    def with_axis(self, at: int, axis: Iterable[tuple[int, int]]) -> "View":
        return View((*self.axes[:at], _merged(axis), *self.axes[at + 1 :]), self.offset)

    def reshaped(self, shape: Shape) -> "View | None":
        """None where strides cannot describe it."""
        if math.prod(shape) != math.prod(self.shape):
            return None
        factors, axes = list(_merged(factor for axis in self.axes for factor in axis)), []
        for wanted in reversed(shape):
            axis: Axis = ()
            while wanted > 1:
                size, stride = factors.pop() if factors else (0, 0)
                taken = size if size and divides(size, wanted) else wanted
                if not size or not divides(taken, size):
                    return None
                factors += _merged([(size // taken, stride * taken)])
                axis, wanted = ((taken, stride), *axis), wanted // taken
            axes.append(axis)
        return View(tuple(reversed(axes)), self.offset)

    def cut(self, at: int, start: int, count: int) -> "View | None":
        if count == self.shape[at]:
            return self
        if len(self.axes[at]) != 1 or count < 1:
            return None
        stride = self.axes[at][0][1]
        return self.with_axis(at, [(count, stride)])._replace(offset=self.offset + start * stride)


class Origin(NamedTuple):
    """A value is `factor` times this view of `root`."""

    root: str
    view: View
    factor: float = 1.0


def origins(graph: Graph, value: str, barred: Collection[Node], scales: bool = False) -> list[Origin]:
    """From the value itself, back to the furthest. With `scales`, also through products with a constant."""
    found, root, factor = [Origin(value, View.whole(graph.shape(value)))], value, 1.0
    chain: list[tuple[Node, str]] = []
    for _ in range(LONGEST_CHAIN):
        if (node := graph.producer(root)) is None or node in barred:
            break
        if scales and (scaled := scaling(graph, node)):
            root, factor = scaled[0], factor * scaled[1]
        elif _moves(graph, node, root):
            chain.insert(0, (node, root))
            root = node.inputs[0]
        else:
            break
        view: View | None = View.whole(graph.shape(root))
        for step, result in chain:
            view = view and _moved(graph, step, result, view)
        if view is None:
            break
        found.append(Origin(root, view, factor))
    return found


def whole_origins(graph: Graph, value: str) -> list[str]:
    """It and the values before it that have the same elements in the same order."""
    whole, count = View.whole(graph.shape(value)), math.prod(graph.shape(value))
    found = origins(graph, value, ())
    return [root for root, view, _ in found if view == whole and math.prod(graph.shape(root)) == count]


def destinations(graph: Graph, value: str, view: View) -> Iterator[tuple[list[Node], View]]:
    """Ever longer chains of nodes that alone read the value and only reorder it, with what each makes of the view."""
    nodes: list[Node] = []
    while len(nodes) < LONGEST_CHAIN and (node := graph.sole_reader(value)) and node.inputs[0] == value:
        value = node.outputs[0]
        reorders = node.op in (*RESHAPES, "Cast", "Transpose") and _moves(graph, node, value)
        if not reorders or (moved := _moved(graph, node, value, view)) is None:
            return
        nodes, view = [*nodes, node], moved
        yield nodes, view


def scaling(graph: Graph, node: Node) -> tuple[str, float] | None:
    """The value that the node multiplies by a positive number, and that number."""
    if node.op not in ("Mul", "Div"):
        return None
    for value, constant in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "Mul")]:
        if 0 < (number := graph.scalar(constant)) < math.inf and graph.values[value] == graph.values[node.outputs[0]]:
            return value, number if node.op == "Mul" else 1 / number
    return None


def _merged(factors: Iterable[tuple[int, int]]) -> Axis:
    merged: list[tuple[int, int]] = []
    for size, stride in factors:
        if size > 1 and merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size > 1:
            merged.append((size, stride))
    return tuple(merged)


def _moves(graph: Graph, node: Node, result: str) -> bool:
    if node.op not in MOVES or node.note or not node.inputs:
        return False
    before, after = graph.values[node.inputs[0]], graph.values[result]
    return before.dtype == after.dtype and all(v.shape is not None and 0 not in v.shape for v in (before, after))


def _moved(graph: Graph, node: Node, result: str, view: View) -> View | None:
    shape, get, rank = graph.shape(result), node.attributes.get, len(view.axes)
    if node.op == "Transpose":
        return view.transposed(get("perm") or range(rank)[::-1])
    if node.op == "Expand":
        axes = ((),) * (len(shape) - rank) + view.axes
        return View(tuple(axis or _merged([(size, 0)]) for axis, size in zip(axes, shape, strict=True)), view.offset)
    moved: View | None = view
    if node.op in ("Slice", "Split", "Gather"):
        if (found := _cuts(graph, node, result)) is None:
            return None
        for at, start, count in found:
            moved = moved and moved.cut(at % rank, start, count)
    return moved and moved.reshaped(shape)


def _cuts(graph: Graph, node: Node, result: str) -> list[tuple[int, int, int]] | None:
    """The axis, start and length of each."""
    at, shape = node.attributes.get("axis", 0), graph.shape(node.inputs[0])
    if node.op == "Split":
        if not all(name and graph.shape(name) for name in node.outputs):
            return None
        start = sum(graph.shape(name)[at] for name in node.outputs[: node.outputs.index(result)])
        return [(at, start, graph.shape(result)[at])]
    if node.op == "Gather":
        if math.isnan(number := graph.scalar(node.inputs[1])) or not -shape[at] <= (index := int(number)) < shape[at]:
            return None
        return [(at, index + shape[at] * (index < 0), 1)]
    found = cuts(node.attributes, shape)
    is_dense = all(step == 1 for _, step, _ in found.values())
    return [(axis, start, count) for axis, (start, _, count) in found.items()] if is_dense else None
