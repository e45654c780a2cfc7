"""Sizes as SymPy expressions, and the guards under which code that looked at them holds."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gputune.core.errors import InputError
from gputune.core.ranges import Formula, evaluate, in_c, names_in, size_name

Bounds = tuple[tuple[int, int], ...]  # each size's lowest and highest
Dim = Any  # an int, or a Sym
T = TypeVar("T")

MOST_PARTS = 16  # into which the guards may cut a range
LONGEST_PERIOD = 256
MOST_POINTS = 2**20  # at which a formula is evaluated to find its ends


class Limit(NamedTuple):
    """Two sizes that add up to at most `total`, as the new tokens and the past ones in a cache do."""

    first: int
    second: int
    total: int

    def within(self, bounds: Bounds) -> Bounds:
        """Without the values that no value of the other size allows."""
        for one, other in ((self.first, self.second), (self.second, self.first)):
            bounds = _with(bounds, one, bounds[one][0], min(bounds[one][1], self.total - bounds[other][0]))
        return bounds


class Split(BaseException):
    """Starts the work again within narrower bounds. It is no error, so no handler of errors may catch it."""

    def __init__(self, axis: int, lowest: int, cause: str, is_fixed: bool = False, period: int = 0) -> None:
        self.axis, self.lowest, self.cause, self.is_fixed = axis, lowest, cause, is_fixed
        self.period = period  # after which the test's answers repeat, if they do


class Undecided(Exception):
    """A test has different answers within the bounds."""


class TooManyParts(InputError):
    pass


class Sym:
    """A whole number that follows the sizes of a Scope. It stands in for an int.

    A test gives the answer at the scope's hint, and adds a guard unless that answer holds throughout the bounds.
    `==` only says whether two are the same expression, except against 0 and 1; `same` tests their values.
    `int()` fixes the sizes that it follows.
    """

    __slots__ = ("expr", "scope")

    def __init__(self, expr: Any, scope: "Scope") -> None:
        self.expr, self.scope = expr, scope

    def _apply(self, op: str, a: Dim, b: Dim) -> Dim:
        if not all(isinstance(each, Sym | int | np.integer) for each in (a, b)):
            return getattr(operator, op)(*(int(each) if isinstance(each, Sym) else each for each in (a, b)))
        if op == "floordiv" and b < 0:
            a, b = -a, -b
        expr = _combined(op, *(each.expr if isinstance(each, Sym) else int(each) for each in (a, b)))
        return int(expr) if expr.is_Integer else Sym(expr, self.scope)

    def __add__(self, other: Dim) -> Dim:
        return self._apply("add", self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self._apply("mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return -self if self < 0 else self

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return self._apply("floordiv", self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self._apply("floordiv", other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __pow__(self, other: Any) -> Any:
        return math.prod([self] * other) if isinstance(other, int) and other >= 0 else int(self) ** other

    def __ge__(self, other: Dim) -> bool:
        return self.scope.is_at_least_zero(self - other)

    def __le__(self, other: Dim) -> bool:
        return self.scope.is_at_least_zero(other - self)

    def __gt__(self, other: Dim) -> bool:
        return not self <= other

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Sym):
            return bool(self.expr == other.expr)
        return isinstance(other, int) and other in (0, 1) and same(self, other)

    def __hash__(self) -> int:
        return hash(self.expr)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        name = min(names_in(formula(self)))
        cause = f"{self.scope.place}it needs one value of {self.scope.labels[name]}"
        value = self.scope.hint[name] if self.scope.keeps_guards else self.scope.bounds[name][1]
        raise Split(list(self.scope.bounds).index(name), value, cause, is_fixed=True)

    def __str__(self) -> str:
        """In C, over the variables size0, size1 and so on."""
        return f"({in_c(formula(self), {name: name for name in self.scope.bounds})})"

    def __repr__(self) -> str:
        import sympy

        return str(self.expr.xreplace({s: sympy.Symbol(self.scope.labels[s.name]) for s in self.expr.free_symbols}))


class Scope:
    """The sizes that vary. With a `hint`, guards are kept; with none, a guard raises Split."""

    def __init__(
        self,
        labels: Sequence[str] = (),
        bounds: Bounds = (),
        hint: Sequence[int] | None = None,
        limit: Limit | None = None,
        multiples: Sequence[int] = (),
    ) -> None:
        names = list(map(size_name, range(len(bounds))))
        self.box, self.limit = bounds, limit
        self.labels = dict(zip(names, labels, strict=True))
        self.bounds = dict(zip(names, bounds, strict=True))
        self.hint = dict(zip(names, (high for _, high in bounds) if hint is None else hint, strict=True))
        if limit:
            self.hint[names[limit.second]] = min(bounds[limit.second][1], limit.total - bounds[limit.first][1])
        self.guards: dict[Formula, None] = {}  # each is at least zero
        self.place = ""  # for messages: what is being worked on
        self.keeps_guards, self._is_proving = hint is not None, False
        self.multiples = tuple(multiples) or (1,) * len(names)  # of which each size is one
        self.sizes = [self._symbol(name) // step * step for name, step in zip(names, self.multiples, strict=True)]

    def holds(self, sizes: Sequence[int]) -> bool:
        named = dict(zip(self.bounds, sizes, strict=False))
        inside = all(low <= size <= high for size, (low, high) in zip(sizes, self.box, strict=True))
        return inside and all(evaluate(guard, named) >= 0 for guard in self.guards)

    def is_at_least_zero(self, size: Dim) -> bool:
        low, high = ends(size)
        if low >= 0 or high < 0:
            return low >= 0
        if self._is_proving:
            raise Undecided
        answer = hinted(size) >= 0
        guard = size if answer else -1 - size
        if not self.keeps_guards:
            axis, lowest = self._edge(guard)
            cause = f"{self.place}it depends on whether {guard!r} >= 0"
            raise Split(axis, lowest, cause, period=self._period(guard, size_name(axis)))
        self.guards[formula(guard)] = None
        return answer

    @contextmanager
    def proving(self, **highest: int) -> Iterator[list[Dim]]:
        """Gives further unknowns, from zero up. Meanwhile a test raises Undecided where it would add a guard."""
        before, self._is_proving = self.bounds, True
        self.bounds = before | {name: (0, high) for name, high in highest.items()}
        try:
            yield list(map(self._symbol, highest))
        finally:
            self.bounds, self._is_proving = before, False

    def _symbol(self, name: str) -> Dim:
        low, high = self.bounds[name]
        if low == high:
            return low
        import sympy

        return Sym(sympy.Symbol(name, integer=True), self)

    def _period(self, guard: Sym, name: str) -> int:
        sizes = self.hint[name] + np.arange(4 * LONGEST_PERIOD)
        answers = np.asarray(evaluate(formula(guard), self.hint | {name: sizes})) >= 0  # type: ignore[arg-type]
        periods = range(2, LONGEST_PERIOD + 1) if answers.any() and not answers.all() else ()
        return next((period for period in periods if (answers[period:] == answers[:-period]).all()), 0)

    def _edge(self, guard: Sym) -> tuple[int, int]:
        """An axis, and the lowest size on it down to which the guard's answer is that at the highest."""
        axes = [(at, name) for at, name in enumerate(self.bounds) if name in names_in(formula(guard))]
        for at, name in axes:
            low, high = self.bounds[name]
            sizes = np.arange(high, max(low - 1, high - MOST_POINTS), -1)
            answers = np.asarray(evaluate(formula(guard), self.hint | {name: sizes})) >= 0  # type: ignore[arg-type]
            if (others := sizes[answers != answers[0]]).size:
                return at, int(others[0]) + 1
        at, name = max(axes, key=lambda axis: np.ptp(self.bounds[axis[1]]))
        return at, sum(self.bounds[name]) // 2 + 1


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes, or two shapes, have the same values."""
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    difference = a - b
    return bool(difference >= 0 and difference <= 0 if hinted(difference) <= 0 else difference <= 0)


def divides(a: Dim, b: Dim) -> bool:
    """At all sizes."""
    rest = b % a
    return not isinstance(rest, Sym) and rest == 0


def formula(size: Dim) -> Formula:
    return _formula(size.expr) if isinstance(size, Sym) else int(size)


def hinted(size: Dim) -> int:
    return evaluate(formula(size), dict.fromkeys(size.scope.bounds, 0) | size.scope.hint) if varies(size) else size


def varies(*sizes: Dim) -> bool:
    return any(isinstance(size, Sym) for size in sizes)


def ends(size: Dim) -> tuple[int, int]:
    """Bounds on its values. They are exact, but for a square or a quotient of very wide ranges."""
    if not isinstance(size, Sym):
        return size, size
    bounds, limit = {name: size.scope.bounds[name] for name in sorted(names_in(formula(size)))}, size.scope.limit
    low, high = _ends(size.expr, tuple(bounds.items()))
    if limit and {first := size_name(limit.first), second := size_name(limit.second)} <= bounds.keys():
        bounds[second] = bounds[first][0] + bounds[second][0], limit.total
        with suppress(ZeroDivisionError):  # where the sum is no more than the first size, the second is no divisor
            by_sum = _ends(_with_sum(size.expr, first, second), tuple(bounds.items()))
            low, high = max(low, by_sum[0]), min(high, by_sum[1])
    return low, high


def most_elements(shape: Sequence[Dim]) -> int:
    return math.prod(ends(size)[1] for size in shape)


def around(labels: Sequence[str], bounds: Bounds, hint: Sequence[int], work: Callable[[Scope], T]) -> tuple[Scope, T]:
    """The work's result at the hint, and a scope that says where else it holds."""
    while True:
        try:
            return (scope := Scope(labels, bounds, hint)), work(scope)
        except Split as split:
            bounds = _with(bounds, split.axis, split.lowest, split.lowest)


