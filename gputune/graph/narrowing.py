"""Makes a float32 graph run in a 16-bit dtype, between inputs and outputs that keep their types.

A layer is narrow as a whole, so that it fuses as before, and its kernel computes in float32. Any other node is narrow
only if it is known to be harmless and its operands are narrow. So an operator that is not listed here stays in float32.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gputune.core.dtype import FLOAT32
from gputune.core.errors import InputError
from gputune.core.symbols import varies
from gputune.core.workload import Array
from gputune.graph.builder import Builder
from gputune.graph.constants import NARROW, converted
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer
from gputune.graph.operators import REDUCTIONS, RESHAPES
from gputune.graph.passes.attention import attention_at
from gputune.graph.passes.fusion import fuse
from gputune.graph.passes.magnitudes import BOUNDED, NORMS, POWERS, PRODUCTS, Magnitudes, distinct, peak_of
from gputune.graph.schedule import survives_rounding
from gputune.graph.tasks import is_generated

WIDE = FLOAT32.name
FEWEST_TERMS = 8  # a shorter product that leads to coordinates or angles only transforms them
# Their result has every element of their data, so it makes no difference on which side a cast is.
WHOLE_MOVES = (*RESHAPES, "Cast", "Transpose", "Expand", "Tile", "Concat", "DepthToSpace")
# These take a single number as it is, in float32.
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Where", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# Their result is about as large as their operands.
HARMLESS = (
    *(*WHOLE_MOVES, "Slice", "Split", "Gather", "GatherElements", "GatherND", "Pad", "Trilu", "Resize", "Upsample"),
    *(*ARITHMETIC, "MatMul", "Sum", "Neg", "Abs", "Min", "Max", "Clip", "IsNaN", "IsInf", "ArgMax", "ArgMin"),
    *("Activation", "Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Swish", "HardSwish", "Mish", "Softplus"),
    *("Tanh", "Erf", "Sigmoid", "HardSigmoid", "Softsign", "Softmax", "LogSoftmax", *NORMS, "LRN"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMax", "ReduceMin", "CacheWrite"),
)
# Their result may need float32's range, but their operands do not need its precision.
GROWING = (*REDUCTIONS, *POWERS, *PRODUCTS, "Attention", "Pow", "Exp", "Expm1", "CumSum")


class Narrowing(NamedTuple):
    dtype: str
    peaks: Mapping[str, float] = {}  # as Magnitudes takes them

    def applied(self, graph: Graph) -> Graph:
        """A graph that has 16-bit products already stays as it is."""
        own = {graph.values[node.outputs[0]].dtype for node in graph.nodes if node.op in (*PRODUCTS, "Attention")}
        if other := [dtype for dtype in NARROW if dtype in own - {self.dtype}]:
            raise InputError(f"dtype {self.dtype} is for a float32 model, and this one has {other[0]} layers")
        return graph if self.dtype in (WIDE, *own) else _Rewriter(_Choice(graph, self)).rewritten()


class _Choice:
    """Which nodes are narrow."""

    def __init__(self, graph: Graph, narrowing: Narrowing) -> None:
        self.graph, self.dtype = graph, narrowing.dtype
        self.magnitudes = Magnitudes(graph, *narrowing)
        self.masks: dict[Node, set[str]] = defaultdict(set)  # that an attention's nodes read, in any dtype
        self.scaled: dict[Node, tuple[list[Node], dict[str, Array]]] = {}  # a product's folded nodes, and its weights
        self.layers = {node: layer for layer in self._layers() for node in layer.covered}
        self.exact = self._exact()
        whole = dict.fromkeys(self.layers.values())
        self.narrow = {node for each in whole if self._holds(each) for node in each.covered}
        self._add_others(self._wanted())

    def floats(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name and self.graph.values[name].dtype == WIDE]

    def _layers(self) -> Iterator[Layer]:
        """But for additions, poolings and softmaxes, which follow their operands like other nodes."""
        graph = replace(self.graph, values=dict(self.graph.values), recipes={})
        graph.cache_writes = []  # a decoder's steps fuse more, yet have to agree with its other routes
        for layer in fuse(graph):
            if layer.given and layer.given.op == "attention" and (found := attention_at(graph, layer.head)):
                self.masks |= {node: {masking.value for masking in found.maskings} for node in layer.nodes}
            is_light = layer.covered == [layer.head] if layer.head.op == "Softmax" else not layer.given
            is_float32 = graph.values[layer.output].dtype == WIDE
            if is_float32 and (layer.head.op in PRODUCTS or not is_light) and not is_generated(graph, layer):
                yield layer

    def _exact(self) -> set[Node]:
        """The nodes, back to the last layer, that lead to a result which rounding would spoil, or to outputs alone."""
        graph, exact = self.graph, set[Node]()
        precise: set[str] = set()
        for node in reversed(graph.nodes):
            layer, results = self.layers.get(node), list(filter(None, node.outputs))
            is_precise = not precise.isdisjoint(results) and (not layer or self._is_short(layer))
            if is_precise or (not layer and self._is_sensitive(node)):
                precise.update(self.floats(node.inputs))
                exact.add(node)
            elif not layer and self.floats(results) and node.op != "CacheWrite" and not node.workload:
                exact |= {node} if all(exact.issuperset(graph.all_readers(name)) for name in results) else set()
        return exact

    def _is_short(self, layer: Layer) -> bool:
        depth = self.graph.shape(layer.head.inputs[0])[-1]
        return layer.head.op in ("Dense", "MatMul") and not varies(depth) and depth < FEWEST_TERMS

    def _is_sensitive(self, node: Node) -> bool:
        """Such as a sine, a logarithm, a cast to integers, or the sampling of an image."""
        if node.op == "Cast":
            return self.graph.values[node.outputs[0]].dtype not in (WIDE, "bool", *NARROW)
        return bool(node.note) or node.op not in (*HARMLESS, *GROWING)

    def _holds(self, layer: Layer) -> bool:
        """Whether the dtype holds what its kernel reads and writes."""
        graph, nodes, parts = self.graph, layer.covered, layer.parts or [layer]
        if self.exact.intersection(nodes) or not all(map(self._holds_weights, parts)):
            return False
        inner = {name for node in nodes for name in node.outputs}
        folded = {name for part in parts if part.head in self.scaled for name in part.weight_names(graph)}
        stored = [part.nodes[-1].outputs[0] for part in layer.parts]
        stored += [name for name in inner if not graph.only_read_by(name, nodes)]
        for node in nodes:
            for name in set(node.inputs) - inner - folded - self.masks[node]:
                # A bias or an eps may be as small as it likes, and attention's scale and fill are never rounded.
                if name not in graph.constants or not (node.op == "Add" or name in node.inputs[2:3]):
                    stored += [name] * (not self.is_literal(node, name))
                elif self.magnitudes.overflows(name) and node.op != "Where":
                    return False
        return all(map(self.magnitudes.fits, stored))

    def _holds_weights(self, layer: Layer) -> bool:
        """Scales are folded in before the weights are rounded."""
        if all(node.op == "Add" for node in layer.folded):
            return True
        folded = layer.exact_parameters(self.graph)
        self.scaled[layer.head] = layer.folded, {key: converted(each, WIDE) for key, each in folded.items()}
        limit = float(ml_dtypes.finfo(self.dtype).max)  # type: ignore[no-untyped-call]
        raw = self.graph.constants[layer.head.inputs[1]]
        return peak_of(folded.get("bias", np.zeros(1))) <= limit and survives_rounding(raw, folded["w"], self.dtype)

    def is_literal(self, node: Node, name: str) -> bool:
        """Whether a narrow node takes this operand in float32."""
        if node.op == "BatchNormalization":
            return name != node.inputs[0]
        return node.op in (*ARITHMETIC, "Pow") and name in self.graph.constants and self.graph.constants[name].size == 1

    def _wanted(self) -> set[str]:
        """The values that are rounded for some layer's sake. Other nodes may as well read that copy."""
        wanted: set[str] = set()
        for node in reversed(self.graph.nodes):
            is_passed_on = node.op in WHOLE_MOVES and node not in self.exact and node.outputs[0] in wanted
            if node in self.narrow or is_passed_on or node.op == "CacheWrite":
                wanted.update(name for name in self.floats(node.inputs) if name not in self.masks[node])
        return wanted

    def _add_others(self, roundable: set[str]) -> None:
        graph = self.graph
        for node in graph.nodes:
            operands = self.floats(node.inputs[: 1 if node.op == "BatchNormalization" else None])
            is_square = node.op == "Mul" and node.inputs[0] == node.inputs[1]
            # Constants alone may be positions, unless they are an embedding's table.
            is_lookup = node.op == "Gather" and len(graph.shape(node.inputs[0])) > 1
            has_data = is_lookup or not roundable.isdisjoint(node.outputs) or not all(map(graph.is_weight, operands))
            if (
                (node.op in HARMLESS or node.workload)
                and not (node in self.layers or node in self.exact or is_square)
                and (operands and has_data)
                and all(name in roundable or name in graph.constants for name in operands)
                and all(map(self.magnitudes.fits, (*operands, *node.outputs)))
                and not any(graph.values[name].dtype in NARROW for name in node.outputs if name)
            ):
                self.narrow.add(node)
            if node in self.narrow or node.op in BOUNDED:
                roundable.update(node.outputs)


