"""Smaller workloads with the same remainders, which stand in for those too large to run on a CPU."""

import math
from dataclasses import replace
from functools import singledispatch

from gputune.core.workload import BroadcastAdd, Conv2d, Dense, Workload, filter_shape, image_shape

TILE_PERIOD = 256  # every block tile divides this
IMAGE_PERIOD = 8  # as do Winograd's tiles, along one side of an image


def _smaller(size: int, period: int = TILE_PERIOD) -> int:
    """One whole period, and the same remainder."""
    return min(size, period + size % period)


@singledispatch
def shrink(workload: Workload) -> Workload:
    return workload


@shrink.register
def _dense(dense: Dense) -> Workload:
    depth = _smaller(dense.depth)
    return replace(dense, input=(_smaller(dense.rows), depth), weight=(_smaller(dense.features), depth))


@shrink.register
def _broadcast_add(add: BroadcastAdd) -> Workload:
    period = TILE_PERIOD if sum(size > 1 for size in add.output) <= 2 else 8
    x, w = (tuple(_smaller(size, period) for size in shape) for shape in (add.input, add.weight))
    return replace(add, input=x, weight=w)


@shrink.register
def _conv2d(conv: Conv2d) -> Workload:
    def sizes(size: int, period: int) -> list[int]:
        return [*range(_smaller(size, period), min(size, 2 * TILE_PERIOD), period), size]

    # The fewest pixels that still span two images and leave the same partial tile.
    choices = (
        (batch, height, width)
        for batch in {*range(min(conv.batch, 2), min(conv.batch, TILE_PERIOD + 2)), conv.batch}
        for height in sizes(conv.output_size[0], IMAGE_PERIOD)
        for width in sizes(conv.output_size[1], IMAGE_PERIOD)
        if (batch * height * width - conv.pixels) % TILE_PERIOD == 0 and min(_input_size(conv, (height, width))) >= 1
    )
    batch, *output_size = min(choices, key=lambda choice: (math.prod(choice), choice))
    groups = _smaller(conv.groups, 32)
    channels, filters = _smaller(conv.group_channels, 64), _smaller(conv.filters // conv.groups)
    return replace(
        conv,
        input=image_shape(conv.layout, batch, groups * channels, _input_size(conv, tuple(output_size))),
        weight=filter_shape(conv.layout, groups * filters, channels, conv.window),
        groups=groups,
    )


def _input_size(conv: Conv2d, output_size: tuple[int, ...]) -> tuple[int, ...]:
    axes = zip(conv.input_size, conv.output_size, output_size, conv.stride, strict=True)
    return tuple(size - (old - new) * stride for size, old, new, stride in axes)
