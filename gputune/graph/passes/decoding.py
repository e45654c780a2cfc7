"""In a decoder's step for one new token, the dense layers take in the small operators around them."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from gputune.graph.ir import Graph, Node, other_input
from gputune.graph.layer import Layer
from gputune.graph.operand import Operand
from gputune.graph.projection_layer import ProjectionLayer
from gputune.graph.views import View, origins, whole_origins
from gputune.templates.ops.dense import Dense, Projection
from gputune.templates.ops.dense.projection import CACHES, most_rows
from gputune.templates.ops.norm import Norm

MOST_NODES = 48  # between the projections and the cache


class Rotation(NamedTuple):
    """x × cos + (-second half, first half) × sin, in each head."""

    result: str
    angles: tuple[Operand, Operand]  # each for one row or for all


def is_step(graph: Graph) -> bool:
    writes = graph.cache_writes
    return bool(writes) and all(graph.shape(node.inputs[1])[node.attributes["axis"]] == 1 for node in writes)


def with_projections(graph: Graph, layers: Sequence[Layer]) -> list[Layer]:
    if not is_step(graph):
        return list(layers)
    step = _Step(graph, layers)
    made = list(filter(None, map(step.projection, layers)))
    covered = {node for layer in made for node in layer.covered}
    return made + [layer for layer in layers if layer.head not in covered]


class _Step:
    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self.graph = graph
        self.covered = {node for layer in layers for node in layer.covered}
        self.makers = {name: node for node in graph.nodes for name in node.outputs}
        self.norms = {layer.output: layer for layer in layers if isinstance(layer.given, Norm)}
        self.rotations = {root: each for node in graph.nodes for root, each in _rotations_at(graph, node)}
        self.writes = {root: node for node in graph.cache_writes for root in whole_origins(graph, node.inputs[1])}

    def projection(self, layer: Layer) -> Layer | None:
        graph = self.graph
        if not layer.is_dense_on_weights(graph) or layer.sources:
            return None
        dense: Any = layer.workload(graph)
        parts: list[Any] = [part.workload(graph) for part in layer.parts or [layer]]
        if len({part.bias for part in parts}) > 1 or dense.rows > most_rows(dense.dtype, dense.depth, False):
            return None
        settings = {field.name: getattr(dense, field.name) for field in fields(Dense)}
        settings |= {"input": (dense.rows, dense.depth), "precision": None}
        given = Projection(**settings, weight_parts=tuple(part.features for part in parts))
        sources = {"x": Operand.of(graph, layer.head.inputs[0]).reshaped(given.input)}
        sources |= {"residual": Operand.of(graph, layer.residual)} if layer.residual else {}
        made = ProjectionLayer(layer.nodes, absorbed=layer.absorbed, made=layer.made, derived=layer.derived)
        made.parts, made.given, made.sources = layer.parts or [layer], given, sources
        made = self._with_norm(made, given) or made
        return self._with_cache(made) or made

    def _with_norm(self, layer: ProjectionLayer, given: Projection) -> ProjectionLayer | None:
        x = layer.head.inputs[0]
        norm: Any = self.norms.get(x)
        if not norm or norm.given.kind != "rms" or norm.sources.keys() != {"x", "w"} or layer.parts[0].residual == x:
            return None
        if not self.graph.only_read_by(x, layer.covered) or given.rows > most_rows(given.dtype, given.depth, True):
            return None
        sources = layer.sources | {"x": norm.sources["x"].reshaped(given.input), "gain": norm.sources["w"]}
        normed = replace(given, eps=norm.given.epsilon)
        return replace(layer, given=normed, sources=sources, absorbed=layer.absorbed + norm.covered)

    def _with_cache(self, layer: ProjectionLayer) -> ProjectionLayer | None:
        """If its parts give the queries, and the keys and values that go into caches."""
        graph, given = self.graph, layer.given
        if len(layer.parts) != 3 or not isinstance(given, Projection):
            return None
        starts = q, k, v = [part.output for part in layer.parts]
        turns = [self.rotations[name] for name in (q, k) if name in self.rotations]
        if turns := turns if len(turns) == 2 and turns[0].angles == turns[1].angles else []:
            q, k = (each.result for each in turns)
        writes = [self.writes[name] for name in (k, v) if name in self.writes]
        places = {
            (graph.shape(n.inputs[0]), n.inputs[2], n.attributes["axis"] % 4, n.attributes.get("wraps")) for n in writes
        }
        if len(writes) != 2 or len(places) != 1:
            return None
        [(cache, start, axis, wraps)] = places
        if (len(cache), axis, cache[0]) != (4, 2, given.rows) or given.parts[0] % cache[3]:
            return None
        if any(graph.shape(each.result)[-1] != cache[3] for each in turns):
            return None

        sources = layer.sources | {key: Operand.of(graph, n.inputs[0]) for key, n in zip(CACHES, writes, strict=True)}
        sources["position"] = Operand.of(graph, start).then("Position", (1,), (cache[2], wraps), "int32")
        for key, angles in zip(("cos", "sin"), turns[0].angles if turns else (), strict=False):
            sources[key] = angles if angles.shape[0] == given.rows else angles.then("Expand", (given.rows, cache[3]))
        caches = {node.outputs[0]: key for node, key in zip(writes, CACHES, strict=True)}
        between = self._between(starts, [q, *caches])
        nodes = between and self._placed([*layer.covered, *between], sources.values(), [q, *caches])
        if not nodes:
            return None
        cached = replace(given, cache_shape=cache[1:], rotates=bool(turns))
        ends = list(dict.fromkeys([layer.head, nodes[0]]))
        absorbed = [node for node in nodes if node not in ends]
        return ProjectionLayer(
            ends, [], absorbed=absorbed, parts=layer.parts, given=cached, sources=sources, made=q, caches=caches
        )

    def _between(self, starts: Sequence[str], ends: Collection[str]) -> list[Node]:
        """The nodes from those values to these, unless anything else needs what lies between."""
        values, nodes = list(starts), dict[Node, None]()
        for name in (name for name in values if name not in ends):
            readers = [node for node in self.graph.readers(name) if node not in nodes]
            if (
                name in self.graph.outputs
                or len(nodes) > MOST_NODES
                or any(n.note or n in self.covered for n in readers)
            ):
                return []
            nodes |= dict.fromkeys(readers)
            values += [output for node in readers for output in node.outputs]
        return list(nodes)

    def _placed(self, nodes: list[Node], sources: Collection[Operand], results: Sequence[str]) -> list[Node]:
        """First comes one in whose place they can all run: after their sources, and before their results' readers."""
        graph, at = self.graph, self.graph.positions
        makers = [self.makers[each.name] for each in sources if each.name in self.makers]
        ready = max((at[node] for node in makers), default=-1)
        due = min((at[node] for name in results for node in graph.all_readers(name)), default=math.inf)
        places = [node for node in nodes if max(ready + 1, at[nodes[0]]) <= at[node] < due]
        return [places[0], *nodes] if places and not set(makers) & set(nodes) else []


