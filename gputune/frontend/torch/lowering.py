"""Lowers a graph of functional ATen operators, at fixed sizes, to ours."""

import functools
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gputune.core.activation import activation_spelt
from gputune.core.errors import InputError
from gputune.core.workload import Array
from gputune.frontend.pooling import describe_pooling
from gputune.frontend.torch.operators import arguments, describe, is_taken_apart, op_name
from gputune.graph import convolutions
from gputune.graph.ir import Graph, Node, Value

ELEMENTWISE = {"add": "Add", "mul": "Mul", "div": "Div", "sigmoid": "Sigmoid", "erf": "Erf"}
POOLINGS = {"max_pool2d": "max", "amax": "max"} | dict.fromkeys(
    ("avg_pool2d", "adaptive_avg_pool2d", "mean"), "average"
)
VIEWS = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem", "contiguous")
IDENTITIES = ("dropout", "feature_dropout", "clone", "detach", "alias")

# Keys of a node's `meta`: its shape is one sample of many ("image" if its last two axes are); and so is a number among
# its arguments.
SYMBOLIC, VARIES = "gputune_symbolic", "gputune_varies"
SIZED_MOVES = ("Expand", "Slice")


@dataclass
class Traced:
    root: Any  # a torch.nn.Module that holds the constants
    nodes: dict[str, Any]  # of torch.fx, named like the graph's values
    graph: Graph


def lower(fx_graph: Any, root: Any) -> Traced:
    """It takes the needless copies out of `fx_graph`."""
    lowering = _Lowering(fx_graph, root)
    for node in list(fx_graph.nodes):
        lowering.add(node)
    return Traced(root, {node.name: node for node in fx_graph.nodes}, lowering.graph)


def mutates(node: Any) -> bool:
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def escapes(node: Any) -> bool:
    """Whether the value's memory is returned or written back, as it is or through views."""

    def is_view(user: Any) -> bool:
        returns = user.target._schema.returns if hasattr(user.target, "_schema") else []
        return op_name(user) in (*VIEWS, *IDENTITIES) or any(value.alias_info for value in returns)

    return any(user.op == "output" or mutates(user) or (is_view(user) and escapes(user)) for user in node.users)


def _is_plain(node: Any) -> bool:
    """Whether it takes and gives only tensors of known shapes."""
    values = torch.utils._pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return all(isinstance(value, torch.Tensor) and value.layout == torch.strided for value in values)


def _is_channels_last(tensor: Any) -> bool:
    return bool(
        tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
    )


