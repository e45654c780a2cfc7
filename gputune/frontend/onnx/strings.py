"""Strings in a model, such as labels. Kernels move and compare their numbers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gputune.core.errors import InputError
from gputune.graph.ir import Graph
from gputune.graph.operators import RESHAPES

TEXT, NUMBER = "object", "int64"
TAKING_TEXT = (*RESHAPES, "Equal", "Where", "Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose")


class Texts:
    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}  # of the model's own
        self.ports: set[str] = set()  # the inputs and outputs that are text

    def numbered(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
        names = {name for name, value in graph.values.items() if value.dtype == TEXT}
        for node in graph.nodes:
            if node.op not in TAKING_TEXT and names.intersection(node.inputs + node.outputs):
                raise InputError(f"gputune cannot run node {node.name!r} ({node.op}): it does not take strings")
        ports = zip([*inputs, *outputs], [*inputs, *graph.outputs], strict=False)
        self.ports.update(port for port, name in ports if name in names)
        values = {name: graph.values[name]._replace(dtype=NUMBER) for name in names}
        constants = {
            name: encoded(graph.constants[name], self.numbers) for name in sorted(names & graph.constants.keys())
        }
        return replace(graph, values=graph.values | values, constants=graph.constants | constants)


def encoded(texts: Any, numbers: dict[Any, int]) -> Any:
    """New ones are added to `numbers`."""
    return np.array([numbers.setdefault(text, len(numbers)) for text in texts.flat], NUMBER).reshape(texts.shape)


def decoded(array: Any, numbers: dict[Any, int]) -> Any:
    return np.array(list(numbers), TEXT)[array.reshape(-1)].reshape(array.shape)
