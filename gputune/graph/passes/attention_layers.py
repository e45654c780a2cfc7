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
from gputune.graph.passes.found import Found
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


def add_attention(found: Found, attending: Attending, barred: Collection[Node]) -> None:
    """With its projections. It reads no value from inside `barred`."""
    if (wiring := _Wiring.of(found.graph, attending, barred)) is None:
        return
    joined = projections.joined(found.graph, [projections.behind(found, trail[-1].root) for trail in wiring.trails])
    for layout, inputs, factor, changed in wiring.readings(found, joined):
        for layer in wiring.layers(found, layout, inputs, factor):
            if found.add_if_free(layer):
                if projection := changed or joined:
                    found.add(projection)
                if isinstance(layer.given, Attention) and layer.given.merged:
                    projections.reroute_output(found, layer)
                return


class _Wiring(NamedTuple):
    graph: Graph
    attending: Attending
    trails: list[list[Origin]]  # of q, k and v, on four axes, with each key head once
    stored: list[Stored]
    barred: Collection[Node]

    @classmethod
    def of(cls, graph: Graph, attending: Attending, barred: Collection[Node]) -> "_Wiring | None":
        trails = [
            origins(graph, name, barred, scales=name != attending.v) for name in (attending.q, attending.k, attending.v)
        ]
        heads = _heads(trails[0][-1].view)
        if len(trails[0][0].view.axes) == 3 and trails[0][0].view.shape[0] != trails[2][0].view.shape[0]:
            return None
        trails = [list(_on_four_axes(trail, heads)) for trail in trails]
        if attending.keys_transposed:
            trails[1] = [origin._replace(view=origin.view.transposed(SIZE_FIRST)) for origin in trails[1]]
        repeats = math.gcd(*(_repeats(trail[-1].view) for trail in trails[1:]))
        for count in dict.fromkeys((repeats, 1)):
            fewer = [trails[0], *(list(_without_repeats(trail, count)) for trail in trails[1:])]
            if len(stored := list(filter(None, (_stored(graph, trail) for trail in fewer)))) == 3:
                return cls(graph, attending, fewer, stored, barred)
        return None

    @property
    def shapes(self) -> list[Shape]:
        return [each.origin.view.shape for each in self.stored]

    def readings(
        self, found: Found, joined: Layer | None
    ) -> Iterator[tuple[str, dict[str, Operand], float, Layer | None]]:
        """Best first: a layout, its inputs, the factor that they still lack, and a projection that has to change."""
        graph, ((batch, _, length, size), key, _) = self.graph, self.shapes
        widths = [shape[1] * size for shape in self.shapes]
        rows = (batch, length, sum(widths))
        factor = math.prod(each.origin.factor for each in self.stored)
        in_rows = [each.origin.view == View.whole(each.origin.view.shape, ROWS) for each in self.stored]
        if self.caches:
            yield "heads", self._inputs("heads"), factor, None
            return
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
            if lie_in_root(1, batch) and (turned := projections.turned(found, root, rows, self.barred)):
                yield "joined", {"qkv": Operand.of(graph, turned.output)}, whole, turned
            if lie_in_root(length, 1):
                yield "joined", {"qkv": Operand.of(graph, root).reshaped(rows)}, whole, None
        # After a rotary embedding, PyTorch's q and k still lie in rows.
        was_split = any(
            row and len(graph.shape(each.origin.root)) < 4 for row, each in zip(in_rows, self.stored, strict=True)
        )
        for layout in ("rows", "heads") if was_split else ("heads", "rows"):
            yield layout, self._inputs(layout), factor, None

    def _inputs(self, layout: str) -> dict[str, Operand]:
        return {name: each.operand(self.graph, layout) for name, each in zip("qkv", self.stored, strict=True)}

    @property
    def caches(self) -> dict[str, Operand]:
        """Those that are written in place, if the keys and values are all of them, or their first rows."""
        graph, found = self.graph, {}
        for name, (origin, order) in zip("kv", self.stored[1:], strict=True):
            shape = origin.view.shape
            for root, view, _ in origins(graph, origin.root, ()) if order == HEADS else ():
                is_cache = graph.producer(root, "CacheWrite") and len(graph.shape(root)) == 4
                if is_cache and view.shape == shape and view == View.whole(graph.shape(root)).cut(2, 0, shape[2]):
                    found[name] = Operand.of(graph, root)
        return found if len(found) == 2 and found["k"].value == found["v"].value else {}

    def layers(self, found: Found, layout: str, inputs: dict[str, Operand], factor: float) -> Iterator[Layer]:
        """With merged heads where the network merges them, and then without."""
        graph, attending, (query, key, _) = self.graph, self.attending, self.shapes
        result = attending.nodes[-1].outputs[0]
        dtype, scale = graph.values[result].dtype or "", attending.scale * factor
        mask = one_mask(graph, attending.maskings, attending.causal, (*query[:3], key[2]), dtype, self.barred)
        if mask is None or not 0 < scale < math.inf:
            return
        if mask.operand:
            shape = mask.operand.shape
            if len(shape) == len(graph.shape(result)) == 3 and shape[0] > 1:
                shape = (*query[:2], *shape[1:])
            inputs = inputs | {"mask": mask.operand.reshaped((1,) * (4 - len(shape)) + shape)}
        if reads_length := bool(self.caches and mask.operand and inputs["mask"].shape[3] == key[2]):
            key, seen = self.caches["k"].shape, inputs["mask"]
            seen = seen if seen.shape[3] == key[2] else seen.then("Hide", (*seen.shape[:3], key[2]))
            inputs |= self.caches | {"mask": seen, "length": seen.then("Length", (1,), dtype="int32")}
        with contextlib.suppress(InputError):
            masked = inputs["mask"].shape if mask.operand else None
            given = Attention(query, key, mask.causal, masked, dtype, mask_kind=mask.kind, scale=scale, layout=layout)
            given = replace(given, reads_length=reads_length)
            layer = Layer(attending.nodes, given=given, sources=inputs)
            yield from _merged(found, replace(layer, given=replace(given, merged=True)), query)
            yield layer


def _merged(found: Found, layer: Layer, query: Shape) -> Iterator[Layer]:
    graph, flat = found.graph, (math.prod(query),)
    chains = list(destinations(graph, layer.output, View.whole(graph.shape(layer.output))))
    for order in (ROWS, LENGTH_FIRST):
        wanted = View.whole(query).transposed(order).reshaped(flat)
        for nodes in [nodes for nodes, view in chains if view.reshaped(flat) == wanted][-1:]:
            longer = replace(layer, nodes=layer.nodes + nodes)
            if order == ROWS:
                yield longer
            elif turned := projections.before_turning(found, longer):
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
