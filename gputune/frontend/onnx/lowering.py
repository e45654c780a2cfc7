"""Lowers ONNX nodes to the graph's: infers shapes node by node, and folds constants on the way."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gputune.core.activation import ACTIVATIONS, activation_spelt
from gputune.core.errors import InputError
from gputune.core.shapes import MAX_RANK, Shape
from gputune.frontend.onnx import constants as onnx_constants
from gputune.frontend.onnx import convolutions as onnx_convolutions
from gputune.frontend.onnx.file import import_onnx, opset_of, stored_tensors
from gputune.frontend.onnx.folding import Folder
from gputune.frontend.onnx.structure import subgraphs
from gputune.frontend.pooling import describe_pooling
from gputune.graph import convolutions, resizing, windows
from gputune.graph.ir import Graph, Node, Value
from gputune.graph.passes.fusion import survives_rounding

LOWERED = (
    "Attention",
    "Conv",
    "ConvTranspose",
    "Gemm",
    "MatMul",
    "Sum",
    "Identity",
    "Dropout",
    *(op for row in ACTIVATIONS.values() for op in row.onnx),
)
POOLINGS = {"MaxPool": "max", "GlobalMaxPool": "max", "ReduceMax": "max"} | dict.fromkeys(
    ("AveragePool", "GlobalAveragePool", "ReduceMean"), "average"
)
INFERRED_SINCE = {"GreaterOrEqual": 16, "LessOrEqual": 16}  # ONNX has no shape rule for their older versions
SMALL = 256  # elements of a constant that shape inference gets to see


def op_of(node: Any) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def is_foldable(node: Any) -> bool:
    random = node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")
    return "." not in op_of(node) and not random and not subgraphs(node)


def _names_read(node: Any) -> Iterator[str]:
    """A branch or a loop body reads outer values without listing them."""
    for graph in subgraphs(node):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from (*inner.input, *_names_read(inner))


class Lowering:
    def __init__(self, proto: Any) -> None:
        self.onnx = import_onnx()
        self.proto = proto
        self.opset = min(opset_of(proto), self.onnx.defs.onnx_opset_version())
        self.graph = Graph()
        self.folder = Folder(self.opset, sum(math.prod(tensor.dims) for tensor in stored_tensors(proto.graph)))
        self.aliases: dict[str, str] = {}
        self.declared = {value.name: value.type for value in (*proto.graph.value_info, *proto.graph.output)}
        self.read = {name for node in proto.graph.node for name in node.input} | {
            value.name for value in proto.graph.output
        }

    def value_of(self, type_proto: Any) -> Value:
        if type_proto is None or not type_proto.tensor_type.elem_type:
            return Value()
        tensor = type_proto.tensor_type
        known = tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim)
        if tensor.elem_type not in self.onnx.TensorProto.DataType.values():
            raise ValueError(f"ONNX has no element type {tensor.elem_type}")
        if len(tensor.shape.dim) > MAX_RANK:
            raise ValueError(f"a value is past the limit of {MAX_RANK} axes")
        dtype = self.onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        return Value(tuple(dim.dim_value for dim in tensor.shape.dim) if known else None, dtype)

    def constant(self, name: str, array: Any) -> str:
        array = self.graph.constants[name] = np.asarray(array)
        self.graph.values[name] = Value(array.shape, array.dtype.name)
        return name

    def add(self, proto: Any) -> None:
        graph, helper = self.graph, self.onnx.helper
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}
        attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
        if proto.op_type == "BatchNormalization" and any(proto.output[1:]):  # before opset 14, only they tell the mode
            attributes["training_mode"] = 1
        inputs = [self.aliases.get(name, name) for name in proto.input]
        node = Node(
            op_of(proto), proto.name or proto.output[0], inputs, list(proto.output), attributes | {"opset": self.opset}
        )
        if unmade := [name for name in inputs if name and name not in graph.values]:
            raise ValueError(f"nothing before it produces {unmade[0]!r}")
        graph.values.update(zip(node.outputs, self._infer(proto, node), strict=True))
        node.outputs[1:] = [name if name in self.read or node.op == "Split" else "" for name in node.outputs[1:]]
        node.inputs += [
            name for name in (self.aliases.get(name, name) for name in _names_read(proto)) if name in graph.values
        ]

        shape = graph.values[inputs[0]].shape if inputs and inputs[0] else None
        if node.op in ("Shape", "Size") and shape is not None:
            sizes = shape[attributes.get("start", 0) : attributes.get("end")]
            self.constant(node.outputs[0], np.array(sizes if node.op == "Shape" else math.prod(shape), np.int64))
            graph.folded.append(node)
        elif node.op in ("Identity", "Dropout"):
            self._lower(node)
        elif is_foldable(proto) and all(name in graph.constants for name in inputs if name):
            results, operands = [graph.values[name] for name in proto.output], list(map(graph.constants.get, inputs))
            for name, array in zip(node.outputs, self.folder.fold(proto, node, results, operands), strict=False):
                if name:
                    self.constant(name, array)
            graph.folded.append(node)
        else:
            self._lower(node)

    def _infer(self, proto: Any, node: Node) -> list[Value]:
        onnx, graph = self.onnx, self.graph
        given = {name: source for name, source in zip(proto.input, node.inputs, strict=True) if name}
        inferred = {}
        typed = all(graph.values[name].dtype for name in given.values())
        if not typed and onnx.defs.has(node.op, self.opset) and not subgraphs(proto):
            # Inference checks a node's inputs and attributes, but only where it knows their types.
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {proto.domain: self.opset}
            onnx.checker.check_node(proto, context)
        if typed and "." not in node.op and not subgraphs(proto):
            types = {
                name: onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
                for name, (shape, dtype) in ((name, graph.values[source]) for name, source in given.items())
            }
            data = {
                name: onnx.numpy_helper.from_array(graph.constants[source], name)
                for name, source in given.items()
                if source in graph.constants and graph.constants[source].size <= SMALL
            }
            schema = onnx.defs.get_schema(node.op, max(self.opset, INFERRED_SINCE.get(node.op, 0)))
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=list(self.proto.opset_import)
            )
        values = [self.value_of(inferred.get(name) or self.declared.get(name)) for name in node.outputs]
        shape = self._corrected_shape(node)
        return [value._replace(shape=shape) for value in values] if shape else values

    def _corrected_shape(self, node: Node) -> Shape | None:
        """For the operators where ONNX's inference differs from what runtimes compute."""
        graph = self.graph
        if not node.inputs or not node.inputs[0] or not (shape := graph.shape(node.inputs[0])):
            return None
        if node.op in ("MaxPool", "AveragePool"):
            return windows.pooled_shape(node.attributes, shape)
        if node.op in ("Resize", "Upsample"):
            given = {key: name for key, name in zip(resizing.SETTINGS, node.inputs[1:], strict=False) if name}
            known = {key: graph.constants[name].tolist() for key, name in given.items() if name in graph.constants}
            return resizing.resized_shape(node.attributes | known, shape) if known.keys() == given.keys() else None
        return None

    def _lower(self, node: Node) -> None:
        graph, get = self.graph, node.attributes.get
        if any(node.outputs[1:]) and node.op != "Split":
            node.note = "more than its first output is used"
        elif get("training_mode") or (
            node.op == "Dropout" and node.inputs[2:] and graph.constants.get(node.inputs[2], node.inputs[2])
        ):
            node.note = "it is in training mode"
        elif node.op in ("Identity", "Dropout") or (node.op == "Sum" and len(node.inputs) == 1):
            self.aliases[node.outputs[0]] = node.inputs[0]
            return
        elif node.op == "Sum" and node.inputs[2:] and graph.values[node.outputs[0]].dtype in onnx_constants.NARROW:
            pass  # separate additions would each round
        elif node.op == "Sum":
            total = node.inputs[0]
            for name in node.inputs[1:-1]:
                total = self._emit(node, "Add", total, name)
            node.op, node.inputs = "Add", [total, node.inputs[-1]]
        elif node.op in ("Conv", "ConvTranspose"):
            self._conv(node)
        elif node.op == "Attention":
            if self._attention(node):
                return
        elif node.op == "Gemm":
            self._gemm(node)
            return
        elif node.op == "MatMul":
            if node.inputs[1] in graph.constants and graph.constants[node.inputs[1]].ndim == 2:
                node.op, node.inputs[1] = "Dense", self._transposed(node, node.inputs[1])
        elif node.op in POOLINGS:
            self._pooling(node)
        elif function := self._activation(node):
            node.op, node.inputs, node.attributes = "Activation", node.inputs[:1], {"function": function}
        graph.nodes.append(node)

    def _activation(self, node: Node) -> str | None:
        settings = node.attributes
        if node.op == "Clip":  # from opset 11, its bounds are inputs
            bounds: list[Any] = [self.graph.constants.get(name) for name in node.inputs[1:]]
            bounds = bounds or [settings.get("min"), settings.get("max")]
            low, high = [*bounds, np.nan][:2]
            settings = {"min": low, "max": high} if np.size(low) == np.size(high) == 1 else {"min": None}
        return activation_spelt(lambda row: row.onnx, node.op, settings)

    def _pooling(self, node: Node) -> None:
        graph, get, kind = self.graph, node.attributes.get, POOLINGS[node.op]
        if node.op.startswith("Reduce"):  # PyTorch's exporter writes a global pooling so
            axes = graph.constants.get(node.inputs[1], ()) if node.inputs[1:] else get("axes", ())
            if sorted(axis % 4 for axis in axes) == [2, 3]:
                describe_pooling(node, graph, kind)
        elif node.op.startswith("Global"):
            describe_pooling(node, graph, kind)
        elif shape := graph.values[node.inputs[0]].shape:
            window = get("kernel_shape", ())
            padding = windows.window_padding(node.attributes, shape[2:], window)
            counts = bool(get("count_include_pad", 0))
            describe_pooling(node, graph, kind, window, get("strides", 1), padding, get("dilations", 1), counts)

    def _conv(self, node: Node) -> None:
        x, w = (self.graph.values[name].shape for name in node.inputs[:2])
        if not x or not w or len(x) not in (3, 4) or len(w) != len(x):
            node.note = "only 1-D and 2-D convolutions are supported" if x and w else "its shapes are unknown"
        elif node.op == "ConvTranspose":
            self._transposed_conv(node, x, w)
        else:
            get, ones = node.attributes.get, [1] * (len(x) - 2)
            padding = windows.window_padding(node.attributes, x[2:], w[2:])
            node.op = "Conv2d"
            node.attributes = convolutions.plain(get("strides", ones), padding, get("dilations", ones), get("group", 1))

    def _transposed_conv(self, node: Node, x: Shape, w: Shape) -> None:
        graph, (image, weight, bias) = self.graph, [*node.inputs, ""][:3]
        try:
            y, made = onnx_convolutions.transposed(node.attributes, x, w)
            if bias and graph.shape(bias) != y[1:2]:
                raise InputError("its bias is not one value for each output channel")
        except InputError as error:
            node.note = str(error)
            return

        def moved(name: str, op: str, shape: Shape, *indices: Any, **attributes: Any) -> str:
            given = [self.constant(self._new_name(), each) for each in indices]
            return self._emit(node, op, name, *given, value=Value(shape, graph.values[name].dtype), **attributes)

        (groups, channels, filters, taps), area = made.grouped, math.prod(w[2:])
        weight = moved(weight, "Reshape", (*w[:2], area))
        weight = moved(weight, "Pad", (*w[:2], area + 1), pads=[0, 0, 0, 0, 0, 1])
        weight = moved(moved(weight, "Gather", (*w[:2], made.taps.size), made.taps, axis=2), "Reshape", made.grouped)
        weight = moved(weight, "Transpose", (groups, filters, channels, taps), perm=[0, 2, 1, 3])
        weight = moved(weight, "Reshape", made.weight)
        bias = bias and moved(bias, "Gather", made.channels.shape, made.channels, axis=0)
        node.op, node.inputs, node.attributes = "Conv2d", [image, weight, bias], made.attributes
        graph.values[node.outputs[0]] = Value(y, graph.values[image].dtype)

    def _gemm(self, node: Node) -> None:
        """As Dense, Mul and Add; fusion puts them together again where it can."""
        get, (a, b, *rest) = node.attributes.get, node.inputs
        a, b = self._transposed(node, a) if get("transA") else a, b if get("transB") else self._transposed(node, b)
        c, value = rest[0] if rest and get("beta", 1) else "", self.graph.values[node.outputs[0]]
        dtype = value.dtype
        if dtype in onnx_constants.NARROW:
            if result := self._narrow_gemm(node, a, b, c):
                self.aliases[node.outputs[0]] = result
                return
            a, b, c = (name and self._cast(node, name, "float32") for name in (a, b, c))
            value = value._replace(dtype="float32")
        result = self._scaled(node, self._emit(node, "Dense", a, b, value=value), get("alpha", 1))
        if c:
            result = self._emit(node, "Add", result, self._scaled(node, c, get("beta", 1)))
        self.aliases[node.outputs[0]] = self._cast(node, result, dtype)

    def _narrow_gemm(self, node: Node, a: str, b: str, c: str) -> str | None:
        """As one layer, which rounds only its result. None where that cannot take in the factors."""
        graph, get, value = self.graph, node.attributes.get, self.graph.values[node.outputs[0]]
        weight = self._absorbing(node, b, get("alpha", 1))
        term = c and self._absorbing(node, c, get("beta", 1))
        if weight is None or term is None or value.shape is None or (c and graph.values[c].shape is None):
            return None

        def moved(name: str, op: str, shape: Shape) -> str:
            return name if graph.shape(name) == shape else self._emit(node, op, name, value=Value(shape, value.dtype))

        if not term:
            return self._emit(node, "Dense", a, weight, value=value)
        is_row = math.prod(graph.shape(term)[:-1]) == 1
        if is_row and (term in graph.constants or graph.shape(term) != value.shape):
            bias = moved(moved(term, "Reshape", (math.prod(graph.shape(term)),)), "Expand", value.shape[-1:])
            return self._emit(node, "Dense", a, weight, bias, value=value)
        product = self._emit(node, "Dense", a, weight, value=value)
        return self._emit(node, "Add", product, moved(term, "Expand", value.shape), host=product)

    def _absorbing(self, node: Node, name: str, factor: float) -> str | None:
        """The value times the factor, if its dtype can hold that ahead."""
        graph, dtype = self.graph, self.graph.values[name].dtype or ""
        if factor == 1:
            return name
        numbers = graph.numbers(name) if name in graph.constants else None
        if numbers is None or not survives_rounding(numbers, numbers * factor, dtype):
            return None
        return self._cast(node, self._scaled(node, self._cast(node, name, "float32"), factor), dtype)

    def _attention(self, node: Node) -> bool:
        """Whether it is now a node of the graph's own, with the heads on an axis."""
        graph, get, mask = self.graph, node.attributes.get, [*node.inputs, ""][3]
        shapes = [graph.shape(name) for name in node.inputs[:3]]
        counts = [get("q_num_heads", 0), *[get("kv_num_heads", 0)] * 2]
        in_rows = all(len(s) == 3 and n > 0 and s[2] % n == 0 for s, n in zip(shapes, counts, strict=True))
        if (
            any(node.inputs[4:])
            or get("softcap")
            or max(get("left_window_size", -1), get("right_window_size", -1)) >= 0
        ):
            node.note = "a cache, a soft cap and a window are not supported"
        elif not in_rows and any(len(shape) != 4 for shape in shapes):
            node.note = "its shapes are unknown, or do not fit its numbers of heads"
        elif mask and graph.shape(mask)[-1:] != shapes[1][-2:-1]:
            node.note = "its mask must have an entry for each key"
        if node.note:
            return False
        dtype, operands = graph.values[node.inputs[0]].dtype, node.inputs[:3]

        def moved(name: str, op: str, shape: Shape) -> str:
            return self._emit(node, op, name, value=Value(shape, dtype), perm=[0, 2, 1, 3])

        for at, ((batch, length, width, *_), heads) in enumerate(zip(shapes, counts, strict=True) if in_rows else ()):
            split = moved(operands[at], "Reshape", (batch, length, heads, width // heads))
            operands[at] = moved(split, "Transpose", (batch, heads, length, width // heads))
        (batch, heads, length, _), size = graph.shape(operands[0]), graph.shape(operands[2])[3]
        value, settings = (
            Value((batch, heads, length, size), dtype),
            {"causal": get("is_causal"), "scale": get("scale")},
        )
        result = self._emit(node, "Attention", *operands, *filter(None, [mask]), value=value, **settings)
        if in_rows:
            result = moved(result, "Transpose", (batch, length, heads, size))
            result = moved(result, "Reshape", (batch, length, heads * size))
        self.aliases[node.outputs[0]] = result
        return True

    def _scaled(self, node: Node, name: str, factor: float) -> str:
        if factor == 1:
            return name
        return self._emit(
            node, "Mul", name, self.constant(self._new_name(), np.array(factor, self.graph.values[name].dtype))
        )

    def _cast(self, node: Node, name: str, dtype: str | None) -> str:
        shape, own = self.graph.values[name]
        return name if dtype == own else self._emit(node, "Cast", name, value=Value(shape, dtype))

    def _transposed(self, node: Node, name: str) -> str:
        """With the last two axes swapped."""
        shape, dtype = self.graph.values[name]
        if shape is None or len(shape) < 2:
            return name
        *batch, rows, columns = range(len(shape))
        order = [*batch, columns, rows]
        return self._emit(node, "Transpose", name, value=Value(tuple(shape[at] for at in order), dtype), perm=order)

    def _emit(self, origin: Node, op: str, *inputs: str, value: Value | None = None, **attributes: Any) -> str:
        """A node that is part of `origin`. Without `value`, its result has the inputs' broadcast shape."""
        graph, name = self.graph, self._new_name()
        shapes = [shape for source in inputs if (shape := graph.values[source].shape) is not None]
        value = value or Value(
            np.broadcast_shapes(*shapes) if len(shapes) == len(inputs) else None, graph.values[inputs[0]].dtype
        )
        node = Node(op, origin.name, list(inputs), [name], attributes)
        if op in onnx_constants.FUNCTIONS and all(source in graph.constants for source in inputs):
            operands = [graph.constants[source] for source in inputs]
            self.folder.charge(node, [value], operands)
            graph.folded.append(node)
            return self.constant(name, onnx_constants.computed(node, value, operands))
        graph.values[name] = value
        graph.nodes.append(node)
        return name

    def _new_name(self) -> str:
        return f"\0{len(self.graph.values)}"
