"""The sizes that vary among a model's inputs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gputune.core.ranges import Formula, Range, size_keys
from gputune.core.shapes import Shape
from gputune.core.symbols import Limit, Scope, formula


class InputSizes:
    """Axes vary together where they share a symbol, or else as `size_keys` has it."""

    limit: Limit | None = None

    def __init__(self, shapes: Mapping[str, Shape], symbols: Mapping[str, Sequence[str]]) -> None:
        self._shapes = shapes
        self._axes: dict[tuple[str, int], int] = {}
        found: dict[Hashable, tuple[int, str, Range]] = {}
        for name, shape in shapes.items():
            for axis, key in size_keys(shape).items():
                symbol = symbols[name][axis] if symbols.get(name) else ""
                entry = len(found), symbol or f"{name}_{axis}", key[0]
                self._axes[name, axis] = found.setdefault(symbol or key, entry)[0]
        self.labels = [label for _, label, _ in found.values()]
        self.bounds = tuple((size.low, size.high) for _, _, size in found.values())

    def shapes(self, sizes: Sequence[Any]) -> dict[str, tuple[Any, ...]]:
        """With these in the places of the sizes."""
        return {
            name: tuple(
                sizes[self._axes[name, at]] if (name, at) in self._axes else int(n) for at, n in enumerate(shape)
            )
            for name, shape in self._shapes.items()
        }

    def formulas(self) -> dict[str, tuple[Formula, ...]]:
        unknowns = Scope(self.labels, ((0, 1),) * len(self.labels)).sizes
        return {name: tuple(map(formula, shape)) for name, shape in self.shapes(unknowns).items()}
