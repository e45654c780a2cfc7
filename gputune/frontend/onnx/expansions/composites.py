"""Operators that are a few others in a row, where ONNX gives no function for them or a slow one."""

import math

import numpy as np

from gputune.frontend.onnx.expansions.call import Call, Unsupported, expansion
from gputune.graph.constants import NARROW
from gputune.graph.operators import axis_of

expansion("Upsample")(lambda c, x: c.to.emit("Resize", x, **c.node.attributes))


@expansion("Mean")
def _mean(c: Call, *xs: str) -> str:
    dtype = "float32" if c.dtype in NARROW else c.dtype
    total = c.to.emit("Sum", *(c.to.cast(x, dtype) for x in xs))
    return c.to.cast(c.to.emit("Div", total, c.to.scalar(len(xs), dtype)), c.dtype)


@expansion("GroupNormalization")
def _group_norm(c: Call, x: str, gain: str, offset: str) -> str:
    """As PyTorch's exporters write it. Before opset 21, the parameters are for each group."""
    to, shape, groups = c.to, c.to.graph.shape(x), c.get("num_groups")
    if shape[1] % groups:
        raise ValueError(f"{shape[1]} channels do not make {groups} groups")
    rows, epsilon = to.reshaped(x, (shape[0], groups, math.prod(shape[1:]) // groups)), c.get("epsilon", 1e-5)
    if c.get("opset") < 21:
        return to.reshaped(to.emit("InstanceNormalization", rows, gain, offset, epsilon=epsilon), shape)
    neutral = (to.constant(np.full(groups, value, c.dtype)) for value in (1, 0))
    normal = to.reshaped(to.emit("InstanceNormalization", rows, *neutral, epsilon=epsilon), shape)
    gain, offset = (to.along(each, 1, len(shape)) for each in (gain, offset))
    return to.emit("Add", to.emit("Mul", normal, gain), offset)


@expansion("LpNormalization")
def _lp_norm(c: Call, x: str) -> str:
    if c.get("p", 2) not in (1, 2):
        raise Unsupported("its p must be 1 or 2")
    to, dtype = c.to, "float32" if c.dtype in NARROW else c.dtype
    x, zero = to.cast(x, dtype), to.scalar(0, dtype)
    norm = to.emit(f"ReduceL{c.get('p', 2)}", x, axes=[c.get("axis", -1)])
    return to.cast(to.where(to.test("Equal", norm, zero), zero, to.emit("Div", x, norm)), c.dtype)


@expansion("Hardmax")
def _hardmax(c: Call, x: str) -> str:
    to, shape, is_new = c.to, c.to.graph.shape(x), c.get("opset") >= 13
    axis = axis_of(c.get("axis", -1 if is_new else 1), len(shape))
    rows = x if is_new else to.reshaped(x, (*shape[:axis], math.prod(shape[axis:])))
    first = to.emit("ArgMax", rows, axis=axis, dtype="int64")
    return to.reshaped(to.cast(to.test("Equal", to.coordinates(to.graph.shape(rows), axis), first), c.dtype), shape)


@expansion("OneHot")
def _one_hot(c: Call, indices: str, values: str) -> str:
    to, depth, given = c.to, np.ravel(c.get("depth"))[0], c.to.graph.shape(indices)
    depth, axis = int(depth) if isinstance(depth, np.number) else depth, axis_of(c.get("axis", -1), len(given) + 1)
    indices = to.reshaped(to.cast(indices, "int64"), (*given[:axis], 1, *given[axis:]))
    own = to.along(to.counting(depth), axis, len(given) + 1)
    is_hot = to.test("Equal", to.from_end(indices, to.scalar(depth)), own)
    return to.where(is_hot, to.sliced(values, 0, 1, 2), to.sliced(values, 0, 0, 1))
