"""Translates what decoders have besides: writes to a cache, and dense layers whose weights come quantized."""

import numpy as np

from gputune.core import quantization
from gputune.frontend.torch.operators import Call, require, translates
from gputune.graph.ir import Graph, Node, WeightFormat
from gputune.graph.operators import replaced

IN_PLACE = ("index_copy_", "index_put_")


@translates(" ".join(IN_PLACE))
def _cache_write(c: Call) -> str:
    graph, wraps = c.to.graph, c.op == "index_put_"
    chosen = {axis: name for axis, name in enumerate(c.indices) if name} if wraps else {c.dim % len(c.shape): c.index}
    require(len(chosen) == 1 and not c.accumulate, "along one axis, with no sums")
    [(axis, index)], rows = chosen.items(), c.values or c.source
    require(graph.values[index].dtype in ("int32", "int64") and len(c.shape_of(index)) == 1, "with a list of integers")
    require(c.shape_of(rows) == replaced(c.shape, axis, *c.shape_of(index)), "with a whole row for each index")
    start = index if wraps else _start(graph, index) or index
    require(start != index or c.shape_of(index) == (1,), "for one row, or for rows that follow each other")
    return c.to.emit("CacheWrite", c.x, rows, start, axis=axis, wraps=wraps)


def _start(graph: Graph, index: str) -> str | None:
    """Of indices that count up from one value."""
    add = _maker(graph, index, "Add")
    for counted, start in (add.inputs, add.inputs[::-1]) if add else ():
        numbers, counting = graph.known(counted), _maker(graph, counted, "Range")
        is_counted = counting and (counting.attributes["start"], counting.attributes["delta"]) == (0, 1)
        is_counted = is_counted or (numbers is not None and np.array_equal(numbers, np.arange(numbers.size)))
        if is_counted and set(graph.shape(start)) <= {1} and graph.values[counted] == graph.values[index]:
            return start
    return None


def _maker(graph: Graph, value: str, op: str) -> Node | None:
    """The graph is still growing, so it cannot say."""
    return next((node for node in reversed(graph.nodes) if node.outputs == [value] and node.op == op), None)


@translates("gputune::dense")
def _quantized_dense(c: Call) -> str:
    graph, form = c.to.graph, WeightFormat(*quantization.checked_format(c.bits, c.group))
    shapes = quantization.packed_shapes((c.shape[-1], c.shape_of(c.x)[-1]), *form)
    wanted = list(zip(shapes, ("uint8", c.type), strict=True))
    require([graph.values[c.codes], graph.values[c.scales]] == wanted, "with codes and scales that fit its input")
    require(not graph.is_weight(c.x), "on an input that varies")
    return c.to.emit("Dense", c.x, c.codes, c.bias or "", c.scales, format=form)
