"""The dense layers around attention: three become one, and rows stay in the order that attention takes."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from gputune.core.shapes import Shape
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer
from gputune.graph.operand import Operand
from gputune.graph.passes.activations import activation_after
from gputune.graph.passes.found import Found
from gputune.graph.views import View, destinations, origins

SWAP = (1, 0, 2)  # between (batch, length, features) and nn.MultiheadAttention's (length, batch, features)
MOST_SEARCHED = 64


def behind(found: Found, value: str) -> Layer | None:
    """The nearest dense layer that the value comes from, as through a rotary embedding."""
    queue = [value]
    for name in itertools.islice(queue, MOST_SEARCHED):
        if node := found.graph.producer(name):
            if node in found.layers and found.layers[node].head.op == "Dense":
                return found.plain_dense(name)
            queue += [source for source in node.inputs if source and source not in queue]
    return None


def joined(graph: Graph, behind: Sequence[Layer | None]) -> Layer | None:
    """One layer for several that share their input. It runs where the first of them did."""
    parts = [part for part in behind if part and part.is_dense_on_weights(graph)]
    if len(set(parts)) < len(behind) or len({(part.head.inputs[0], part.format) for part in parts}) > 1:
        return None
    if any(activation_after(graph, part.output)[0] for part in parts):
        return None
    first, *rest = sorted((node for part in parts for node in part.nodes), key=graph.positions.__getitem__)
    shapes = [graph.shape(part.output) for part in parts]
    starts = [0, *itertools.accumulate(shape[-1] for shape in shapes)]
    whole = _new_value(graph, parts[0].output, (*shapes[0][:-1], starts[-1]))
    derived = {
        part.output: whole.then("Slice", shape, start)
        for part, shape, start in zip(parts, shapes, starts, strict=False)
    }
    graph.recipes[whole.name] = [Node("Concat", first.name, list(derived), [whole.name], {"axis": -1})]
    return Layer([first], absorbed=rest, parts=parts, made=whole.name, derived=derived)


def turned(found: Found, value: str, rows: Shape, barred: Collection[Node]) -> Layer | None:
    """The dense layer that gives the value length first, made to read its input from before that was transposed."""
    graph, layer = found.graph, found.plain_dense(value)
    if layer is None or graph.shape(value)[-1] != rows[2]:
        return None
    shape = (*rows[:2], graph.shape(layer.head.inputs[0])[-1])
    for root, view, _ in reversed(origins(graph, layer.head.inputs[0], barred)):
        if graph.shape(root) == shape and _same_order(view, View.whole(shape).transposed(SWAP)):
            return _batch_first(graph, replace(layer, sources={"x": Operand.of(graph, root)}), rows)
    return None


def before_turning(found: Found, attention: Layer) -> Layer | None:
    """Attention whose merged result the network wants length first, if the next layer can do without that."""
    graph, value = found.graph, attention.output
    rows = attention.workload(graph).output
    if _output_projection(found, value, rows, SWAP) is None:
        return None
    return _batch_first(graph, attention, rows)


def _batch_first(graph: Graph, layer: Layer, rows: Shape) -> Layer:
    """Its kernel writes these rows, where the network has them length first."""
    value, name = layer.output, layer.head.name
    whole = _new_value(graph, value, rows)
    between = _new_value(graph, whole.name, whole.transposed(SWAP).shape).name
    graph.recipes[whole.name] = [
        Node("Reshape", name, [value], [between]),
        Node("Transpose", name, [between], [whole.name], {"perm": SWAP}),
    ]
    return replace(layer, made=whole.name, derived={value: whole.transposed(SWAP).reshaped(graph.shape(value))})


def reroute_output(found: Found, attention: Layer) -> None:
    """The output projection then gives (batch, length, features) itself, and so can take the residual."""
    graph, rows = found.graph, attention.workload(found.graph).output
    value = attention.nodes[-1].outputs[0]
    for order in (SWAP,) if attention.made else ((0, 1, 2), SWAP)[: 1 + (1 in rows[:2])]:
        if projection := _output_projection(found, value, rows, order):
            layer, nodes = projection
            layer.sources = {"x": Operand.of(graph, attention.output).reshaped(rows)}
            layer.nodes += nodes
            found.add(layer)
            return


def _output_projection(found: Found, value: str, rows: Shape, order: Shape) -> tuple[Layer, list[Node]] | None:
    """The dense layer that reads the rows in this order, and the nodes that then put the batch first."""
    graph, reader = found.graph, found.graph.sole_reader(value)
    layer = found.layers.get(reader) if reader else None
    if not layer or not found.plain_dense(layer.output) or layer.head.inputs[0] != value:
        return None
    shape = (*rows[:2], graph.shape(layer.output)[-1])
    start = View.whole(shape).transposed(order).reshaped(graph.shape(layer.output))
    chains = destinations(graph, layer.output, start) if start and graph.shape(value)[-1] == rows[2] else ()
    return next(((layer, nodes) for nodes, view in chains if view == View.whole(shape)), None)


def _same_order(a: View, b: View) -> bool:
    flat = (math.prod(b.shape),)
    return a.reshaped(flat) == b.reshaped(flat)


def _new_value(graph: Graph, like: str, shape: Shape) -> Operand:
    value = graph.values[like]._replace(shape=shape)
    names = (f"{like}\0rows {number}" for number in itertools.count())
    name = next(name for name in names if graph.values.setdefault(name, value) == value)
    return Operand.of(graph, name)
