"""The folding and fusion rules, which turn a graph into layers. ONNX and PyTorch share them."""

import math
from collections import ChainMap
from collections.abc import Collection
from dataclasses import replace

import ml_dtypes
import numpy as np

from gputune.core.dtype import DTYPES, FLOAT32, TF32
from gputune.core.errors import InputError
from gputune.core.workload import Array, Workload
from gputune.graph.convolutions import is_recast
from gputune.graph.ir import Graph, Node, other_input
from gputune.graph.layer import Layer
from gputune.graph.operand import Operand
from gputune.graph.passes.activations import TANH_GELU, activation_after, tanh_gelu_after
from gputune.graph.passes.attention import attention_at
from gputune.graph.passes.attention_layers import add_attention
from gputune.graph.passes.choices import UNTUNED, Choices, Merit
from gputune.graph.passes.norms import norm_at, softmax_at, with_residual
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.matmul import Matmul

MOST_FOLDED = 64  # into one layer: each is judged together with all before it
FAINT = 2**-5  # so far below the normal range, a float16 is rounded by about 1%
FEWEST_ADDED = 1024  # below this an addition takes as long as its launch, whoever's kernel it is
TOO_SMALL = f"with fewer than {FEWEST_ADDED:,} outputs, too small to gain anything"


def fuse(graph: Graph, merit: Merit | None = None, declined: Collection[Node] = ()) -> list[Layer]:
    """In the order of their first nodes. A node that no kernel can compute gets a note instead.

    A rule that the first release lacked applies only where `merit` is no worse for it, so older files keep serving.
    """
    for node in graph.nodes:
        if node.note == TOO_SMALL:  # from an earlier call, and it would keep the rules away
            node.note = ""
    choices = Choices(graph, merit, declined)
    for node in graph.nodes:
        if node in declined and is_recast(graph, node):
            continue
        if node.op in ("Conv2d", "Dense") and _supported(graph, node):
            choices.add(layer := _with_folds(graph, Layer([node])))
            _take_tanh_gelu(choices, layer)
    activations = {node: None for name in graph.values for node in activation_after(graph, name)[1]}
    barred = ChainMap[Node, object](choices.layers, activations)  # type: ignore[arg-type]
    free = [node for node in graph.nodes if node not in declined]
    for layer in dict.fromkeys(choices.layers.values()):
        _gate(choices, layer)
    norms = [norm for node in free if (norm := norm_at(graph, node)) and _add_norm(choices, norm)]
    attending = filter(None, (attention_at(graph, node) for node in free))
    for found in sorted(attending, key=lambda found: graph.positions[found.nodes[-1]]):
        add_attention(choices, found, barred)
    for node in free:
        if (single := softmax_at(graph, node) or matmul_at(graph, node)) and choices.best([single]):
            choices.add(single)
    _place_additions(choices, norms, activations)
    layers = list(dict.fromkeys(choices.layers.values()))
    for layer in layers:
        if not (layer.activation or layer.given or layer.made):
            _take_activation(choices, layer)
        # Only now: a residual's host goes by the workloads' names, and must be the same at either precision.
        if layer.head.op in graph.tf32_ops and graph.values[layer.output].dtype == FLOAT32.name:
            layer.precision = TF32.name
        if layer.head.op == "Add" and not graph.sizes_vary and is_too_small(layer.workload(graph), merit):
            layer.head.note = TOO_SMALL
    layers = [layer for layer in layers if layer.head.note != TOO_SMALL]
    layers += [Layer([node]) for node in graph.nodes if node.workload]
    return sorted(layers, key=lambda layer: graph.positions[layer.head])


def is_too_small(workload: Workload, merit: Merit | None) -> bool:
    """Whether it is a bare addition that no kernel can speed up, and the loaded files have none for it."""
    if not isinstance(workload, BroadcastAdd) or workload.activation or math.prod(workload.output) >= FEWEST_ADDED:
        return False
    return merit is None or merit(workload) <= UNTUNED


def matmul_at(graph: Graph, node: Node) -> Layer | None:
    if node.op != "MatMul":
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
    while (node := graph.sole_reader(layer.output)) and _folds(graph, layer, node) and _fits(graph, layer, node):
        layer.nodes.append(node)
        layer.folded.append(node)
    return layer


def _take_tanh_gelu(choices: Choices, layer: Layer) -> None:
    """Also past the reshape that GPT-2 puts between."""
    graph, reader = choices.graph, choices.graph.sole_reader(layer.output)
    between = [reader] if reader and reader.op == "Reshape" and layer.head.op == "Dense" else []
    value = between[0].outputs[0] if between else layer.output
    if graph.values[value].dtype != graph.values[layer.output].dtype or not graph.shape(value):
        return
    if nodes := tanh_gelu_after(graph, value):
        longer = replace(layer, nodes=layer.nodes + between + nodes, activation=TANH_GELU)
        if choices.gain(longer, [layer]) >= 0:
            choices.add(longer)


def _take_activation(choices: Choices, layer: Layer) -> None:
    name, nodes = activation_after(choices.graph, layer.output)
    if name != TANH_GELU or choices.gain(replace(layer, activation=name), [layer]) >= 0:
        layer.activation, layer.nodes = name, layer.nodes + nodes


