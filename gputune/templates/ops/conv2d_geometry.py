"""The constants that conv_geometry.cuh needs, for every convolution variant."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.workload import Conv2d
from gputune.templates.source import build_kernel

OVERHANG = 8  # the most output pixels that a thread's tile can reach past an edge


def build_conv_kernel(
    conv: Conv2d,
    text: str,
    launches: Iterable[Launch],
    knobs: Mapping[str, Any],
    sizes: Mapping[str, int] | None = None,
    switches: Mapping[str, bool] | None = None,
    extra_buffers: Iterable[Buffer] = (),
) -> Kernel:
    geometry = {"batch": conv.batch, "channels": conv.channels, "filters": conv.filters, "conv_groups": conv.groups}
    pairs = {
        "in": conv.input_size,
        "out": conv.output_size,
        "window": conv.window,
        "stride": conv.stride,
        "dilation": conv.dilation,
    }
    for name, (height, width) in pairs.items():
        geometry |= {f"{name}_h": height, f"{name}_w": width}
    geometry |= {"pad_top": conv.padding[0], "pad_left": conv.padding[1]}
    extent = math.prod(size + OVERHANG * stride for size, stride in zip(conv.padded_size, conv.stride, strict=True))
    return build_kernel(
        conv,
        text,
        launches,
        sizes=geometry | dict(sizes or {}),
        knobs=knobs,
        switches={"channels_last": conv.channels_last, "padded": any(conv.padding)} | dict(switches or {}),
        extra_buffers=extra_buffers,
        reach=conv.channels * (conv.batch * math.prod(conv.input_size) + extent),
    )


def touched_inputs(conv: Conv2d) -> int:
    """Input elements that lie under some window: a stride can skip others."""
    positions = 1
    for axis in (0, 1):
        size, stride, pad = conv.input_size[axis], conv.stride[axis], conv.padding[axis]
        by_remainder: dict[int, list[range]] = {}
        for tap in range(conv.window[axis]):
            start = tap * conv.dilation[axis] - pad
            stop = min(size, start + conv.output_size[axis] * stride)
            by_remainder.setdefault(start % stride, []).append(range(max(start, start % stride), stop, stride))
        # Taps with one remainder see overlapping ranges; the longest is a lower bound on their union.
        positions *= sum(max(map(len, ranges)) for ranges in by_remainder.values())
    return conv.batch * conv.channels * positions
