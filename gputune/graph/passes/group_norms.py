"""Finds group norms and instance norms, with their gain, offset and activation.

Exporters write a group norm as a Reshape, an InstanceNormalization of ones and zeros, a Reshape back, a Mul and an Add.
"""

import contextlib
import math
from collections.abc import Iterator

from gputune.core.errors import InputError
from gputune.core.symbols import varies
from gputune.graph.ir import Graph, Node, other_input
from gputune.graph.layer import TO_NHWC, Layer
from gputune.graph.operand import Operand
from gputune.graph.passes.activations import TANH_GELU, activation_after, tanh_gelu_after
from gputune.templates.ops.group_norm import GroupNorm


def group_norm_at(graph: Graph, node: Node) -> Layer | None:
    if node.op != "InstanceNormalization" or node.note:
        return None
    shape, dtype = graph.values[node.inputs[0]]
    if not shape or len(shape) < 2 or not dtype or varies(shape[1]):
        return None
    nodes, given = [node], dict(zip(("w", "bias"), filter(None, node.inputs[1:]), strict=False))
    if all(_is_all(graph, name, key == "w") for key, name in given.items()):
        back = graph.sole_reader(node.outputs[0])
        whole = graph.shape(back.outputs[0]) if back and back.op == "Reshape" and not back.note else ()
        if back and len(whole) > 1 and whole[0] == shape[0] and not varies(whole[1]) and whole[1] % shape[1] == 0:
            nodes.append(back)
        given = dict(_affine(graph, nodes))
    value, channels = graph.values[nodes[-1].outputs[0]], graph.shape(nodes[-1].outputs[0])[1]
    if any(graph.values[name].dtype != dtype or math.prod(graph.shape(name)) != channels for name in given.values()):
        return None
    activation, ending = activation_after(graph, nodes[-1].outputs[0])
    if not activation and (ending := tanh_gelu_after(graph, nodes[-1].outputs[0])):
        activation = TANH_GELU
    nodes += ending
    # The first Reshape moves nothing, so it stays a node, which is dropped unless something else reads it.
    grouping = graph.producer(node.inputs[0], "Reshape")
    name = grouping.inputs[0] if grouping and graph.values[grouping.inputs[0]] == value else node.inputs[0]
    x = Operand.of(graph, name).reshaped(value.shape or ())
    sources = {key: Operand.of(graph, each).reshaped((channels,)) for key, each in given.items()}
    settings = {"eps": node.attributes.get("epsilon", 1e-5), "activation": activation}
    beside = [graph.producer(name), *graph.all_readers(nodes[-1].outputs[0])]
    is_last = len(x.shape) == 4 and any(each and each.attributes.get("layout") == "NHWC" for each in beside)
    for layout in ("NHWC", "NCHW") if is_last else ("NCHW",):
        with contextlib.suppress(InputError):
            laid = x.transposed(TO_NHWC) if layout == "NHWC" else x
            norm = GroupNorm(laid.shape, shape[1], dtype, layout=layout, **settings)
            return Layer(nodes, given=norm, sources={"x": laid} | sources)
    return None


def _is_all(graph: Graph, value: str, number: float) -> bool:
    numbers = graph.known(value)
    return numbers is not None and bool((numbers == number).all())


def _affine(graph: Graph, nodes: list[Node]) -> Iterator[tuple[str, str]]:
    """The gain and the offset that follow for each channel. Their nodes are added to the list."""
    for key, op in (("w", "Mul"), ("bias", "Add")):
        node = graph.sole_reader(value := nodes[-1].outputs[0])
        if node is None or node.op != op or node.note or graph.values[node.outputs[0]] != graph.values[value]:
            continue
        shape, own = graph.shape(value), graph.shape(other := other_input(node, value))
        if _is_all(graph, other, key == "w") and set(own) <= {1}:
            nodes.append(node)
        elif not varies(*own) and (1,) * (len(shape) - len(own)) + own == (1, shape[1], *[1] * len(shape[2:])):
            nodes.append(node)
            yield key, other
