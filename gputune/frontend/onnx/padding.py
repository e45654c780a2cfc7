"""What an operator does with values that are padded along an axis, whose real length only a run finds.

It runs on the padded values, and its rule here keeps the padding out of the real results. One with no rule is refused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gputune.core.symbols import Dim, divides, same
from gputune.frontend.onnx.expansions.call import Call, Counted, Result, Unsupported
from gputune.frontend.onnx.expansions.selection import chosen
from gputune.graph.builder import Builder
from gputune.graph.operators import POINTWISE, REDUCTIONS, SHAPES, Dims, axis_of

TAKING_LENGTHS = ("shape", "ends", "limit")  # the settings that may be real lengths
MIXES = "it works along an axis whose length depends on the data"
TWO_AXES = "it has two axes whose lengths depend on the data"


@dataclass(frozen=True)
class Length:
    """It stands in a shape for the real length. A shape rule that computes with it raises TypeError."""

    name: str
    most: Dim

    def __sub__(self, other: object) -> int:
        return 0 if other == self else NotImplemented


def largest(shape: Sequence[Any]) -> Dims:
    return tuple(size.most if isinstance(size, Length) else size for size in shape)


def real_length(to: Builder, size: Any) -> str:
    return size.name if isinstance(size, Length) else to.scalar(size)


def counted_axis(shape: Sequence[Any]) -> int | None:
    axes = [at for at, size in enumerate(shape) if isinstance(size, Length)]
    if len(axes) > 1:
        raise Unsupported(TWO_AXES)
    return axes[0] if axes else None


class Padded:
    """A node with its inputs' `shapes`, which hold Lengths. `run` translates it as it then is."""

    def __init__(self, call: Call, shapes: list[Dims], run: Callable[[], Sequence[Result]]) -> None:
        self.to, self.get, self.op, self.run = call.to, call.get, call.node.op, run
        self.inputs, self.settings, self.shapes = call.node.inputs, call.node.attributes, shapes

    def results(self) -> Sequence[Result]:
        if self.op not in RULES:
            raise Unsupported("it does not take a value whose length depends on the data")
        return RULES[self.op](self)

    def axis(self, at: int = 0) -> int | None:
        return counted_axis(self.shapes[at])

    def mask(self, at: int, fill: float) -> None:
        """The input's padding becomes this number."""
        if (axis := self.axis(at)) is not None:
            value = self.to.scalar(fill, self.to.graph.values[self.inputs[at]].dtype)
            self.inputs[at] = self.to.masked(self.inputs[at], axis, self.shapes[at][axis].name, value)

    def mask_last(self, is_largest: bool, unordered: bool = False) -> None:
        """The first input's padding becomes the number that comes last when the largest, or the smallest, is first."""
        dtype = self.to.graph.values[self.inputs[0]].dtype or ""
        ends = (np.iinfo(dtype).min, np.iinfo(dtype).max) if "int" in dtype else (-math.inf, math.inf)
        ends = (False, True) if dtype == "bool" else (ends[0], math.nan) if unordered and "float" in dtype else ends
        self.mask(0, ends[not is_largest])

    def unify(self) -> None:
        """Lengths from different sources have to be equal, which each run checks."""
        target = self.get("shape", ())
        first, *others = dict.fromkeys(x for shape in (*self.shapes, target) for x in shape if isinstance(x, Length))
        for other in others:
            if not same(other.most, first.most):
                raise Unsupported("its inputs have different lengths that depend on the data")
            is_equal = self.to.test("Equal", first.name, other.name)
            first = Length(self.to.required(first.name, is_equal, "got inputs of different lengths"), first.most)
        *self.shapes, target = (tuple(first if isinstance(x, Length) else x for x in s) for s in (*self.shapes, target))
        if target:
            self.settings["shape"] = list(target)

    def along(self, axis: int, length: str) -> list[Result]:
        """The node's results, as padded along this axis."""
        results = self.run()
        if not all(isinstance(each, str) for each in results):
            raise Unsupported(TWO_AXES)
        return [name and Counted(str(name), axis, length) for name in results]