def throughout(
    labels: Sequence[str], bounds: Bounds, work: Callable[[Scope], T], limit: Limit | None = None
) -> list[T]:
    """The work's results on parts of the bounds, such that it needs no guard in any.

    Where the work fails between the multiples of some number, as a U-Net's does, it is done for those alone.
    """
    multiples = [1] * len(bounds)
    results: list[T] = []
    is_narrow = math.prod(high - low + 1 for low, high in bounds) <= MOST_PARTS
    for box in ones_apart(bounds):
        waiting, count = [box], 1
        while waiting:
            part = limit.within(waiting.pop()) if limit else waiting.pop()
            part = tuple((-(-low // m) * m, high // m * m) for (low, high), m in zip(part, multiples, strict=True))
            if any(low > high for low, high in part):
                continue
            try:
                results.append(work(Scope(labels, part, limit=limit, multiples=multiples)))
            except Split as split:
                (low, high), known = part[split.axis], multiples[split.axis]
                step, below = math.lcm(known, split.period), (split.lowest - 1) // known * known
                if step > known and high % step == 0 and _fails(labels, _with(part, split.axis, below, below), work):
                    multiples[split.axis] = step
                    waiting.append(part)
                    continue
                count += 1
                if not is_narrow and count + (high - low - 1 if split.is_fixed else 0) > MOST_PARTS:
                    raise TooManyParts(split.cause) from None
                waiting += [_with(part, split.axis, low, split.lowest - 1), _with(part, split.axis, split.lowest, high)]
    return results


def _fails(labels: Sequence[str], bounds: Bounds, work: Callable[[Scope], object]) -> bool:
    """At the highest sizes."""
    try:
        work(Scope(labels, tuple((high, high) for _, high in bounds)))
    except InputError:
        return True
    return False


def ones_apart(bounds: Bounds) -> list[Bounds]:
    """A size of 1 changes what broadcasts and fuses, so it gets a part of its own. The largest part comes first."""
    return list(itertools.product(*([(2, high), (1, 1)] if low == 1 < high else [(low, high)] for low, high in bounds)))


def _with(bounds: Bounds, axis: int, low: int, high: int) -> Bounds:
    return (*bounds[:axis], (low, high), *bounds[axis + 1 :])


@functools.lru_cache(2**14)
def _combined(op: str, a: Any, b: Any) -> Any:
    import sympy

    if op == "floordiv":
        return sympy.floor(sympy.expand(sympy.cancel(sympy.sympify(a) / b)))
    return sympy.expand(getattr(operator, op)(a, b))


@functools.lru_cache(2**14)
def _with_sum(expr: Any, first: str, second: str) -> Any:
    """In which the second size stands for the sum of the two."""
    named = {symbol.name: symbol for symbol in expr.free_symbols}
    return expr.xreplace({named[second]: named[second] - named[first]}).expand()


@functools.lru_cache(2**14)
def _formula(expr: Any) -> Formula:
    if expr.is_Integer or expr.is_Symbol:
        return int(expr) if expr.is_Integer else str(expr.name)
    if not (expr.is_Add or expr.is_Mul or expr.is_Pow):
        above, below = (_formula(part.expand()) for part in expr.args[0].as_numer_denom())
        return "floor", above, below
    parts = map(_formula, [expr.base] * int(expr.exp) if expr.is_Pow else expr.args)
    return functools.reduce(lambda a, b: ("+" if expr.is_Add else "*", a, b), parts)


@functools.lru_cache(2**14)
def _ends(expr: Any, bounds: tuple[tuple[str, tuple[int, int]], ...]) -> tuple[int, int]:
    import sympy

    is_linear = not expr.has(sympy.floor, sympy.Pow)  # in each size, so that its ends lie at the corners
    if not is_linear and math.prod(high - low + 1 for _, (low, high) in bounds) > MOST_POINTS:
        return _interval(_formula(expr), dict(bounds))
    axes = (np.array(span if is_linear else range(span[0], span[1] + 1), object) for _, span in bounds)
    values = evaluate(_formula(expr), dict(zip(dict(bounds), np.meshgrid(*axes, sparse=True), strict=True)))
    return int(np.min(values)), int(np.max(values))


def _interval(part: Formula, bounds: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    if not isinstance(part, tuple):
        return bounds[part] if isinstance(part, str) else (part, part)
    a, b = (_interval(each, bounds) for each in part[1:])
    b = (max(1, b[0]), b[1]) if part[0] == "floor" else b
    corners = [evaluate((part[0], *pair), {}) for pair in itertools.product(a, b)]
    return min(corners), max(corners)
