"""`lib.model`: a whole ONNX network, with tuned kernels for its layers and array operations for the rest."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gputune.core.errors import InputError
from gputune.core.files import PathLike
from gputune.core.shapes import Shape
from gputune.frontend.onnx_graph import OnnxModel
from gputune.graph import array_ops
from gputune.graph.fusion import Layer, fuse
from gputune.graph.ir import Graph, Node
from gputune.templates.ops.conv2d import Conv2d

if TYPE_CHECKING:
    from gputune.deploy.library import Library

Step = tuple[Callable[..., Sequence[Any]], list[str], list[str]]  # a function, its inputs and its outputs


class Model:
    """Made by `Library.model`. It is prepared once for each set of input shapes: at once, where those are known."""

    def __init__(self, library: "Library", path: PathLike, shapes: Mapping[str, Sequence[int]] | None) -> None:
        if not library._compile:
            raise InputError(
                "lib.model needs compile=True, as CuPy compiles the operators between the layers; "
                "it does so when the model loads, if the shapes are known"
            )
        if library._gpu:
            library._gpu.require_cupy_compiler()
        self._library = library
        self._onnx = OnnxModel(path)
        if missing := self._onnx.missing_operators():
            raise InputError(f"{path} needs operators that gputune cannot run: {', '.join(missing)}")
        self.input_names, self.output_names = list(self._onnx.inputs), list(self._onnx.output_names)
        self._plans: dict[tuple[Shape, ...], _Plan] = {}
        self._running = threading.Lock()
        if shapes is not None or self._onnx.has_fixed_shapes():
            self._plan(self._onnx.input_shapes(shapes or {}))

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The outputs, in the model's order: CuPy arrays if the inputs are, and NumPy arrays otherwise."""
        if not isinstance(inputs, Mapping) or set(inputs) != set(self.input_names):
            raise InputError(f"run needs a dict with the inputs {self.input_names}")
        for name, array in inputs.items():
            if not isinstance(array, np.ndarray | np.generic) and self._library._kinds.of(name, array).name != "CuPy":
                raise InputError(f"input {name!r} must be a NumPy array, or on a GPU a CuPy array")
        with self._running:
            return self._plan({name: tuple(array.shape) for name, array in inputs.items()}).run(inputs)

    def _plan(self, shapes: Mapping[str, Shape]) -> "_Plan":
        key = tuple(shapes[name] for name in self.input_names)
        if key not in self._plans:
            self._plans[key] = _Plan(self._library, self._onnx.graph(shapes), self.input_names)
        return self._plans[key]


