"""Operators that move elements, or count them."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gputune.core.symbols import Dim, same, varies
from gputune.graph.operators import Dims, axis_of, cuts, replaced
from gputune.plan.generated.code import Code, Position, Storage, Tensor, stored
from gputune.plan.generated.operator import (
    Call,
    cast,
    expanded,
    mapped,
    moved,
    operator,
    reshaped,
    scalar,
    transposed,
)
from gputune.plan.generated.types import wide
from gputune.plan.plan import FAULT_BYTES

PADDED_PLACES = {
    "edge": "smaller<index_t>(larger<index_t>({at}, 0), {size} - 1)",
    "wrap": "wrapped({at}, {size})",
    "reflect": "{size} == 1 ? 0 : smaller(wrapped({at}, 2 * {size} - 2), wrapped(-{at}, 2 * {size} - 2))",
}

operator("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")(lambda call, x: reshaped(x, call.shape))
operator("Expand")(lambda call, x: expanded(x, call.shape))
operator("Transpose")(lambda call, x: transposed(x, call.get("perm") or range(len(x.shape))[::-1]))


def counting(shape: Dims, axis: int) -> Tensor:
    """Each element's coordinate on an axis."""
    return Tensor(shape, "int64", lambda code, at: code.coordinates(at)[axis])


def size_of(size: Dim) -> Tensor:
    """In 64 bits, however narrow the kernel's indices are."""
    return Tensor((), "int64", lambda code, at: re.sub(r"\bsize(?=\d)", "given_size", str(size)))


def sliced(x: Tensor, shape: Dims, starts: dict[int, tuple[Dim, int]]) -> Tensor:
    """`starts` has the first index and the step of each axis that is cut."""
    for axis, (whole, size) in enumerate(zip(x.shape, shape, strict=True)):
        first, step = starts.get(axis, (0, 1))
        if size != 0 and not (0 <= first < whole and 0 <= first + (size - 1) * step < whole):
            raise ValueError(f"a part of shape {list(shape)} does not lie inside {list(x.shape)}")
    taken = {axis: (first, step if shape[axis] != 1 else 1) for axis, (first, step) in starts.items()}
    if shape == x.shape and all(cut == (0, 1) for cut in taken.values()):
        return x

    def source(code: Code, at: Sequence[str]) -> list[str]:
        return [code.index(f"{taken[a][0]} + {own} * {taken[a][1]}") if a in taken else own for a, own in enumerate(at)]

    return moved(x, shape, source)


@operator("Slice")
def _slice(call: Call, x: Tensor) -> Tensor:
    return sliced(x, call.shape, {axis: cut[:2] for axis, cut in cuts(call.attributes, x.shape).items()})


@operator("Split")
def _split(call: Call, x: Tensor) -> list[Tensor]:
    axis = axis_of(call.get("axis", 0), len(x.shape))
    firsts = itertools.accumulate((shape[axis] for shape in call.shapes), initial=0)
    return [sliced(x, shape, {axis: (first, 1)}) for shape, first in zip(call.shapes, firsts, strict=False)]


