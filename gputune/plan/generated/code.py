"""A tensor that is not computed yet, and the C statements that compute one of its elements."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gputune.core.symbols import Dim, most_elements
from gputune.graph.operators import Dims
from gputune.plan.generated.types import element_of


@dataclass(eq=False)
class Storage:
    """Memory that has no address yet. `content` is a weight's array, an input's number or a check's message."""

    pool: str
    nbytes: int
    content: Any = None


class Position(NamedTuple):
    """An element, by its number or by its coordinates. Either is a C expression."""

    shape: Dims
    number: str | None = None
    coordinates: tuple[str, ...] | None = None


class Digit(NamedTuple):
    """number // below % size. The first has no size."""

    number: str
    below: Dim
    size: Dim | None


class Joined(NamedTuple):
    """high * size + low, where low is less than the size."""

    high: str
    size: Dim
    low: str


@dataclass(eq=False)
class Tensor:
    shape: Dims
    dtype: str
    element: Callable[["Code", Position], str]
    sources: Sequence["Tensor"] = ()
    work: int = 0  # its own operations for an element; moving takes none
    rereads: bool = False  # it reads an element of a source many times, though it has no more elements
    partial: bool = False  # each of its elements comes from only one of its sources
    number: Any = None  # where it is one known number
    team: int = 0  # if it has a reduction, how many threads should share that
    # Where it only shows stored elements. Its axes are those of the storage, in this order.
    storage: Storage | None = None
    order: tuple[int, ...] | None = None
    # Where its elements go into a larger tensor: each one's number there, or -1 for nowhere.
    place: Callable[["Code", Position], str] | None = None

    def __post_init__(self) -> None:
        element_of(self.dtype)
        if any(size < 0 for size in self.shape):
            raise ValueError(f"its result has the shape {list(self.shape)}")

    @property
    def count(self) -> Dim:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return most_elements(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def is_stored(self) -> bool:
        """Contiguously."""
        return self.storage is not None and self.order is None

    @property
    def c_type(self) -> str:
        return element_of(self.dtype).computed


def stored(storage: Storage, shape: Dims, dtype: str) -> Tensor:
    element = element_of(dtype)

    def read(code: Code, at: Position) -> str:
        code.itemsizes[storage] = np.dtype(dtype).itemsize
        bits = f"load<{element.stored}>({code.parameter(storage, 'const ' + element.stored)} + {code.number(at)})"
        return f"{element.codec}::value({bits})" if element.codec else bits

    return Tensor(shape, dtype, read, storage=storage)


def weight(array: Any) -> Tensor:
    return stored(Storage("weight", array.nbytes, array), array.shape, array.dtype.name)


class Code:
    """A kernel's body. An expression is computed once in each scope."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.parameters: dict[Storage, tuple[str, str]] = {}  # each one's name, and the type that it points to
        self.reach = 0  # the most elements that an index counts
        self.itemsizes: dict[Storage, int] = {}  # of those that it loads from
        self.origins: dict[str, Digit | Joined] = {}  # of the variables that are coordinates, or numbers made of them
        self.shared_counts: list[Dim] = []  # the lengths of the folds that a team may share
        self._scopes: list[dict[Hashable, Any]] = [{}]

    def parameter(self, storage: Storage, c_type: str) -> str:
        return self.parameters.setdefault(storage, (f"x{len(self.parameters)}", c_type))[0]

    def let(self, c_type: str, expression: str) -> str:
        return str(self._once((c_type, expression), lambda: self._declare(f"const {c_type}", expression)))

    def index(self, expression: object) -> str:
        text = str(expression)
        return text if text.isalnum() else self.let("index_t", text)

    def value(self, tensor: Tensor, at: Position | Sequence[str]) -> str:
        place = at if isinstance(at, Position) else Position(tensor.shape, None, tuple(at))
        self.reach = max(self.reach, most_elements(tensor.shape))
        return str(self._once((tensor, place), lambda: self.let(tensor.c_type, tensor.element(self, place))))

    def coordinates(self, at: Position) -> tuple[str, ...]:
        if at.coordinates is not None:
            return at.coordinates
        sizes = tuple(size for size in at.shape if size != 1)
        digits = iter(self._once(("digits", at.number, sizes), lambda: self._digits(str(at.number), sizes)))
        return tuple("0" if size == 1 else next(digits) for size in at.shape)

    def number(self, at: Position) -> str:
        if at.coordinates is None:
            return str(at.number)
        kept = [(digit, size) for digit, size in zip(at.coordinates, at.shape, strict=True) if size != 1]
        digits, sizes = tuple(digit for digit, _ in kept), tuple(size for _, size in kept)

        def joined() -> str:
            total = digits[0] if digits else "0"
            for digit, size in kept[1:]:
                total = self._derived(f"{total} * {size} + {digit}", Joined(total, size, digit))
            self._scopes[-1]["digits", total, sizes] = digits
            return total

        return str(self._once(("number", digits, sizes), joined))

    def choice(self, c_type: str, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """Only the chosen side is computed, so the other's indices may lie outside their tensors."""
        result = self._declare(c_type, "0")
        for opening, side in ((f"if ({condition})", then), ("else", otherwise)):
            with self._block(opening):
                self._add(f"{result} = {side()};")
        return result

    def fold(
        self, c_type: str, combine: str, start: str, count: Dim, item: Callable[[str], str], shared: bool = False
    ) -> str:
        """The items from 0 to `count`, combined by a function of generated.cuh. A team may share them."""
        total, step = self._declare(c_type, start), f"i{len(self.lines)}"
        first, stride = ("member", "TEAM") if shared else ("0", "1")
        with self._block(f"for (index_t {step} = {first}; {step} < {count}; {step} += {stride})"):
            self._add(f"{total} = {combine}<{c_type}>({total}, {item(step)});")
        if not shared:
            return total
        self.shared_counts.append(count)
        return self.let(c_type, f"across_team({total}, []({c_type} a, {c_type} b) {{ return {combine}(a, b); }})")

    def _digits(self, number: str, sizes: Dims) -> tuple[str, ...]:
        rest, digits, below = number, [], 1
        for size in reversed(sizes[1:]):
            digits.append(self._derived(f"modulo({rest}, {size})", Digit(number, below, size)))
            below *= size
            rest = self._derived(f"quotient({rest}, {size})", Digit(number, below, None))
        found = (rest, *reversed(digits))[: len(sizes)]
        self._scopes[-1]["number", found, sizes] = number
        return found

    def _derived(self, expression: str, origin: Digit | Joined) -> str:
        self.origins.setdefault(name := self.index(expression), origin)
        return name

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        made = self._scopes[-1][key] = make()
        return made

    def _declare(self, c_type: str, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self._add(f"{c_type} {name} = {expression};")
        return name

    def _add(self, line: str) -> None:
        self.lines.append("    " * (len(self._scopes) - 1) + line)

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        self._add(opening + " {")
        self._scopes.append({})
        yield
        self._scopes.pop()
        self._add("}")