def _apart(p: Padded) -> Sequence[Result]:
    """For an operator whose shape rule shows whether each entry of the axis stays apart from the others."""
    p.unify()
    try:
        shape = SHAPES[p.op](p.settings, *(shape for name, shape in zip(p.inputs, p.shapes, strict=True) if name))
    except TypeError:
        raise Unsupported(MIXES) from None
    shape = shape[0] if isinstance(shape, list) else shape  # a Split's parts are alike
    if (axis := counted_axis(shape)) is None:
        raise Unsupported(MIXES)
    return p.along(axis, shape[axis].name)


def _before(first_mixed: Callable[[Padded], int]) -> Callable[[Padded], Sequence[Result]]:
    """For an operator that keeps apart the entries of its first input's leading axes."""

    def rule(p: Padded) -> Sequence[Result]:
        axis, has_others = p.axis(), any(counted_axis(shape) is not None for shape in p.shapes[1:])
        if axis is None or has_others or axis >= axis_of(first_mixed(p), len(p.shapes[0])):
            raise Unsupported(MIXES)
        return _apart(p)

    return rule


def _divide(p: Padded) -> Sequence[Result]:
    p.mask(1, 1)
    return _apart(p)


def _squeeze(p: Padded) -> Sequence[Result]:
    if not p.get("axes"):
        raise Unsupported("the data decides which axes it removes")
    return _apart(p)


def _reduce(p: Padded) -> Sequence[Result]:
    rank, axes = len(p.shapes[0]), [p.get("axis", 0)] if p.op.startswith("Arg") else p.get("axes")
    if p.axis() not in [axis_of(at, rank) for at in axes or range(0 if p.get("noop_with_empty_axes") else rank)]:
        return _apart(p)
    if p.op in ("ReduceSum", "ReduceProd"):
        p.mask(0, p.op == "ReduceProd")
    elif p.op.endswith(("Max", "Min")) and not p.get("select_last_index"):
        p.mask_last(p.op.endswith("Max"))
    else:
        raise Unsupported(MIXES)
    return p.run()


