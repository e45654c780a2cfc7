"""The layers that the rules have found so far in one graph."""

from gputune.core.errors import InputError
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import Layer


class Found:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.layers: dict[Node, Layer] = {}  # by each node that they cover

    def add(self, layer: Layer) -> None:
        """Also once it has grown. It takes the place of any layer whose nodes it covers."""
        self.layers.update(dict.fromkeys(layer.covered, layer))

    def add_if_free(self, layer: Layer) -> bool:
        """Unless another layer has one of its nodes, or no kernel can compute it."""
        if is_free := not any(node in self.layers for node in layer.covered) and not self.problem(layer):
            self.add(layer)
        return is_free

    def problem(self, layer: Layer) -> str:
        try:
            layer.workload(self.graph)
        except InputError as error:
            return str(error)
        return ""

    def plain_dense(self, value: str) -> Layer | None:
        """The dense layer that gives the value, if it has no more than a bias so far."""
        node = self.graph.producer(value)
        layer = self.layers.get(node) if node else None
        if not layer or layer.output != value or layer.head.op != "Dense":
            return None
        return None if layer.activation or layer.residual or layer.parts or layer.sources else layer
