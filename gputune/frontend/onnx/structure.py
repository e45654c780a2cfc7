"""What a model's names and functions must satisfy. onnx's checker also refuses models that every runtime takes."""

import graphlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

MAX_NODES = 100_000


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def require_few_nodes(model: Any) -> None:
    """As many as inlining would make, which doubles with each function that calls another twice."""
    bodies = {(function.domain, function.name, function.overload): function.node for function in model.functions}
    calls = {key: [_callee(node) for node in _nested(body)] for key, body in bodies.items()}
    sizes: dict[Any, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = min(MAX_NODES + 1, max(1, sum(sizes[callee] for callee in calls.get(key, ()))))
    except graphlib.CycleError as error:
        raise ValueError(f"its function {error.args[1][0][1]!r} calls itself") from error
    count = 0
    for node in _nested(model.graph.node):
        count += max(1, len(node.input) - 1) if node.op_type == "Sum" else sizes.get(_callee(node), 1)
        if count > MAX_NODES:
            raise ValueError(f"it has more than the limit of {MAX_NODES:,} nodes")


def require_sound_names(graph: Any) -> None:
    given = dict.fromkeys(value.name for value in (*graph.input, *graph.initializer))
    names = [*given, *(value.name for value in graph.output)]
    for node in _nested(graph.node):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    if damaged := [name for name in names if isinstance(name, bytes)]:
        raise ValueError(f"the name {damaged[0]!r} is not UTF-8")
    if "" in given or not all(value.name for value in graph.output):
        raise ValueError("an input, a weight or an output has no name")
    if idle := [node for node in graph.node if not any(node.output)]:
        raise ValueError(f"node {idle[0].name!r} ({idle[0].op_type}) has no output")
    made = Counter([*given, *(name for node in graph.node for name in node.output if name)])
    if twice := [name for name, count in made.items() if count > 1]:
        raise ValueError(f"the value {twice[0]!r} is produced more than once")


def _callee(node: Any) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _nested(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _nested(graph.node)
