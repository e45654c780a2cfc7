"""Makes attention a layer that reads and writes the projections' own layout."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gputune.core.errors import InputError
from gputune.core.shapes import Shape
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer
from gputune.graph.operand import Operand
from gputune.graph.passes import projections
from gputune.graph.passes.attention import Attending
from gputune.graph.passes.choices import Choices
from gputune.graph.passes.masks import one_mask
from gputune.graph.views import Origin, View, destinations, origins
from gputune.templates.ops.attention import Attention

# Orders in which (batch, heads, length, size) may be stored.
HEADS, ROWS, SIZE_FIRST, LENGTH_FIRST = (0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2), (2, 0, 1, 3)


class Stored(NamedTuple):
    """One of q, k and v, as all of some value."""

    origin: Origin
    order: Shape

    def operand(self, graph: Graph, layout: str) -> Operand:
        shape, wanted = self.origin.view.shape, ROWS if layout == "rows" else HEADS
        operand = Operand.of(graph, self.origin.root)
        if View.whole(shape, wanted) != self.origin.view:
            operand = operand.reshaped(tuple(shape[at] for at in self.order))
            operand = operand.transposed(tuple(map(self.order.index, wanted)))
        return operand.reshaped((shape[0], shape[2], shape[1] * shape[3]) if layout == "rows" else shape)


def add_attention(choices: Choices, found: Attending, barred: Collection[Node]) -> None:
    """With its projections, as far as the files have kernels for that. It reads no value from inside `barred`."""
    graph = choices.graph
    if (wiring := _Wiring.of(graph, found, barred)) is None:
        return
    parts = [projections.behind(choices, trail[-1].root) for trail in wiring.trails]
    joined = projections.joined(graph, parts)
    gain = choices.gain(joined, joined.parts) if joined else -1
    # Each candidate, with the projection that it needs.
    ways: dict[Layer, Layer | None] = {}
    for layout, inputs, factor, projection in wiring.readings(choices, joined if gain >= 0 else None):
        ways |= dict.fromkeys(wiring.layers(choices, layout, inputs, factor), projection)
    layer = choices.best(ways)
    projection = ways[layer] if layer else None
    if projection is None and (gain > 0 or (layer and gain == 0)):
        projection = joined
    if projection:
        choices.add(projection)
    if layer:
        choices.add(layer)
        if isinstance(layer.given, Attention) and layer.given.merged:
            projections.reroute_output(choices, layer)


def plain_attention(graph: Graph, found: Attending) -> Layer | None:
    """On the nodes' own inputs and output."""
    if (wiring := _Wiring.of(graph, found, graph.positions)) is None:
        return None
    inputs = {key: each.operand(graph, "heads") for key, each in zip("qkv", wiring.stored, strict=True)}
    return next(wiring.layers(None, "heads", inputs, 1.0), None)


