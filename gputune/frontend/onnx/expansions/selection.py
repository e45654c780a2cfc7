"""The operators that rest on sorting: TopK, the scatters, and those whose result has a length that the data decides."""

import math

import numpy as np

from gputune.core.symbols import Dim, ends, same, varies
from gputune.frontend.onnx.expansions.call import Call, Counted, Result, Unsupported, expansion
from gputune.graph.builder import Builder
from gputune.graph.operators import axis_of, replaced

MOST_AHEAD = 2**20  # rows of a scatter whose constant indices become a table
REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


def chosen(to: Builder, flags: str) -> tuple[str, str]:
    """The places of a vector's true entries, followed by the others; and how many are true."""
    count = to.emit("ReduceSum", to.cast(flags, "int64"), keepdims=0)
    return to.emit("Order", flags, k=to.graph.shape(flags)[0], largest=True, dtype="int64"), count


@expansion("TopK")
def _top_k(c: Call, x: str, given: str = "") -> list[Result]:
    """With the attribute `length`, the entries from there on are padding, which comes last in the order."""
    to, shape, known = c.to, c.to.graph.shape(x), c.numbers(given) if given else np.array(c.get("k"))
    if to.graph.values[x].dtype == "float64":
        raise Unsupported("it does not take float64")
    axis = axis_of(c.get("axis", -1), len(shape))
    k, order = shape[axis] if known is None else known.item(), [*replaced(range(len(shape)), axis), axis]
    if not 0 <= k <= shape[axis]:
        raise ValueError(f"it cannot take {k!r} of {shape[axis]!r} entries")
    places = to.emit("Order", to.transposed(x, order), k=k, largest=bool(c.get("largest", 1)), dtype="int64")
    places, count = to.transposed(places, np.argsort(order).tolist()), to.reshaped(given or to.scalar(k), ())
    if known is None or c.get("length"):
        fits = to.within(count, to.emit("Add", c.get("length") or to.scalar(shape[axis]), to.scalar(1)))
        places, count = (to.required(each, fits, "takes more entries than there are") for each in (places, count))
    results = [to.emit("GatherElements", x, places, axis=axis), places]
    return [Counted(name, axis, count) if known is None else name for name in results]


@expansion("NonZero")
def _non_zero(c: Call, x: str) -> Counted:
    to, shape = c.to, c.to.graph.shape(x)
    if not shape:
        raise Unsupported("its input has no axes")
    places, count = chosen(to, to.reshaped(to.cast(x, "bool"), [math.prod(shape)]))
    return Counted(_stacked(to, _digits(to, places, shape), 0), 1, count)


@expansion("Compress")
def _compress(c: Call, x: str, flags: str) -> Counted:
    to = c.to
    x = to.reshaped(x, [math.prod(to.graph.shape(x))]) if c.get("axis") is None else x
    axis = axis_of(c.get("axis", 0), len(to.graph.shape(x)))
    places, count = chosen(to, to.sliced(flags, 0, 0, to.graph.shape(x)[axis]))
    return Counted(to.emit("Gather", x, places, axis=axis), axis, count)


@expansion("NonMaxSuppression")
def _suppress(c: Call, boxes: str, scores: str, *optional: str) -> Result:
    to, given = c.to, [name if name and 0 not in c.to.graph.shape(name) else "" for name in (*optional, "", "", "")]
    (limit, overlap, lowest), (images, classes, count) = given[:3], to.graph.shape(scores)
    if not same(to.graph.shape(boxes), (images, count, 4)):
        raise ValueError(f"boxes of shape {list(to.graph.shape(boxes))} do not fit its scores")
    known = c.numbers(limit) if limit else np.array(0)
    most = ends(count)[1] if known is None else min(ends(count)[1], ends(known.item())[1])
    if most <= 0 or 0 in (images, classes):
        return to.constant(np.zeros((0, 3), np.int64))
    least = to.scalar(-math.inf, "float32")
    counts = to.test("Greater", scores, to.reshaped(lowest, ())) if lowest else to.test("GreaterOrEqual", scores, least)
    order = to.emit("Order", to.where(counts, scores, least), k=count, largest=True, dtype="int64")
    operands = boxes, order, to.emit("ReduceSum", to.cast(counts, "int64"), axes=[2]), limit
    settings = {"most": most, "centred": bool(c.get("center_point_box"))}
    kept = to.emit("Suppression", *operands, overlap or to.scalar(0, "float32"), dtype="int64", **settings)
    kept = to.reshaped(kept, [images * classes * most])
    places, total = chosen(to, to.test("GreaterOrEqual", kept, to.scalar(0)))
    places = to.counting(most) if images * classes == 1 else places  # one class's boxes already come first
    columns = [*_digits(to, places, (images, classes, most))[:2], to.emit("Gather", kept, places)]
    return Counted(_stacked(to, columns, 1), 0, total)


