"""Operators that combine many elements along axes: sums and extremes, norms, and small products."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from gputune.core.ranges import ceil_div
from gputune.core.symbols import Dim, ends, hinted, most_elements, varies
from gputune.graph.operators import axis_of
from gputune.plan.generated.code import Code, Position, Tensor
from gputune.plan.generated.kernel import CHEAP, parts
from gputune.plan.generated.moves import counting, padded, size_of
from gputune.plan.generated.operator import Call, cast, mapped, operator, require_kind, reshaped, transposed
from gputune.plan.generated.sharing import LARGE, THREADS
from gputune.plan.generated.types import element_of, literal, wide

MANY_RESULTS = 2**14  # enough to fill a GPU with a thread for each
# A large reduction is done in parts. Along rows a block takes each part, and down columns a thread does.
ROW_PARTS, SHORTEST_ROW_PART = 640, 4096
COLUMN_PARTS, SHORTEST_COLUMN_PART = 160 * 1024, 8
LONG = 2**15  # terms, which are too many for one block however few the results
LONGEST_SCAN = 2**15  # each of a running sum's results is added up afresh


def neutral(combine: str, dtype: str) -> str:
    """What leaves any value as it is."""
    if combine in ("plus", "times"):
        return "0" if combine == "plus" else "1"
    kind = element_of(dtype).kind
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if kind == "int" else (-math.inf, math.inf)
    return literal((combine == "smaller") if kind == "bool" else limits[combine == "smaller"], dtype)


def reduced(x: Tensor, axes: Collection[int], combine: str) -> Tensor:
    """The axes stay, with a size of 1. `combine` is a function of generated.cuh."""
    require_kind(x, "float", "int", "bool")
    taken = [axis for axis in sorted(axes) if x.shape[axis] != 1]
    length = hinted(math.prod(x.shape[axis] for axis in taken))
    if not taken or (hinted(x.count) < 2 * LARGE and length < LONG) or 0 in x.shape:
        return _at_once(x, axes, combine)
    # What is computed from a turned tensor is reduced in the order of its memory.
    if order := next((part.order for part in parts(x) if part.storage and part.shape == x.shape), None):
        x, taken = transposed(x, np.argsort(order).tolist()), sorted(order[axis] for axis in taken)
    while taken:  # each run of neighbouring axes, from the last
        first = last = taken.pop()
        while taken and math.prod(x.shape[taken[-1] + 1 : first]) == 1:
            first = taken.pop()
        x = _in_parts(x, first, last + 1, combine)
    return transposed(x, order) if order else x


def _in_parts(x: Tensor, first: int, end: int, combine: str) -> Tensor:
    """Over neighbouring axes, with a launch for partial results where the whole ones would not fill the GPU."""
    outer, length, inner = (math.prod(x.shape[each]) for each in (slice(first), slice(first, end), slice(end, None)))
    shape, is_row = (*x.shape[:first], *[1] * (end - first), *x.shape[end:]), inner == 1
    wanted, shortest = (ROW_PARTS, SHORTEST_ROW_PART) if is_row else (COLUMN_PARTS, SHORTEST_COLUMN_PART)
    results = max(1, ends(outer)[0] * hinted(inner))
    count = min(wanted // results, hinted(length) // shortest)
    if count < 2:
        whole = x if end - first == 1 else reshaped(x, (*x.shape[:first], length, *x.shape[end:]))
        return reshaped(_at_once(whole, [first], combine), shape)
    count, part = _cut(length, count, 8 if is_row else 1)
    fill = Tensor((), x.dtype, lambda code, at: neutral(combine, wide(x.dtype)))
    x = padded(reshaped(x, (outer, length, inner)), (outer, count * part, inner), [0, 0, 0], fill)
    if is_row:
        partial = _at_once(reshaped(x, (outer * count, part)), [1], combine)
    else:  # the parts take turns, so that neighbouring threads read neighbours however few the columns
        partial = _at_once(reshaped(x, (outer, part, count * inner)), [1], combine)
        partial.team = 1
    return reshaped(reduced(reshaped(partial, (outer, count, inner)), [1], combine), shape)


def _cut(length: Dim, most: int, unit: int) -> tuple[int, Dim]:
    """How many parts, and their length in whole units. Parts that fit exactly need no test for the end."""
    if varies(length):
        return most, (length + most * unit - 1) // (most * unit) * unit
    if exact := next((count for count in range(most, max(1, most // 2), -1) if length % (count * unit) == 0), None):
        return exact, length // exact
    part = ceil_div(length, most * unit) * unit
    return ceil_div(length, part), part


def _at_once(x: Tensor, axes: Collection[int], combine: str) -> Tensor:
    axes, dtype = sorted(axes), wide(x.dtype)
    taken, shape = tuple(x.shape[at] for at in axes), tuple(1 if at in axes else n for at, n in enumerate(x.shape))

    def element(code: Code, position: Position) -> str:
        at = code.coordinates(position)

        def item(step: str) -> str:
            inner = dict(zip(axes, code.coordinates(Position(taken, step)), strict=True))
            return code.value(x, [inner.get(axis, own) for axis, own in enumerate(at)])

        if 0 in taken:
            return neutral(combine, dtype)
        return code.fold(x.c_type, combine, neutral(combine, dtype), math.prod(taken), item, shared=True)

    # Neighbouring threads should read neighbouring elements.
    length, is_inner = most_elements(taken), bool(axes) and math.prod(x.shape[axes[-1] + 1 :]) == 1
    alone = length <= 16 or (not is_inner and most_elements(shape) >= MANY_RESULTS)
    return Tensor(shape, dtype, element, (x,), CHEAP + 1, team=1 if alone else 32 if length <= 2048 else THREADS)


def _mean(x: Tensor, axes: Collection[int]) -> Tensor:
    count = size_of(math.prod(x.shape[axis] for axis in axes))
    if element_of(x.dtype).kind == "int":
        return mapped("divided({0}, {1})", reduced(cast(x, "int64"), axes, "plus"), count)
    return mapped("{0} / {1}", reduced(x, axes, "plus"), count)


def _kept(x: Tensor) -> Tensor:
    """For one that several kernels read."""
    return Tensor(x.shape, x.dtype, lambda code, at: code.value(x, at), (x,), rereads=True)


def _real(x: Tensor) -> Tensor:
    require_kind(x, "float", "int")
    return x if element_of(x.dtype).kind == "float" else cast(x, "float64")


def _log_sum_exp(x: Tensor, axes: Collection[int]) -> Tensor:
    x = _kept(_real(x))
    peak = _kept(mapped("fabs{f}({0}) < INFINITE ? {0} : 0", reduced(x, axes, "larger")))
    return mapped("log{f}({0}) + {1}", reduced(mapped("exp{f}({0} - {1})", x, peak), axes, "plus"), peak)


REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **{
        f"Reduce{name}": functools.partial(reduced, combine=combine)
        for name, combine in (("Sum", "plus"), ("Prod", "times"), ("Max", "larger"), ("Min", "smaller"))
    },
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes: reduced(mapped("{0} < 0 ? -{0} : {0}", x), axes, "plus"),
    "ReduceSumSquare": lambda x, axes: reduced(mapped("{0} * {0}", x), axes, "plus"),
    "ReduceL2": lambda x, axes: mapped("sqrt{f}({0})", reduced(mapped("{0} * {0}", _real(x)), axes, "plus")),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(op: str, call: Call, x: Tensor) -> Tensor:
    axes = {axis_of(axis, len(x.shape)) for axis in call.get("axes", ())}
    chosen = axes if axes or call.get("noop_with_empty_axes") else range(len(x.shape))
    return reshaped(REDUCTIONS[op](x, chosen), call.shape)


for _op in REDUCTIONS:
    operator(_op)(functools.partial(_reduce, _op))
operator("GlobalAveragePool")(lambda call, x: _mean(x, range(2, len(x.shape))))
operator("GlobalMaxPool")(lambda call, x: reduced(x, range(2, len(x.shape)), "larger"))


def _extreme_place(combine: str, call: Call, x: Tensor) -> Tensor:
    axis, x, last = axis_of(call.get("axis", 0), len(x.shape)), _kept(x), call.get("select_last_index")
    formula = f"{{0}} == {{1}} || {{0}} != {{0}} ? {{2}} : {0 if last else x.shape[axis]}"
    places = mapped(formula, x, reduced(x, [axis], combine), counting(x.shape, axis), dtype="int64")
    return reshaped(reduced(places, [axis], "larger" if last else "smaller"), call.shape)


operator("ArgMax")(functools.partial(_extreme_place, "larger"))
operator("ArgMin")(functools.partial(_extreme_place, "smaller"))


def _softmax(logarithm: bool, call: Call, x: Tensor) -> Tensor:
    require_kind(x, "float")
    is_new = call.get("opset") >= 13
    axis = axis_of(call.get("axis", -1 if is_new else 1), len(x.shape))
    axes, x = [axis] if is_new else range(axis, len(x.shape)), _kept(x)
    peak = _kept(reduced(x, axes, "larger"))
    total = reduced(mapped("exp{f}({0} - {1})", x, peak), axes, "plus")
    return mapped("{0} - {1} - log{f}({2})" if logarithm else "exp{f}({0} - {1}) / {2}", x, peak, total)


operator("Softmax")(functools.partial(_softmax, False))
operator("LogSoftmax")(functools.partial(_softmax, True))


def _normalised(call: Call, x: Tensor, first_axis: int, centres: bool, *affine: Tensor | None) -> Tensor:
    require_kind(x, "float")
    axes, x = range(axis_of(first_axis, len(x.shape)), len(x.shape)), _kept(x)
    if centres:
        x = mapped("{0} - {1}", x, _kept(_mean(x, axes)))
    x = mapped("{0} / sqrt{f}({1} + {2})", x, _mean(mapped("{0} * {0}", x), axes), call.get("epsilon", 1e-5))
    for formula, operand in zip(("{0} * {1}", "{0} + {1}"), affine, strict=False):
        x = mapped(formula, x, operand) if operand else x
    return x


def _per_channel(x: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    channels = x.shape[1] if len(x.shape) > 1 else 1
    return [reshaped(each, (channels, *[1] * (len(x.shape) - 2))) for each in parameters]


operator("LayerNormalization")(lambda call, x, *affine: _normalised(call, x, call.get("axis", -1), True, *affine))
operator("RMSNormalization")(lambda call, x, gain=None: _normalised(call, x, call.get("axis", -1), False, gain))
operator("InstanceNormalization")(lambda call, x, *affine: _normalised(call, x, 2, True, *_per_channel(x, affine)))


@operator("BatchNormalization")
def _batch_norm(call: Call, x: Tensor, *parameters: Tensor) -> Tensor:
    require_kind(x, "float")
    formula = "({0} - {3}) * ({1} / sqrt{f}({4} + {5})) + {2}"
    return mapped(formula, x, *_per_channel(x, parameters), call.get("epsilon", 1e-5))


@operator("CumSum")
def _running_sum(call: Call, x: Tensor) -> Tensor:
    require_kind(x, "float", "int")
    axis = axis_of(np.ravel(call.get("axis")).item(), len(x.shape))
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if length > LONGEST_SCAN:
        raise ValueError("its axis is past the limit of 2^15 entries")
    relation = ("> " if call.get("reverse") else "< ").replace(" ", " " if call.get("exclusive") else "= ")
    own, other = (counting((length, length, 1), at) for at in (0, 1))
    terms = mapped(f"{{2}} {relation}{{1}} ? {{0}} : 0", reshaped(x, (outer, 1, length, inner)), own, other)
    return reshaped(reduced(terms, [2], "plus"), x.shape)


@operator("MatMul")
def _product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    """Only for sizes that vary where the tuned one has none. It shares no operand between threads."""
    rows = reshaped(a, (*a.shape, 1))
    columns = reshaped(b, (*b.shape[:-2], 1, *b.shape[-2:]) if len(b.shape) > 1 else (*b.shape, 1))
    terms = mapped("{0} * {1}", rows, columns)
    return reshaped(reduced(terms, [len(terms.shape) - 2], "plus"), call.shape)
