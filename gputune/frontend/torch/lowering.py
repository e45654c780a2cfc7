"""Translates a graph of functional ATen operators to ours. What has no translation becomes a node with a note."""

import itertools
import math
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from gputune.backend.tensors import as_numpy
from gputune.core.symbols import Dim, Scope, hinted, same, varies
from gputune.frontend.torch.decoders import IN_PLACE
from gputune.frontend.torch.decomposition import PARTS
from gputune.frontend.torch.operators import TRANSLATIONS, Call, dtype_of, op_name
from gputune.frontend.torch.sizes import DependsOnData, converter, is_symbolic
from gputune.graph.builder import Builder
from gputune.graph.ir import Node, Value, Weight
from gputune.graph.passes.layouts import use_nhwc
from gputune.graph.pooling import describe_pooling

DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
MOST_FOLDED = 2**24  # elements of a value that is computed ahead

_numbers: Any = WeakIdKeyDictionary()
_counter = itertools.count()


def _identity(tensor: Any) -> tuple[Any, ...]:
    """A key for its copies. They may outlive it, and another tensor may then get its id and its address."""
    version = 0 if tensor.is_inference() else tensor._version
    return _numbers.setdefault(tensor, next(_counter)), version, tensor.data_ptr(), tensor.dtype


def mutates(node: Any) -> bool:
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def is_view(node: Any) -> bool:
    """Whether its result lies in an argument's memory."""

    def storages(nodes: Iterable[Any]) -> set[Any]:
        values = tree_leaves([each.meta.get("val") for each in nodes])
        return {StorageWeakRef(x.untyped_storage()) for x in values if torch.is_tensor(x) and x.layout == torch.strided}

    return bool(storages([node]) & storages(node.all_input_nodes))


def escapes(users: Iterable[Any]) -> bool:
    """Whether they return a value's memory, or write it back, as it is or through views."""
    return any(user.op == "output" or mutates(user) or (is_view(user) and escapes(user.users)) for user in users)