def joined(xs: Sequence[Tensor], axis: int) -> Tensor:
    if len(xs) == 1:
        return xs[0]
    a, b = joined(xs[: len(xs) // 2], axis), joined(xs[len(xs) // 2 :], axis)
    if not same(replaced(a.shape, axis, 0), replaced(b.shape, axis, 0)):
        raise ValueError(f"the shapes {list(a.shape)} and {list(b.shape)} do not join")
    if 0 in (a.shape[axis], b.shape[axis]):
        return a if b.shape[axis] == 0 else b

    def element(code: Code, position: Position) -> str:
        at, edge = code.coordinates(position), a.shape[axis]
        return code.choice(
            a.c_type,
            f"{at[axis]} < {edge}",
            lambda: code.value(a, at),
            lambda: code.value(b, replaced(at, axis, code.index(f"{at[axis]} - {edge}"))),
        )

    return Tensor(replaced(a.shape, axis, a.shape[axis] + b.shape[axis]), a.dtype, element, (a, b), partial=True)


operator("Concat")(lambda call, *xs: joined(xs, axis_of(call.get("axis"), len(xs[0].shape))))


@operator("Tile")
def _tile(call: Call, x: Tensor) -> Tensor:
    def source(code: Code, at: Sequence[str]) -> list[str]:
        axes = zip(at, x.shape, call.shape, strict=True)
        return [own if size == whole else code.index(f"modulo({own}, {size})") for own, size, whole in axes]

    return moved(x, call.shape, source)


def padded(x: Tensor, shape: Dims, before: Sequence[Dim], fill: Tensor) -> Tensor:
    """A negative amount crops."""
    changed = [axis for axis, first in enumerate(before) if varies(first) or first or shape[axis] != x.shape[axis]]

    def element(code: Code, position: Position) -> str:
        at = list(code.coordinates(position))
        for axis in changed:
            at[axis] = code.index(f"{at[axis]} - {before[axis]}")
        inside = " && ".join(f"within({at[axis]}, {x.shape[axis]})" for axis in changed)
        return code.choice(x.c_type, inside, lambda: code.value(x, at), lambda: code.value(fill, ()))

    return Tensor(shape, x.dtype, element, (x, fill), partial=True) if changed else x


@operator("Pad")
def _pad(call: Call, x: Tensor, fill: Tensor | None = None) -> Tensor:
    rank, mode, pads = len(x.shape), call.get("mode", "constant"), call.get("pads")
    axes = [axis_of(axis, rank) for axis in call.get("axes", range(rank))]
    amounts = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    before, after = ([amounts.get(axis, (0, 0))[side] for axis in range(rank)] for side in (0, 1))
    if mode == "constant":
        value = reshaped(fill, ()) if fill else scalar(np.array(call.get("value", 0), x.dtype).item(), x.dtype)
        return padded(x, call.shape, before, value)
    if mode not in PADDED_PLACES:
        raise ValueError(f"it has no mode {mode!r}")
    if 0 in x.shape or any(amount < 0 for amount in (*before, *after)):
        raise ValueError("only the mode 'constant' crops, or pads an empty axis")

    def source(code: Code, at: Sequence[str]) -> list[str]:
        places = list(at)
        for axis in (axis for axis in axes if amounts[axis] != (0, 0)):
            own = code.index(f"{at[axis]} - {before[axis]}")
            places[axis] = code.index(PADDED_PLACES[mode].format(at=own, size=x.shape[axis]))
        return places

    return moved(x, call.shape, source)


def required(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """Where the condition is false, the run fails with that message."""
    fault = Storage("zeroed", FAULT_BYTES, message)

    def element(code: Code, at: Position) -> str:
        return code.index(f"checked(int(!{code.value(condition, at)}), 1, {code.parameter(fault, 'int')})")

    check = Tensor(condition.shape, "int32", element, (condition, stored(fault, (), "int32")))
    return mapped("{0}", x, check, dtype=x.dtype)


operator("Require")(lambda call, x, condition: required(x, condition, f"node {call.name!r} {call.get('failure')}"))


class Lookup:
    """Indices from the data, which are checked against these sizes."""

    def __init__(self, call: Call, indices: Tensor, sizes: Dims) -> None:
        if 0 in sizes and 0 not in call.shape:
            raise ValueError("it indexes an empty axis")
        rows = " by ".join(str(size) if isinstance(size, int) else "a varying number of" for size in sizes)
        self.indices = indices
        self._wraps = call.get("wraps", True)  # a negative index counts from the end
        self.fault = Storage("zeroed", FAULT_BYTES, f"node {call.name!r} indexes {rows} rows, and got an index outside")
        self.sources = indices, stored(self.fault, (), "int32")

    def read(self, code: Code, at: Sequence[str], size: Dim) -> str:
        index = code.value(self.indices, at)
        index = index if self._wraps else f"{index} < 0 ? {size} : {index}"
        return code.index(f"checked({index}, {size}, {code.parameter(self.fault, 'int')})")


@operator("Gather")
def _gather(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(call.get("axis", 0), len(x.shape))
    end, lookup = axis + len(indices.shape), Lookup(call, indices, x.shape[axis : axis + 1])
    if indices.number is not None and -x.shape[axis] * call.get("wraps", True) <= indices.number < x.shape[axis]:
        first = indices.number + (x.shape[axis] if indices.number < 0 else 0)
        return reshaped(sliced(x, replaced(x.shape, axis, 1), {axis: (first, 1)}), call.shape)

    def source(code: Code, at: Sequence[str]) -> list[str]:
        return [*at[:axis], lookup.read(code, at[axis:end], x.shape[axis]), *at[end:]]

    return moved(x, call.shape, source, *lookup.sources)


@operator("GatherElements")
def _gather_elements(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(call.get("axis", 0), len(x.shape))
    if any(own > size for own, size in zip(replaced(indices.shape, axis, 0), x.shape, strict=True)):
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    lookup = Lookup(call, indices, x.shape[axis : axis + 1])
    return moved(
        x, indices.shape, lambda code, at: replaced(at, axis, lookup.read(code, at, x.shape[axis])), *lookup.sources
    )


@operator("GatherND")
def _gather_nd(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    batch, (*outer, depth) = call.get("batch_dims", 0), indices.shape
    if not 0 <= batch <= min(len(outer), len(x.shape) - depth) or not same(x.shape[:batch], indices.shape[:batch]):
        raise ValueError(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    sizes = x.shape[batch : batch + depth]
    lookup = Lookup(call, indices, sizes)

    def source(code: Code, at: Sequence[str]) -> list[str]:
        chosen = [lookup.read(code, (*at[: len(outer)], str(part)), size) for part, size in enumerate(sizes)]
        return [*at[:batch], *chosen, *at[len(outer) :]]

    return moved(x, (*outer, *x.shape[batch + depth :]), source, *lookup.sources)


@operator("Trilu")
def _triangle(call: Call, x: Tensor, k: Tensor | None = None) -> Tensor:
    rows, columns = counting(x.shape[-2:], 0), counting(x.shape[-2:], 1)
    formula = "{2} - {1} >= {3} ? {0} : 0" if call.get("upper", 1) else "{2} - {1} <= {3} ? {0} : 0"
    return mapped(formula, x, rows, columns, reshaped(k, ()) if k else scalar(0, "int64"), dtype=x.dtype)


@operator("DepthToSpace")
def _depth_to_space(call: Call, x: Tensor) -> Tensor:
    block, (images, _, height, width), channels = call.get("blocksize"), x.shape, call.shape[1]
    if call.get("mode", "DCR") == "CRD":
        parts, order = (channels, block, block), (0, 1, 4, 2, 5, 3)
    else:
        parts, order = (block, block, channels), (0, 3, 4, 1, 5, 2)
    return reshaped(transposed(reshaped(x, (images, *parts, height, width)), order), call.shape)


def number(value: Any, dtype: str) -> Tensor:
    return cast(size_of(value), dtype) if varies(value) else scalar(value, dtype)


@operator("Sizes")
def _sizes(call: Call) -> Tensor:
    return reshaped(joined([reshaped(size_of(size), (1,)) for size in call.get("sizes").flat], 0), call.shape)


@operator("Range")
def _range(call: Call) -> Tensor:
    start, delta = (number(call.get(name), wide(call.dtype)) for name in ("start", "delta"))
    return mapped("{0} + {1} * {2}", start, delta, counting(call.shape, 0))


operator("ConstantOfShape")(lambda call: expanded(number(call.get("fill"), call.dtype), call.shape))
