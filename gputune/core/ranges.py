"""Sizes that vary from call to call, and the formulas by which a launch follows them."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from gputune.core.errors import InputError, whole_number

# A number, a size's name, or (an operation, a, b). "floor" and "ceil" divide by a positive number, and round.
Formula = int | str | tuple[str, Any, Any]
OPERATIONS: dict[str, tuple[Callable[[Any, Any], Any], str]] = {  # in Python, and in C
    "+": (operator.add, "({0} + {1})"),
    "*": (operator.mul, "{0} * {1}"),
    "ceil": (lambda a, b: ceil_div(a, b), "(({0} + {1} - 1) / {1})"),
    "floor": (operator.floordiv, "(({0}) / ({1}) - (({0}) % ({1}) < 0))"),
}

MOST_PIECES = 8


class Size(int):
    """A number that depends on ranges. Its value is the highest, which is what estimates and buffers go by.

    Products, `shifted` and `ceil_div` keep the formula. Any other arithmetic gives a plain number.
    """

    low: int
    formula: Formula

    def __new__(cls, low: int, high: int, formula: Formula) -> Self:
        size = super().__new__(cls, high)
        size.low, size.formula = low, formula
        return size

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.low, int(self), self.formula

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        if not isinstance(other, Size) and other == 1:
            return self
        low = other.low if isinstance(other, Size) else other
        return Size(self.low * low, int(self) * int(other), ("*", self.formula, formula_of(other)))

    __rmul__ = __mul__


class Range(Size):
    """Every size from `low` to `high`, both included."""

    def __new__(cls, low: int, high: int) -> Self:
        low = whole_number("a range's lowest size", low, 1)
        return super().__new__(cls, low, whole_number("a range's highest size", high, low), "")

    @property
    def high(self) -> int:
        return int(self)

    def named(self, name: str) -> "Range":
        copy = Range(self.low, self.high)
        copy.formula = name
        return copy

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.low, self.high

    def __contains__(self, size: int) -> bool:
        return self.low <= lowest(size) and int(size) <= self.high

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Range) and (self.low, self.high) == (other.low, other.high)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.low, self.high))

    def __repr__(self) -> str:
        return f"Range({self.low}, {self.high})"

    def __str__(self) -> str:
        return f"{self.low}..{self.high}"

    def pieces(self) -> list["Range"]:
        """They end at powers of two, spread evenly. 2 and 8 go first, as twice as many rows cost hardly more."""
        ends = [2**power for power in range(self.high.bit_length()) if self.low <= 2**power < self.high] + [self.high]
        for spare in (2, 8):
            if len(ends) > MOST_PIECES and spare in ends:
                ends.remove(spare)
        if len(ends) > MOST_PIECES:
            ends = [ends[round(piece * (len(ends) - 1) / (MOST_PIECES - 1))] for piece in range(MOST_PIECES)]
        return [Range(before + 1, end) for before, end in itertools.pairwise([self.low - 1, *ends])]


def lowest(size: int) -> int:
    return size.low if isinstance(size, Size) else size


def formula_of(size: int) -> Formula:
    return size.formula if isinstance(size, Size) else size


def ceil_div(a: int, b: int) -> int:
    if isinstance(a, Size):
        return a if b == 1 else Size(-(-a.low // b), -(-a // b), ("ceil", a.formula, b))
    return -(-a // b)


def shifted(size: int, by: int) -> int:
    if not isinstance(size, Size) or not by:
        return size if isinstance(size, Size) else size + by
    return Size(size.low + by, int(size) + by, ("+", size.formula, by))


def checked_formula(formula: Any, names: Any) -> Formula:
    """From a file, where tuples are lists."""
    if isinstance(formula, list | tuple) and len(formula) == 3 and formula[0] in ("*", "ceil"):
        return formula[0], checked_formula(formula[1], names), checked_formula(formula[2], names)
    if isinstance(formula, list | tuple) and len(formula) == 3 and formula[0] == "+":
        return "+", checked_formula(formula[1], names), whole_number("a number in a grid", formula[2], -(2**40))
    if isinstance(formula, str) and formula not in names:
        raise InputError(f"a launch's grid depends on {formula!r}, which is not among its scalars")
    return formula if isinstance(formula, str) else whole_number("a number in a grid", formula, 1)


def evaluate(formula: Formula, sizes: Mapping[str, int]) -> int:
    if not isinstance(formula, tuple):
        return sizes[formula] if isinstance(formula, str) else formula
    value: int = OPERATIONS[formula[0]][0](evaluate(formula[1], sizes), evaluate(formula[2], sizes))
    return value


def size_name(number: int) -> str:
    """What a model's formulas and generated kernels call one of its sizes."""
    return f"size{number}"


def names_in(formula: Formula) -> set[str]:
    if isinstance(formula, tuple):
        return names_in(formula[1]) | names_in(formula[2])
    return {formula} if isinstance(formula, str) else set()


def in_c(formula: Formula, variables: Mapping[str, str]) -> str:
    """`variables` has an expression of type long long for each name."""
    if not isinstance(formula, tuple):
        return variables[formula] if isinstance(formula, str) else str(formula)
    return OPERATIONS[formula[0]][1].format(*(in_c(each, variables) for each in formula[1:]))


def size_keys(shape: Sequence[int]) -> dict[int, tuple[Range, int]]:
    """For each axis that varies, a key that it shares with those that vary with it.

    Equal Ranges in different inputs vary together. Within one input, only the very same object does.
    """
    objects: dict[Range, list[int]] = {}
    keys = {}
    for axis, size in enumerate(shape):
        if isinstance(size, Range) and size.low < size.high:
            alike = objects.setdefault(size, [])
            alike += [id(size)] * (id(size) not in alike)
            keys[axis] = size, alike.index(id(size))
    return keys
