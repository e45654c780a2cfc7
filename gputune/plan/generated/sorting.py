"""Sorting, and the scatters that rest on it.

A key has 32 bits to sort by above the 32 bits of its entry's number, so that equal entries keep their order. Blocks
sort runs of keys, and pairs of runs are then merged. No run keeps more keys than are wanted.
"""

import math
from collections.abc import Callable

from gputune.core.ranges import ceil_div
from gputune.core.symbols import Dim, ends
from gputune.plan.generated.code import Code, Position, Tensor
from gputune.plan.generated.moves import counting, padded, sliced
from gputune.plan.generated.operator import Call, cast, mapped, moved, require_kind, reshaped, scalar
from gputune.plan.generated.procedures import PROCEDURES, Launches
from gputune.plan.generated.types import element_of, wide

LONGEST_RUN = 2048
LAST_KEY = 2**64 - 1
# A NaN is the largest, and the two zeros are equal.
FLOAT_DIGIT = "{0} != {0} ? ~0u : {1} > 0x80000000u ? ~{1} : {1} | 0x80000000u"
COMBINING = {"add": "plus", "mean": "plus", "mul": "times", "max": "larger", "min": "smaller"}


def _leading(code: Code, low: str, high: str, most: int, holds: Callable[[str], str]) -> str:
    """By bisection, the first index from `low` to `high` at which a test fails. They are at most `most` apart."""
    for bit in reversed(range(most.bit_length())):
        probe = code.index(f"{low} + {2**bit - 1}")
        passes = code.choice("bool", f"{probe} < {high}", lambda: holds(probe), lambda: "false")  # noqa: B023 (called at once)
        low = code.index(f"{passes} ? {probe} + 1 : {low}")
    return low


def _below(code: Code, number: str, limit: Dim) -> str:
    """The low bits of a number as an index. It is held within the limit, as a kernel is checked on random numbers."""
    return code.index(f"smaller<long long>(unsigned({number}), {limit} - 1)")


def _merged(runs: Tensor, wanted: int) -> Tensor:
    """Of rows × runs × keys."""
    rows, count, length = runs.shape

    def element(code: Code, position: Position) -> str:
        row, pair, at = code.coordinates(position)

        def key(side: int, index: str) -> str:
            run, index = code.index(f"2 * {pair} + {side}"), code.index(index)
            is_there = f"{run} < {count} && {index} < {length}"
            return code.choice(runs.c_type, is_there, lambda: code.value(runs, (row, run, index)), lambda: "~0ull")

        low, high = code.index(f"larger<index_t>({at} - {length}, 0)"), code.index(f"smaller<index_t>({at}, {length})")
        taken = _leading(code, low, high, length, lambda i: f"{key(0, i)} <= {key(1, f'{at} - 1 - {i}')}")
        return f"smaller({key(0, taken)}, {key(1, f'{at} - {taken}')})"

    return Tensor((rows, ceil_div(count, 2), min(2 * length, wanted)), runs.dtype, element, (runs,))


def _sorted(launches: Launches, digits: Tensor, wanted: Dim) -> Tensor:
    """The smallest keys of each row. A row whose length varies is padded to its largest."""
    (rows, length), most = digits.shape, ends(wanted)[1]
    if (longest := ends(length)[1]) >= 2**31:
        raise ValueError("its axis is past the limit of 2^31 entries")
    run = min(LONGEST_RUN, 1 << (longest - 1).bit_length())
    count, kept = ceil_div(longest, run), min(run, most)
    keys = mapped("(unsigned long long){0} << 32 | {1}", digits, counting(digits.shape, 1), dtype="uint64")
    keys = padded(keys, (rows, count * run), (0, 0), scalar(LAST_KEY, "uint64"))
    constants = {"THREADS": min(max(run // 2, 32), 512), "RUN": run, "KEPT": kept}
    runs = launches.run(
        "sort", constants, {"keys": keys}, {"blocks": rows * count}, lambda _: (kept,), "uint64", 8 * run
    )
    runs = reshaped(runs, (rows, count, kept))
    while runs.shape[1] > 1:
        runs = launches.stored(_merged(runs, most))
    return sliced(reshaped(runs, (rows, runs.shape[2])), (rows, wanted), {1: (0, 1)})


def _digits(x: Tensor) -> list[Tensor]:
    """Of 32 bits each, the lowest first, which are in the order of the numbers."""
    require_kind(x, "float", "int", "bool")
    if x.c_type == "float":
        return [mapped(FLOAT_DIGIT, x, mapped("__float_as_int({0})", x, dtype="uint32"), dtype="uint32")]
    top = " ^ 0x80000000u" * x.dtype.startswith("int")
    formulas = ("unsigned({0})", "unsigned({0} >> 32)" + top) if "64" in x.dtype else ("unsigned({0})" + top,)
    return [mapped(formula, x, dtype="uint32") for formula in formulas]


def _taken(x: Tensor, keys: Tensor) -> Tensor:
    return moved(x, keys.shape, lambda code, at: (at[0], _below(code, code.value(keys, at), x.shape[1])), keys)


def _order(launches: Launches, call: Call, x: Tensor) -> Tensor:
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    digits = [mapped("~{0}", each) if call.get("largest") else each for each in _digits(reshaped(x, (rows, length)))]
    if len(digits) == 1:
        keys = _sorted(launches, digits[0], call.get("k"))
    else:
        by_low = _sorted(launches, digits[0], length)
        keys = _taken(by_low, _sorted(launches, _taken(digits[1], by_low), call.get("k")))
    return mapped("unsigned({0})", keys, dtype="int64")


def _scatter_rows(launches: Launches, call: Call, x: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    """Each element gathers its updates in their order, so the result is the same on every run."""
    (rows, _), (count,), reduction = x.shape, places.shape, call.get("reduction")
    keys = _sorted(launches, reshaped(cast(places, "uint32"), (1, count)), count)

    def first_of(code: Code, position: Position) -> str:
        row = code.coordinates(position)[0]
        return _leading(
            code, "0", str(count), ends(count)[1], lambda at: f"{code.value(keys, ('0', at))} >> 32 < {row}"
        )

    starts = launches.stored(Tensor((rows + 1,), "int32", first_of, (keys,)))
    is_whole = element_of(x.dtype).kind == "int" and reduction == "mean"
    dtype = x.dtype if reduction == "none" else "int64" if is_whole else wide(x.dtype)
    c_type = element_of(dtype).computed

    def element(code: Code, position: Position) -> str:
        row, column = code.coordinates(position)
        first, end = (_below(code, code.value(starts, [code.index(f"{row} + {at}")]), count + 1) for at in (0, 1))

        def update(at: str) -> str:
            return code.value(updates, (_below(code, code.value(keys, ("0", code.index(at))), count), column))

        if reduction == "none":
            return code.choice(
                c_type, f"{first} < {end}", lambda: update(f"{end} - 1"), lambda: code.value(x, position)
            )
        many = code.index(f"larger<index_t>({end} - {first}, 0)")
        total = code.fold(
            c_type, COMBINING[reduction], code.value(x, position), many, lambda i: update(f"{first} + {i}")
        )
        terms = code.let(c_type, f"{many} + 1")
        if is_whole:  # it rounds down
            total = f"({total} - signed_like({total} % {terms}, {terms}))"
        return f"{total} / {terms}" if reduction == "mean" else total

    return launches.stored(cast(Tensor(x.shape, dtype, element, (x, starts, keys, updates), partial=True), x.dtype))


PROCEDURES |= {"Order": _order, "ScatterRows": _scatter_rows}