def _gate(choices: Choices, layer: Layer) -> None:
    """activation(x · w₁ᵀ) × (x · w₂ᵀ), where this layer has w₁."""
    graph = choices.graph
    if choices.layers[layer.head] is not layer or layer.head in choices.declined or not layer.is_constant_dense(graph):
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
    other = choices.plain_dense(other_input(product, gate.output))
    if not other or not other.is_constant_dense(graph) or other.head.inputs[0] != layer.head.inputs[0]:
        return
    alike = graph.values[other.output] == graph.values[gate.output] == graph.values[product.outputs[0]]
    if alike and graph.shape(gate.head.outputs[0]) == graph.shape(other.output) and graph.sole_reader(other.output):
        gated = Layer([*gate.nodes, product], activation=gate.activation, absorbed=other.nodes, parts=[gate, other])
        gated.gated = True
        if choices.gain(gated, [layer if gate.activation == TANH_GELU else gate, other]) >= 0:
            choices.add(gated)


def _add_norm(choices: Choices, norm: Layer) -> bool:
    """Files may have it only with its residual, which is settled later."""
    add = choices.graph.producer(norm.sources["x"].name, "Add")
    summing = with_residual(choices.graph, norm, add) if add else None
    if not choices.best(filter(None, (norm, summing))):
        return False
    choices.add(norm)
    return True


def _place_additions(choices: Choices, norms: list[Layer], activations: Collection[Node]) -> None:
    """Each goes to the layer before it, or else to the norm after it, or else is a layer of its own."""
    graph, depths = choices.graph, _depths(choices.graph)
    hosting = {
        layer.output: layer
        for layer in choices.layers.values()
        if not (layer.activation or layer.given or layer.made or layer.parts or is_recast(graph, layer.head))
    }
    normed = {norm.sources["x"].name: norm for norm in norms}
    for node in graph.nodes:
        if node.op != "Add" or node in choices.layers or node in activations:
            continue
        node.inputs.sort(key=graph.constants.__contains__)  # a constant is the weight, whichever side it was on
        alike = all(graph.values[name] == graph.values[node.outputs[0]] for name in node.inputs)
        norm = normed.get(node.outputs[0])
        summing = with_residual(graph, norm, node) if norm else None
        terms = [node.attributes["host"]] if "host" in node.attributes else node.inputs
        if hosts := [hosting[name] for name in terms if alike and name in hosting and graph.sole_reader(name)]:
            # Where two branches meet, the longer one takes the other as its residual, whatever the operands' order.
            host = max(hosts, key=lambda layer: (depths[layer.output], layer.workload(graph).name))
            host.residual = next(name for name in node.inputs if name != host.output)
            host.nodes.append(node)
        elif norm and summing and choices.gain(summing, [norm]) >= 0:
            choices.add(summing)
        elif _supported(graph, node):
            choices.add(Layer([node]))


def _supported(graph: Graph, node: Node) -> bool:
    try:
        Layer([node]).workload(graph)
    except InputError as error:
        node.note = str(error)
    return not node.note


def _folds(graph: Graph, layer: Layer, node: Node) -> bool:
    """Whether the node scales and shifts each channel by constants, of a layer whose parameters are constants too."""
    others = [name for name in node.inputs if name != layer.output]
    if len(layer.folded) == MOST_FOLDED:
        return False
    if node.note or not all(name in graph.constants for name in (*others, *layer.head.inputs[1:]) if name):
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


def _fits(graph: Graph, layer: Layer, node: Node) -> bool:
    """Whether the parameters stay within a narrow dtype's normal range once the node is folded in."""
    dtype = graph.values[layer.output].dtype or ""
    if not DTYPES[dtype].is_narrow or getattr(graph.constants[layer.head.inputs[1]], "is_meta", False):
        return True
    folded = Layer(layer.nodes, [*layer.folded, node]).exact_parameters(graph)
    bias_fits = np.abs(folded.get("bias", 0)).max() <= float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return bool(bias_fits) and survives_rounding(graph.numbers(layer.head.inputs[1]), folded["w"], dtype)


def survives_rounding(weight: Array, scaled: Array, dtype: str) -> bool:
    """Whether the dtype holds the scaled weight: nothing overflows, and neither it nor a channel of it fades away."""
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    before, after = (np.abs(np.atleast_1d(each)) for each in (weight, scaled))
    fits = after.max() <= float(limits.max)
    before, after = (each.reshape(len(each), -1).mean(1) for each in (before, after))
    # Training leaves some channels with next to no weights, and those have nothing to lose.
    faded = (before > before.mean() * FAINT) & (after > 0) & (after < float(limits.tiny) * FAINT)
    return bool(fits and not 0 < after.mean() < float(limits.tiny) and not faded.any())


def _depths(graph: Graph) -> dict[str, int]:
    """How many convolutions and dense layers lie on the longest path to each value."""
    depths: dict[str, int] = {}
    for node in graph.nodes:
        counts = node.op in ("Conv2d", "Dense") and not is_recast(graph, node)  # so older files keep their hosts
        depth = max((depths.get(name, 0) for name in node.inputs), default=0) + counts
        depths.update(dict.fromkeys(node.outputs, depth))
    return depths