class _Plan:
    def __init__(self, library: "Library", graph: Graph, input_names: Sequence[str]) -> None:
        self._library = library
        self._gpu = gpu = library._gpu
        self._xp: Any = gpu.cupy if gpu else np
        self._input_values = {name: graph.values[name] for name in input_names}
        self._output_names = graph.outputs
        layers = {layer.nodes[-1]: layer for layer in fuse(graph)}
        fused = {node for layer in layers.values() for node in layer.nodes}
        self._steps = [
            self._layer_step(graph, layers[node]) if node in layers else self._node_step(graph, node)
            for node in graph.nodes
            if node in layers or node not in fused
        ]
        # CuPy wraps an index that is out of range, so those that the caller gives are checked first.
        self._indices = [
            (node.inputs[1], (graph.values[node.inputs[0]].shape or ())[node.attributes.get("axis", 0)])
            for node in graph.nodes
            if node.op == "Gather" and node.inputs[1] in input_names
        ]
        self._last_use = {name: index for index, (_, inputs, _) in enumerate(self._steps) for name in inputs}
        self._last_use |= dict.fromkeys(graph.outputs, -1)
        self._constants = {
            name: self._on_device(graph.constants[name]) for name in self._last_use if name in graph.constants
        }
        if gpu:
            self._inputs = {name: self._xp.zeros(*value) for name, value in self._input_values.items()}
            self._replay, self._outputs = gpu.record(lambda: self._compute(self._inputs))

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        for name, array in inputs.items():
            if array.dtype != self._input_values[name].dtype:
                raise InputError(f"input {name!r} must be {self._input_values[name].dtype}, not {array.dtype}")
        for name, size in self._indices:
            indices = inputs[name].get() if hasattr(inputs[name], "get") else inputs[name]
            if indices.min() < -size or indices.max() >= size:
                raise InputError(f"input {name!r} indexes {size} rows, but spans {indices.min()} to {indices.max()}")
        if self._gpu is None:
            return [
                np.array(output)
                for output in self._compute({name: np.asarray(array) for name, array in inputs.items()})
            ]
        on_host = True
        for name, array in inputs.items():
            if isinstance(array, self._xp.ndarray):
                self._inputs[name][...], on_host = array, False
            else:
                self._gpu.upload(self._inputs[name], np.asarray(array, order="C"))
        self._replay()
        outputs = [self._gpu.download(output) if on_host else output.copy() for output in self._outputs]
        self._gpu.stream.synchronize()  # the next run, on any stream, reuses the graph's buffers
        return outputs

    def _compute(self, inputs: Mapping[str, Any]) -> list[Any]:
        values = {"": None, **self._constants, **inputs}
        for index, (function, names, outputs) in enumerate(self._steps):
            values.update(zip(outputs, function(*(values[name] for name in names)), strict=False))
            for name in set(names) - {""}:
                if self._last_use[name] == index:
                    del values[name]
        return [values[name] for name in self._output_names]

    def _on_device(self, values: Any) -> Any:
        array = self._library._kinds.native.empty(values.shape, values.dtype.name)
        (self._gpu.upload if self._gpu else np.copyto)(array, np.asarray(values, order="C"))
        return array

    def _layer_step(self, graph: Graph, layer: Layer) -> Step:
        fixed = layer.parameters(graph)
        kernel = self._library.bind(
            layer.workload(graph), **{key: self._on_device(array) for key, array in fixed.items()}
        )
        return lambda *arrays: [kernel(*arrays)], list(layer.operands(fixed).values()), [layer.output]

    def _node_step(self, graph: Graph, node: Node) -> Step:
        results = [graph.values[name] for name in node.outputs]
        settings = node.inputs[1:] if node.op in array_ops.SETTINGS else []
        problem = None
        if (node.op not in array_ops.FUNCTIONS and node.op != "MatMul") or (node.note and node.op != "Add"):
            problem = node.note or "these settings are not supported"
        elif results[0].shape is None or any(name and name not in graph.constants for name in settings):
            problem = "its shape or settings depend on the data"
        elif node.op == "Pad" and node.attributes.get("mode", "constant") != "constant":
            problem = "only its constant mode is supported"
        if problem:
            raise InputError(f"gputune cannot run node {node.name!r} ({node.op}): {problem}")
        if node.op == "MatMul":
            return self._matmul(graph, node), node.inputs, node.outputs
        given = [graph.constants.get(name) for name in settings]
        inputs = node.inputs[: len(node.inputs) - len(settings)]

        def run(*arrays: Any) -> list[Any]:
            try:
                return array_ops.run_node(self._xp, node, results, [*arrays, *given])
            except (ValueError, IndexError) as error:
                raise InputError(f"node {node.name!r} ({node.op}): {error}") from error

        return run, inputs, node.outputs

    def _matmul(self, graph: Graph, node: Node) -> Callable[..., Sequence[Any]]:
        """A product of two activations, as a grouped 1 × 1 convolution: CuPy cannot capture cuBLAS in a graph."""
        (a, dtype), (b, _), (shape, _) = (graph.values[name] for name in (*node.inputs, *node.outputs))
        assert a and b and dtype
        a, b = a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)
        batch = np.broadcast_shapes(a[:-2], b[:-2])
        groups, (m, k), n = math.prod(batch), a[-2:], b[-1]
        try:
            conv = Conv2d((1, groups * k, 1, n), (groups * m, k, 1, 1), groups=groups, dtype=dtype)
        except InputError as error:
            raise InputError(f"gputune cannot run node {node.name!r} (MatMul): {error}") from error
        kernel, spread = self._library._kernel(conv, quiet=True), self._xp.broadcast_to

        def multiply(left: Any, right: Any) -> list[Any]:
            left, right = spread(left.reshape(a), (*batch, m, k)), spread(right.reshape(b), (*batch, k, n))
            return [kernel(right.reshape(conv.input), left.reshape(conv.weight)).reshape(shape)]

        return multiply
