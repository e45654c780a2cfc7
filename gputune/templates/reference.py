"""What each workload must compute, in plain NumPy at the precision of the arrays given."""

import math
from collections.abc import Mapping
from functools import singledispatch
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputune.core.workload import BroadcastAdd, Conv2d, Dense, Workload

Array = NDArray[Any]


def reference(workload: Workload, inputs: Mapping[str, Array]) -> Array:
    result = operate(workload, inputs["x"], inputs["w"])
    if workload.bias:
        shape = [1] * result.ndim
        shape[workload.channel_axis] = -1
        result = result + inputs["bias"].reshape(shape)
    if workload.residual:
        result = result + inputs["residual"]
    return np.asarray(activate(result, workload.activation), order="C")


def activate(values: Array, activation: str | None) -> Any:
    match activation:
        case "relu":
            return np.maximum(values, 0)
        case "relu6":
            return np.clip(values, 0, 6)
        case "gelu":
            return values / 2 * (1 + erf(values / math.sqrt(2)))
        case "silu":
            return values / 2 * (1 + np.tanh(values / 2))
    return values


def erf(values: Array) -> Array:
    # SciPy has one, but deployment does not import SciPy.
    return np.fromiter(map(math.erf, np.ravel(values)), np.result_type(values), np.size(values)).reshape(
        np.shape(values)
    )


@singledispatch
def operate(workload: Workload, x: Array, w: Array) -> Array:
    raise NotImplementedError(f"{workload.op} has no reference")


@operate.register
def _dense(workload: Dense, x: Array, w: Array) -> Array:
    return np.asarray(x.reshape(-1, workload.depth) @ w.T).reshape(workload.output)


@operate.register
def _broadcast_add(workload: BroadcastAdd, x: Array, w: Array) -> Array:
    return np.asarray(x + w)


@operate.register
def _conv2d(conv: Conv2d, x: Array, w: Array) -> Array:
    if conv.channels_last:
        x, w = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1)
    top, left, bottom, right = conv.padding
    x = np.pad(x, ((0, 0), (0, 0), (top, bottom), (left, right)))
    w = w.reshape(conv.groups, -1, *w.shape[1:])
    (height, width), (stride_h, stride_w) = conv.output_size, conv.stride
    result = np.zeros((conv.batch, conv.groups, w.shape[1], height * width), x.dtype)
    # One matrix product for each tap.
    for r, s in np.ndindex(*conv.window):
        seen = x[:, :, r * conv.dilation[0] :: stride_h, s * conv.dilation[1] :: stride_w][:, :, :height, :width]
        result += np.ascontiguousarray(w[..., r, s]) @ seen.reshape(conv.batch, conv.groups, -1, height * width)
    images = result.reshape(conv.batch, conv.filters, height, width)
    return images.transpose(0, 2, 3, 1) if conv.channels_last else images