def layer_name(node: Any) -> str:
    """The path of the module that made the call."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # Dynamo gives an expression, such as getattr(L['self'].blocks, '0')._modules['conv'].
    within = re.sub(r"^.*?\b[LG]\['\w+'\](\[\d+\])?(\.__self__)?|^module\.?", "", paths[-1]) if paths else ""
    return ".".join(word for word in re.findall(r"[^\s.,'()\[\]]+", within) if word != "_modules") or str(node.name)


class Traced(Builder):
    """`symbols` are PyTorch's, and `weights` are by placeholder. With a `device`, work on any other is left alone."""

    def __init__(
        self, module: Any, scope: Scope, symbols: Mapping[Any, Dim], weights: Mapping[Any, Any], device: Any = None
    ) -> None:
        super().__init__(scope)
        self.module = module
        self.number = converter(symbols)
        self.names: dict[Any, Any] = {}  # each fx node's value, or a list of them. Several nodes may share one
        self.owners: dict[str, Any] = {}  # the fx node whose tensor a value is
        self.origins: dict[Node, Any] = {}
        self.views: set[Node] = set()  # those that cost PyTorch nothing
        self._device = device
        self._tensors = dict(weights)  # also the constants, and what has been read of values that follow from both
        self._constant: set[Any] = set()
        values = (node.meta.get("val") for node in module.graph.nodes)
        self._has_nhwc = any(self._lies(x, (0, 2, 3, 1)) and not self._lies(x, range(4)) for x in values)
        for node in module.graph.nodes:
            self._add(node)
        self._drop_unread()

    def foreign(self, node: Any, outputs: list[str], note: str) -> Node:
        """A node that stands for PyTorch running the fx node."""
        inputs = tree_leaves([self.names.get(source, []) for source in node.all_input_nodes])
        made = Node(op_name(node), layer_name(node), inputs, outputs, note=note)
        self.origins[made] = node
        return made

    def order(self, tensor: Any) -> tuple[int, ...] | None:
        """Of its axes in memory, unless that is the usual one."""
        shape, strides = ([hinted(self.number(n)) for n in each] for each in (tensor.shape, tensor.stride()))
        order = tuple(sorted(range(len(shape)), key=lambda at: (shape[at] != 1, -strides[at])))
        return order if self._lies(tensor, order) and not self._lies(tensor, range(len(shape))) else None

    def _lies(self, tensor: Any, order: Iterable[int]) -> bool:
        """With no gaps, at the hint."""
        if self._value(tensor).shape is None or tensor.ndim != len(order := list(order)):
            return False
        shape, strides = ([hinted(self.number(each[at])) for at in order] for each in (tensor.shape, tensor.stride()))
        return all(n == 1 or strides[at] == math.prod(shape[at + 1 :]) for at, n in enumerate(shape))

    def _value(self, tensor: Any) -> Value:
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            return Value()
        try:
            sizes = tuple(map(self.number, (*tensor.shape, *tensor.stride())))
        except DependsOnData:
            return Value()
        return Value(sizes[: tensor.ndim], dtype_of(tensor.dtype))

    def _add(self, node: Any) -> None:
        graph, value, op = self.graph, node.meta.get("val"), op_name(node)
        self.label = layer_name(node)
        graph.scope.place = f"node {self.label!r}: "
        if node.op == "output":
            graph.outputs = tree_leaves([self.names.get(source, []) for source in node.all_input_nodes])
            return
        if op == "_assert_tensor_metadata" or self.is_size(node):
            return
        count = len(graph.nodes)
        is_taken_apart = op == "getitem" and isinstance(self.names[node.args[0]], list)
        try:
            result = self._translated(node, self.module) if node.op != "placeholder" else self._opaque(node)
            is_real = not is_view(node.args[0] if is_taken_apart else node)
            if (
                is_real
                and len(graph.nodes) > count
                and not all(self._lies(x, self.order(x) or range(x.ndim)) for x in tree_leaves(value) if x.numel())
            ):
                raise ValueError("its result has gaps")
            # A copy that only has to be another tensor.
            if is_real and isinstance(result, str) and result in self.owners and escapes(node.users):
                result = self.emit("Identity", result)
        except (ValueError, ArithmeticError, LookupError, DependsOnData) as error:
            del graph.nodes[count:]
            graph.nodes.append(
                self.foreign(node, [result := self._opaque(node)], str(error) or "it depends on the data")
            )
            count, is_real = count + 1, True
        for made in graph.nodes[count:]:
            self.origins[made] = node
            self.views.update([made] * (not is_real))
            self._choose_layout(made, node)
        self.names[node] = result
        if isinstance(result, str) and self.owners.setdefault(result, node) is node:
            self._note_weight(node, result)
        if node.op == "placeholder":
            graph.inputs.append(result)

    def is_size(self, node: Any) -> bool:
        """Whether it is a whole number that the symbols settle."""
        try:
            return isinstance(value := node.meta.get("val"), torch.SymInt) and self.number(value) is not None
        except DependsOnData:
            return False

    def _opaque(self, node: Any) -> str:
        self.graph.values[name := self.new_name()] = self._value(node.meta.get("val"))
        return name

    def _translated(self, node: Any, module: Any) -> Any:
        op, sources, value = op_name(node), node.all_input_nodes, node.meta.get("val")
        if op == "getitem" and isinstance(parts := self.names[node.args[0]], list):
            return parts[node.args[1]]
        results = [self._value(x) for x in tree_leaves(value)]
        if node.op == "get_attr":
            self._tensors[node] = operator.attrgetter(node.target)(module)
        if (
            self._is_computable(node)
            and self._constant.issuperset(sources)
            and math.prod(results[0].shape or ()) <= MOST_FOLDED
            and not value.is_meta
        ):
            self._constant.add(node)
            return self.constant(as_numpy(torch, self._tensor(node).cpu()))
        writes_cache = op in IN_PLACE and node.args[0].op == "placeholder" and len(node.args[0].users) == 1
        if (op not in TRANSLATIONS and PARTS not in node.meta) or (mutates(node) and not writes_cache):
            raise ValueError(f"this {op or node.op} is not supported")
        tensors = [
            x for x in tree_leaves([value, *(source.meta.get("val") for source in sources)]) if not is_symbolic(x)
        ]
        if not all(self._value(x).dtype in DTYPES for x in tensors):
            raise ValueError("its shapes depend on the data, or its types are not supported")
        if {x.device for x in tensors} != {self._device or tensors[0].device}:
            raise ValueError(f"the library's kernels run on {self._device}, but it runs on {tensors[0].device}")
        # A cache starts as an empty tensor, and a batch norm's further results are empty.
        if any(
            0 in (self._value(x).shape or ()) for x in (tensors[:1] if op == "cat" or "batch_norm" in op else tensors)
        ):
            raise ValueError("it has an empty tensor")
        if PARTS in node.meta:
            result = self._inlined(node.meta[PARTS], node)
        else:
            result = TRANSLATIONS[op](Call(op=op, to=self, results=results, given=self._arguments(node)))
        names = tree_leaves(result)
        if any(user.args[1] >= len(names) and user.users for user in node.users if op_name(user) == "getitem"):
            raise ValueError("more than its first result is used")
        for name, wanted in zip(names, results, strict=False):
            if self.graph.values[name].dtype != wanted.dtype or not same(self.graph.shape(name), wanted.shape):
                raise ValueError(f"this form of {op} is not supported")
        return result + [""] * (len(results) - len(names)) if isinstance(result, list) else result

    def _inlined(self, parts: Any, node: Any) -> Any:
        for inner, source in zip(parts.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True):
            self.names[inner] = self.names.get(source)
            if source in self._constant:
                self._constant.add(inner)
                self._tensors[inner] = self._tensors[source]
        *body, output = (inner for inner in parts.graph.nodes if inner.op != "placeholder")
        for inner in (each for each in body if each.users and not is_symbolic(each.meta.get("val"))):
            self.names[inner] = self._translated(inner, parts)
        result = torch.fx.node.map_arg(output.args[0], self.names.__getitem__)
        return tree_leaves(result)[0] if torch.is_tensor(node.meta["val"]) else list(result)

    def _arguments(self, node: Any) -> dict[str, Any]:
        """By name, with the defaults filled in."""
        parameters = node.target._schema.arguments
        given = {each.name: each.default_value for each in parameters}
        given |= dict(zip(given, node.args, strict=False)) | dict(node.kwargs)

        def converted(source: Any) -> Any:
            return self.number(value) if is_symbolic(value := source.meta.get("val")) else self.names[source]

        found = {name: torch.fx.node.map_arg(value, converted) for name, value in given.items()}
        return {name: list(value) if isinstance(value, list) else value for name, value in found.items()}

    def _is_computable(self, node: Any) -> bool:
        """Whether it is one tensor of a fixed shape, which follows from its inputs alone."""
        shape, dtype = self._value(node.meta.get("val"))
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_pure = node.op == "get_attr" or (getattr(node.target, "namespace", "") == "aten" and not mutates(node))
        return (
            is_pure and not is_random and "empty" not in op_name(node) and dtype in DTYPES and not varies(*shape or ())
        )

    def _tensor(self, node: Any) -> Any:
        if node in self._tensors:
            return self._tensors[node]
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self._tensor)
        tensor = node.target(*args, **kwargs)
        return self._tensors.setdefault(node, tensor) if node in self._constant else tensor

    def _note_weight(self, node: Any, name: str) -> None:
        graph, sources = self.graph, node.all_input_nodes
        if node.op == "placeholder" and node in self._tensors and graph.values[name].dtype in DTYPES:
            key: Any = _identity(self._tensors[node])
        elif name in graph.constants or not self._is_computable(node) or not sources:
            return
        elif all(isinstance(self.names.get(source), str) and graph.is_weight(self.names[source]) for source in sources):
            keys = torch.fx.node.map_arg((node.args, node.kwargs), lambda source: graph.key(self.names[source]))
            key = node.target, repr(keys)
        else:
            return
        graph.weights[name] = Weight(key, lambda: as_numpy(torch, self._tensor(node).cpu()))

    def _choose_layout(self, made: Node, node: Any) -> None:
        """As PyTorch's strides have it. An image with one channel or one pixel goes with the rest of the network."""
        graph, result = self.graph, tree_leaves(node.meta["val"])[0]
        describe_pooling(graph, made)
        image = node.args[0].meta["val"] if made.workload and PARTS not in node.meta else result
        is_last = (
            self._has_nhwc
            and self._lies(image, (0, 2, 3, 1))
            and all(len(graph.shape(name)) == 4 for name in made.inputs[:2] if name)
        )
        if is_last and (made.op == "Conv2d" or made.workload or (made.op == "Add" and self.order(result))):
            use_nhwc(graph, made)

    def _drop_unread(self) -> None:
        """Their reads would keep the rules from fusing."""
        needed, kept = set(self.graph.outputs), []
        for node in reversed(self.graph.nodes):
            origin = self.origins[node]
            has_effect = node.note and (origin.is_impure() or not hasattr(origin.target, "_schema"))
            if has_effect or node.op == "CacheWrite" or needed.intersection(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        self.graph.nodes = kept[::-1]
