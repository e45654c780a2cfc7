"""Writing to a cache in place, and finding how much of one a mask lets attention see."""

import math

from gputune.core.symbols import Dim, same
from gputune.graph.operators import Dims, axis_of, replaced
from gputune.plan.generated.code import Code, Position, Storage, Tensor, stored
from gputune.plan.generated.moves import counting, padded
from gputune.plan.generated.operator import cast, mapped, reshaped, scalar
from gputune.plan.generated.reductions import reduced
from gputune.plan.plan import FAULT_BYTES

FULL = "the cache is full: a write's index lies outside it"


def checked_start(start: Tensor, count: Dim, capacity: Dim, wraps: bool) -> Tensor:
    """Where `count` rows go. If they do not fit, that is reported, and it is negative."""
    fault, start = Storage("zeroed", FAULT_BYTES, FULL), reshaped(start, ())

    def element(code: Code, at: Position) -> str:
        first = code.value(start, ())
        first = f"({first} < 0 ? {first} + {capacity} : {first})" if wraps else first
        fits = code.let("bool", f"{first} >= 0 && {first} <= {capacity} - {count}")
        code.index(f"checked(int(!{fits}), 1, {code.parameter(fault, 'int')})")
        return f"{fits} ? {first} : -1"

    return Tensor((), "int64", element, (start, stored(fault, (), "int32")))


def cache_write(cache: Tensor, rows: Tensor, start: Tensor, axis: int, wraps: bool = False) -> Tensor:
    """The rows, each element with its place in the cache."""
    axis = axis_of(axis, len(cache.shape))
    if rows.dtype != cache.dtype or not same(replaced(rows.shape, axis, 0), replaced(cache.shape, axis, 0)):
        raise ValueError(f"rows of shape {list(rows.shape)} do not fit a cache of shape {list(cache.shape)}")
    start = checked_start(start, rows.shape[axis], cache.shape[axis], wraps)

    def place(code: Code, position: Position) -> str:
        at, first = code.coordinates(position), code.value(start, ())
        own = Position(cache.shape, None, replaced(at, axis, code.index(f"index_t({first}) + {at[axis]}")))
        return f"{first} < 0 ? -1 : {code.number(own)}"

    return Tensor(rows.shape, rows.dtype, lambda code, at: code.value(rows, at), (rows, start), place=place)


def hiding_the_rest(mask: Tensor, shape: Dims) -> Tensor:
    """With more keys, which it hides."""
    return padded(mask, shape, [0] * len(shape), scalar(False if mask.dtype == "bool" else -math.inf, mask.dtype))


def seen_length(mask: Tensor) -> Tensor:
    """How many keys there are up to the last that any query sees."""
    shape, last = mask.shape, len(mask.shape) - 1
    seen = mask if mask.dtype == "bool" else mapped("{0} != -INFINITE", mask, dtype="bool")
    seen = reduced(seen, range(last), "larger") if math.prod(shape[:-1]) != 1 else seen
    ends = mapped("{0} ? {1} + 1 : 0", seen, counting(shape[-1:], 0), dtype="int64")
    return reshaped(cast(reduced(ends, [last], "larger"), "int32"), (1,))
