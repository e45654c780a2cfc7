"""A layer: nodes that run as one kernel, and how that kernel's parameters derive from the graph's constants."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gputune.core import quantization
from gputune.core.errors import InputError
from gputune.core.shapes import filter_shape, image_shape
from gputune.core.workload import Array, Workload
from gputune.graph.convolutions import Spread, in_2d
from gputune.graph.ir import Graph, Node, WeightFormat
from gputune.graph.operand import Operand
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense
from gputune.templates.ops.group_norm import GroupNorm
from gputune.templates.ops.norm import Norm
from gputune.tuner.task import at_precision

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


@dataclass(eq=False)
class Layer:
    """It runs in the place of the last of its `nodes`."""

    nodes: list[Node]
    folded: list[Node] = field(default_factory=list)  # per-channel weights that go into the weight and bias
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
    whole: "Layer | None" = None  # the tuned layer that it runs a part of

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
        if isinstance(self.given, GroupNorm):
            return self.given.channels_last
        return not self.given and self.head.attributes.get("layout") == "NHWC"

    @property
    def spread(self) -> Spread | None:
        """Of a transposed convolution."""
        return self.head.attributes.get("spread")

    @property
    def format(self) -> WeightFormat | None:
        """Of a dense layer whose weight comes quantized."""
        return self.head.attributes.get("format")

    @property
    def updates(self) -> dict[str, str]:
        """The values that it gives by writing into a buffer, with that buffer."""
        return {}

    def is_dense_on_weights(self, graph: Graph) -> bool:
        return self.head.op == "Dense" and all(map(graph.is_weight, filter(None, self.head.inputs[1:])))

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
        floats = [self.head.inputs[0], *self.head.inputs[1 + bool(self.format) :], self.output]
        if any(graph.values[name].dtype != dtype for name in floats if name):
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
            dense = Dense(
                self.sources["x"].shape if self.sources else x, (w[0], x[-1]) if self.format else w, **epilogue
            )
            quantized = self.format or (graph.quantization if graph.is_weight(self.head.inputs[1]) else None)
            return quantized.applied(dense) if quantized else dense
        layout = self.head.attributes["layout"]
        x, w = image_shape(layout, x[0], x[1], x[2:]), filter_shape(layout, w[0], w[1], w[2:])
        settings = {key: value for key, value in self.head.attributes.items() if key != "spread"}
        return Conv2d(x, w, **settings, **epilogue)

    def needs_copies(self, graph: Graph) -> bool:
        """Whether its kernel takes weights that are folded, stacked or quantized."""
        is_quantized = getattr(self.workload(graph), "weight_bits", None)
        return bool(self.folded or self.parts or (is_quantized and not self.format))

    def weight_names(self, graph: Graph) -> list[str]:
        if self.parts:
            return [name for part in self.parts for name in part.weight_names(graph)]
        own = filter(graph.is_weight, self.head.inputs[1:] if self.head.op in ("Conv2d", "Dense") else ())
        return [*own, *(name for node in self.folded for name in self._folded_in(node))]

    def _folded_in(self, node: Node) -> list[str]:
        return [name for name in node.inputs if name not in self.nodes[self.nodes.index(node) - 1].outputs]

    def operands(self, graph: Graph) -> dict[str, Operand]:
        """What the kernel is called with besides its `parameters`, by buffer."""
        found = self._inputs(graph)
        if self.needs_copies(graph):
            found = {
                key: each for key, each in found.items() if key not in ("w", "bias") or not graph.is_weight(each.name)
            }
        orders = {key: order for key in found if (order := self._axis_order(key))}
        return {key: each.transposed(orders[key]) if key in orders else each for key, each in found.items()}

    def _inputs(self, graph: Graph) -> dict[str, Operand]:
        if self.given:
            return self.sources
        names = {"x": self.head.inputs[0]}
        if self.head.workload:
            names = dict(zip(self.head.workload.input_shapes, self.head.inputs, strict=False))
        elif not self.parts:
            names |= {"w": self.head.inputs[1], "bias": self.bias or "", "residual": self.residual or ""}
            names |= {"scales": self.head.inputs[3]} if self.format else {}
        found = {key: Operand.of(graph, name) for key, name in names.items() if name}
        if self.head.op == "Conv2d":
            return {key: operand.reshaped(in_2d(operand.shape)) for key, operand in found.items()}
        return found | self.sources

    def results(self, graph: Graph) -> dict[str, Operand]:
        """The values that it gives, each as changes to the kernel's output."""
        value, shape = graph.values[self.output], graph.shape(self.output)
        result = Operand(self.output, value._replace(shape=self.workload(graph).output))
        result = result.transposed(TO_NCHW) if self.channels_last else result
        result = self.spread.applied(result, shape) if self.spread else result.reshaped(shape)
        derived = {name: result._replace(changes=result.changes + each.changes) for name, each in self.derived.items()}
        return {self.output: result} | derived

    def _axis_order(self, buffer: str) -> tuple[int, ...] | None:
        """How to permute the graph's tensor into the kernel's buffer, if they differ."""
        if self.given or not self.channels_last or buffer == "bias":
            return None
        return (2, 3, 1, 0) if buffer == "w" and self.head.op == "Conv2d" else TO_NHWC

    def owner_of(self, buffer: str) -> tuple["Layer", str]:
        """The layer among whose `parameters` it is, and its name there."""
        return self, buffer

    def parameters(self, graph: Graph) -> dict[str, Array]:
        """The buffers that are no operands: folded, stacked, quantized, and laid out for the kernel."""
        workload = self.workload(graph)
        if isinstance(workload, Norm | GroupNorm):  # which has ones and zeros where the network has no gain or offset
            shape = workload.input_shapes.get("w", ())
            found: dict[str, Array] = {key: np.full(shape, float(key == "w")) for key in ("w", "bias")}
        else:
            found = self.exact_parameters(graph)
        if self.head.op == "Conv2d":
            found["w"] = found["w"].reshape(in_2d(found["w"].shape)).transpose(self._axis_order("w") or range(4))
        if isinstance(workload, Dense) and (bits := workload.weight_bits):
            found["w"], found["scales"] = quantization.quantize(found["w"], workload.dtype, bits, workload.group)
        return {key: np.array(array, workload.dtype_of(key), order="C") for key, array in found.items()}

    def parameters_key(self, graph: Graph) -> Hashable:
        """The same for layers with the same `parameters`, at any sizes."""
        workload = self.workload(graph)
        if isinstance(workload, Norm | GroupNorm):
            return workload.input_shapes.get("w"), workload.dtype
        if self.parts:
            return tuple(part.parameters_key(graph) for part in self.parts)
        weights = tuple(map(graph.key, self.weight_names(graph)))
        folds = tuple((node.op, node.attributes.get("epsilon")) for node in self.folded)
        return weights, folds, self.channels_last, graph.quantization

    def exact_parameters(self, graph: Graph) -> dict[str, Array]:
        if self.parts:
            return _stacked([part.exact_parameters(graph) for part in self.parts])
        names = {"w": self.head.inputs[1], "bias": self.bias}
        found = {key: graph.numbers(name) for key, name in names.items() if name and graph.is_weight(name)}
        for node in self.folded:
            given = [graph.numbers(name).reshape(-1) for name in self._folded_in(node)]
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
