"""The folding and fusion rules, which turn a graph into layers. ONNX and PyTorch share them."""

import math
from collections import ChainMap
from collections.abc import Collection
from dataclasses import replace

from gputune.core.dtype import FLOAT32
from gputune.core.errors import InputError
from gputune.core.symbols import hinted, varies
from gputune.graph.ir import Graph, Node, other_input
from gputune.graph.layer import Layer
from gputune.graph.operand import Operand
from gputune.graph.operators import RESHAPES
from gputune.graph.passes.activations import TANH_GELU, activation_after, tanh_gelu_after
from gputune.graph.passes.attention import attention_at
from gputune.graph.passes.attention_layers import add_attention
from gputune.graph.passes.decoding import with_projections
from gputune.graph.passes.found import Found
from gputune.graph.passes.group_norms import group_norm_at
from gputune.graph.passes.norms import norm_at, softmax_at, with_residual
from gputune.templates.ops.matmul import Matmul

MOST_FOLDED = 64  # into one layer
FEWEST_ADDED = 1024  # below this an addition takes as long as its launch, whoever's kernel it is


def fuse(graph: Graph) -> list[Layer]:
    """In the order of their first nodes. A node that no kernel can compute gets a note instead.

    The rules look at the graph alone: never at records, nor at the numbers in a module's weights.
    """
    found = Found(graph)
    for node in graph.nodes:
        graph.scope.place = f"node {node.name!r}: "
        if node.op in ("Conv2d", "Dense") and not node.note:
            node.note = found.problem(Layer([node]))
        if node.op in ("Conv2d", "Dense") and not node.note:
            found.add(layer := _with_folds(graph, Layer([node])))
            _take_tanh_gelu(found, layer)
    graph.scope.place = ""
    activations = {node: None for name in graph.values for node in activation_after(graph, name)[1]}
    barred = ChainMap[Node, object](found.layers, activations)  # type: ignore[arg-type]
    for layer in dict.fromkeys(found.layers.values()):
        _gate(found, layer)
    norms = [norm for node in graph.nodes if (norm := norm_at(graph, node)) and found.add_if_free(norm)]
    for layer in filter(None, (group_norm_at(graph, node) for node in graph.nodes)):
        found.add_if_free(layer)
    attending = filter(None, (attention_at(graph, node) for node in graph.nodes))
    for each in sorted(attending, key=lambda each: graph.positions[each.nodes[-1]]):
        add_attention(found, each, barred)
    for node in graph.nodes:
        if single := Layer([node]) if node.workload else softmax_at(graph, node) or matmul_at(graph, node):
            found.add_if_free(single)
    _place_additions(found, norms, activations)
    layers = list(dict.fromkeys(found.layers.values()))
    for layer in layers:
        if not (layer.activation or layer.given or layer.made or layer.head.workload):
            layer.activation, nodes = activation_after(graph, layer.output)
            layer.nodes += nodes
            found.add(layer)
        # Only now: a residual's host goes by the workloads' names, and must be the same at any precision.
        if graph.values[layer.output].dtype == FLOAT32.name:
            layer.precision = graph.precisions.get(layer.head.op)
    kept = (layer for layer in layers if layer.head.op != "Add" or _is_worth_tuning(found, layer))
    return sorted(with_projections(graph, list(kept)), key=lambda layer: graph.positions[layer.head])


def _is_worth_tuning(found: Found, addition: Layer) -> bool:
    """Not if it is small, or if a neighbour's generated kernel can do it with no further launch."""
    graph, count = found.graph, math.prod(found.graph.shape(addition.output))
    beside = [*map(graph.producer, addition.head.inputs), *graph.readers(addition.output)]
    is_alone = all(node is None or node.note or node in found.layers or node.op in RESHAPES for node in beside)
    return is_alone and bool(addition.activation or varies(count) or count >= FEWEST_ADDED)


def matmul_at(graph: Graph, node: Node) -> Layer | None:
    if node.op != "MatMul" or node.note:
        return None
    (a, dtype), (b, _) = (graph.values[name] for name in node.inputs)
    try:
        if a is None or b is None or dtype is None:
            raise InputError("its shapes are unknown")
        if any(graph.values[name].dtype != dtype for name in (*node.inputs, *node.outputs)):
            raise InputError("its operands differ in dtype")
        sources = {key: Operand.of(graph, name) for key, name in zip("xw", node.inputs, strict=True)}
        return Layer([node], given=Matmul(a, b, dtype), sources=sources)
    except InputError as error:
        node.note = str(error)
        return None


def _with_folds(graph: Graph, layer: Layer) -> Layer:
    while (node := graph.sole_reader(layer.output)) and _folds(graph, layer, node):
        layer.nodes.append(node)
        layer.folded.append(node)
    return layer


