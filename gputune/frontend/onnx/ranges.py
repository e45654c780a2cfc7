"""The sizes that vary among an ONNX model's inputs."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from gputune.core.ranges import Range, size_keys
from gputune.core.shapes import Shape
from gputune.frontend.onnx.model import OnnxModel
from gputune.plan.plan import Terms

MOST_COMBINED = 3  # ranges whose sizes are tried in every combination


class Sizes:
    """Axes vary together where they share a symbol, or else as `size_keys` has it."""

    def __init__(self, model: OnnxModel, given: Mapping[str, Sequence[int]]) -> None:
        shapes = model.input_shapes(given)
        self._shapes = {name: tuple(map(int, shapes[name])) for name in model.inputs}
        self._axes: dict[tuple[str, int], int] = {}
        found: dict[Hashable, tuple[int, str, Range]] = {}
        for name in model.inputs:
            declared = model.inputs[name].tensor_type.shape.dim
            for axis, key in size_keys(shapes[name]).items():
                symbol = declared[axis].dim_param if declared else ""
                entry = len(found), symbol or f"{name}_{axis}", key[0]
                self._axes[name, axis] = found.setdefault(symbol or key, entry)[0]
        self.names = [name for _, name, _ in found.values()]
        self.bounds = tuple((size.low, size.high) for _, _, size in found.values())

    def shapes(self, sizes: Sequence[Any]) -> dict[str, Shape]:
        return {
            name: tuple(sizes[self._axes[name, at]] if (name, at) in self._axes else n for at, n in enumerate(shape))
            for name, shape in self._shapes.items()
        }

    def terms(self) -> list[tuple[Terms, ...]]:
        """Each input's shape."""
        shapes = self.shapes([((1, (at,)),) for at in range(len(self.bounds))]).values()
        return [tuple(((size, ()),) if isinstance(size, int) else size for size in shape) for shape in shapes]


def samples(model: OnnxModel, given: Mapping[str, Sequence[int]]) -> Iterator[dict[str, Shape]]:
    """Fixed shapes, the highest first. A range from 1 is also tried at 2, as a size of 1 broadcasts."""
    sizes = Sizes(model, given)
    tried = [(high, max(2, low), low) for low, high in sizes.bounds]
    few = len(tried) <= MOST_COMBINED
    return map(sizes.shapes, dict.fromkeys(itertools.product(*tried) if few else zip(*tried, strict=True)))
