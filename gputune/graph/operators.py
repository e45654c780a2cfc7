"""The graph's operators: which of ONNX's inputs are their settings, and the shapes of their results."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gputune.core.symbols import Dim, same
from gputune.graph import convolutions, resizing, windows

Dims = tuple[Dim, ...]
Settings = Mapping[str, Any]

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
# Each element of their result follows from the same place in their operands, in whatever order the axes lie.
POINTWISE = (
    *("Atan", "Ceil", "Cos", "Erf", "Exp", "Expm1", "Floor", "Log", "Log1p", "Sin", "Sqrt", "Rsqrt", "Tan", "Tanh"),
    *("Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Reciprocal", "Round", "Selu", "Sigmoid", "Softplus"),
    *("Softsign", "Swish", "Add", "Sub", "Mul", "Neg", "Abs", "Sign", "Relu", "PRelu", "Max", "Min", "Sum"),
    *("Equal", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "Less", "LessOrEqual", "And", "Or", "Xor", "Not"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh"),
    *("BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Require"),
    *("Activation", "Cast", "Clip", "Div", "Gelu", "Mod", "Pow", "Where"),
)
REDUCTIONS = tuple(
    f"Reduce{name}" for name in ("Sum", "Prod", "Max", "Min", "Mean", "L1", "SumSquare", "L2", "LogSumExp")
)
KEEPING_SHAPE = (
    *(
        "Identity",
        "Dropout",
        "CastLike",
        "Softmax",
        "LogSoftmax",
        "CumSum",
        "Trilu",
        "LRN",
        "CacheWrite",
        "ScatterRows",
    ),
    *(f"{kind}Normalization" for kind in ("Batch", "Instance", "Layer", "RMS")),
)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
# The attribute that each input becomes, if any.
SETTINGS: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys((*REDUCTIONS, "Squeeze", "Unsqueeze"), (None, "axes")),
    **dict.fromkeys(("Reshape", "Expand"), (None, "shape")),
    **dict.fromkeys(("Resize", "Upsample"), (None, *resizing.SETTINGS)),
    "ConstantOfShape": ("shape",),
    "CumSum": (None, "axis"),
    "OneHot": (None, "depth"),
    "Pad": (None, "pads", None, "axes"),
    "Range": ("start", "limit", "delta"),
    "Slice": (None, "starts", "ends", "axes", "steps"),
    "Split": (None, "split"),
    "Tile": (None, "repeats"),
}


# On single whole numbers, which may be symbolic.
ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": lambda *xs: min(xs),
    "Max": lambda *xs: max(xs),
    "Equal": same,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
    "Where": lambda test, a, b: a if test else b,
    "Cast": lambda x: x,
}


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank


def replaced(values: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    axis = axis_of(axis, len(values))
    return (*values[:axis], *new, *values[axis + 1 :])


def broadcast(*shapes: Dims) -> Dims:
    rank, result = max(map(len, shapes)), []
    for column in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        sizes = [size for size in column if size != 1] or [1]
        if not all(same(size, sizes[0]) for size in sizes[1:]):
            raise ValueError(f"the shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        result.append(sizes[0])
    return tuple(result)


def cuts(settings: Settings, shape: Dims) -> dict[int, tuple[Dim, Dim, Dim]]:
    """For each axis of a Slice: its first index, its step, and how many entries it takes."""
    starts, found = settings["starts"], {}
    axes, steps = settings.get("axes", range(len(starts))), settings.get("steps", [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, settings["ends"], steps, strict=True):
        size = shape[axis := axis_of(axis, len(shape))]
        start, end = (place + size if place < 0 else place for place in (start, end))
        start, end = min(max(start, 0), size - (step < 0)), min(max(end, -(step < 0)), size - (step < 0))
        found[axis] = start, step, max(0, -((start - end) // step))
    return found


def _reshaped(settings: Settings, x: Dims) -> Dims:
    keeps = not settings.get("allowzero")
    shape = [x[at] if keeps and size == 0 else size for at, size in enumerate(settings["shape"])]
    known = math.prod(size for size in shape if size >= 0)
    return tuple(size if size >= 0 else math.prod(x) // known for size in shape)


def _squeezed(settings: Settings, x: Dims) -> Dims:
    axes = [axis % len(x) for axis in settings.get("axes") or (at for at, size in enumerate(x) if size == 1)]
    return tuple(size for at, size in enumerate(x) if at not in axes)


def _unsqueezed(settings: Settings, x: Dims) -> Dims:
    axes = settings["axes"] if isinstance(settings["axes"], list) else [settings["axes"]]
    rank, rest = len(x) + len(axes), iter(x)
    return tuple(1 if at in axes or at - rank in axes else next(rest) for at in range(rank))


def _sliced(settings: Settings, x: Dims) -> Dims:
    found = cuts(settings, x)
    return tuple(found[at][2] if at in found else size for at, size in enumerate(x))


def _split(settings: Settings, x: Dims) -> list[Dims]:
    size, count = x[axis := settings.get("axis", 0)], settings["outputs"]
    part = -(-size // count)
    return [
        replaced(x, axis, own) for own in settings.get("split") or [*[part] * (count - 1), size - part * (count - 1)]
    ]


def _padded(settings: Settings, x: Dims, *fill: Dims) -> Dims:
    axes, pads = [axis % len(x) for axis in settings.get("axes", range(len(x)))], settings["pads"]
    return tuple(size + (sum(pads[axes.index(at) :: len(axes)]) if at in axes else 0) for at, size in enumerate(x))


def _reduced(settings: Settings, x: Dims) -> Dims:
    axes = [axis % len(x) for axis in settings.get("axes", ())]
    chosen = axes if axes or settings.get("noop_with_empty_axes") else range(len(x))
    return tuple(1 if at in chosen else n for at, n in enumerate(x) if at not in chosen or settings.get("keepdims", 1))


def _joined(settings: Settings, *xs: Dims) -> Dims:
    axis = settings["axis"]
    if not all(same(replaced(x, axis, 0), replaced(xs[0], axis, 0)) for x in xs):
        raise ValueError(f"the shapes {' and '.join(str(list(x)) for x in xs)} do not join")
    return replaced(xs[0], axis, sum(x[axis] for x in xs))


def _product(settings: Settings, a: Dims, b: Dims) -> Dims:
    if not same(a[-1], b[-2:][0]):
        raise ValueError(f"the shapes {list(a)} and {list(b)} have no product")
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])


def _convolved(settings: Settings, x: Dims, w: Dims, *bias: Dims) -> Dims:
    return (x[0], w[0], *windows.pooled_shape({**settings, "kernel_shape": w[2:]}, x)[2:])


def _gathered(settings: Settings, x: Dims, indices: Dims) -> Dims:
    return (*indices[:-1], *x[settings.get("batch_dims", 0) + indices[-1] :])


def _counted(settings: Settings) -> Dims:
    count = -((settings["start"] - settings["limit"]) // settings["delta"])
    return (max(0, int(count) if isinstance(count, float) else count),)


# Of a node's attributes and its inputs' shapes. One with several results gives a list.
SHAPES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(POINTWISE, lambda _, *xs: broadcast(*xs)),
    **dict.fromkeys(KEEPING_SHAPE, lambda _, x, *rest: x),
    **dict.fromkeys(REDUCTIONS, _reduced),
    **dict.fromkeys(("ArgMax", "ArgMin"), lambda s, x: _reduced({**s, "axes": [s.get("axis", 0)]}, x)),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), lambda _, x: (*x[:2], *[1] * (len(x) - 2))),
    **dict.fromkeys(("AveragePool", "MaxPool"), windows.pooled_shape),
    **dict.fromkeys(("Resize", "Upsample"), resizing.resized_shape),
    "Attention": lambda s, q, k, v, *_: (
        *q[:-1],
        v[-1] if len(q) > 3 else v[2] // s["kv_num_heads"] * s["q_num_heads"],
    ),
    "Concat": _joined,
    "ConstantOfShape": lambda s: tuple(s["shape"]),
    "Conv": _convolved,
    "ConvTranspose": lambda s, x, w, *bias: convolutions.cropping(s, x, w)[0],
    "Dense": lambda _, x, w, *bias: (*x[:-1], *w[:-1]),
    "DepthToSpace": lambda s, x: (x[0], x[1] // s["blocksize"] ** 2, *(size * s["blocksize"] for size in x[2:])),
    "Expand": lambda s, x: broadcast(x, s["shape"]),
    "Flatten": lambda s, x: (math.prod(x[: s.get("axis", 1)]), math.prod(x[s.get("axis", 1) :])),
    "Gather": lambda s, x, indices: replaced(x, s.get("axis", 0), *indices),
    "GatherElements": lambda _, x, indices: indices,
    "GatherND": _gathered,
    "Gemm": lambda s, a, b, *c: (a[bool(s.get("transA"))], b[not s.get("transB")]),
    "GridSample": lambda _, x, grid: (*x[:2], *grid[1:-1]),
    "MatMul": _product,
    "Order": lambda s, x: (*x[:-1], s["k"]),
    "Pad": _padded,
    "Range": _counted,
    "Recurrence": lambda _, gates, weights, *rest: (gates[1], weights[0], gates[0] + 2, weights[1]),
    "Reshape": _reshaped,
    "RoiAlign": lambda s, x, regions, _: (regions[0], x[1], s.get("output_height", 1), s.get("output_width", 1)),
    "Sizes": lambda s: s["sizes"].shape,
    "Slice": _sliced,
    "Split": _split,
    "Squeeze": _squeezed,
    "Suppression": lambda s, boxes, order, *rest: (*order[:2], s["most"]),
    "Tile": lambda s, x: tuple(size * count for size, count in zip(x, s["repeats"], strict=True)),
    "Transpose": lambda s, x: tuple(x[at] for at in s.get("perm") or range(len(x))[::-1]),
    "Unsqueeze": _unsqueezed,
}
