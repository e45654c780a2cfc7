"""Decides how each node of a model is read: as the nodes that it stands for, by a rule for padding, or as it is."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gputune.core.symbols import Scope
from gputune.frontend.onnx import inlining
from gputune.frontend.onnx.counts import Counts, padded_sizes
from gputune.frontend.onnx.expansions import EXPANSIONS
from gputune.frontend.onnx.expansions.call import Call, Counted, Result, Unsupported
from gputune.frontend.onnx.lowering import LOWERED, Lowering, fix, op_of
from gputune.frontend.onnx.padding import TAKING_LENGTHS, Length, Padded
from gputune.graph.ir import Node, Value
from gputune.graph.operators import SETTINGS, SHAPES


def has_function(op: str, opset: int) -> bool:
    """Whether it is run as the function that ONNX defines for it."""
    return op not in (*SHAPES, *LOWERED, *EXPANSIONS) and inlining.function_opset(op, opset) is not None


class Reader(Lowering):
    def __init__(self, proto: Any, scope: Scope) -> None:
        super().__init__(proto, scope)
        self.counts = Counts(self)
        self._inlinings = itertools.count()

    def add(self, proto: Any, opset: int | None = None) -> None:
        graph, helper = self.graph, self.onnx.helper
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
        if proto.op_type == "BatchNormalization" and any(proto.output[1:]):  # before opset 14, only they tell the mode
            attributes["training_mode"] = 1
        inputs = [self.aliases.get(name, name) for name in proto.input]
        label = proto.name or next(filter(None, proto.output))
        node = Node(op_of(proto), label, inputs, list(proto.output), attributes | {"opset": opset or self.opset})
        if unmade := [name for name in inputs if name and name not in graph.values]:
            raise ValueError(f"nothing before it produces {unmade[0]!r}")
        self.label, graph.scope.place = node.name, f"node {node.name!r}: "
        if self._inlined(proto, node):
            return
        if any(name in self.counts.values or name in self.counts.sizes for name in proto.input):
            results = self._with_counts(proto, node)
        else:
            results = self._translated(proto, node, self._with_settings(node))
        for name, result in zip(proto.output, results, strict=False):
            if name and result and result != name:
                self._bind(name, result)

    def _bind(self, name: str, result: Result) -> None:
        value = result if isinstance(result, str) else result.name
        if isinstance(result, Counted) and self.graph.values[value].shape is not None:
            self.counts.values[name] = result
            if value in self.graph.constants or value in self.following:  # its padding must not pass for known numbers
                value = self.emit("Identity", self.data(value))
        if value != name:
            self.aliases[name], self.graph.values[name] = value, self.graph.values[value]

    def _inlined(self, proto: Any, node: Node) -> bool:
        """Whether the nodes of a branch, or of ONNX's function, have taken its place."""
        graph, opset, sources = self.graph, node.attributes["opset"], list(filter(None, node.inputs))
        prefix = f"\0{next(self._inlinings)}/"
        if node.op == "If":
            if (condition := self._numbers(node.inputs[0])) is None:
                fix(self.following.get(node.inputs[0], ()))
                return False
            nodes, results = inlining.branch_nodes(node.attributes[f"{'then' if condition else 'else'}_branch"], prefix)
        elif (
            all(name in graph.constants for name in sources) or not self._is_known(node) or not self._is_function(node)
        ):
            return False
        else:
            self._infer(proto, node)
            types = [self._type_of(*names) for names in zip(proto.input, node.inputs, strict=True)]
            nodes, results, opset = inlining.function_nodes(proto, opset, types, prefix)
        ends = [(result, name) for result, name in zip(results, node.outputs, strict=False) if name in self.read]
        nodes = inlining.needed(nodes, [result for result, _ in ends])
        nodes += [self.onnx.helper.make_node("Identity", [result], [name]) for result, name in ends]
        self.read.update(name for inner in nodes for name in (*inner.input, *inlining.names_read(inner)))
        for inner in nodes:
            inner.name = node.name if node.op != "If" or not inner.name else inner.name
            self.add(inner, opset)
        graph.values.update({name: Value() for name in node.outputs if name not in graph.values})
        return True

    def _is_function(self, node: Node) -> bool:
        """Also where it asks for more than gputune's own form of the operator does."""
        opset, has_more = node.attributes["opset"], any(name in self.read for name in node.outputs[1:] if name)
        if node.op not in EXPANSIONS and (has_more or (node.op == "Attention" and not self._is_plain_attention(node))):
            return inlining.function_opset(node.op, opset) is not None
        return has_function(node.op, opset)

    def _type_of(self, name: str, value: str) -> Any:
        """With no size that a function could wrongly take for fixed."""
        if not name:
            return self.onnx.TypeProto()
        element = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.graph.values[value].dtype))
        shape = [size if isinstance(size, int) else None for size in self.counts.shape(name, value)]
        return self.onnx.helper.make_tensor_type_proto(element, shape)

    def _with_counts(self, proto: Any, node: Node) -> Sequence[Result]:
        """For a node that reads a padded value, or a real length."""
        counts, names, output = self.counts, list(proto.input), node.outputs[0]
        if node.op == "Shape":
            shape = counts.shape(names[0], node.inputs[0])[node.attributes.get("start", 0) : node.attributes.get("end")]
            return [self._with_lengths(output, np.array(shape, object), "")]
        keys, real = SETTINGS.get(node.op, ()), {}
        for at, (key, name) in enumerate(zip(keys, names, strict=False)):
            if key in TAKING_LENGTHS and name in counts.sizes:
                real[key] = counts.sizes[name].tolist()
                node.inputs[at] = self._give(self.new_name(), padded_sizes(counts.sizes[name]), "int64")
        placed = self._with_settings(node)
        padded = {key: placed.attributes[key] for key in real}
        names = [name for at, name in enumerate(names) if at >= len(keys) or not keys[at]]
        shapes = [counts.shape(name, value) for name, value in zip(names, placed.inputs, strict=False)]

        def run() -> Sequence[Result]:
            placed.attributes |= padded
            results = self._translated(proto, node, placed)
            for name in node.outputs if placed.note else ():  # or a Shape could take the padded size for the real one
                self.graph.values[name] = self.graph.values[name]._replace(shape=None)
            return results

        if placed.note or not self._is_known(node):
            placed.note = placed.note or "its shapes are unknown"
        elif real or any(isinstance(size, Length) for shape in shapes for size in shape):
            placed.inputs = list(map(self.data, placed.inputs))
            placed.attributes |= real
            try:
                return Padded(Call(self, placed, None, self._numbers), shapes, run).results()
            except Unsupported as error:
                placed.note = str(error)
        results = run()
        known = [counts.sizes.get(a, self._numbers(b)) for a, b in zip(proto.input, node.inputs, strict=False)]
        if placed.note or (sizes := counts.moved(node, known)) is None:
            return results
        return [self._with_lengths(output, sizes, str(results[0]))]

    def _with_lengths(self, name: str, sizes: Any, data: str) -> str:
        """The value of a tensor of sizes, among which there may be real lengths."""
        if not any(isinstance(size, Length) for size in sizes.flat):
            return self._give(self.new_name(), sizes, "int64")
        self.counts.sizes[name] = sizes
        return data or self.counts.as_data(sizes)
