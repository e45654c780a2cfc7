"""Finds layer norms, RMS norms and softmaxes over the last axis, fused or spelt out."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from gputune.core.errors import InputError
from gputune.graph.ir import Graph, Node, other_input
from gputune.graph.layer import Layer
from gputune.graph.operand import Operand
from gputune.templates.ops.norm import Norm

FUSED = {"LayerNormalization": "layer", "RMSNormalization": "rms"}


def norm_at(graph: Graph, node: Node) -> Layer | None:
    """`node` is the fused operator, or the mean of the squares."""
    if node.note:
        return None
    if node.op in FUSED and is_on_last_axis(graph, node):
        parameters = {key: name for key, name in zip(("w", "bias"), node.inputs[1:], strict=False) if name}
        return _layer(graph, [node], FUSED[node.op], node.inputs[0], parameters, node.attributes.get("epsilon", 1e-5))
    return next(filter(None, _spelt_out(graph, node)), None) if _is_mean(graph, node) else None


def softmax_at(graph: Graph, node: Node) -> Layer | None:
    matches = node.op == "Softmax" and not node.note and is_on_last_axis(graph, node)
    return _layer(graph, [node], "softmax", node.inputs[0], {}, None) if matches else None


def with_residual(graph: Graph, layer: Layer, add: Node) -> Layer | None:
    """The norm, taking in the addition that gives its input."""
    x = layer.sources["x"].name
    alike = all(graph.values[name] == graph.values[x] for name in add.inputs)
    if not alike or not graph.only_read_by(x, layer.covered) or not isinstance(layer.given, Norm):
        return None
    if any(operand.name == x for key, operand in layer.sources.items() if key != "x"):
        return None
    terms = {key: Operand.of(graph, name) for key, name in zip(("x", "residual"), add.inputs, strict=True)}
    given = replace(layer.given, residual=True)
    return replace(layer, absorbed=[*layer.absorbed, add], given=given, sources=layer.sources | terms)


def is_on_last_axis(graph: Graph, node: Node) -> bool:
    older = node.op == "Softmax" and node.attributes.get("opset", 13) < 13
    rank = len(graph.shape(node.inputs[0]))
    return rank > 0 and node.attributes.get("axis", 1 if older else -1) in (-1, rank - 1)


def _is_mean(graph: Graph, node: Node | None) -> bool:
    if node is None or node.op != "ReduceMean" or not (shape := graph.shape(node.inputs[0])):
        return False
    axes = node.attributes.get("axes", ())
    on_last = [axis % len(shape) for axis in axes] == [len(shape) - 1]
    return on_last and graph.values[node.outputs[0]] == graph.values[node.inputs[0]]._replace(shape=(*shape[:-1], 1))


def _spelt_out(graph: Graph, mean: Node) -> Iterator[Layer | None]:
    """Longest first."""
    square, add = graph.producer(mean.inputs[0], "Pow", "Mul"), graph.sole_reader(mean.outputs[0])
    if square is None or add is None or add.op != "Add":
        return
    x, second = square.inputs
    eps, divided = graph.scalar(other_input(add, mean.outputs[0])), _division(graph, add)
    if not (second == x if square.op == "Mul" else graph.scalar(second) == 2) or not eps >= 0 or divided is None:
        return
    numerator, nodes = divided[0], [mean, square, add, *divided[1]]
    if any(graph.values[name] != graph.values[x] for name in (numerator, square.outputs[0], nodes[-1].outputs[0])):
        return
    first, again = graph.producer(x, "Sub"), graph.producer(numerator, "Sub")
    if first and again and first.inputs == again.inputs:
        centre = graph.producer(first.inputs[1])
        if centre and _is_mean(graph, centre) and centre.inputs[0] == first.inputs[0]:
            centring = [mean, *dict.fromkeys([centre, first, again]), *nodes[1:]]
            yield from _endings(graph, centring, "layer", first.inputs[0], eps)
    if numerator == x:
        yield from _endings(graph, nodes, "rms", x, eps)


def _division(graph: Graph, add: Node) -> tuple[str, list[Node]] | None:
    """The value that is divided by the square root of the sum, and the nodes that do it."""
    value, power = add.outputs[0], 1.0
    nodes: list[Node] = []
    while (node := graph.sole_reader(value)) and len(nodes) < 3:
        nodes.append(node)
        if (node.op, power) == ("Mul", -0.5) or (node.op, power, node.inputs[-1]) == ("Div", 0.5, value):
            if graph.scalar(numerator := other_input(node, value)) != 1:
                return numerator, nodes
            power = -0.5  # a reciprocal, or PyTorch's product after one
        elif node.op == "Pow" and node.inputs[0] == value:
            power *= graph.scalar(node.inputs[1])
        else:
            power *= {"Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1}.get(node.op, math.nan)
        if abs(power) != 0.5:
            return None
        value = node.outputs[0]
    return None


def _endings(graph: Graph, nodes: list[Node], kind: str, x: str, eps: float) -> Iterator[Layer | None]:
    """With as much as follows of a gain, an offset, and the cast that undoes a widening to float32."""
    widening = graph.producer(x, "Cast") if graph.values[x].dtype == "float32" else None
    narrow = graph.values[widening.inputs[0]].dtype if widening else None
    endings: list[tuple[list[Node], dict[str, str]]] = [(nodes, {})]
    while node := graph.sole_reader(value := endings[-1][0][-1].outputs[0]):
        nodes, parameters = endings[-1]
        key = {"Mul": "w", "Add": "bias" if kind == "layer" else None}.get(node.op)
        if key and key not in parameters and "bias" not in parameters:
            parameters = parameters | {key: other_input(node, value)}
        elif node.op != "Cast" or len(endings) > 4 or graph.values[node.outputs[0]].dtype != narrow:
            break
        endings.append(([*nodes, node], parameters))
    for nodes, parameters in reversed(endings):
        if widening and (layer := _layer(graph, nodes, kind, widening.inputs[0], parameters, eps)):
            layer.absorbed = [widening] if graph.only_read_by(x, nodes) else []
            yield layer
        yield _layer(graph, nodes, kind, x, parameters, eps)


def _layer(
    graph: Graph, nodes: list[Node], kind: str, x: str, parameters: dict[str, str], eps: float | None
) -> Layer | None:
    shape, dtype = graph.values[x]
    if not shape or not dtype or graph.values[nodes[-1].outputs[0]] != graph.values[x] or not graph.is_closed(nodes):
        return None
    for name in parameters.values():
        own = graph.shape(name)
        if graph.values[name].dtype != dtype or own[-1:] != shape[-1:] or math.prod(own) != shape[-1]:
            return None
    sources = {key: Operand.of(graph, name).reshaped(shape[-1:]) for key, name in parameters.items()}
    with contextlib.suppress(InputError):
        return Layer(nodes, given=Norm(shape, kind, dtype, eps=eps), sources={"x": Operand.of(graph, x)} | sources)
    return None
