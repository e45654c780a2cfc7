"""The layer that runs as a Projection."""

from dataclasses import dataclass, field

from gputune.graph.ir import Graph
from gputune.graph.layer import Layer
from gputune.graph.operand import Operand
from gputune.templates.ops.dense.projection import OF_EACH_PART


@dataclass(eq=False)
class ProjectionLayer(Layer):
    """Its kernel takes each of its `parts`' weights as that part's own kernel would, so it needs no further copies."""

    caches: dict[str, str] = field(default_factory=dict)

    @property
    def updates(self) -> dict[str, str]:
        return self.caches

    def needs_copies(self, graph: Graph) -> bool:
        return any(part.needs_copies(graph) for part in self.parts)

    def operands(self, graph: Graph) -> dict[str, Operand]:
        return self.sources | {
            f"{key}{number}": operand
            for number, part in enumerate(self.parts)
            for key, operand in part.operands(graph).items()
            if key in OF_EACH_PART
        }

    def owner_of(self, buffer: str) -> tuple[Layer, str]:
        return self.parts[int(buffer[-1])], buffer[:-1]
