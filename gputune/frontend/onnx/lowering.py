"""Translates ONNX nodes to the graph's: infers shapes node by node, and folds constants on the way."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gputune.core.activation import ACTIVATIONS, activation_spelt
from gputune.core.shapes import MAX_RANK
from gputune.core.symbols import Dim, Scope, hinted, same, varies
from gputune.frontend.onnx import inlining, size_arithmetic
from gputune.frontend.onnx.decoder import TOKENS
from gputune.frontend.onnx.expansions import EXPANSIONS
from gputune.frontend.onnx.expansions.call import Call, Counted, Result, Unsupported
from gputune.frontend.onnx.expansions.quantized import QUANTIZING
from gputune.frontend.onnx.file import import_onnx, opset_of, stored_tensors
from gputune.frontend.onnx.folding import Folder
from gputune.frontend.onnx.structure import subgraphs
from gputune.graph.builder import Builder
from gputune.graph.constants import NARROW
from gputune.graph.ir import Node, Value
from gputune.graph.operators import SETTINGS, SHAPES, Dims, replaced
from gputune.graph.pooling import describe_pooling
from gputune.graph.schedule import survives_rounding
from gputune.templates.ops.attention.operator import MAX_HEAD_SIZE

LOWERED = (
    *("Attention", "Conv", "ConvTranspose", "Gemm", "MatMul", "Sum", "Identity", "Dropout"),
    *(op for row in ACTIVATIONS.values() for op in row.onnx),
)
CORRECTED = ("MaxPool", "AveragePool", "Resize", "Upsample")  # ONNX's inference differs from what runtimes compute
INFERRED_SINCE = {"GreaterOrEqual": 16, "LessOrEqual": 16}  # ONNX has no shape rule for their older versions
MOST_SETTINGS = 100_000  # as many as a Split may have results
SMALL = 256  # elements of a constant that shape inference gets to see


def op_of(node: Any) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def is_foldable(node: Any) -> bool:
    random = node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")
    return "." not in op_of(node) and not random and not subgraphs(node)


class Lowering(Builder):
    def __init__(self, proto: Any, scope: Scope) -> None:
        super().__init__(scope)
        self.onnx = import_onnx()
        self.proto = proto
        self.opset = min(opset_of(proto), self.onnx.defs.onnx_opset_version())
        self.folder = Folder(sum(math.prod(tensor.dims) for tensor in stored_tensors(proto.graph)))
        self.aliases = self.graph.aliases
        self.symbolic: dict[str, Any] = {}  # the small tensors whose numbers are expressions
        self.following: dict[str, set[Dim]] = {}  # for each value that depends on no data, the sizes that it follows
        self._scalings: dict[str, size_arithmetic.Scaled] = {}
        self._caches: dict[str, tuple[str, str, Dim]] = {}  # for a past: its cache, and the start and count of new rows
        self.declared = {value.name: value.type for value in (*proto.graph.value_info, *proto.graph.output)}
        self.read = {name for node in proto.graph.node for name in (*node.input, *inlining.names_read(node))}
        self.read.update(value.name for value in proto.graph.output)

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

    def computed(self, node: Node, result: Value) -> Any:
        self.folder.charge(node, [result], [self.graph.constants[name] for name in node.inputs])
        return super().computed(node, result)

    def keep_caches(self, names: Sequence[str], past: Dim, new: Dim) -> None:
        """These inputs become caches. Their names stay with the past tokens, of which only the shape is ever read."""
        graph = self.graph
        start = self.sizes(past, "int64") if varies(past) else self.constant(np.int64(past))
        for name in names:
            cache = graph.inputs[graph.inputs.index(name)] = self.new_name()
            graph.values[cache] = graph.values[name]
            graph.values[name] = graph.values[name]._replace(shape=replaced(graph.shape(name), TOKENS, past))
            self._caches[name] = cache, start, new

    def _is_known(self, node: Node) -> bool:
        return all(None not in self.graph.values[name] for name in node.inputs if name)

    def _expanded(self, proto: Any, node: Node, placed: Node) -> Sequence[Result]:
        """Nothing where the node is to be folded, or is refused."""
        sources = [name for name in node.inputs if name]
        if placed.note or (node.op not in QUANTIZING and all(name in self.graph.constants for name in sources)):
            return []
        followed = self._followed(sources)
        if node.op == "NonZero":
            fix(followed or ())
        try:
            if not self._is_known(node):
                raise Unsupported("its shapes are unknown")
            dtype = next((value.dtype for value in self._infer(proto, node) if value.dtype), None)
            made = EXPANSIONS[node.op](Call(self, placed, dtype, self._numbers), *map(self.data, placed.inputs))
        except Unsupported as error:
            placed.note = str(error)
            return []
        results = [made] if isinstance(made, str | Counted) else made
        if followed:
            self.following |= {result: followed for result in results if isinstance(result, str)}
        return results

    def _followed(self, sources: Sequence[str]) -> set[Dim] | None:
        """The sizes that a function of these values follows. None if it depends on data."""
        if not all(name in self.graph.constants or name in self.following for name in sources):
            return None
        return set().union(*(self.following.get(name, ()) for name in sources))

    def _translated(self, proto: Any, node: Node, placed: Node) -> Sequence[Result]:
        graph, attributes, inputs = self.graph, node.attributes, node.inputs
        if node.op in EXPANSIONS and (expanded := self._expanded(proto, node, placed)):
            return expanded
        graph.values.update(zip(node.outputs, self._results(proto, node, placed), strict=True))
        node.outputs[1:] = [name if name in self.read or node.op == "Split" else "" for name in node.outputs[1:]]
        inner = (self.aliases.get(name, name) for name in inlining.names_read(proto))
        placed.inputs += [name for name in inner if name in graph.values]
        shape, result = graph.values[inputs[0]].shape if any(inputs[:1]) else None, graph.values[node.outputs[0]]
        if node.op == "CastLike":
            node.op, node.inputs = "Cast", placed.inputs
        sources = [name for name in node.inputs if name]
        if placed.note:
            self._lower(placed)
        elif node.op in ("Shape", "Size") and shape is not None:
            sizes = shape[attributes.get("start", 0) : attributes.get("end")]
            self._give(node.outputs[0], np.array(sizes if node.op == "Shape" else math.prod(shape), object), "int64")
        elif node.op in ("Identity", "Dropout") or not is_foldable(proto):
            self._lower(placed)
        elif all(name in graph.constants for name in sources):
            results, operands = [graph.values[name] for name in proto.output], list(map(self._numbers, inputs))
            for name, array in zip(node.outputs, self.folder.fold(proto, node, results, operands), strict=False):
                if name:
                    self.constant(array, name)
        elif (sizes := self._size_arithmetic(node, result)) is not None:
            self._give(node.outputs[0], sizes, result.dtype)
        else:
            if (followed := self._followed(sources)) is not None:
                self.following |= dict.fromkeys(node.outputs, followed)
                if node.op not in SHAPES:
                    fix(followed)
            self._lower(placed)
        return [self.aliases.get(name, name) for name in node.outputs]

    def data(self, name: str) -> str:
        """The value, with a node that gives it if it is symbolic."""
        if name in self.symbolic and name not in self.aliases:
            self.aliases[name] = self.sizes(self.symbolic[name], self.graph.values[name].dtype or "")
            self.symbolic[self.aliases[name]], self.following[self.aliases[name]] = (
                self.symbolic[name],
                self.following[name],
            )
            self.aliases[self.aliases[name]] = self.aliases[name]
        return self.aliases.get(name, name)

    def _give(self, name: str, sizes: Any, dtype: str | None) -> str:
        if not varies(*sizes.flat):
            return self.constant(sizes.astype(dtype), name)
        self.symbolic[name], self.following[name] = sizes, set(filter(varies, sizes.flat))
        self.graph.values[name] = Value(sizes.shape, dtype)
        return name

    def _numbers(self, name: str) -> Any:
        if name in self.symbolic:
            return self.symbolic[name]
        return self.graph.constants.get(name)

    def _size_arithmetic(self, node: Node, result: Value) -> Any:
        operands = list(map(self._numbers, node.inputs))
        is_known = all(each is not None for name, each in zip(node.inputs, operands, strict=True) if name)
        if is_known and (sizes := size_arithmetic.computed(node, result, operands)) is not None:
            return sizes
        if is_known and (scaled := size_arithmetic.Scaled.of(node, result, operands)):
            self._scalings[node.outputs[0]] = scaled
        elif node.op in ("Floor", "Ceil", "Cast") and (scaled := self._scalings.get(node.inputs[0])):
            if node.op != "Cast" or result.dtype in ("int32", "int64"):
                return scaled.rounded(up=node.op == "Ceil")
            if result.dtype == scaled.factors.dtype.name:
                self._scalings[node.outputs[0]] = scaled
        return None

    def _with_settings(self, node: Node) -> Node:
        """A copy whose settings are attributes, whichever way the model gave them."""
        placed = Node(node.op, node.name, [], node.outputs, node.attributes | {"outputs": len(node.outputs)})
        keys = SETTINGS.get(node.op, ())
        for at, name in enumerate(node.inputs[: 1 if node.op == "CastLike" else None]):
            if at >= len(keys) or not (key := keys[at]):
                placed.inputs.append(name)
            elif (numbers := self._numbers(name)) is not None:
                placed.attributes[key] = numbers.item() if node.op == "Range" else self._setting(name, numbers)
            elif name:
                fix(self.following.get(name, ()))
                placed.inputs.append(name)
                placed.note = "its shape or settings depend on the data"
        if node.op == "ConstantOfShape":
            given = node.attributes.get("value")
            placed.attributes["fill"] = self.onnx.numpy_helper.to_array(given).item() if given else 0.0
        return placed

    def _setting(self, name: str, numbers: Any) -> Any:
        if numbers.size > MOST_SETTINGS:
            raise ValueError(f"its setting {name!r} is past the limit of {MOST_SETTINGS:,} numbers")
        return numbers.tolist()

    def _results(self, proto: Any, node: Node, placed: Node) -> list[Value]:
        """ONNX's own inference checks the node at the hint, and gives the types."""
        values = self._infer(proto, node)
        shapes = [self.graph.values[name].shape for name in placed.inputs if name]
        sizes = [size for shape in shapes for size in shape or ()]
        sizes += [size for name in node.inputs if name not in placed.inputs for size in self.following.get(name, ())]
        if placed.note or node.op in ("Shape", "Size") or not (varies(*sizes) or (node.op in CORRECTED and shapes[0])):
            return [Value(None, value.dtype) for value in values] if placed.note and varies(*sizes) else values
        if (
            node.op not in SHAPES
            or None in shapes
            or (any(self.read.intersection(node.outputs[1:])) and node.op != "Split")
        ):
            fix(sizes)
            return values
        found = SHAPES[node.op](placed.attributes, *shapes)
        found = found if isinstance(found, list) else [found] * len(values)
        if node.op == "Reshape" and not same(math.prod(found[0]), math.prod(shapes[0] or ())):
            raise ValueError(f"{list(shapes[0] or ())} cannot take the shape {list(found[0])}")
        return [value._replace(shape=shape) for value, shape in zip(values, found, strict=True)]

    def _infer(self, proto: Any, node: Node) -> list[Value]:
        onnx, graph, opset = self.onnx, self.graph, node.attributes["opset"]
        given = {name: source for name, source in zip(proto.input, node.inputs, strict=True) if name}
        inferred = {}
        typed = all(graph.values[name].dtype for name in given.values())
        if not typed and onnx.defs.has(node.op, opset) and not subgraphs(proto):
            # Inference checks a node's inputs and attributes, but only where it knows their types.
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = onnx.IR_VERSION, {proto.domain: opset}
            onnx.checker.check_node(proto, context)
        if typed and "." not in node.op and not subgraphs(proto):
            types, data = {}, {}
            for name, source in given.items():
                (shape, dtype), numbers = graph.values[source], self._numbers(source)
                element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
                types[name] = onnx.helper.make_tensor_type_proto(element, shape and tuple(map(hinted, shape)))
                if source in self.symbolic:
                    numbers = np.array(list(map(hinted, numbers.flat)), dtype).reshape(shape)
                if numbers is not None and numbers.size <= SMALL:
                    data[name] = onnx.numpy_helper.from_array(numbers, name)
            schema = onnx.defs.get_schema(node.op, max(opset, INFERRED_SINCE.get(node.op, 0)))
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, proto, types, data, opset_imports=[onnx.helper.make_opsetid(proto.domain, opset)]
            )
        return [self.value_of(inferred.get(name) or self.declared.get(name)) for name in node.outputs]

    def _lower(self, node: Node) -> None:
        graph, get = self.graph, node.attributes.get
        if node.op not in ("Identity", "Dropout"):
            node.inputs = list(map(self.data, node.inputs))
        if node.note:
            pass
        elif any(node.outputs[1:]) and node.op != "Split":
            node.note = "more than its first output is used"
        elif get("training_mode") or (
            node.op == "Dropout" and node.inputs[2:] and graph.constants.get(node.inputs[2], node.inputs[2])
        ):
            node.note = "it is in training mode"
        elif node.op in ("Identity", "Dropout") or (node.op == "Sum" and len(node.inputs) == 1):
            self.aliases[node.outputs[0]] = node.inputs[0]
            return
        elif node.op == "Sum" and node.inputs[2:] and graph.values[node.outputs[0]].dtype in NARROW:
            pass  # separate additions would each round
        elif node.op == "Sum":
            total = node.inputs[0]
            for name in node.inputs[1:-1]:
                total = self.emit("Add", total, name)
            node.op, node.inputs = "Add", [total, node.inputs[-1]]
        elif node.op in ("Conv", "ConvTranspose"):
            self.convolution(node)
        elif node.op == "Attention" and not self._is_known(node):
            node.note = "its shapes are unknown"
        elif node.op == "Attention":
            self._attention(node)
            return
        elif node.op == "If":
            node.note = "its condition depends on the data"
        elif node.op == "Concat" and node.inputs[0] in self._caches:
            self._append(node)
            return
        elif node.op == "Gemm":
            self._gemm(node)
            return
        elif node.op == "MatMul":
            if node.inputs[1] in graph.constants and graph.constants[node.inputs[1]].ndim == 2:
                node.op, node.inputs[1] = "Dense", self.swapped(node.inputs[1])
        elif function := self._activation(node):
            node.op, node.inputs, node.attributes = "Activation", node.inputs[:1], {"function": function}
        else:
            describe_pooling(graph, node)
        graph.nodes.append(node)

    def _append(self, node: Node) -> None:
        (cache, start, new), rows, shape = (
            self._caches[node.inputs[0]],
            node.inputs[1],
            self.graph.shape(node.outputs[0]),
        )
        if not shape or not same(self.graph.shape(rows)[TOKENS], new):
            raise ValueError("it does not add one row to the cache for each new token")
        written = self.emit("CacheWrite", cache, rows, start, axis=(axis := len(shape) + TOKENS))
        self.aliases[node.outputs[0]] = self.emit("Slice", written, starts=[0], ends=[shape[axis]], axes=[axis])

    def _activation(self, node: Node) -> str | None:
        settings = node.attributes
        if node.op == "Clip":  # from opset 11, its bounds are inputs
            bounds: list[Any] = [self.graph.constants.get(name) for name in node.inputs[1:]]
            bounds = bounds or [settings.get("min"), settings.get("max")]
            low, high = [*bounds, np.nan][:2]
            settings = {"min": low, "max": high} if np.size(low) == np.size(high) == 1 else {"min": None}
        return activation_spelt(lambda row: row.onnx, node.op, settings)

    def _gemm(self, node: Node) -> None:
        """As Dense, Mul and Add; fusion puts them together again where it can."""
        get, (a, b, *rest) = node.attributes.get, node.inputs
        a, b = self.swapped(a) if get("transA") else a, b if get("transB") else self.swapped(b)
        c, dtype = rest[0] if rest and get("beta", 1) else "", self.graph.values[node.outputs[0]].dtype
        if dtype in NARROW:
            if result := self._narrow_gemm(node, a, b, c):
                self.aliases[node.outputs[0]] = result
                return
            a, b, c = (name and self.cast(name, "float32") for name in (a, b, c))
        result = self._scaled(self.emit("Dense", a, b), get("alpha", 1))
        if c:
            result = self.emit("Add", result, self._scaled(c, get("beta", 1)))
        self.aliases[node.outputs[0]] = self.cast(result, dtype)

    def _narrow_gemm(self, node: Node, a: str, b: str, c: str) -> str | None:
        """As one layer, which rounds only its result. None where that cannot take in the factors."""
        graph, get, shape = self.graph, node.attributes.get, self.graph.values[node.outputs[0]].shape
        weight = self._absorbing(b, get("alpha", 1))
        term = c and self._absorbing(c, get("beta", 1))
        if weight is None or term is None or shape is None or (c and graph.values[c].shape is None):
            return None
        if not term:
            return self.emit("Dense", a, weight)
        if math.prod(graph.shape(term)[:-1]) == 1 and (term in graph.constants or graph.shape(term) != shape):
            bias = self.expanded(self.reshaped(term, [math.prod(graph.shape(term))]), shape[-1:])
            return self.emit("Dense", a, weight, bias)
        product = self.emit("Dense", a, weight)
        return self.emit("Add", product, self.expanded(term, shape), host=product)

    def _absorbing(self, name: str, factor: float) -> str | None:
        """The value times the factor, if its dtype can hold that ahead."""
        graph, dtype = self.graph, self.graph.values[name].dtype or ""
        if factor == 1:
            return name
        numbers = graph.numbers(name) if name in graph.constants else None
        if numbers is None or not survives_rounding(numbers, numbers * factor, dtype):
            return None
        return self.cast(self._scaled(self.cast(name, "float32"), factor), dtype)

    def _scaled(self, name: str, factor: float) -> str:
        return (
            name
            if factor == 1
            else self.emit("Mul", name, self.constant(np.array(factor, self.graph.values[name].dtype)))
        )

    def _heads(self, node: Node) -> list[Dims]:
        """The shapes of an Attention's queries, keys and values, with the heads on an axis."""
        counts = [node.attributes.get(f"{side}_num_heads", 0) for side in ("q", "kv", "kv")]
        shapes = zip(map(self.graph.shape, node.inputs[:3]), counts, strict=True)
        return [(s[0], n, s[1], s[2] // n) if len(s) == 3 and n > 0 and s[2] % n == 0 else s for s, n in shapes]

    def _is_plain_attention(self, node: Node) -> bool:
        get, mask, (q, k, v) = node.attributes.get, [*node.inputs, ""][3], self._heads(node)
        has_window = max(get("left_window_size", -1), get("right_window_size", -1)) >= 0
        if any(node.inputs[4:]) or get("softcap") or has_window or {len(q), len(k), len(v)} != {4}:
            return False
        return k[3] == v[3] and k[3] <= MAX_HEAD_SIZE and (not mask or self.graph.shape(mask)[-1:] == k[2:3])

    def _attention(self, node: Node) -> None:
        graph, get, mask = self.graph, node.attributes.get, [*node.inputs, ""][3]
        in_rows = len(graph.shape(node.inputs[0])) == 3
        operands = node.inputs[:3]
        for at, (batch, heads, length, size) in enumerate(self._heads(node) if in_rows else ()):
            split = self.reshaped(operands[at], (batch, length, heads, size))
            operands[at] = self.emit("Transpose", split, perm=[0, 2, 1, 3])
        result = self.emit("Attention", *operands, *filter(None, [mask]), causal=get("is_causal"), scale=get("scale"))
        if in_rows:
            batch, heads, length, size = graph.shape(result)
            result = self.reshaped(self.emit("Transpose", result, perm=[0, 2, 1, 3]), (batch, length, heads * size))
        self.aliases[node.outputs[0]] = result


def fix(sizes: Any) -> None:
    """Starts again with one value for each, at which the node can be computed or inferred like any other."""
    for size in sizes:
        int(size)
