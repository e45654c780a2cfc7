"""Finds attention, as one operator or as a softmax between two products."""

import itertools
import math
from dataclasses import dataclass, field

from gputune.graph.ir import Graph, Node
from gputune.graph.passes.masks import Masking
from gputune.graph.passes.norms import is_on_last_axis
from gputune.graph.views import scaling

MOST_STEPS = 8  # between the first product and the softmax


@dataclass
class Attending:
    nodes: list[Node]  # the first is where it was found, and the last gives its result
    q: str
    k: str
    v: str
    keys_transposed: bool = False
    scale: float = 1.0
    causal: bool = False
    maskings: list[Masking] = field(default_factory=list)


def attention_at(graph: Graph, node: Node) -> Attending | None:
    if node.note or node.op not in ("Attention", "Softmax"):
        return None
    found = _fused(graph, node) if node.op == "Attention" else _spelt_out(graph, node)
    if found is None or not graph.is_closed(found.nodes):
        return None
    values = [graph.values[name] for name in (found.q, found.k, found.v, found.nodes[-1].outputs[0])]
    shapes = [value.shape or () for value in values]
    if len({value.dtype for value in values}) > 1 or {len(shape) for shape in shapes} not in ({2}, {3}, {4}):
        return None
    keys = (*shapes[1][:-2], *shapes[1][:-3:-1]) if found.keys_transposed else shapes[1]
    return found if keys == shapes[2] and shapes[0] == shapes[3] and 0 not in (*keys, *shapes[0]) else None


def _fused(graph: Graph, node: Node) -> Attending | None:
    q, k, v, mask = [*node.inputs, ""][:4]
    if not all(graph.shape(name)[-1:] > (0,) for name in (q, k)):
        return None
    scale = node.attributes.get("scale")
    maskings = [Masking(mask, -math.inf if graph.values[mask].dtype == "bool" else None)] if mask else []
    scale = graph.shape(q)[-1] ** -0.5 if scale is None else scale
    return Attending([node], q, k, v, False, scale, bool(node.attributes.get("causal")), maskings)


def _spelt_out(graph: Graph, softmax: Node) -> Attending | None:
    after = _second_product(graph, softmax) if is_on_last_axis(graph, softmax) else None
    if after is None:
        return None
    v = after[-1].inputs[1]
    found = Attending([softmax, *after], "", "", v, keys_transposed=True)
    shape, dtypes = graph.shape(softmax.outputs[0]), (graph.values[v].dtype, "float32")
    if any(graph.values[node.outputs[0]].dtype not in (*dtypes, "bool") for node in found.nodes):
        return None

    def back(value: str, steps: list[Node]) -> list[Node] | None:
        """The nodes from the softmax back to the product of q and k."""
        node = graph.producer(value, "MatMul", "Cast", "Mul", "Div", "Add", "Where")
        if (
            not node
            or len(steps) > MOST_STEPS
            or graph.shape(value) != shape
            or graph.values[value].dtype not in dtypes
        ):
            return None
        if node.op == "MatMul":
            return [*steps, node]
        sources = node.inputs[1:] if node.op == "Where" else node.inputs
        return next(filter(None, (back(name, [*steps, node]) for name in sources if graph.sole_reader(name))), None)

    if (steps := back(softmax.inputs[0], [])) is None:
        return None
    for node, earlier in itertools.pairwise(steps):
        scores = earlier.outputs[0]
        if node.op in ("Mul", "Div"):
            if (scaled := scaling(graph, node)) is None or scaled[0] != scores:
                return None
            found.scale *= scaled[1]
        elif node.op != "Cast":
            hides = node.op == "Where" and node.inputs[2] == scores
            masking = (
                Masking(node.inputs[node.inputs[0] == scores])
                if node.op == "Add"
                else Masking(node.inputs[0], graph.scalar(node.inputs[1 if hides else 2]), hides)
            )
            # A later scale would apply to the mask too.
            if math.isnan(masking.fill or 0) or (found.scale != 1 and masking.fill != -math.inf):
                return None
            found.maskings.append(masking)
    found.nodes[1:1] = steps
    found.q, found.k = steps[-1].inputs
    return found


def _second_product(graph: Graph, softmax: Node) -> list[Node] | None:
    """The nodes after the softmax, up to the product with the values."""
    nodes: list[Node] = []
    value = softmax.outputs[0]
    while (readers := graph.readers(value)) and len(nodes) < MOST_STEPS:
        ops = [node.op for node in readers]
        if ops == ["MatMul"]:
            return [*nodes, *readers] if readers[0].inputs[0] == value else None
        if ops == ["IsNaN", "Where"]:  # the exporter's way to zeros for a row that is wholly masked
            is_nan, zero, kept = readers[1].inputs
            if (is_nan, kept) != (readers[0].outputs[0], value) or not _is_zero(graph, zero):
                return None
        elif ops != ["Cast"] or graph.values[readers[0].outputs[0]].dtype == "bool":
            return None
        nodes += readers
        value = nodes[-1].outputs[0]
    return None


def _is_zero(graph: Graph, value: str) -> bool:
    numbers = graph.known(value)
    return numbers is not None and not numbers.any()