def _digits(to: Builder, places: str, shape: tuple[Dim, ...]) -> list[str]:
    """The coordinates of the elements that have these numbers."""
    outer = (to.emit("Div", places, to.scalar(math.prod(shape[at + 1 :]))) for at in range(len(shape)))
    return [to.emit("Mod", each, to.scalar(size)) for each, size in zip(outer, shape, strict=True)]


def _stacked(to: Builder, vectors: list[str], axis: int) -> str:
    return to.emit("Concat", *(to.emit("Unsqueeze", each, axes=[axis]) for each in vectors), axis=axis)


@expansion("ScatterND")
def _scatter_nd(c: Call, x: str, indices: str, updates: str) -> str:
    to, shape, (*outer, depth) = c.to, c.to.graph.shape(x), c.to.graph.shape(indices)
    rows, depth = shape[: int(depth)], int(depth)
    if depth > len(shape) or not same(to.graph.shape(updates), (*outer, *shape[depth:])):
        raise ValueError(f"its indices and updates do not fit {list(shape)}")
    places = to.emit("GatherND", _numbered(c, rows, indices), indices)
    if c.get("length"):  # the updates from there on are padding
        places = to.masked(places, 0, c.get("length"), to.scalar(math.prod(rows)))
    return _scattered(c, x, places, updates, math.prod(rows), math.prod(shape[depth:]))


@expansion("ScatterElements", "Scatter")
def _scatter_elements(c: Call, x: str, indices: str, updates: str) -> str:
    to, shape = c.to, c.to.graph.shape(x)
    if len(to.graph.shape(indices)) != len(shape) or not same(to.graph.shape(updates), to.graph.shape(indices)):
        raise ValueError(f"its indices and updates do not fit {list(shape)}")
    places = to.emit("GatherElements", _numbered(c, shape, indices), indices, axis=c.get("axis", 0))
    return _scattered(c, x, places, updates, math.prod(shape), 1)


def _numbered(c: Call, shape: tuple[Dim, ...], indices: str) -> str:
    """Each element's number. Gathering from it checks the indices; with constant ones, that is done ahead."""
    count = math.prod(shape)
    if ends(count)[1] >= 2**31:
        raise Unsupported("it indexes more than the limit of 2^31 rows")
    is_ahead = indices in c.to.graph.constants and not varies(count) and count <= MOST_AHEAD
    return c.to.reshaped(c.to.constant(np.arange(count)) if is_ahead else c.to.counting(count), shape)


def _scattered(c: Call, x: str, places: str, updates: str, rows: Dim, width: Dim) -> str:
    to, shape, count = c.to, c.to.graph.shape(x), math.prod(c.to.graph.shape(places))
    if (reduction := c.get("reduction", "none")) not in REDUCTIONS:
        raise Unsupported(f"it has no reduction {reduction!r}")
    if count == 0:
        return x
    x, places, updates = (
        to.reshaped(x, (rows, width)),
        to.reshaped(places, [count]),
        to.reshaped(updates, (count, width)),
    )
    if reduction != "none" or places not in to.graph.constants:
        return to.reshaped(to.emit("ScatterRows", x, places, updates, reduction=reduction), shape)
    sources = np.arange(rows, dtype=np.int32)
    np.maximum.at(sources, to.graph.constants[places], np.arange(rows, rows + count, dtype=np.int32))
    return to.reshaped(to.emit("Gather", to.emit("Concat", x, updates, axis=0), to.constant(sources)), shape)
