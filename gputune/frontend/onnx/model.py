"""An ONNX model: its inputs and their shapes, and its graph at given shapes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gputune.core.errors import InputError, shown
from gputune.core.files import PathLike
from gputune.core.shapes import MAX_RANK, Shape, whole_numbers
from gputune.core.symbols import Scope
from gputune.frontend.input_sizes import InputSizes
from gputune.frontend.onnx.file import blaming, read_model
from gputune.frontend.onnx.lowering import LOWERED, Lowering, is_foldable, op_of
from gputune.graph.ir import Graph, Value
from gputune.graph.operators import Dims
from gputune.graph.passes.layouts import infer_layouts


class OnnxModel:
    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.proto = read_model(path)
        weights = {tensor.name for tensor in self.proto.graph.initializer}
        self.inputs = {value.name: value.type for value in self.proto.graph.input if value.name not in weights}
        self.output_names = [value.name for value in self.proto.graph.output]
        self._weights: dict[str, Any] = {}  # all its graphs share them

    def missing_operators(self, runnable: Collection[str]) -> list[str]:
        """Those that would have to run and cannot. Nodes that depend on constants and shapes alone are folded."""
        static = {"", *(tensor.name for tensor in self.proto.graph.initializer)}
        missing = set()
        for node in self.proto.graph.node:
            op = op_of(node)
            if op in ("Shape", "Size") or (is_foldable(node) and static.issuperset(node.input)):
                static.update(node.output)
            elif op not in LOWERED and op not in runnable:
                missing.add(op)
        return sorted(missing)

    def has_fixed_shapes(self) -> bool:
        tensors = [value.tensor_type for value in self.inputs.values()]
        return all(
            tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim) for tensor in tensors
        )

    def input_shapes(self, given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
        """A symbolic dimension that one input's shape settles is settled for the others too."""
        if not isinstance(given, Mapping) or given.keys() - self.inputs.keys():
            raise InputError(
                f"shapes must be by input, and {self.path} has the inputs {list(self.inputs)}, not {shown(given)}"
            )
        shapes = {}
        symbols: dict[str, Any] = {}
        for name in sorted(self.inputs, key=lambda name: name not in given):
            tensor = self.inputs[name].tensor_type
            if len(tensor.shape.dim) > MAX_RANK:
                raise InputError(f"{self.path}: input {name!r} is past the limit of {MAX_RANK} axes")
            declared: list[Any] = [
                dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor.shape.dim
            ]
            shape = [symbols.get(size, size) for size in declared]
            if name in given:
                sizes = given[name] if np.iterable(given[name]) else [given[name]]
                wanted, shape = shape, list(whole_numbers(f"the shape of {name}", sizes, 1, ranges=True))
                differs = len(wanted) != len(shape) or any(
                    isinstance(a, int) and a != b for a, b in zip(wanted, shape, strict=True)
                )
                if tensor.HasField("shape") and differs:
                    raise InputError(f"input {name!r} has shape {wanted}, which {shape} does not fit")
                symbols.update({a: b for a, b in zip(declared, shape, strict=False) if isinstance(a, str) and a != "?"})
            elif not tensor.HasField("shape") or not all(isinstance(size, int) for size in shape):
                example = "x".join(str(size) if isinstance(size, int) else "1" for size in shape) or "1x3x224x224"
                raise InputError(
                    f"input {name!r} has the symbolic shape {shape}; give its sizes, "
                    f"as in --shape {name}={example} (shapes= in Python)"
                )
            shapes[name] = tuple(shape)
        return shapes

    def graph(self, shapes: Mapping[str, Dims], scope: Scope) -> Graph:
        lowering = Lowering(self.proto, scope)
        for name, shape in shapes.items():
            with blaming(f"{self.path}: input {name!r}"):
                lowering.graph.values[name] = Value(shape, lowering.value_of(self.inputs[name]).dtype)
        for tensor in self.proto.graph.initializer:
            with blaming(f"{self.path}: weight {tensor.name!r}"):
                if tensor.name not in self._weights:
                    self._weights[tensor.name] = lowering.onnx.numpy_helper.to_array(tensor)
                lowering.constant(self._weights[tensor.name], tensor.name)
        for node in self.proto.graph.node:
            with blaming(f"{self.path}: node {node.name or ', '.join(node.output)!r} ({node.op_type})"):
                lowering.add(node)
        lowering.graph.inputs = list(self.inputs)
        lowering.graph.outputs = [lowering.data(lowering.aliases.get(name, name)) for name in self.output_names]
        if unmade := [name for name in lowering.graph.outputs if name not in lowering.graph.values]:
            raise InputError(f"{self.path}: nothing produces the output {unmade[0]!r}")
        infer_layouts(lowering.graph)
        return lowering.graph

    def sizes(self, given: Mapping[str, Sequence[int]]) -> InputSizes:
        shapes = self.input_shapes(given)
        symbols = {name: [dim.dim_param for dim in value.tensor_type.shape.dim] for name, value in self.inputs.items()}
        return InputSizes({name: shapes[name] for name in self.inputs}, symbols)
