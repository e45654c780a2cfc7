"""What the generated operators share: how one is registered and called, and the simplest ways to make a tensor."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gputune.core.symbols import Dim, same
from gputune.graph.operators import Dims, broadcast
from gputune.plan.generated.code import Code, Position, Tensor, stored, weight
from gputune.plan.generated.types import converted, element_of, literal, wide


@dataclass(frozen=True)
class Call:
    """A node, with the shapes of its results."""

    name: str
    attributes: Mapping[str, Any]
    shapes: Sequence[Dims]
    dtype: str

    @property
    def shape(self) -> Dims:
        return self.shapes[0]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)


# Each is a function of a Call and its inputs, which raises ValueError to refuse them.
OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*ops: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS.update(dict.fromkeys(ops, build))
        return build

    return register


def require_kind(x: Tensor, *kinds: str) -> None:
    if element_of(x.dtype).kind not in kinds:
        raise ValueError(f"it does not take {x.dtype}")


def scalar(value: Any, dtype: str) -> Tensor:
    return Tensor((), dtype, lambda code, at: literal(value, dtype), number=value)


def constant(array: Any) -> Tensor:
    """One number is compiled in, and what an array only repeats is stored once."""
    distinct = array[(*(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides), ...)]
    if distinct.size == 1:
        return expanded(scalar(distinct.item(), array.dtype.name), array.shape)
    return expanded(weight(distinct), array.shape)


def moved(x: Tensor, shape: Dims, source: Callable[[Code, tuple[str, ...]], Sequence[str]], *more: Tensor) -> Tensor:
    """`source` gives the coordinates in x for those in the result."""
    return Tensor(shape, x.dtype, lambda code, at: code.value(x, source(code, code.coordinates(at))), (x, *more))


def reshaped(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if not same(math.prod(shape), x.count):
        raise ValueError(f"{list(x.shape)} cannot take the shape {list(shape)}")
    if shape == x.shape:
        return x
    if x.number is not None:
        return replace(x, shape=shape)
    if x.storage and x.is_stored:
        return stored(x.storage, shape, x.dtype)
    if x.storage and x.order and [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        ranks = (rank for rank, size in zip(x.order, x.shape, strict=True) if size != 1)
        lying = np.argsort([-1 if size == 1 else next(ranks) for size in shape], stable=True)
        return transposed(stored(x.storage, tuple(shape[at] for at in lying), x.dtype), np.argsort(lying).tolist())
    return Tensor(shape, x.dtype, lambda code, at: code.value(x, Position(x.shape, code.number(at))), (x,))


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(len(x.shape))):
        raise ValueError(f"{list(order)} is no order of {len(x.shape)} axes")
    shape = tuple(x.shape[axis] for axis in order)
    overall = tuple((x.order or range(len(order)))[axis] for axis in order)
    long = [axis for axis, size in zip(overall, shape, strict=True) if size != 1]
    if x.storage and long == sorted(long):
        return stored(x.storage, shape, x.dtype)
    result = moved(x, shape, lambda code, at: [at[list(order).index(axis)] for axis in range(len(order))])
    result.storage, result.order = x.storage, overall if x.storage else None
    return result


def _spread(code: Code, x: Tensor, at: Position) -> str:
    """The element of x that broadcasts to a position."""
    if x.shape == at.shape:
        return code.value(x, at)
    places = code.coordinates(at)[len(at.shape) - len(x.shape) :] if x.count != 1 else x.shape
    return code.value(x, ["0" if size == 1 else place for size, place in zip(x.shape, places, strict=True)])


def expanded(x: Tensor, shape: Dims) -> Tensor:
    if not same(broadcast(x.shape, shape), shape):
        raise ValueError(f"{list(x.shape)} does not broadcast to {list(shape)}")
    if x.count == math.prod(shape):
        return reshaped(x, shape)
    return Tensor(shape, x.dtype, lambda code, at: _spread(code, x, at), (x,))


def mapped(formula: str, *operands: Tensor | float, dtype: str | None = None) -> Tensor:
    """A C expression in {0}, {1} and so on, where {f} ends a function's name. By default it is not rounded."""
    computing = wide(next(each for each in operands if isinstance(each, Tensor)).dtype)
    sources = [each if isinstance(each, Tensor) else scalar(each, computing) for each in operands]
    suffix = "f" if computing == "float32" else ""

    def element(code: Code, at: Position) -> str:
        return formula.format(*[_spread(code, source, at) for source in sources], f=suffix)

    return Tensor(broadcast(*(source.shape for source in sources)), dtype or computing, element, sources, 1)


def cast(x: Tensor, dtype: str, saturates: bool = True) -> Tensor:
    if x.dtype == dtype:
        return x
    return Tensor(x.shape, dtype, lambda code, at: converted(code.value(x, at), x.dtype, dtype, saturates), (x,), 1)


def table(values: Any, dtype: str) -> Tensor:
    return weight(np.array(values, dtype))
