"""Divides a PyTorch graph into our regions and what stays with PyTorch, and joins them into one function."""

import functools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from gputune.core.symbols import formula, hinted
from gputune.frontend.torch.lowering import Traced
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer
from gputune.graph.schedule import Step, reads, runnable, schedule, writes
from gputune.integrations.region import Region
from gputune.plan.plan import values_of
from gputune.plan.routing import generated

aten = torch.ops.aten
# Past these, PyTorch's kernels are much faster than generated ones.
LONGEST_SCAN, LONGEST_REDUCTION = 2**10, 2**16


def refusal(graph: Graph, node: Node) -> str:
    """Why PyTorch should run a node that is in no layer, or nothing."""
    if node.op in ("MatMul", "Attention") and not node.note:
        return "no kernel has its form, or takes the sizes that vary in it"
    if node.op == "CacheWrite":
        return ""
    try:
        generated(graph, node)
    except (ValueError, TypeError, IndexError, ArithmeticError) as error:
        return str(error)
    before, after = (
        hinted(math.prod(graph.shape(name))) for name in ([*node.inputs, *node.outputs][0], node.outputs[0])
    )
    if node.op == "CumSum" and hinted(graph.shape(node.outputs[0])[node.attributes["axis"]]) > LONGEST_SCAN:
        return "it is a long running sum"
    return (
        "it is a long reduction" if node.op.startswith(("Reduce", "Arg")) and before > after * LONGEST_REDUCTION else ""
    )


def divided(
    traced: Traced, objections: dict[Layer, str | None], takes_nodes: bool
) -> tuple[list[Step], dict[Any, str]]:
    """The steps, in which each node with a note is PyTorch's; and for each of those fx nodes, the reason.

    PyTorch runs an operator whole, so a layer that has a part of one gets an objection too.
    """
    graph = traced.graph
    left = {traced.origins[node]: why for layer, why in objections.items() if why for node in layer.covered}
    while True:
        for layer in (layer for layer, why in objections.items() if not why):
            objections[layer] = next(filter(None, (left.get(traced.origins[node]) for node in layer.covered)), None)
        taken = [part for layer, why in objections.items() if not why for part in runnable(graph, layer)]
        nodes = (step for step in schedule(graph, taken) if isinstance(step, Node) and step in traced.origins)
        reasons = {
            traced.origins[node]: why
            for node in nodes
            if traced.origins[node] not in left
            and (why := refusal(graph, node) or ("" if takes_nodes else "compile=False allows no generated kernel"))
        }
        if not reasons:
            break
        left |= reasons
    groups: dict[Any, list[Node]] = {}
    for node in graph.nodes:
        groups.setdefault(traced.origins[node], []).append(node)
    for origin in left:
        groups[origin] = [
            traced.foreign(origin, [name for node in groups[origin] for name in node.outputs], left[origin])
        ]
    traced.graph = graph = replace(graph, nodes=[node for nodes in groups.values() for node in nodes])
    return schedule(graph, taken), left


def stages(traced: Traced, steps: Sequence[Step], is_one_each: bool) -> Iterator[Any]:
    """In order, PyTorch's fx nodes and our Regions. A region ends only where it needs what PyTorch makes of it."""
    graph, positions = traced.graph, {step: at for at, step in enumerate(steps)}
    # A view is made by whoever reads it. A part of a weight is cheaper for PyTorch to point at than for us to copy.
    views = {name: step for step in steps if step in traced.views for name in writes(step)}
    views = {
        name: step
        for name, step in views.items()
        if not (step.op == "Slice" and name in graph.weights and name in traced.owners)
    }

    def with_views(own: list[Step]) -> Region:
        for step in own:
            own += [
                views[name] for name in dict.fromkeys(reads(graph, step)) if name in views and views[name] not in own
            ]
        return Region(traced, sorted(own, key=positions.__getitem__))

    region: list[Step] = []
    after: list[Any] = []
    inside, late = set[str](), set[str]()  # the values that follow from the region, and from what runs after it
    for step in steps:
        names = reads(graph, step)
        if step in traced.views:
            (late if late.intersection(names) else inside if inside.intersection(names) else set()).update(writes(step))
        elif isinstance(step, Node) and step.note:
            if after or inside.intersection(names) or (region and traced.origins[step].is_impure()):
                after.append(traced.origins[step])
                late.update(writes(step))
            else:
                yield traced.origins[step]
        else:
            if late.intersection(names) or (region and is_one_each):
                yield from (with_views(region), *after)
                region, after, inside, late = [], [], set(), set()
            region.append(step)
            inside.update(writes(step))
    yield from (with_views(region), *after) if region else ()


class Joined:
    """`module` takes the graph's sizes, and then its arguments. It asks each region for the outputs that it needs."""

    def __init__(self, traced: Traced, parts: Collection[Any]) -> None:
        self._traced = traced
        self._graph = graph = torch.fx.Graph()
        self._sizes = graph.placeholder("gputune_sizes")
        self._copies = {node: graph.node_copy(node) for node in traced.module.graph.find_nodes(op="placeholder")}
        self._makers: dict[str, tuple[Region, Any]] = {}
        self._results: dict[str, Any] = {}
        calls = {}
        for part in parts:
            if not isinstance(part, Region):
                self._copy(part)
                continue
            calls[part] = graph.call_function(part, (self._sizes, *map(self._value, part.inputs)))
            own = (name for step in part.steps if step not in traced.views for name in writes(step))
            self._makers |= dict.fromkeys(own, (part, calls[part]))
            self._results |= {name: self._value(cache) for name, cache in part.caches.items()}
        graph.node_copy(traced.module.graph.output_node(), self._copy)
        for region, call in reversed(calls.items()):
            if not region.outputs and not region.caches:
                graph.erase_node(call)
        _restore_batch_norms(graph)
        self.regions = [region for region in calls if region.outputs or region.caches]
        self.module = torch.fx.GraphModule(traced.module, graph)

    def _value(self, name: str) -> Any:
        if name not in self._makers:
            return self._copy(self._traced.owners[name])
        if name not in self._results:
            region, call = self._makers[name]
            with self._graph.inserting_after(call):
                self._results[name] = self._graph.call_function(operator.getitem, (call, len(region.outputs)))
            region.outputs.append(name)
        return self._results[name]

    def _copy(self, node: Any) -> Any:
        """What no region gives, such as a view or a constant, PyTorch computes where it is needed."""
        traced, name = self._traced, self._traced.names.get(node)
        if isinstance(name, str) and traced.owners.get(name) is node and name in self._makers:
            return self._value(name)
        if node not in self._copies and traced.is_size(node):
            size = functools.partial(_size, formula(traced.number(node.meta["val"])))
            self._copies[node] = self._graph.call_function(functools.update_wrapper(size, _size), (self._sizes,))
        elif node not in self._copies:
            self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]


def _size(expression: Any, sizes: Sequence[int]) -> int:
    return values_of((expression,), sizes)[0]


def _restore_batch_norms(graph: Any) -> None:
    """Tracing takes the call away from cuDNN, and its stand-in is three launches."""
    for node in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_no_training.default):
        users: Sequence[Any] = list(node.users)
        if len(users) == 1 and users[0].args[1] == 0:
            users[0].target = aten.batch_norm.default
            users[0].args = (*node.args[:5], False, *node.args[5:], torch.backends.cudnn.enabled)
            graph.erase_node(node)
