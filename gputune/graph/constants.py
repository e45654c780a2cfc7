"""Operators on constants, in NumPy. As in a kernel, 16-bit floats are computed in float32 and rounded once.

onnx's evaluator serves those that are not here. It is slow to start, lacks older opsets, and gets some of these wrong.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gputune.core.activation import ACTIVATIONS, erf
from gputune.graph import constant_windows
from gputune.graph.ir import Node, Value

NARROW = ("float16", "bfloat16")
Functions = dict[str, Callable[..., Any]]  # of a node's attributes, its result's shape, and its inputs


def computed(node: Node, result: Value, inputs: Sequence[Any]) -> Any:
    operands = inputs if node.op in MOVES else map(widened, inputs)
    try:
        with np.errstate(all="ignore"):
            return converted(FUNCTIONS[node.op](node.attributes, result.shape, *operands), result.dtype)
    except (TypeError, ArithmeticError, MemoryError) as error:  # settings that ONNX's inference lets through
        raise ValueError(str(error)) from error


def widened(x: Any) -> Any:
    return x.astype(np.float32) if x is not None and x.dtype.name in NARROW else x


def converted(values: Any, dtype: str | None) -> Any:
    """As in a kernel, a float saturates at 64 bits, and a narrower integer then wraps."""
    x = np.asarray(values)
    with np.errstate(all="ignore"):
        if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
            x, limits = x.astype(np.float64), np.iinfo(np.uint64 if dtype == "uint64" else np.int64)
            whole = np.where(x > limits.min, x, limits.min).astype(limits.dtype)
            x = np.where(x >= limits.max, limits.max, whole)
        return x.astype(dtype or x.dtype, copy=False)


def _slice(
    settings: Any, _: Any, x: Any, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None
) -> Any:
    if starts is None:
        starts, ends, axes = settings.get("starts"), settings.get("ends"), settings.get("axes")
    index = [slice(None)] * x.ndim
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        # Going backwards from before the axis, ONNX starts at 0, where Python would take nothing.
        index[axis] = slice(max(int(starts[at]), -x.shape[axis]), int(ends[at]), 1 if steps is None else int(steps[at]))
    return x[tuple(index)]


def _pad(settings: Any, _: Any, x: Any, pads: Any = None, fill: Any = None, axes: Any = None) -> Any:
    amounts, mode = np.zeros((x.ndim, 2), np.int64), settings.get("mode", "constant")
    amounts[slice(None) if axes is None else axes] = np.reshape(settings.get("pads", pads), (2, -1)).T

    def cropped(x: Any) -> Any:
        return x[tuple(slice(a, size - b) for (a, b), size in zip((-amounts).clip(0), x.shape, strict=True))]

    if mode != "constant":
        return np.pad(cropped(x), amounts.clip(0), mode)
    value = np.array(settings.get("value", 0) if fill is None else fill, x.dtype).reshape(())
    return cropped(np.pad(x, amounts.clip(0), constant_values=value))


def _gather_elements(settings: Any, _: Any, x: Any, indices: Any) -> Any:
    places = list(np.indices(indices.shape, sparse=True))
    places[settings.get("axis", 0)] = indices
    return x[tuple(places)]


def _gather_nd(settings: Any, shape: Any, x: Any, indices: Any) -> Any:
    batch = np.indices(indices.shape[:-1], sparse=True)[: settings.get("batch_dims", 0)]
    return np.broadcast_to(x[(*batch, *np.moveaxis(indices, -1, 0))], shape)


def _range(settings: Any, shape: Any, first: Any, limit: Any, step: Any) -> Any:
    return first + step * np.arange(shape[0] if shape else np.ceil((limit - first) / step)).astype(first.dtype)


def _divisor(x: Any) -> Any:
    if x.dtype.kind != "f" and not x.all():
        raise ValueError("it divides an integer by zero")
    return x


def _quotient(a: Any, b: Any) -> Any:
    """Integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, _divisor(b))) // b


def _power(settings: Any, _: Any, base: Any, exponent: Any) -> Any:
    if "f" in (base.dtype.kind, exponent.dtype.kind):
        return base.astype(np.float64) ** exponent.astype(np.float64)
    whole = base.astype(np.uint64) ** np.where(exponent < 0, exponent % 2, exponent).astype(np.uint64)
    return whole * ((exponent >= 0) | (np.abs(base) == 1))


def _clip(settings: Any, _: Any, x: Any, low: Any = None, high: Any = None) -> Any:
    low, high = settings.get("min") if low is None else low, settings.get("max") if high is None else high
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _softplus(x: Any) -> Any:
    return np.logaddexp(0, x)


def _gelu(settings: Any, _: Any, x: Any) -> Any:
    return ACTIVATIONS["gelu_tanh" if settings.get("approximate") == "tanh" else "gelu"].compute(x)


