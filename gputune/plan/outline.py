"""A network's layers and other nodes in order, for all the sizes that some graphs of it are samples of."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gputune.core.errors import InputError
from gputune.core.kernel import Kernel
from gputune.core.workload import Workload
from gputune.graph.ir import Graph, Node, Value
from gputune.graph.layer import Layer, remaining
from gputune.graph.operand import Operand
from gputune.graph.passes.attention import attention_at
from gputune.graph.passes.attention_layers import plain_attention
from gputune.graph.passes.choices import UNTUNED, Merit
from gputune.graph.passes.fusion import fuse, matmul_at
from gputune.graph.passes.layouts import TO_NCHW, TO_NHWC
from gputune.graph.sizes import Dim, Mismatch, merged
from gputune.graph.tasks import spanning
from gputune.graph.views import RESHAPES
from gputune.plan.generated import OPERATORS
from gputune.plan.varying import varying_constants

# The kernels that together serve a workload, by name; and whether it is a task. With none, kernels are generated.
Choose = Callable[[Workload, bool], Mapping[str, Kernel]]
Layers = Sequence[Layer]  # one layer, in each sample


class LayerStep(NamedTuple):
    name: str
    operands: dict[str, Operand]
    results: dict[str, Operand]  # the first is the layer's output
    sizes: dict[str, Dim]
    parameters: Any = None  # a function that gives them
    kernels: Mapping[str, Kernel] = {}

    @property
    def inputs(self) -> list[str]:
        return [operand.name for operand in self.operands.values()]


class NodeStep(NamedTuple):
    name: str
    op: str
    inputs: Sequence[str]  # with no settings
    results: dict[str, Value]
    attributes: dict[str, Any]


Step = LayerStep | NodeStep


class Outline(NamedTuple):
    steps: list[Step]
    constants: Mapping[str, Any]  # those that are the same at all sizes


def outline(graphs: Sequence[Graph], fit: Callable[[tuple[int, ...]], Dim], merit: Merit, choose: Choose) -> Outline:
    """Raises Mismatch if the graphs differ in more than numbers that `fit` has a formula for."""
    fused = [fuse(graph, merit) for graph in graphs]
    forms = [([node.op for node in graph.nodes + graph.folded], graph.outputs) for graph in graphs]
    shapes = [[[node.outputs for node in layer.covered] for layer in layers] for layers in fused]
    if any(each != forms[0] for each in forms) or any(each != shapes[0] for each in shapes):
        raise Mismatch("which nodes fuse changes with the sizes")
    varying = varying_constants(graphs, fit)
    fixed = [replace(g, constants={k: v for k, v in g.constants.items() if k not in varying}) for g in graphs]
    layers = _Layers(fixed, varying, choose)
    covered = {node for layer in fused[0] if layer.head.op != "Add" for node in layer.covered}
    for alike in zip(*fused, strict=True):
        if alike[0].head.op != "Add" or _is_worth_a_kernel(fixed[0], alike[0], covered, merit):
            layers.take(alike, is_task=True)
    rest = set(remaining(fixed[0], [alike[0] for alike, _ in layers.taken.values()])[0])

    samples: list[list[Step]] = []
    for nodes in zip(*(graph.nodes for graph in graphs), strict=True):
        if nodes[0] in rest and nodes[0].op in ("MatMul", "Attention"):
            layers.take([_product(*pair) for pair in zip(fixed, nodes, strict=True)], is_task=False)
        if nodes[0] in layers.taken:
            samples.append([_layer_step(*pair) for pair in zip(fixed, layers.taken[nodes[0]][0], strict=True)])
        elif nodes[0] in rest:
            samples.append([_node_step(*pair) for pair in zip(graphs, nodes, strict=True)])
    needed = {*graphs[0].outputs, *(name for steps in samples for name in steps[0].inputs)}
    for nodes in reversed(list(zip(*(graph.folded for graph in graphs), strict=True))):
        if needed.intersection(varying.intersection(nodes[0].outputs)):
            samples.insert(0, [_node_step(*pair) for pair in zip(graphs, nodes, strict=True)])
            needed.update(samples[0][0].inputs)

    extras = {alike[0].output: (alike[0], kernels) for alike, kernels in layers.taken.values()}
    steps = []
    for alike_steps in samples:
        try:
            step = merged(alike_steps, fit)
        except Mismatch as error:
            raise Mismatch(f"node {alike_steps[0].name!r}: {error}") from error
        if isinstance(step, LayerStep):
            layer, kernels = extras[next(iter(step.results))]
            step = step._replace(parameters=lambda layer=layer: layer.parameters(fixed[0]), kernels=kernels)
        steps.append(step)
    return Outline(steps, fixed[0].constants)


def _is_worth_a_kernel(graph: Graph, addition: Layer, covered: Collection[Node], merit: Merit) -> bool:
    """Not where it is untuned, or where a neighbour's generated kernel could do it with no launch."""
    beside = [*map(graph.producer, addition.head.inputs), *graph.readers(addition.output)]
    is_alone = all(node is None or node in covered or node.op in (*RESHAPES, "Add") for node in beside)
    return is_alone and merit(addition.workload(graph)) > UNTUNED