def _take_tanh_gelu(found: Found, layer: Layer) -> None:
    """Also past the reshape that GPT-2 puts between."""
    graph, reader = found.graph, found.graph.sole_reader(layer.output)
    between = [reader] if reader and reader.op == "Reshape" and layer.head.op == "Dense" else []
    value = between[0].outputs[0] if between else layer.output
    if graph.values[value].dtype != graph.values[layer.output].dtype or not graph.shape(value):
        return
    if nodes := tanh_gelu_after(graph, value):
        found.add(replace(layer, nodes=layer.nodes + between + nodes, activation=TANH_GELU))


def _gate(found: Found, layer: Layer) -> None:
    """activation(x · w₁ᵀ) × (x · w₂ᵀ), where this layer has w₁."""
    graph = found.graph
    if found.layers[layer.head] is not layer or not layer.is_dense_on_weights(graph):
        return
    gate = layer
    if not layer.activation:
        name, nodes = activation_after(graph, layer.output)
        if not name and (nodes := tanh_gelu_after(graph, layer.output)):
            name = TANH_GELU
        gate = replace(layer, nodes=layer.nodes + nodes, activation=name)
    product = graph.sole_reader(gate.output)
    if not gate.activation or product is None or product.op != "Mul":
        return
    other = found.plain_dense(other_input(product, gate.output))
    if not other or not other.is_dense_on_weights(graph) or other.head.inputs[0] != layer.head.inputs[0]:
        return
    alike = graph.values[other.output] == graph.values[gate.output] == graph.values[product.outputs[0]]
    if (
        alike
        and other.format == layer.format
        and graph.shape(gate.head.outputs[0]) == graph.shape(other.output)
        and graph.sole_reader(other.output)
    ):
        gated = Layer([*gate.nodes, product], activation=gate.activation, absorbed=other.nodes, parts=[gate, other])
        gated.gated = True
        found.add(gated)


def _place_additions(found: Found, norms: list[Layer], activations: Collection[Node]) -> None:
    """Each goes to the layer before it, or else to the norm after it, or else is a layer of its own."""
    graph, depths = found.graph, _depths(found.graph)
    hosting = {
        layer.output: layer
        for layer in found.layers.values()
        if not (layer.activation or layer.given or layer.made or layer.parts or layer.spread or layer.head.workload)
    }
    normed = {norm.sources["x"].name: norm for norm in norms}
    for node in graph.nodes:
        if node.op != "Add" or node.note or node in found.layers or node in activations:
            continue
        node.inputs.sort(key=graph.is_weight)  # whichever side it was on, a weight comes second
        alike = all(graph.values[name] == graph.values[node.outputs[0]] for name in node.inputs)
        norm = normed.get(node.outputs[0])
        summing = with_residual(graph, norm, node) if norm else None
        terms = [node.attributes["host"]] if "host" in node.attributes else node.inputs
        if hosts := [hosting[name] for name in terms if alike and name in hosting and graph.sole_reader(name)]:
            # Where two branches meet, the longer one takes the other as its residual, whatever the operands' order.
            host = max(
                hosts, key=lambda layer: (depths[layer.output], layer.workload(graph).with_each_size(hinted).name)
            )
            host.residual = next(name for name in node.inputs if name != host.output)
            host.nodes.append(node)
        elif summing:
            found.add(summing)
        else:
            found.add_if_free(Layer([node]))


def _folds(graph: Graph, layer: Layer, node: Node) -> bool:
    """Whether the node scales and shifts each channel by weights, of a layer whose parameters are weights too."""
    others = [name for name in node.inputs if name != layer.output]
    if len(layer.folded) == MOST_FOLDED or layer.format:
        return False
    if node.note or not all(graph.is_weight(name) for name in (*others, *layer.head.inputs[1:]) if name):
        return False
    value = graph.values[layer.output]
    if value.shape is None or graph.values[node.outputs[0]] != value:
        return False
    axis = 1 if layer.head.op == "Conv2d" else len(value.shape) - 1
    if node.op == "BatchNormalization":
        return axis == 1 and node.inputs[0] == layer.output
    if node.op not in ("Add", "Mul"):
        return False
    shape = graph.values[others[0]].shape or ()
    return all(size == 1 for at, size in enumerate(shape, len(value.shape) - len(shape)) if at != axis)


def _depths(graph: Graph) -> dict[str, int]:
    """How many convolutions and dense layers lie on the longest path to each value."""
    depths: dict[str, int] = {}
    for node in graph.nodes:
        depth = max((depths.get(name, 0) for name in node.inputs), default=0) + (node.op in ("Conv2d", "Dense"))
        depths.update(dict.fromkeys(node.outputs, depth))
    return depths
