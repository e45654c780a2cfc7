"""A traced graph's symbolic sizes, and the same expressions in a Scope of ours."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from gputune.core.errors import InputError
from gputune.core.symbols import Bounds, Dim, same
from gputune.graph.operators import ON_SIZES

Sizes = tuple[int, ...]  # a value for each of a graph's symbols
# A plan serves larger sizes too, up to this one, while none of its tensors then has more elements than this.
ROOMIEST, FEW_ELEMENTS = 2**12, 2**22
# By the names of PyTorch's and SymPy's classes.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: ON_SIZES[name] for name in ("Min", "Max", "Not")},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *tests: all(tests),
    "Or": lambda *tests: any(tests),
    "Equality": same,
    "Unequality": lambda a, b: not same(a, b),
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


class DependsOnData(Exception):
    pass


def is_symbolic(value: Any) -> bool:
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)


def tie_alike_sizes(inputs: Sequence[Any]) -> None:
    """Guards that an axis of alike tensors keeps one length, where it has one now.

    Each layer of a decoder's cache gets symbols of its own, and nothing else says that keys and values are as long.
    """
    first: dict[tuple[int, ...], Any] = {}
    for tensor in (each for each in inputs if isinstance(each, torch.Tensor)):
        for axis, size in enumerate(tensor.shape):
            if is_symbolic(size) and size.node.expr.free_symbols and size.node.has_hint():
                bool(first.setdefault((tensor.ndim, axis, size.node.hint), size) == size)  # asking adds the guard


class Symbols:
    """Those that a graph's arguments settle."""

    def __init__(self, graph: Any) -> None:
        self.sources: dict[Any, tuple[int, int | None]] = {}  # each symbol's argument, and its axis there
        for index, node in enumerate(graph.find_nodes(op="placeholder")):
            value = node.meta.get("val")
            for axis, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self.sources.setdefault(size.node.expr, (index, axis))
        self.labels = list(map(str, self.sources))
        values = torch.utils._pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
        counts = {each.node.expr for each in (x.numel() for x in values if torch.is_tensor(x)) if is_symbolic(each)}
        self._counts = [count for count in counts if count.free_symbols and count.free_symbols <= self.sources.keys()]

    def read(self, args: Sequence[Any]) -> Sizes:
        return tuple(args[at] if axis is None else args[at].shape[axis] for at, axis in self.sources.values())

    def bounds(self, met: Sizes) -> Bounds:
        """Of the sizes that one plan should serve along with these. Its memory goes by the highest."""
        highs = [1 << (size - 1).bit_length() if size > 1 else size for size in met]
        while (higher := [2 * high if 1 < high < ROOMIEST else high for high in highs]) != highs:
            values = dict(zip(self.sources, map(sympy.Integer, higher), strict=True))
            if any(count.xreplace(values) > FEW_ELEMENTS for count in self._counts):
                break
            highs = higher
        return tuple((min(2, high), high) for high in highs)


def converter(symbols: Mapping[Any, Dim]) -> Callable[[Any], Any]:
    """Gives a number of PyTorch's in these terms. Raises DependsOnData for any other symbol."""

    @functools.cache
    def converted(expr: Any) -> Any:
        if not expr.free_symbols <= symbols.keys():
            raise DependsOnData
        if expr.is_Symbol:
            return symbols[expr]
        if type(expr).__name__ in FUNCTIONS and all(
            part.is_Boolean or part.is_Relational or part.is_integer for part in expr.args
        ):
            return FUNCTIONS[type(expr).__name__](*map(converted, expr.args))
        value = expr.xreplace({symbol: sympy.Integer(int(symbols[symbol])) for symbol in expr.free_symbols})
        return int(value) if value.is_Integer else bool(value) if value.is_Boolean else float(value)

    def convert(number: Any) -> Any:
        number = number.node.expr if is_symbolic(number) else number
        return converted(number) if isinstance(number, sympy.Basic) else number

    return convert


def adopt_guards(tensors: Sequence[Any], shapes: Sequence[Sequence[Dim]]) -> dict[Any, Dim]:
    """Pairs the symbols of traced inputs with our sizes, and makes each of PyTorch's assumptions a guard of ours."""
    pairs = [pair for x, shape in zip(tensors, shapes, strict=True) for pair in zip(x.shape, shape, strict=True)]
    symbols = {theirs.node.expr: ours for theirs, ours in pairs if is_symbolic(theirs) and theirs.node.expr.is_Symbol}
    convert = converter(symbols)
    holding = [same(convert(theirs), ours) for theirs, ours in pairs]
    for environment in {theirs.node.shape_env for theirs, _ in pairs if is_symbolic(theirs)}:
        asserted = [each for group in environment.deferred_runtime_asserts.values() for each in group]
        for assumption in (environment.replace(each.expr) for each in (*environment.guards, *asserted)):
            with contextlib.suppress(DependsOnData):
                holding.append(convert(assumption))
    if not all(holding):
        raise InputError("the module's own checks refuse the highest of these sizes")
    return symbols