def _layer_name(node: Any) -> str:
    """The path of the module that made the call."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    # Dynamo gives an expression, such as getattr(L['self'].blocks, '0')._modules['conv'].
    within = re.sub(r"^.*?\b[LG]\['\w+'\](\[\d+\])?(\.__self__)?", "", paths[-1]) if paths else ""
    return ".".join(word for word in re.findall(r"[^\s.,'()\[\]]+", within) if word != "_modules") or str(node.name)


class _Lowering:
    def __init__(self, fx_graph: Any, root: Any) -> None:
        self.fx_graph = fx_graph
        self.root = root
        self.graph = Graph()
        self.tensors: dict[str, Any] = {}  # of the graph's `computed`, those that a rule has asked for
        self.channels_last = any(
            isinstance(value := node.meta.get("val"), torch.Tensor) and _is_channels_last(value)
            for node in fx_graph.nodes
        )

    def constant(self, name: str, value: Any) -> str:
        self.graph.constants[name] = value
        self._describe(name, value)
        return name

    def add(self, node: Any) -> None:
        graph, inputs = self.graph, [source.name for source in node.all_input_nodes]
        if node.name in graph.values:
            return
        self._describe(node.name, node.meta.get("val"))
        if node.op == "output":
            graph.outputs = inputs
        elif node.op == "get_attr":
            if isinstance(value := getattr(self.root, node.target), torch.Tensor):
                self.constant(node.name, value)
        elif node.op == "call_function":
            op = op_name(node)
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            settled = not (
                is_random or mutates(node) or "empty" in op or node.meta.get(VARIES) or node.meta.get(SYMBOLIC)
            )
            if inputs and all(name in graph.constants for name in inputs) and settled and _is_plain(node):
                args, kwargs = torch.fx.node.map_arg(
                    (node.args, node.kwargs), lambda source: graph.constants[source.name]
                )
                self.constant(node.name, node.target(*args, **kwargs))
            elif self._is_alias(node, op):
                node.replace_all_uses_with(node.args[0])
                self.fx_graph.erase_node(node)
            elif op.startswith("_assert"):
                self.fx_graph.erase_node(node)  # it held when traced, and would keep fused values alive
            elif not is_taken_apart(node):
                graph.nodes.append(
                    self._understood(node, op)
                    or Node("Reshape" if op in VIEWS else op, _layer_name(node), inputs, [node.name])
                )
                if (
                    settled
                    and hasattr(node.target, "_schema")
                    and _is_plain(node)
                    and all(name in graph.constants or name in graph.computed for name in inputs)
                ):
                    graph.computed[node.name] = functools.cache(functools.partial(self._numbers, node))

    def _numbers(self, node: Any) -> Array | None:
        def tensor(source: Any) -> Any:
            if source.name in self.graph.constants:
                return self.graph.constants[source.name]
            if source.name not in self.tensors:
                args, kwargs = torch.fx.node.map_arg((source.args, source.kwargs), tensor)
                self.tensors[source.name] = source.target(*args, **kwargs)
            return self.tensors[source.name]

        if node.meta["val"].is_meta or node.meta["val"].is_complex():
            return None
        value = tensor(node).cpu()
        numbers: Array = (value.double() if value.is_floating_point() else value).numpy()
        return numbers

    def _understood(self, node: Any, op: str) -> Node | None:
        if not _is_plain(node):
            return None
        if node.meta.get(VARIES):  # a number that the lowering would take for a constant
            found = self._described(node)
            return found if found and found.op in SIZED_MOVES else None
        return self._lower(node, op) or self._described(node)

    def _described(self, node: Any) -> Node | None:
        if (found := describe(node)) is None:
            return None
        inputs = [self._operand(node, value) for value in found.operands]
        return Node(found.op, _layer_name(node), inputs, [node.name], dict(found.attributes))

    def _describe(self, name: str, value: Any) -> None:
        known = isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)
        self.graph.values[name] = (
            Value(tuple(value.shape), str(value.dtype).removeprefix("torch.")) if known else Value()
        )

    def _is_alias(self, node: Any, op: str) -> bool:
        if op not in IDENTITIES or not _is_plain(node) or escapes(node):
            return False
        return not arguments(node).get("train") and node.meta["val"].stride() == node.args[0].meta["val"].stride()

    def _operand(self, node: Any, value: Any) -> str:
        if isinstance(value, torch.fx.Node):
            return str(value.name)
        if value is None:
            return ""
        name = f"{node.name} {len(self.graph.values)}"
        if not isinstance(value, complex):
            self.graph.literals[name] = float(value)
        return self.constant(name, torch.tensor(value, dtype=node.meta["val"].dtype))

    def _lower(self, node: Any, op: str) -> Node | None:
        given, graph = arguments(node), self.graph

        def made(kind: str, *operands: Any, **attributes: Any) -> Node:
            return Node(
                kind, _layer_name(node), [self._operand(node, value) for value in operands], [node.name], attributes
            )

        if op == "linear":
            return made("Dense", given["input"], given["weight"], given["bias"])
        if (op, len(graph.shape(node.name))) in (("conv_transpose1d", 3), ("conv_transpose2d", 4)):
            return self._transposed_conv(node, given)
        if (op, len(graph.shape(node.name))) in (("conv1d", 3), ("conv2d", 4)):
            return made("Conv2d", given["input"], given["weight"], given["bias"], **self._conv_attributes(node, given))
        if op in ("matmul", "mm", "addmm"):
            return self._matmul(node, op, given)
        if op in ("batch_norm", "_native_batch_norm_legit_no_training") and not given.get("training"):
            return self._batch_norm(node, given)
        if op in POOLINGS and not describe(node):
            return self._pooling(node, op, given)
        if function := activation_spelt(lambda row: row.aten, op, given):
            return made("Activation", given["self"], function=function)
        result = node.meta.get("val")
        if op in ELEMENTWISE and isinstance(result, torch.Tensor) and result.is_floating_point():
            if given.get("alpha", 1) != 1 or given.get("rounding_mode"):
                return None
            lowered = made(ELEMENTWISE[op], *(given[name] for name in ("self", "other") if name in given))
            if _is_channels_last(result) and all(len(graph.values[name].shape or ()) == 4 for name in lowered.inputs):
                lowered.attributes["layout"] = "NHWC"
            return lowered
        return None

    def _pooling(self, node: Any, op: str, given: Mapping[str, Any]) -> Node | None:
        x, y, graph = given["self"].meta["val"], node.meta["val"], self.graph
        if x.ndim != 4 or y.ndim != 4 or not y.numel():
            return None
        follows_remainders = given.get("ceil_mode") or ("output_size" in given and y.shape[2:] != (1, 1))
        if follows_remainders and given["self"].meta.get(SYMBOLIC) == "image":
            return None
        last = self.channels_last and x.is_contiguous(memory_format=torch.channels_last)
        lowered = Node(op, _layer_name(node), [given["self"].name], [node.name], {"layout": "NHWC" if last else "NCHW"})
        if "kernel_size" in given:
            settings = (given["kernel_size"], given["stride"] or None, given["padding"], given.get("dilation", 1))
            if given.get("divisor_override") is None:
                describe_pooling(lowered, graph, POOLINGS[op], *settings, given.get("count_include_pad", True))
        elif "output_size" in given:
            windows = [divmod(size, count) for size, count in zip(x.shape[2:], y.shape[2:], strict=True)]
            if not any(rest for _, rest in windows):  # or else they differ in size
                describe_pooling(lowered, graph, POOLINGS[op], [size for size, _ in windows])
        elif sorted(axis % 4 for axis in given.get("dim") or ()) == [2, 3]:
            describe_pooling(lowered, graph, POOLINGS[op])
        return lowered

    def _conv_attributes(self, node: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        padding, result = given["padding"], node.meta["val"]
        if isinstance(padding, str):
            window = (self.graph.values[given["weight"].name].shape or ())[2:]
            totals = [
                (taps - 1) * gap * (padding == "same") for taps, gap in zip(window, given["dilation"] * 2, strict=False)
            ]
            padding = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        if result.ndim == 3:
            return convolutions.plain(given["stride"], [*padding, *padding][:2], given["dilation"], given["groups"])
        # An output with one channel or one pixel is both at once, and goes with the rest of the network.
        last = result.is_contiguous(memory_format=torch.channels_last) and self.channels_last
        return {name: given[name] for name in ("stride", "dilation", "groups")} | {
            "padding": padding,
            "layout": "NHWC" if last else "NCHW",
        }

    def _transposed_conv(self, node: Any, given: Mapping[str, Any]) -> Node | None:
        graph, names = self.graph, [given[key].name if given[key] else "" for key in ("input", "weight", "bias")]
        if not all(name in graph.constants for name in names[1:] if name):
            return None
        x, w, y = map(graph.shape, (*names[:2], node.name))
        stride, padding, dilation = (
            [*given[key], *given[key]][: len(x) - 2] for key in ("stride", "padding", "dilation")
        )
        try:
            made = convolutions.transposed(x, w, y, stride, padding, dilation, given["groups"])
        except InputError:
            return None
        weight = torch.nn.functional.pad(graph.constants[names[1]].flatten(2), (0, 1))[..., made.taps.tolist()]
        weight = weight.reshape(made.grouped).transpose(1, 2).reshape(made.weight)
        names[1] = self.constant(f"{node.name} weight", weight)
        if names[2]:
            names[2] = self.constant(f"{node.name} bias", graph.constants[names[2]][made.channels.tolist()])
        return Node("Conv2d", _layer_name(node), names, [node.name], made.attributes)

    def _matmul(self, node: Any, op: str, given: Mapping[str, Any]) -> Node | None:
        x, w = node.args[1:3] if op == "addmm" else node.args[:2]
        weight, bias = self.graph.constants.get(w.name), node.args[0].name if op == "addmm" else ""
        if weight is None or weight.ndim != 2 or given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
            return None
        if bias and self.graph.values[bias].shape != weight.shape[1:]:
            return None
        return Node(
            "Dense", _layer_name(node), [x.name, self.constant(f"{w.name} transposed", weight.t()), bias], [node.name]
        )

    def _batch_norm(self, node: Any, given: Mapping[str, Any]) -> Node | None:
        result = node
        if not isinstance(node.meta["val"], torch.Tensor):
            # It returns a tuple, of which inference uses the first item.
            used = [user for user in node.users if user.users]
            if len(used) != 1 or used[0].target is not operator.getitem or used[0].args[1] != 0:
                return None
            result = used[0]
            self._describe(result.name, result.meta["val"])
        gain, offset = (
            (1.0 if given["weight"] is None else given["weight"]),
            (0.0 if given["bias"] is None else given["bias"]),
        )
        operands = [
            self._operand(result, value)
            for value in (given["input"], gain, offset, given["running_mean"], given["running_var"])
        ]
        return Node("BatchNormalization", _layer_name(node), operands, [result.name], {"epsilon": given["eps"]})
