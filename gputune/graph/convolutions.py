"""Transposed convolutions as ordinary ones, with no products of inserted zeros.

The outputs at one remainder by the stride, a phase, are a convolution of stride 1 with some of the taps. Each phase
becomes an output channel, and the channels are then spread over the image.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gputune.core.errors import InputError
from gputune.core.shapes import WINDOW_LIMIT, Shape
from gputune.core.workload import Array
from gputune.graph.operand import Operand

MOST_FILTERS = 2**24  # with all their phases


class Spread(NamedTuple):
    """Channel (c, i, j) at (y, x) goes to channel c at (y, x) × stride + (i, j) - crop."""

    stride: Shape
    crop: Shape

    def applied(self, result: Operand, shape: Shape) -> Operand:
        (batch, channels, height, width), (down, across) = in_2d(shape), self.stride
        rows, columns = result.shape[2:]
        if self.stride != (1, 1):
            result = result.reshaped((batch, channels, down, across, rows, columns)).transposed((0, 1, 4, 2, 5, 3))
        if columns * across > width:
            result = result.reshaped((batch, channels, rows * down, columns * across))
            result = result.then("Slice", (batch, channels, rows * down, width), self.crop[1])
        if rows * down > height:
            result = result.reshaped((batch, channels, rows * down * width))
            result = result.then("Slice", (batch, channels, height * width), self.crop[0] * width)
        return result.reshaped(shape)


class Transposed(NamedTuple):
    """How a reader makes the Conv2d node.

    It flattens the given weight's windows, appends a zero to each, takes `taps` of them, and reshapes that to
    `grouped`. With the middle axes swapped, it is the node's weight.
    """

    attributes: dict[str, Any]
    taps: Array
    grouped: Shape
    weight: Shape
    channels: Array  # each filter's place in the given bias


class _Axis(NamedTuple):
    taps: Array  # by phase and place in the window; -1 for none
    dilation: int
    before: int
    after: int
    crop: int


def in_2d(shape: Shape) -> Shape:
    """A 1-D image or weight has a height of 1."""
    return (*shape[:2], 1, *shape[2:]) if len(shape) == 3 else shape


def cropping(attributes: Mapping[str, Any], x: Shape, w: Shape) -> tuple[Shape, list[int]]:
    """The result's shape, and what is cut from each axis's start. ONNX's inference errs for some `auto_pad`."""
    get, rank, mode = attributes.get, len(x) - 2, attributes.get("auto_pad", "NOTSET")
    strides, dilations = get("strides", [1] * rank), get("dilations", [1] * rank)
    axes = zip(x[2:], w[2:], strides, dilations, get("output_padding", [0] * rank), strict=True)
    whole = [(size - 1) * step + (taps - 1) * gap + 1 + extra for size, taps, step, gap, extra in axes]
    if "output_shape" in attributes or mode.startswith("SAME"):
        sizes = get("output_shape", [size * step for size, step in zip(x[2:], strides, strict=True)])[-rank:]
        totals = [full - size for full, size in zip(whole, sizes, strict=True)]
        if any(total < 0 for total in totals) and "output_shape" not in attributes:
            raise InputError(f"runtimes disagree on {mode} where the window is smaller than the stride")
        before = [max(0, total // 2 if mode == "SAME_UPPER" else total - total // 2) for total in totals]
    else:
        pads = get("pads", [0] * 2 * rank) if mode == "NOTSET" else [0] * 2 * rank
        before = pads[:rank]
        sizes = [full - first - last for full, first, last in zip(whole, before, pads[rank:], strict=True)]
    return (x[0], w[1] * get("group", 1), *sizes), before


def plain(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int) -> dict[str, Any]:
    """The attributes of a Conv2d node. `padding` has each axis's before, and then each one's after."""
    if len(padding) == 2:
        stride, padding, dilation = [1, *stride], [0, padding[0], 0, padding[1]], [1, *dilation]
    return {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "layout": "NCHW"}


def transposed(
    x: Shape, w: Shape, y: Shape, stride: Sequence[int], before: Sequence[int], dilation: Sequence[int], groups: int
) -> Transposed:
    """`before` is the padding that is cut from the start of each axis; the rest follows from the result's shape `y`."""
    if len(x) == 3:
        x, w, y, stride, before, dilation = in_2d(x), in_2d(w), in_2d(y), [1, *stride], [0, *before], [1, *dilation]
    if any(size < 1 for size in (*x[1:], *w, *y[1:], *stride, *dilation, groups)):
        raise InputError("its sizes, strides, dilations and groups must be positive")
    if x[1] != w[0] or w[0] % groups:
        raise InputError(f"its weight of shape {list(w)} does not fit {x[1]} channels in {groups} groups")
    phases, reach = (
        math.prod(stride),
        math.prod(map(lambda taps, gap, step: taps * gap + step, w[2:], dilation, stride)),
    )
    if reach >= WINDOW_LIMIT or y[1] * phases > MOST_FILTERS:
        raise InputError("its window, stride or dilation is too large")
    rows, columns = map(_axis, x[2:], w[2:], y[2:], stride, before, dilation)
    row, column = rows.taps[:, None, :, None], columns.taps[None, :, None, :]
    taps = np.where((row < 0) | (column < 0), w[2] * w[3], row * w[3] + column)
    padding = [rows.before, columns.before, rows.after, columns.after]
    spread = Spread(tuple(stride), (rows.crop, columns.crop))
    return Transposed(
        plain([1, 1], padding, [rows.dilation, columns.dilation], groups) | {"spread": spread},
        taps.reshape(-1),
        (groups, w[0] // groups, w[1] * phases, taps.size // phases),
        (y[1] * phases, w[0] // groups, *taps.shape[2:]),
        np.arange(y[1] * phases) // phases,
    )


def _axis(size: int, window: int, result: int, stride: int, padding: int, dilation: int) -> _Axis:
    def reached(crop: int) -> tuple[Array, Array]:
        """For each tap, how many positions it moves an input on, and in which phase."""
        return np.divmod(np.arange(window) * dilation - padding + crop, stride)

    # Phases that start with the result need no crop, but may need a wider window.
    crop = min(0, padding % stride, key=lambda crop: int(np.ptp(reached(crop)[0])))
    moves, phases = reached(crop)
    gap = int(np.gcd.reduce(moves[-1] - moves)) or 1
    taps = np.full((stride, np.ptp(moves) // gap + 1), -1, np.int64)
    taps[phases, (moves[-1] - moves) // gap] = np.arange(window)
    before, after = int(moves[-1]), -(-(result + crop) // stride) - size - int(moves[0])
    # Where the padding would be negative, the convolution computes more, and that is cropped.
    return _Axis(taps, gap, max(0, before), max(0, after), crop + max(0, -before) * stride)