class _Wiring(NamedTuple):
    graph: Graph
    found: Attending
    trails: list[list[Origin]]  # of q, k and v, on four axes, with each key head once
    stored: list[Stored]
    barred: Collection[Node]

    @classmethod
    def of(cls, graph: Graph, found: Attending, barred: Collection[Node]) -> "_Wiring | None":
        trails = [origins(graph, name, barred, scales=name != found.v) for name in (found.q, found.k, found.v)]
        heads = _heads(trails[0][-1].view)
        if len(trails[0][0].view.axes) == 3 and trails[0][0].view.shape[0] != trails[2][0].view.shape[0]:
            return None
        trails = [list(_on_four_axes(trail, heads)) for trail in trails]
        if found.keys_transposed:
            trails[1] = [origin._replace(view=origin.view.transposed(SIZE_FIRST)) for origin in trails[1]]
        repeats = math.gcd(*(_repeats(trail[-1].view) for trail in trails[1:]))
        for count in dict.fromkeys((repeats, 1)):
            fewer = [trails[0], *(list(_without_repeats(trail, count)) for trail in trails[1:])]
            if len(stored := list(filter(None, (_stored(graph, trail) for trail in fewer)))) == 3:
                return cls(graph, found, fewer, stored, barred)
        return None

    @property
    def shapes(self) -> list[Shape]:
        return [each.origin.view.shape for each in self.stored]

    def readings(
        self, choices: Choices, joined: Layer | None
    ) -> Iterator[tuple[str, dict[str, Operand], float, Layer | None]]:
        """Best first: a layout, its inputs, the factor that they still lack, and a projection that has to change."""
        graph, ((batch, _, length, size), key, _) = self.graph, self.shapes
        widths = [shape[1] * size for shape in self.shapes]
        rows = (batch, length, sum(widths))
        factor = math.prod(each.origin.factor for each in self.stored)
        in_rows = [each.origin.view == View.whole(each.origin.view.shape, ROWS) for each in self.stored]
        if joined and all(in_rows) and (key[0], key[2]) == (batch, length):
            written = [(part.output, graph.shape(part.output)[-1]) for part in joined.parts]
            if written == [(each.origin.root, width) for each, width in zip(self.stored, widths, strict=True)]:
                yield "joined", {"qkv": Operand.of(graph, joined.output).reshaped(rows)}, factor, joined
        ends = [trail[-1] for trail in self.trails]
        root, starts = ends[0].root, [0, *itertools.accumulate(widths[:2])]

        def lie_in_root(batch_stride: int, row_stride: int) -> bool:
            strides = (batch_stride * rows[2], size, row_stride * rows[2], 1)
            views = (View.strided(shape, strides, start) for shape, start in zip(self.shapes, starts, strict=True))
            return [origin[:2] for origin in ends] == [(root, view) for view in views]

        if (key[0], key[2]) == (batch, length) and math.prod(graph.shape(root)) == math.prod(rows):
            whole = math.prod(origin.factor for origin in ends)
            if lie_in_root(1, batch) and (turned := projections.turned(choices, root, rows, self.barred)):
                yield "joined", {"qkv": Operand.of(graph, turned.output)}, whole, turned
            if lie_in_root(length, 1):
                yield "joined", {"qkv": Operand.of(graph, root).reshaped(rows)}, whole, None
        # After a rotary embedding, PyTorch's q and k still lie in rows.
        was_split = any(
            row and len(graph.shape(each.origin.root)) < 4 for row, each in zip(in_rows, self.stored, strict=True)
        )
        for layout in ("rows", "heads") if was_split else ("heads", "rows"):
            inputs = {name: each.operand(graph, layout) for name, each in zip("qkv", self.stored, strict=True)}
            yield layout, inputs, factor, None

    def layers(
        self, choices: Choices | None, layout: str, inputs: dict[str, Operand], factor: float
    ) -> Iterator[Layer]:
        """With merged heads where the network merges them, and then without."""
        graph, found, (query, key, _) = self.graph, self.found, self.shapes
        result = found.nodes[-1].outputs[0]
        dtype, scale = graph.values[result].dtype or "", found.scale * factor
        mask = one_mask(graph, found.maskings, found.causal, (*query[:3], key[2]), dtype, self.barred)
        if mask is None or not 0 < scale < math.inf:
            return
        if mask.operand:
            shape = mask.operand.shape
            if len(shape) == len(graph.shape(result)) == 3 and shape[0] > 1:
                shape = (*query[:2], *shape[1:])
            inputs = inputs | {"mask": mask.operand.reshaped((1,) * (4 - len(shape)) + shape)}
        with contextlib.suppress(InputError):
            masked = inputs["mask"].shape if mask.operand else None
            given = Attention(query, key, mask.causal, masked, dtype, mask_kind=mask.kind, scale=scale, layout=layout)
            layer = Layer(found.nodes, given=given, sources=inputs)
            if choices:
                yield from _merged(choices, replace(layer, given=replace(given, merged=True)), query)
            yield layer


def _merged(choices: Choices, layer: Layer, query: Shape) -> Iterator[Layer]:
    graph, flat = choices.graph, (math.prod(query),)
    chains = list(destinations(graph, layer.output, View.whole(graph.shape(layer.output))))
    for order in (ROWS, LENGTH_FIRST):
        wanted = View.whole(query).transposed(order).reshaped(flat)
        for nodes in [nodes for nodes, view in chains if view.reshaped(flat) == wanted][-1:]:
            longer = replace(layer, nodes=layer.nodes + nodes)
            if order == ROWS:
                yield longer
            elif turned := projections.before_turning(choices, longer):
                yield turned


def _heads(q: View) -> int:
    """Where batch and heads share an axis, the heads are the part of it that lies within a row."""
    inner = q.axes[0][-1] if len(q.axes) == 3 and q.axes[0] else (1, 0)
    return inner[0] if inner[1] == q.shape[-1] else 1


def _on_four_axes(trail: Sequence[Origin], heads: int) -> Iterator[Origin]:
    for origin in trail:
        shape = origin.view.shape
        lead = shape[:2] if len(shape) == 4 else (math.prod(shape[:-2]) // heads, heads)
        if view := origin.view.reshaped((*lead, *shape[-2:])):
            yield origin._replace(view=view)


def _repeats(view: View) -> int:
    size, stride = view.axes[1][-1] if view.axes[1] else (1, 0)
    return 1 if stride else size


def _without_repeats(trail: Sequence[Origin], count: int) -> Iterator[Origin]:
    for origin in trail:
        if count == 1:
            yield origin
        elif (repeats := _repeats(origin.view)) % count == 0:
            yield origin._replace(view=origin.view.with_axis(1, [*origin.view.axes[1][:-1], (repeats // count, 0)]))


def _stored(graph: Graph, trail: Sequence[Origin]) -> Stored | None:
    for origin, order in itertools.product(reversed(trail), (HEADS, ROWS, SIZE_FIRST)):
        shape = origin.view.shape
        if origin.view == View.whole(shape, order) and math.prod(shape) == math.prod(graph.shape(origin.root)):
            return Stored(origin, order)
    return None