def _reshape(p: Padded) -> Sequence[Result]:
    """The real elements stay first if the axes before the padded one do."""
    p.unify()
    x, axis, target = p.shapes[0], p.axis(), p.get("shape", ())
    if axis is None:
        raise Unsupported(MIXES)
    target = [x[at] if size == 0 and not p.get("allowzero") else size for at, size in enumerate(target)]
    if p.op == "Flatten":
        new: int | None = int(axis >= len(x[: p.get("axis", 1)]))
    else:
        new = target.index(-1) if -1 in target and counted_axis(target) is None else counted_axis(target)
    before = largest(x)
    after = SHAPES[p.op](p.settings | {"shape": largest(target)}, before)
    if new is None or not same(math.prod(before[:axis]), math.prod(after[:new])):
        raise Unsupported(MIXES)
    wide, narrow = math.prod(before[axis + 1 :]), math.prod(after[new + 1 :])
    if not narrow or not divides(narrow, wide):
        raise Unsupported(MIXES)
    length = x[axis].name if wide == narrow else p.to.emit("Mul", x[axis].name, p.to.scalar(wide // narrow))
    return p.along(new, length)


def _slice(p: Padded) -> Sequence[Result]:
    to, x, ends = p.to, p.shapes[0], p.get("ends")
    axes = [axis_of(at, len(x)) for at in p.get("axes", range(len(ends)))]
    axis = p.axis() if (own := counted_axis(ends)) is None else axes[own]
    if axis is None or axis not in axes:
        return _apart(p)
    if p.axis() not in (None, axis):
        raise Unsupported(TWO_AXES)
    start, end, step = (p.get(key, [1] * len(axes))[axes.index(axis)] for key in ("starts", "ends", "steps"))
    if start < 0 or (own is None and end < 0) or step != 1:
        raise Unsupported("along an axis whose length depends on the data, it must count from the start in steps of 1")
    rest = to.emit("Sub", to.emit("Min", real_length(to, x[axis]), real_length(to, end)), to.scalar(start))
    return p.along(axis, to.emit("Max", rest, to.scalar(0)))


def _range(p: Padded) -> Sequence[Result]:
    if (p.get("start"), p.get("delta")) != (0, 1):
        raise Unsupported("up to a length that depends on the data, it must count from 0 in steps of 1")
    return p.along(0, p.get("limit").name)


def _concat(p: Padded) -> Sequence[Result]:
    to, axis, axes = p.to, axis_of(p.get("axis"), len(p.shapes[0])), set(map(counted_axis, p.shapes))
    if len(axes) == 1 and axis not in axes:
        return _apart(p)
    if not axes <= {axis, None}:
        raise Unsupported(MIXES)
    flags = (to.test("Less", to.counting(largest(shape)[axis]), real_length(to, shape[axis])) for shape in p.shapes)
    places, count = chosen(to, to.emit("Concat", *flags, axis=0))
    return [Counted(to.emit("Gather", to.emit("Concat", *p.inputs, axis=axis), places, axis=axis), axis, count)]


def _gather(p: Padded) -> Sequence[Result]:
    to, x, axis, own = p.to, p.shapes[0], p.axis(), p.axis(1)
    first = p.get("batch_dims", 0) if p.op == "GatherND" else axis_of(p.get("axis", 0), len(x))
    if p.op == "GatherND" and (first or own == len(p.shapes[1]) - 1):
        raise Unsupported(MIXES)
    indexed = range(first, first + (p.shapes[1][-1] if p.op == "GatherND" else 1))
    if axis is not None and list(indexed) == [axis]:
        indices = to.from_end(to.cast(p.inputs[1], "int64"), x[axis].name)
        fits = to.within(indices, x[axis].name)
        fits = fits if own is None else to.masked(fits, own, p.shapes[1][own].name, to.scalar(True, "bool"))
        p.inputs[1], p.shapes[0] = to.required(indices, fits, "got an index outside the rows"), largest(x)
        if own is None:
            return p.run()
    elif axis in indexed or (p.op == "GatherElements" and axis not in (None, own)):
        raise Unsupported(MIXES)
    p.mask(1, 0)
    return _apart(p)


def _top_k(p: Padded) -> Sequence[Result]:
    if (axis := p.axis()) is None:
        raise Unsupported(MIXES)
    if axis != axis_of(p.get("axis", -1), len(p.shapes[0])):
        return p.along(axis, p.shapes[0][axis].name)
    p.mask_last(bool(p.get("largest", 1)), unordered=True)
    p.settings["length"] = p.shapes[0][axis].name
    return p.run()


def _select(p: Padded) -> Sequence[Result]:
    """Nothing in the padding is selected."""
    if p.op == "NonMaxSuppression":
        _require_axes(p, 1, 2)
        p.mask(1, math.nan)
    else:
        p.mask(0, 0)
    return p.run()


def _roi_align(p: Padded) -> Sequence[Result]:
    _require_axes(p, None, 0, 0)
    p.mask(1, 0)
    p.mask(2, 0)
    return p.along(0, p.shapes[1][0].name)


def _scatter(p: Padded) -> Sequence[Result]:
    _require_axes(p, None, 0, 0)
    if len(p.shapes[1]) < 2:
        raise Unsupported(MIXES)
    p.mask(1, 0)
    p.settings["length"] = p.shapes[1][0].name
    return p.run()


def _require_axes(p: Padded, *axes: int | None) -> None:
    if list(map(counted_axis, p.shapes)) != [*axes, *[None] * (len(p.shapes) - len(axes))]:
        raise Unsupported(MIXES)
    p.unify()


IMAGES = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "BatchNormalization")
RULES: dict[str, Callable[[Padded], Sequence[Result]]] = {
    **dict.fromkeys(
        (*POINTWISE, "CastLike", "Identity", "Split", "Transpose", "Unsqueeze", "Expand", "ConstantOfShape", "MatMul"),
        _apart,
    ),
    **dict.fromkeys((*IMAGES, "Gemm"), _before(lambda p: 1)),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _before(lambda p: p.get("axis", -1 if p.get("opset") >= 13 else 1))),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _before(lambda p: p.get("axis", -1))),
    **dict.fromkeys((*REDUCTIONS, "ArgMax", "ArgMin"), _reduce),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _gather),
    **dict.fromkeys(("Reshape", "Flatten"), _reshape),
    **dict.fromkeys(("Div", "Mod"), _divide),
    **dict.fromkeys(("NonZero", "NonMaxSuppression"), _select),
    "Concat": _concat,
    "Range": _range,
    "RoiAlign": _roi_align,
    "ScatterND": _scatter,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "TopK": _top_k,
}
