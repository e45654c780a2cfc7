"""What the rules share while they turn one graph into layers."""

from collections.abc import Callable, Collection, Iterable, Sequence

from gputune.core.dtype import TF32
from gputune.core.errors import InputError
from gputune.core.workload import Workload
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer
from gputune.tuner.task import at_precision

# How good a kernel the loaded files have for a workload: 0 for none that may be used, and more for a tuned one.
Merit = Callable[[Workload], int]
NONE, UNTUNED, STORED, TUNED = range(4)


class Choices:
    """No rule joins, reroutes or matches at a node that is `declined`."""

    def __init__(self, graph: Graph, merit: Merit | None, declined: Collection[Node]) -> None:
        self.graph = graph
        self.declined = declined
        self.layers: dict[Node, Layer] = {}  # by each node that they cover
        self._merit = merit

    def add(self, layer: Layer) -> None:
        """Also once it has grown. It takes the place of any layer whose nodes it covers."""
        self.layers.update(dict.fromkeys(layer.covered, layer))

    def writer(self, value: str) -> Layer | None:
        node = self.graph.producer(value)
        layer = self.layers.get(node) if node else None
        return layer if layer and layer.output == value else None

    def plain_dense(self, value: str) -> Layer | None:
        """The dense layer that gives the value, if it has no more than a bias so far."""
        layer = self.writer(value)
        if not layer or layer.head.op != "Dense" or layer.head in self.declined:
            return None
        return None if layer.activation or layer.residual or layer.parts or layer.sources else layer

    def merit(self, layer: Layer) -> int:
        try:
            workload = layer.workload(self.graph)
        except InputError:
            return NONE
        if layer.head.op in self.graph.tf32_ops:
            workload = at_precision(workload, TF32.name)
        return self._merit(workload) if self._merit else UNTUNED

    def gain(self, new: Layer, old: Sequence[Layer]) -> int:
        """Negative where the files were tuned for the old layers, and not for the one that would replace them."""
        return self.merit(new) - min(map(self.merit, old))

    def best(self, candidates: Iterable[Layer]) -> Layer | None:
        """The first of those with the most merit, if any has some."""
        free = (layer for layer in candidates if not any(node in self.layers for node in layer.covered))
        chosen = max(free, key=self.merit, default=None)
        return chosen if chosen and self.merit(chosen) else None
