"""A traced graph's symbolic sizes. The graph rules work on numbers, so they are shown a few samples of them."""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch

Sizes = tuple[int, ...]  # a value for each of a graph's symbols

SPREADS = (1, 3, 7)  # each sample lies about this many times beyond the sizes that were met
ATTEMPTS = 60
PIECEWISE = ("Min", "Max", "Piecewise")  # samples cannot show where these turn


def expression(size: Any) -> Any:
    """In SymPy; None for a plain number."""
    is_symbolic = isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
    return size.node.expr if is_symbolic and size.node.expr.free_symbols else None


def tie_alike_sizes(inputs: Sequence[Any]) -> None:
    """Guards that an axis of alike tensors keeps one length, where it has one now.

    Each layer of a decoder's cache gets symbols of its own, and nothing else says that keys and values are as long.
    """
    first: dict[tuple[int, ...], Any] = {}
    for tensor in (each for each in inputs if isinstance(each, torch.Tensor)):
        for axis, size in enumerate(tensor.shape):
            if expression(size) is not None and size.node.has_hint():
                bool(first.setdefault((tensor.ndim, axis, size.node.hint), size) == size)  # asking adds the guard


class Symbols:
    def __init__(self, graph: Any) -> None:
        self._sources: dict[Any, tuple[int, int | None]] = {}  # each symbol's argument, and its axis there
        self._environment: Any = None
        for index, node in enumerate(graph.find_nodes(op="placeholder")):
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._sources.setdefault(size.node.expr, (index, axis))
                    self._environment = size.node.shape_env
        values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
        sizes = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
        self._fixed = {size for size in sizes if isinstance(size, int)}
        found = dict.fromkeys(each for each in map(expression, sizes) if each is not None)
        # The distinct sizes that vary.
        self.lengths = [
            each for each in found if self.settles(each) and not any(name in str(each) for name in PIECEWISE)
        ]
        self.measure = functools.lru_cache(256)(self._measure)

    def settles(self, formula: Any) -> bool:
        """Whether the arguments' sizes do. Others depend on the data."""
        return bool(formula.free_symbols <= self._sources.keys())

    def read(self, args: Sequence[Any]) -> Sizes:
        return tuple(args[at] if axis is None else args[at].shape[axis] for at, axis in self._sources.values())

    def value(self, formula: Any, sizes: Sizes) -> Any:
        import sympy

        return formula.xreplace(dict(zip(self._sources, map(sympy.Integer, sizes), strict=True)))

    def _measure(self, sizes: Sizes) -> Sizes:
        """The `lengths`."""
        return tuple(int(self.value(each, sizes)) for each in self.lengths)

    def samples(self, met: Sizes) -> tuple[list[Sizes], set[Any]]:
        """Sizes at which the graph holds, the first near those met; and the lengths that they cannot tell apart."""
        if not self.lengths:
            return [met], set()
        rng, tries = random.Random(0), []
        for _ in range(4):
            found = [next(self._candidates(met, spread, rng), met) for spread in SPREADS]
            columns = list(zip(*map(self.measure, found), strict=True))
            alike = {
                length
                for length, column in zip(self.lengths, columns, strict=True)
                if len(set(column)) == 1 or columns.count(column) > 1
            }
            tries.append((found, alike))
            if not alike:
                break
        return min(tries, key=lambda each: len(each[1]))

    def _candidates(self, met: Sizes, spread: int, rng: random.Random) -> Iterator[Sizes]:
        """At first, only those where no length happens to equal another size."""
        for is_choosy, attempt in itertools.product((True, False), range(ATTEMPTS)):
            draws = (
                lambda size: size * spread + rng.randint(1, 8 + 4 * len(met)),
                lambda size: size * rng.randint(spread, 2 * spread + 1),
                lambda size: size + 2 ** rng.randint(0, 5) * rng.randint(-spread, spread),
                lambda size: size,
            )
            sizes = tuple((rng.choice(draws) if attempt >= ATTEMPTS // 3 else draws[0])(size) for size in met)
            if sizes != met and self._holds(sizes):
                lengths = self.measure(sizes)
                if not is_choosy or len(set(lengths) - self._fixed) == len(lengths):
                    yield sizes

    def _holds(self, sizes: Sizes) -> bool:
        bounds = (self._environment.var_to_range[symbol] for symbol in self._sources)
        if not all(each.lower <= size <= each.upper for each, size in zip(bounds, sizes, strict=True)):
            return False
        guards = (self._environment.replace(guard.expr) for guard in self._environment.guards)
        try:
            return all(self.value(guard, sizes) for guard in guards if self.settles(guard))
        except ZeroDivisionError:
            return False
