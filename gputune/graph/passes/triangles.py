"""Proves that a mask has one value on and below its diagonal, and one above, at all sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gputune.core.symbols import Dim, Undecided, ends, varies
from gputune.core.workload import Array
from gputune.graph.ir import Graph
from gputune.graph.operators import ON_SIZES, RESHAPES, cuts

DEEPEST = 32


def triangle(graph: Graph, mask: str, queries: Dim, keys: Dim) -> Array | None:
    """What it would be for 2 queries and 2 keys, if it is such a mask."""
    rows, columns = ends(queries)[1] - 1, ends(keys)[1] - 1
    highest = {"row": rows, "column": columns, "down": rows, "across": max(0, columns - 1), "other": 2**31}
    with graph.scope.proving(**highest) as (row, column, down, across, other):
        places = ((column + down, column), (row, row + 1 + across))
        try:
            below, above = (_broadcast(graph, mask, (other, other, *place), 0) for place in places)
        except Undecided:
            return None
    return None if varies(below, above) else np.array([[below, above], [below, below]], np.float64)


def _broadcast(graph: Graph, value: str, at: Sequence[Dim], depth: int) -> Any:
    shape = graph.shape(value)
    if depth > DEEPEST or len(shape) > len(at):
        raise Undecided
    own = [0 if size == 1 else place for size, place in zip(shape, at[len(at) - len(shape) :], strict=True)]
    number, dtype = _element(graph, value, own, depth + 1), graph.values[value].dtype
    if varies(number):
        # Only the last two coordinates are told apart, and any other type might round or wrap.
        if "other" in str(number.expr) or dtype not in ("int64", "int32", "bool"):
            raise Undecided
        return bool(number) if dtype == "bool" else number
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(dtype).item()


def _element(graph: Graph, value: str, at: Sequence[Dim], depth: int) -> Any:
    if (numbers := graph.known(value)) is not None and numbers.size:
        return _of_constant(numbers, at)
    if (node := graph.producer(value)) is None:
        raise Undecided
    get: Any = node.attributes.get
    x = [*node.inputs, ""][0]
    if node.op == "Expand":
        return _broadcast(graph, x, at, depth)
    if node.op in ON_SIZES:
        operands = [_broadcast(graph, name, at, depth) for name in node.inputs]
        if varies(*operands) and node.op != "Where" and any(isinstance(each, float) for each in operands):
            raise Undecided
        return ON_SIZES[node.op](*operands)
    if node.op == "Range" and not any(isinstance(get(name), float) for name in ("start", "delta")):
        return get("start") + at[0] * get("delta")
    if node.op == "ConstantOfShape" or (node.op == "Sizes" and get("sizes").size == 1):
        return get("fill") if node.op == "ConstantOfShape" else get("sizes").item()
    if node.op == "Trilu":
        edge = at[-2] + (_broadcast(graph, node.inputs[1], [0], depth) if any(node.inputs[1:]) else 0)
        return _broadcast(graph, x, at, depth) if (at[-1] >= edge if get("upper", 1) else at[-1] <= edge) else 0
    if node.op == "Transpose":
        order = list(get("perm") or range(len(at))[::-1])
        return _broadcast(graph, x, [at[order.index(axis)] for axis in range(len(at))], depth)
    if node.op == "Slice":
        found = cuts(node.attributes, graph.shape(x))
        moved = [found[axis][0] + own * found[axis][1] if axis in found else own for axis, own in enumerate(at)]
        return _broadcast(graph, x, moved, depth)
    long = [(size, own) for size, own in zip(graph.shape(value), at, strict=True) if size != 1]
    if node.op in RESHAPES and [size for size, _ in long] == [size for size in graph.shape(x) if size != 1]:
        return _broadcast(graph, x, [0 if size == 1 else long.pop(0)[1] for size in graph.shape(x)], depth)
    raise Undecided


def _of_constant(numbers: Array, at: Sequence[Dim]) -> float:
    first = float(numbers.flat[0])
    if (numbers == first).all():
        return first
    if numbers.ndim < 2:
        raise Undecided
    last = float(numbers[..., 0, -1].flat[0])
    if not (numbers == np.where(np.tri(*numbers.shape[-2:], dtype=np.bool_), first, last)).all():
        raise Undecided
    return first if at[-1] <= at[-2] else last
