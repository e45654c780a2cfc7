"""The nodes that take the place of an If, or of an operator that ONNX defines as a function of others."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gputune.frontend.onnx.file import import_onnx, opset_of
from gputune.frontend.onnx.structure import subgraphs


def names_read(node: Any) -> Iterator[str]:
    """A branch or a loop body reads outer values without listing them."""
    for graph in subgraphs(node):
        yield from (value.name for value in graph.output)
        for inner in graph.node:
            yield from (*inner.input, *names_read(inner))


def function_opset(op: str, opset: int) -> int | None:
    """That of the operator's function which is nearest to this one. None if ONNX defines none."""
    defs = import_onnx().defs
    if not defs.has(op, opset := min(max(opset, 0), defs.onnx_opset_version())):
        return None
    schema = defs.get_schema(op, opset)
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    return min(versions, key=lambda version: (version > opset, abs(version - opset)), default=None)


def function_nodes(call: Any, opset: int, types: Sequence[Any], prefix: str) -> tuple[list[Any], list[str], int]:
    """For inputs of these types: the nodes, the names of their results, and their opset."""
    onnx, version = import_onnx(), function_opset(call.op_type, opset)
    schema = onnx.defs.get_schema(call.op_type, opset)
    if version in schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        given = [each.SerializeToString() for each in types]
        text = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), given)
    function = onnx.FunctionProto.FromString(text)
    settings = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
    settings |= {each.name: each for each in call.attribute}
    names = {name: prefix + name for node in function.node for name in node.output if name}
    names |= dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    for node in function.node:
        _rename(node, names, settings)
    return list(function.node), [names.get(name, "") for name in function.output], opset_of(function) or opset


def branch_nodes(given: Any, prefix: str) -> tuple[list[Any], list[str]]:
    """Its weights become Constant nodes."""
    onnx = import_onnx()
    nodes = [onnx.helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in given.initializer]
    nodes += [onnx.NodeProto.FromString(node.SerializeToString()) for node in given.node]
    names = {name: prefix + name for node in nodes for name in node.output if name}
    for node in nodes:
        _rename(node, names, {})
    return nodes, [names.get(value.name, value.name) for value in given.output]


def needed(nodes: Sequence[Any], results: Sequence[str]) -> list[Any]:
    names, found = set(results), []
    for node in reversed(nodes):
        if names.intersection(node.output):
            names.update(filter(None, (*node.input, *names_read(node))))
            found.append(node)
    return found[::-1]


def _rename(node: Any, names: Mapping[str, str], settings: Mapping[str, Any]) -> None:
    """It also fills in the attributes that refer to a function's."""
    for ports in (node.input, node.output):
        ports[:] = [names.get(name, name) for name in ports]
    for attribute in [each for each in node.attribute if each.ref_attr_name]:
        node.attribute.remove(attribute)
        if attribute.ref_attr_name in settings:
            node.attribute.append(settings[attribute.ref_attr_name])
            node.attribute[-1].name = attribute.name
    for graph in subgraphs(node):
        for value in graph.output:
            value.name = names.get(value.name, value.name)
        for inner in graph.node:
            _rename(inner, names, settings)