def _rotations_at(graph: Graph, add: Node) -> Iterator[tuple[str, Rotation]]:
    """By the value that is turned."""
    products = [graph.producer(name, "Mul") for name in add.inputs] if add.op == "Add" and not add.note else []
    value, shape = graph.values[add.outputs[0]], graph.shape(add.outputs[0])
    if not products or not all(products) or len(shape) != 4 or shape[3] % 2:
        return
    whole, half = View.whole(shape), shape[3] // 2
    for straight, crossed in (products, products[::-1]):
        assert straight and crossed
        joining = next(filter(None, (graph.producer(name, "Concat") for name in crossed.inputs)), None)
        negating = joining and len(joining.inputs) == 2 and graph.producer(joining.inputs[0], "Neg")
        if (
            not joining
            or not negating
            or graph.values[joining.outputs[0]] != value
            or joining.attributes["axis"] % 4 != 3
        ):
            continue
        first, second = (
            {root for root, view, _ in origins(graph, name, ()) if view == whole.cut(3, start, half)}
            for name, start in ((joining.inputs[1], 0), (negating.inputs[0], half))
        )
        for x in (name for name in straight.inputs if graph.values[name] == value):
            factors = other_input(straight, x), other_input(crossed, joining.outputs[0])
            cos, sin = (_angles(graph, name, add.outputs[0]) for name in factors)
            roots = first & second & set(whole_origins(graph, x))
            yield from ((root, Rotation(add.outputs[0], (cos, sin))) for root in roots if cos and sin)


def _angles(graph: Graph, name: str, result: str) -> Operand | None:
    """If all the heads of a row have the same."""
    shape = (1, 1, 1, *graph.shape(name))[-4:]
    if shape[1:] != (1, 1, graph.shape(result)[3]) or graph.values[name].dtype != graph.values[result].dtype:
        return None
    return Operand.of(graph, whole_origins(graph, name)[-1]).reshaped((shape[0], shape[3]))