class _Layers:
    def __init__(self, graphs: Sequence[Graph], varying: Collection[str], choose: Choose) -> None:
        self.taken: dict[Node, tuple[Layers, Mapping[str, Kernel]]] = {}  # by the first sample's last node
        self._graphs = graphs
        self._varying = set(varying)
        self._choose = choose

    def take(self, alike: Layers, is_task: bool) -> None:
        """Unless it has no kernel, and generated ones can do its nodes."""
        first = alike[0]
        baked = [*first.folded, *(node for part in first.parts for node in (part.head, *part.folded))]
        if any(self._varying.intersection(node.inputs[node.op == "Dense" :]) for node in baked):
            raise Mismatch(f"node {first.head.name!r}: its weights change with the sizes")
        workloads = [layer.workload(graph) for layer, graph in zip(alike, self._graphs, strict=True)]
        whole = spanning(workloads)
        if whole and (kernels := self._choose(whole, is_task)):
            self.taken[first.nodes[-1]] = alike, kernels
        elif not whole and (first.made or first.head.op not in OPERATORS):
            raise Mismatch(f"node {first.head.name!r}: {workloads[0].op} takes a Range {workloads[0].where_ranges}")


def _refusal(node: Node, problem: str) -> InputError:
    return InputError(f"gputune cannot run node {node.name!r} ({node.op}): {problem}")


def _product(graph: Graph, node: Node) -> Layer:
    """These get a kernel of their own whatever the loaded files hold, as a generated one would be slow."""
    found = attention_at(graph, node)
    layer = plain_attention(graph, found) if found else matmul_at(graph, node)
    if layer is None:
        raise _refusal(node, node.note or "these shapes and settings are not supported")
    return layer


def _layer_step(graph: Graph, layer: Layer) -> Step:
    operands = {
        key: operand.transposed(order) if (order := layer.axis_order(key)) else operand
        for key, operand in layer.operands(graph).items()
    }
    results = layer.results(graph)
    if layer.channels_last:
        own = results[layer.output]
        written = Operand(own.name, Operand(own.name, own.start).transposed(TO_NHWC).value).transposed(TO_NCHW)
        results[layer.output] = written._replace(changes=written.changes + own.changes)
    return LayerStep(layer.head.name, operands, results, layer.workload(graph).free_sizes())


def _node_step(graph: Graph, node: Node) -> Step:
    if node.op not in OPERATORS or (node.note and node.op != "Add"):
        raise _refusal(node, node.note or "it is not supported with these settings, or on sizes that vary")
    attributes, inputs, settings = dict(node.attributes), [], OPERATORS[node.op].settings
    results = {name: graph.values[name] for name in node.outputs if name}
    unknown = any(value.shape is None for value in results.values())
    for at, name in enumerate(node.inputs):
        if at not in settings:
            inputs.append(name)
        elif name and name not in graph.constants:
            unknown = True
        elif name and settings[at] != "_":
            attributes[settings[at]] = graph.constants[name].tolist()
    if unknown:
        raise _refusal(node, "its shape or settings depend on the data")
    if node.op in ("Shape", "Size"):
        inputs, attributes = [], {"sizes": graph.constants[node.outputs[0]].reshape(-1).tolist()}
    elif node.op == "ConstantOfShape":
        attributes = {"fill": next(itertools.chain(graph.constants[node.outputs[0]].flat, [0]))}
    return NodeStep(node.name, node.op, inputs[:1] if node.op == "CastLike" else inputs, results, attributes)
