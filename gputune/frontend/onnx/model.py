"""An ONNX model: its inputs and their shapes, and its graph at given shapes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gputune.core.errors import InputError, shown, whole_number
from gputune.core.files import PathLike
from gputune.core.ranges import Range
from gputune.core.shapes import MAX_RANK, Shape, whole_numbers
from gputune.core.symbols import Scope
from gputune.frontend.input_sizes import InputSizes
from gputune.frontend.onnx.decoder import TOKENS, Decoder, DecoderSizes, caches_of
from gputune.frontend.onnx.expansions import EXPANSIONS
from gputune.frontend.onnx.file import blaming, opset_of, read_model
from gputune.frontend.onnx.inlining import names_read
from gputune.frontend.onnx.lowering import LOWERED, is_foldable, op_of
from gputune.frontend.onnx.reader import Reader, has_function
from gputune.frontend.onnx.structure import subgraphs
from gputune.graph.ir import Graph, Value
from gputune.graph.operators import Dims, replaced
from gputune.graph.passes.layouts import infer_layouts

EXPORT_AGAIN = (
    "Export the decoder again with a recent Optimum, and without --optimize: "
    "merged ones branch on their inputs, and optimized ones use ONNX Runtime's own operators"
)
NO_CACHE = f"no input that only a Concat extends into an output. {EXPORT_AGAIN}"
NO_MASK = "no attention mask whose length is declared as that of the past and the new tokens"


class OnnxModel:
    """With a `cache_length`, its graphs write a decoder's caches in place, and give no output for them."""

    def __init__(self, path: PathLike, cache_length: int | None = None) -> None:
        self.path = path
        self.cache_length = None if cache_length is None else whole_number("cache_length", cache_length, 1)
        self.proto = read_model(path)
        weights = {tensor.name for tensor in self.proto.graph.initializer}
        self.inputs = {value.name: value.type for value in self.proto.graph.input if value.name not in weights}
        ports = (*self.proto.graph.output, *self.proto.graph.input)
        self._symbols = {port.name: [str(dim.dim_param) for dim in port.type.tensor_type.shape.dim] for port in ports}
        self._caches = {a: b for a, b in caches_of(self.proto.graph, self._symbols).items() if a in self.inputs}
        self.decoder = Decoder.found(self._caches, list(self.inputs), self._symbols)
        if self.cache_length and not self.decoder:
            raise InputError(
                f"cache_length is for a decoder with past keys and values, and {path} has "
                + (NO_MASK if self._caches else NO_CACHE)
            )
        self._kept = self._caches if self.cache_length else {}
        self.input_names = [name for name in self.inputs if name not in self._kept]
        self.output_names = [value.name for value in self.proto.graph.output if value.name not in self._kept.values()]
        self._weights: dict[str, Any] = {}  # all its graphs share them

    def missing_operators(self, runnable: Collection[str]) -> list[str]:
        """Those that would have to run and cannot. Nodes that depend on constants and shapes alone are folded."""
        static = {"", *(tensor.name for tensor in self.proto.graph.initializer)}
        missing = set()
        for node in self.proto.graph.node:
            op = op_of(node)
            if op in ("Shape", "Size") or (is_foldable(node) and static.issuperset(node.input)):
                static.update(node.output)
            elif op == "If" and static.issuperset(node.input):  # only the shapes tell which of its branches counts
                inner = {name for graph in subgraphs(node) for each in graph.node for name in each.output}
                static.update(node.output if (static | inner).issuperset(names_read(node)) else ())
            elif op == "If":
                missing.add("If on a condition that depends on the data")
            elif op not in (*LOWERED, *EXPANSIONS, *runnable) and not has_function(op, opset_of(self.proto)):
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
        if kept := [name for name in given if name in self._kept]:
            raise InputError(f"the shape of {kept[0]!r} follows from cache_length, so leave it out of the shapes")
        # These follow from other sizes, and are 1 here.
        following = {self._symbols[name][-1] for name in (self.decoder.masks if self.decoder else ())}
        following |= {self._symbols[name][TOKENS] for name in self._kept}
        shapes = {}
        symbols: dict[str, Any] = {}
        for name in sorted(self.inputs, key=lambda name: name not in given):
            tensor = self.inputs[name].tensor_type
            if len(tensor.shape.dim) > MAX_RANK:
                raise InputError(f"{self.path}: input {name!r} is past the limit of {MAX_RANK} axes")
            declared: list[Any] = [
                dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in tensor.shape.dim
            ]
            shape = [1 if size in following and name not in given else symbols.get(size, size) for size in declared]
            if name in given:
                sizes = given[name] if np.iterable(given[name]) else [given[name]]
                is_empty = any(dim.HasField("dim_value") and dim.dim_value == 0 for dim in tensor.shape.dim)
                least = 0 if name in self._caches or is_empty else 1
                wanted, shape = shape, list(whole_numbers(f"the shape of {name}", sizes, least, ranges=True))
                differs = len(wanted) != len(shape) or any(
                    isinstance(a, int) and a != b for a, b in zip(wanted, shape, strict=True)
                )
                if tensor.HasField("shape") and differs:
                    raise InputError(f"input {name!r} has shape {wanted}, which {shape} does not fit")
                symbols.update({a: b for a, b in zip(declared, shape, strict=False) if isinstance(a, str) and a != "?"})
            elif not tensor.HasField("shape") or not all(isinstance(size, int) for size in shape):
                example = "x".join(str(size) if isinstance(size, int) else "1" for size in shape) or "1x3x224x224"
                is_cached = self.decoder and not self._kept and not self._caches.keys() & given.keys()
                raise InputError(
                    f"{self.path} is a decoder with past keys and values; say how many tokens its cache holds, "
                    "as in --cache-length 1024 (cache_length= in Python)"
                    if is_cached
                    else f"input {name!r} has the symbolic shape {shape}; give its sizes, "
                    f"as in --shape {name}={example} (shapes= in Python)"
                )
            shapes[name] = tuple(shape)
        return shapes

    def graph(self, shapes: Mapping[str, Dims], scope: Scope) -> Graph:
        lowering = Reader(self.proto, scope)
        for name, shape in shapes.items():
            with blaming(f"{self.path}: input {name!r}"):
                lowering.graph.values[name] = Value(shape, lowering.value_of(self.inputs[name]).dtype)
        lowering.graph.inputs = list(shapes)
        if self.decoder and self._kept:
            lowering.keep_caches(list(self._kept), self.decoder.past(shapes), shapes[self.decoder.tokens][1])
        for tensor in self.proto.graph.initializer:
            with blaming(f"{self.path}: weight {tensor.name!r}"):
                if tensor.name not in self._weights:
                    self._weights[tensor.name] = lowering.onnx.numpy_helper.to_array(tensor)
                lowering.constant(self._weights[tensor.name], tensor.name)
        for node in self.proto.graph.node:
            with blaming(f"{self.path}: node {node.name or ', '.join(node.output)!r} ({node.op_type})"):
                lowering.add(node)
        lowering.graph.outputs = [lowering.data(lowering.aliases.get(name, name)) for name in self.output_names]
        if unmade := [name for name in lowering.graph.outputs if name not in lowering.graph.values]:
            raise InputError(f"{self.path}: nothing produces the output {unmade[0]!r}")
        lowering.counts.report(self.output_names)
        infer_layouts(lowering.graph)
        return lowering.graph

    def sizes(self, given: Mapping[str, Sequence[int]]) -> InputSizes:
        if self.decoder and self.cache_length and isinstance(given, Mapping):
            declared = self.inputs[self.decoder.tokens].tensor_type.shape.dim
            usual = replaced([1] * len(declared), 1, Range(1, self.cache_length))
            given = {self.decoder.tokens: [a.dim_value or b for a, b in zip(declared, usual, strict=True)], **given}
        found = self.input_shapes(given)
        shapes = {name: found[name] for name in self.inputs}
        if not self.decoder:
            return InputSizes(shapes, self._symbols)
        return DecoderSizes(self.decoder, shapes, self._symbols, self.cache_length)
