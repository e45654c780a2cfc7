"""Finds activations, which exporters and models often spell out."""

import itertools
import math
from collections.abc import Sequence

from gputune.core.dtype import DTYPES
from gputune.graph.ir import Graph, Node

Polynomial = dict[tuple[int, int], float]  # by the powers of x, and of the tanh

TANH_GELU = "gelu_tanh"
INSIDE_TANH: Polynomial = {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}
AROUND_TANH: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
MOST_NODES = 12


def activation_after(graph: Graph, value: str) -> tuple[str | None, list[Node]]:
    """The activation that alone reads the value, and its nodes. Exporters spell SiLU and GELU out."""
    readers = graph.readers(value)
    if len(readers) == 1 and readers[0].op == "Activation":
        return readers[0].attributes["function"], readers
    if len(readers) != 2:
        return None, []

    def constant_of(node: Node) -> float:
        numbers = map(graph.scalar, node.inputs[node.op == "Div" :])
        return next((number for number in numbers if not math.isnan(number)), math.nan)

    def chain(node: Node | None, steps: Sequence[tuple[str, float | None]]) -> list[Node]:
        found = []
        for op, constant in steps:
            if (
                node is None
                or node.op != op
                or (constant and not math.isclose(constant_of(node), constant, rel_tol=1e-3))
            ):
                return []
            found.append(node)
            node = graph.sole_reader(node.outputs[0])
        same_shape = graph.values[found[-1].outputs[0]] == graph.values[value]
        return found if same_shape else []

    for first, second in (readers, readers[::-1]):
        if (nodes := chain(first, [("Sigmoid", None), ("Mul", None)])) and nodes[-1] is second:
            return "silu", nodes
        for scaling in (("Div", math.sqrt(2)), ("Mul", math.sqrt(0.5))):
            gate = [scaling, ("Erf", None), ("Add", 1.0)]
            # x · gate · 0.5, (gate · 0.5) · x, and (0.5 · x) · gate.
            if (nodes := chain(first, [*gate, ("Mul", None), ("Mul", 0.5)])) and nodes[3] is second:
                return "gelu", nodes
            if (nodes := chain(first, [*gate, ("Mul", 0.5), ("Mul", None)])) and nodes[4] is second:
                return "gelu", nodes
            nodes, half = chain(first, [*gate, ("Mul", None)]), chain(second, [("Mul", 0.5), ("Mul", None)])
            if nodes and half and nodes[-1] is half[-1]:
                return "gelu", [second, *nodes]
    return None, []


def tanh_gelu_after(graph: Graph, value: str) -> list[Node]:
    """The nodes of a tanh GELU that alone reads the value. It has many spellings, so they are multiplied out."""
    name, nodes = activation_after(graph, value)
    if name:
        return nodes if name == TANH_GELU else []
    element = DTYPES.get(graph.values[value].dtype or "")
    if element is None or len(graph.readers(value)) < 2:
        return []
    terms: dict[str, Polynomial] = {value: {(1, 0): 1.0}}

    def equal(found: Polynomial, wanted: Polynomial) -> bool:
        close = (math.isclose(found[key], wanted[key], rel_tol=max(1e-4, element.epsilon)) for key in wanted)
        return found.keys() == wanted.keys() and all(close)

    while len(nodes) < MOST_NODES:
        ready = (
            node
            for name in terms
            for node in graph.readers(name)
            if node not in nodes
            and all(name in terms or not math.isnan(graph.scalar(name)) for name in node.inputs if name)
        )
        node = min(ready, key=graph.positions.__getitem__, default=None)
        if node is None or not all(node.inputs) or graph.values[node.outputs[0]] != graph.values[value]:
            return []
        operands = [terms.get(name) or {(0, 0): graph.scalar(name)} for name in node.inputs]
        result = {(0, 1): 1.0} if node.op == "Tanh" and equal(operands[0], INSIDE_TANH) else _apply(node.op, operands)
        if not result:
            return []
        nodes.append(node)
        terms[node.outputs[0]] = result
        if equal(result, AROUND_TANH):
            return nodes if graph.is_closed(nodes) and graph.only_read_by(value, nodes) else []
    return []


def _apply(op: str, operands: Sequence[Polynomial]) -> Polynomial | None:
    a, b = operands[0], operands[-1]
    if op == "Add":
        return {key: a.get(key, 0) + b.get(key, 0) for key in a | b}
    if op == "Mul":
        product: Polynomial = {}
        for ((i, j), first), ((k, m), second) in itertools.product(a.items(), b.items()):
            product[i + k, j + m] = product.get((i + k, j + m), 0) + first * second
        return product if max(map(sum, product)) <= 3 else None
    if op == "Div" and list(b) == [(0, 0)] and b[0, 0]:
        return {key: factor / b[0, 0] for key, factor in a.items()}
    if op == "Pow" and b in ({(0, 0): 2}, {(0, 0): 3}):
        square = _apply("Mul", [a, a])
        return _apply("Mul", [square, a]) if square and b[0, 0] == 3 else square
    return None