def _mean(x: Any, axes: tuple[int, ...]) -> Any:
    total = x.sum(axes, np.float64 if x.dtype.kind == "f" else np.int64, keepdims=True)
    return _quotient(total, np.int64(math.prod(x.shape[axis] for axis in axes)))


def _log_sum_exp(x: Any, axes: tuple[int, ...]) -> Any:
    peak = np.nan_to_num(x.astype(np.float64).max(axes, keepdims=True, initial=-np.inf), posinf=0, neginf=0)
    return np.log(np.exp(x - peak).sum(axes, keepdims=True)) + peak


def _sum(x: Any, axes: tuple[int, ...]) -> Any:
    """Along an outer axis NumPy adds one by one, which loses more than a kernel's team does."""
    return x.sum(axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)


REDUCTIONS: dict[str, Callable[[Any, tuple[int, ...]], Any]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes: _sum(np.abs(x), axes),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
    "ReduceL2": lambda x, axes: np.sqrt(_sum(np.square(x, dtype=np.float64), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce(op: str, settings: Any, shape: Any, x: Any, axes: Any = None) -> Any:
    chosen = tuple(settings.get("axes", ()) if axes is None else axes.tolist())
    return REDUCTIONS[op](x, chosen if chosen or settings.get("noop_with_empty_axes") else _from(0, x)).reshape(shape)


def _from(axis: int, x: Any) -> tuple[int, ...]:
    """That axis and all after it."""
    return tuple(range(x.ndim)[axis:])


def _log_softmax(settings: Any, _: Any, x: Any) -> Any:
    axes = (settings.get("axis", -1),) if settings["opset"] >= 13 else _from(settings.get("axis", 1), x)
    shifted = x.astype(np.float64) - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def _normalised(settings: Any, x: Any, first_axis: int, centres: bool, gain: Any, offset: Any = None) -> Any:
    axes = _from(first_axis, x)
    x = x - _mean(x, axes) if centres else x
    return x / np.sqrt(_mean(x * x, axes) + settings.get("epsilon", 1e-5)) * gain + (0 if offset is None else offset)


def _per_channel(x: Any, parameters: Sequence[Any]) -> list[Any]:
    return [each.reshape(-1, *[1] * (x.ndim - 2)) for each in parameters]


def _batch_norm(settings: Any, _: Any, x: Any, *parameters: Any) -> Any:
    gain, offset, mean, variance = _per_channel(x, parameters)
    return (x - mean) * (gain / np.sqrt(variance + settings.get("epsilon", 1e-5))) + offset


MOVES: Functions = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda _, shape, x, *rest: x.reshape(shape)),
    "Concat": lambda settings, _, *xs: np.concatenate(xs, settings["axis"]),
    "Expand": lambda _, shape, x, *rest: np.broadcast_to(x, shape),
    "Gather": lambda settings, _, x, indices: np.take(x, indices, settings.get("axis", 0)),
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Slice": _slice,
    "Transpose": lambda settings, _, x: x.transpose(settings.get("perm") or None),
}
FUNCTIONS: Functions = {
    **MOVES,
    **constant_windows.FUNCTIONS,
    **{op: functools.partial(_reduce, op) for op in REDUCTIONS},
    **dict.fromkeys(("Cast", "CastLike"), lambda _, shape, x, *like: x),  # each result gets its dtype
    "Add": lambda _, shape, a, b: a + b,
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Div": lambda _, shape, a, b: _quotient(a, b),
    "Erf": lambda _, shape, x: erf(x.astype(np.float64)),
    "Gelu": _gelu,
    "GlobalAveragePool": lambda _, shape, x: _mean(x, _from(2, x)),
    "GlobalMaxPool": lambda _, shape, x: x.max(_from(2, x), keepdims=True),
    "HardSwish": lambda _, shape, x: x * np.clip(x / 6 + 0.5, 0, 1),
    "InstanceNormalization": lambda settings, _, x, *rest: _normalised(settings, x, 2, True, *_per_channel(x, rest)),
    "LayerNormalization": lambda settings, _, x, *rest: _normalised(settings, x, settings.get("axis", -1), True, *rest),
    "LogSoftmax": _log_softmax,
    "Mish": lambda _, shape, x: x * np.tanh(_softplus(x)),
    "Mod": lambda settings, _, a, b: (np.fmod if settings.get("fmod") else np.mod)(a, _divisor(b)),
    "Mul": lambda _, shape, a, b: a * b,
    "Pow": _power,
    "PRelu": lambda _, shape, x, slope: np.where(x < 0, slope * x, x),
    "Range": _range,
    "RMSNormalization": lambda settings, _, x, gain: _normalised(settings, x, settings.get("axis", -1), False, gain),
    "Round": lambda _, shape, x: np.rint(x),
    "Softmax": lambda *given: np.exp(_log_softmax(*given)),
    "Softplus": lambda _, shape, x: _softplus(x),
    "Sub": lambda _, shape, a, b: a - b,
}
