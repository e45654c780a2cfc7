"""A layer: nodes that run as one kernel, and how that kernel's parameters derive from the graph's constants."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gputune.core import quantization
from gputune.core.errors import InputError
from gputune.core.shapes import filter_shape, image_shape
from gputune.core.workload import Array, Workload
from gputune.graph.convolutions import Spread, in_2d
from gputune.graph.ir import Graph, Node
from gputune.graph.operand import Operand
from gputune.graph.passes.layouts import TO_NHWC, is_nhwc
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense
from gputune.templates.ops.norm import Norm
from gputune.tuner.task import at_precision


@dataclass(eq=False)
class Layer:
    """It runs in the place of the last of its `nodes`."""

    nodes: list[Node]
    folded: list[Node] = field(default_factory=list)  # per-channel constants that go into the weight and bias
    residual: str | None = None
    activation: str | None = None
    precision: str | None = None
    absorbed: list[Node] = field(default_factory=list)  # further nodes that it replaces
    parts: list["Layer"] = field(default_factory=list)  # dense layers on one input, whose weights it stacks
    gated: bool = False
    given: Workload | None = None  # where a rule has settled it
    sources: dict[str, Operand] = field(default_factory=dict)  # by buffer, where they are not the head's inputs
    # Where no node has the kernel's result: a new value's name, and how the nodes' values follow from that.
    made: str | None = None
    derived: dict[str, Operand] = field(default_factory=dict)

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def covered(self) -> list[Node]:
        return self.nodes + self.absorbed

    @property
    def output(self) -> str:
        return self.made or self.nodes[-1].outputs[0]

    @property
    def bias(self) -> str | None:
        return self.head.inputs[2] if self.head.inputs[2:] and self.head.inputs[2] else None

    @property
    def channels_last(self) -> bool:
        """Whether the kernel sees the graph's NCHW tensors as NHWC."""
        return not self.given and is_nhwc(self.head)

    @property
    def spread(self) -> Spread | None:
        """Of a transposed convolution."""
        return self.head.attributes.get("spread")

    def is_constant_dense(self, graph: Graph) -> bool:
        return self.head.op == "Dense" and all(name in graph.constants for name in self.head.inputs[1:] if name)

    def workload(self, graph: Graph) -> Workload:
        """Raises InputError if no kernel can compute it."""
        return at_precision(self.given or self.head.workload or self._weighted(graph), self.precision)

    def _weighted(self, graph: Graph) -> Workload:
        if self.parts:
            parts: list[Any] = [part.workload(graph) for part in self.parts]
            weight = (sum(part.features for part in parts), parts[0].depth)
            bias = any(part.bias for part in parts)
            stacked: Dense = replace(parts[0], weight=weight, bias=bias, activation=self.activation, gated=self.gated)
            return stacked
        (x, dtype), (w, _) = (graph.values[name] for name in self.head.inputs[:2])
        if x is None or w is None or dtype is None:
            raise InputError("its shapes are unknown")
        if any(graph.values[name].dtype != dtype for name in (*self.head.inputs, self.output) if name):
            raise InputError("its operands differ in dtype")
        if self.head.op == "Conv2d":
            x, w = in_2d(x), in_2d(w) if len(x) == 3 else w
            if len(w) != 4:
                raise InputError(f"its weight of shape {list(w)} does not have 4 axes")
        if self.head.op == "Add":
            if self.channels_last:
                x, w = (image_shape("NHWC", shape[0], shape[1], shape[2:]) for shape in (x, w))
            return BroadcastAdd(x, w, dtype, self.activation)
        if self.bias and graph.values[self.bias].shape != w[:1]:
            raise InputError("its bias is not one value for each output channel")
        epilogue: dict[str, Any] = {
            "dtype": dtype,
            "bias": self.bias is not None or any(node.op != "Mul" for node in self.folded),
            "residual": self.residual is not None,
            "activation": self.activation,
        }
        if self.head.op == "Dense":
            dense = Dense(self.sources["x"].shape if self.sources else x, w, **epilogue)
            return graph.weights.applied(dense) if graph.weights and self.head.inputs[1] in graph.constants else dense
        layout = self.head.attributes["layout"]
        x, w = image_shape(layout, x[0], x[1], x[2:]), filter_shape(layout, w[0], w[1], w[2:])
        settings = {key: value for key, value in self.head.attributes.items() if key != "spread"}
        return Conv2d(x, w, **settings, **epilogue)

    def operands(self, graph: Graph) -> dict[str, Operand]:
        """What the kernel is called with, by buffer and in order, once its `parameters` are bound."""
        buffers, found = self.workload(graph).input_shapes, self._inputs(graph)
        fixed = () if (self.given or self.head.workload) and not isinstance(self.given, Norm) else ("w", "bias")
        return {
            key: found[key]
            for key in buffers
            if key in found and not (key in fixed and found[key].name in graph.constants)
        }

    def _inputs(self, graph: Graph) -> dict[str, Operand]:
        if self.given:
            return self.sources
        names = {"x": self.head.inputs[0]}
        if self.head.workload:
            names = dict(zip(self.head.workload.input_shapes, self.head.inputs, strict=False))
        elif not self.parts:
            names |= {"w": self.head.inputs[1], "bias": self.bias or "", "residual": self.residual or ""}
        found = {key: Operand.of(graph, name) for key, name in names.items() if name}
        if self.head.op == "Conv2d":
            return {key: operand.reshaped(in_2d(operand.shape)) for key, operand in found.items()}
        return found | self.sources

    def results(self, graph: Graph) -> dict[str, Operand]:
        """The values that it gives, each as changes to the kernel's output."""
        value = graph.values[self.output]
        written = value if self.channels_last else value._replace(shape=self.workload(graph).output)
        result, shape = Operand(self.output, written), graph.shape(self.output)
        return {
            self.output: self.spread.applied(result, shape) if self.spread else result.reshaped(shape)
        } | self.derived

    def axis_order(self, buffer: str) -> tuple[int, ...] | None:
        """How to permute the graph's tensor into the kernel's buffer, if they differ."""
        if not self.channels_last or buffer == "bias":
            return None
        return (2, 3, 1, 0) if buffer == "w" and self.head.op == "Conv2d" else TO_NHWC

    def parameters(self, graph: Graph) -> dict[str, Array]:
        """The buffers that follow from constants: folded, stacked, quantized, and laid out for the kernel."""
        workload, found = self.workload(graph), self.exact_parameters(graph)
        if "w" in found and self.head.op == "Conv2d":
            found["w"] = found["w"].reshape(in_2d(found["w"].shape))
        if "w" in found and (order := self.axis_order("w")):
            found["w"] = found["w"].transpose(order)
        if isinstance(workload, Dense) and (bits := workload.weight_bits):
            found["w"], found["scales"] = quantization.quantize(found["w"], workload.dtype, bits, workload.group)
        return {key: np.array(array, workload.dtype_of(key), order="C") for key, array in found.items()}

    def exact_parameters(self, graph: Graph) -> dict[str, Array]:
        if self.parts:
            return _stacked([part.exact_parameters(graph) for part in self.parts])
        if isinstance(self.given, Norm):
            return {
                key: graph.numbers(self.sources[key].name).reshape(shape)
                if key in self.sources
                else np.full(shape, float(key == "w"))
                for key, shape in self.given.input_shapes.items()
                if key not in self.operands(graph)
            }
        if self.given or self.head.workload:
            return {}
        names = {"w": self.head.inputs[1], "bias": self.bias}
        found = {key: graph.numbers(name) for key, name in names.items() if name in graph.constants and name}
        for node in self.folded:
            given = [graph.numbers(name).reshape(-1) for name in node.inputs if name in graph.constants]
            if self.spread:
                given = [each.repeat(math.prod(self.spread.stride)) if each.size > 1 else each for each in given]
            scale, shift = (given[0], None) if node.op == "Mul" else (np.ones(1), given[0])
            if node.op == "BatchNormalization":
                gain, offset, mean, variance = given
                scale = gain / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
                shift = offset - mean * scale
            found["w"] = found["w"] * scale.reshape(-1, *[1] * (found["w"].ndim - 1))
            if "bias" in found or shift is not None:
                found["bias"] = found.get("bias", np.zeros(len(found["w"]))) * scale + (0 if shift is None else shift)
        return found


def _stacked(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    found = {"w": np.concatenate([part["w"] for part in parts])}
    if any("bias" in part for part in parts):
        found["bias"] = np.concatenate([part.get("bias", np.zeros(len(part["w"]))) for part in parts])
    return found


def remaining(graph: Graph, layers: Sequence[Layer]) -> tuple[list[Node], set[str]]:
    """The nodes that still have to run beside these layers, and the values that anything then reads."""
    places = {layer.nodes[-1]: layer for layer in layers}
    covered = {node for layer in layers for node in layer.covered}
    nodes, needed = [], set(graph.outputs)
    for node in reversed(graph.nodes):
        if node in places:
            needed.update(operand.name for operand in places[node].operands(graph).values())
        # A node that nothing ever read may be there for its effect.
        elif node not in covered and (needed.intersection(node.outputs) or not any(map(graph.is_read, node.outputs))):
            nodes.append(node)
            needed.update(filter(None, node.inputs))
    return nodes[::-1], needed