class _Rewriter(Builder):
    def __init__(self, choice: _Choice) -> None:
        self.choice, self.source = choice, choice.graph
        self.graph = replace(self.source, nodes=[], values=dict(self.source.values), recipes={})
        self.graph.constants = dict(self.source.constants)
        self._rounded: dict[str, str] = {}
        self._aliases: dict[str, str] = {}

    def rewritten(self) -> Graph:
        choice, graph = self.choice, self.graph
        folded: set[Node] = set()
        for node in self.source.nodes:
            if (
                node in choice.narrow
                and node.op == "Cast"
                and choice.floats(node.outputs)
                and choice.floats(node.inputs)
            ):
                self._aliases[node.outputs[0]] = self._narrowed(node.inputs[0])  # it would hide patterns
            elif node not in choice.narrow:
                graph.nodes.append(replace(node, inputs=list(map(self._widened, node.inputs))))
            elif node in choice.scaled:
                nodes, parameters = choice.scaled[node]
                folded.update(nodes)
                inputs = [node.inputs[0], *map(self.constant, parameters.values())]
                self._add_narrow(replace(node, inputs=inputs, outputs=nodes[-1].outputs))
            elif node not in folded:
                self._add_narrow(node)
        graph.outputs = list(map(self._widened, graph.outputs))
        return graph

    def _add_narrow(self, node: Node) -> None:
        choice, graph = self.choice, self.graph
        retyped = choice.floats(node.outputs) + node.inputs[:1] * (node.op == "CacheWrite")
        graph.values |= {name: graph.values[name]._replace(dtype=choice.dtype) for name in retyped}
        workload: Any = node.workload
        inputs = [
            self._aliases.get(name, name) if self._stays(node, name) else self._narrowed(name) for name in node.inputs
        ]
        graph.nodes.append(replace(node, inputs=inputs, workload=workload and replace(workload, dtype=choice.dtype)))

    def _stays(self, node: Node, name: str) -> bool:
        choice = self.choice
        if name in choice.masks[node]:
            return name not in self.graph.constants or not choice.magnitudes.fits(name)
        return not name or choice.is_literal(node, name)

    def _narrowed(self, name: str) -> str:
        """All readers share one copy."""
        graph, dtype, name = self.graph, self.choice.dtype, self._aliases.get(name, name)
        if graph.values[name].dtype == WIDE and name not in self._rounded:
            if (array := graph.constants.get(name)) is None:
                self._rounded[name] = self._cast(name, dtype)
            else:
                self._rounded[name] = self.constant(np.broadcast_to(converted(distinct(array), dtype), array.shape))
        return self._rounded.get(name, name)

    def _widened(self, name: str) -> str:
        """Each reader has a cast of its own, which joins its kernel. One that they shared would be stored."""
        return self._cast(self._aliases.get(name, name), WIDE) if self.choice.floats([name]) else name

    def _cast(self, name: str, dtype: str) -> str:
        maker = self.source.producer(name)
        self.label = f"{maker.name if maker else name} to {dtype}"
        return self.cast(name, dtype)
