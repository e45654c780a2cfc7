"""What the settings of ONNX's ConvTranspose come to."""

from collections.abc import Mapping
from typing import Any

from gputune.core.errors import InputError
from gputune.core.shapes import Shape
from gputune.graph import convolutions


def transposed(attributes: Mapping[str, Any], x: Shape, w: Shape) -> tuple[Shape, convolutions.Transposed]:
    """With the result's shape."""
    get, ones, (y, before) = attributes.get, [1] * (len(x) - 2), cropping(attributes, x, w)
    return y, convolutions.transposed(x, w, y, get("strides", ones), before, get("dilations", ones), get("group", 1))


def cropping(attributes: Mapping[str, Any], x: Shape, w: Shape) -> tuple[Shape, list[int]]:
    """The result's shape, and what is cut from each axis's start. ONNX's inference errs for some `auto_pad`."""
    get, rank, mode = attributes.get, len(x) - 2, attributes.get("auto_pad", "NOTSET")
    strides, dilations = get("strides", [1] * rank), get("dilations", [1] * rank)
    axes = zip(x[2:], w[2:], strides, dilations, get("output_padding", [0] * rank), strict=True)
    whole = [(size - 1) * step + (taps - 1) * gap + 1 + extra for size, taps, step, gap, extra in axes]
    if "output_shape" in attributes or mode.startswith("SAME"):
        sizes = get("output_shape", [size * step for size, step in zip(x[2:], strides, strict=True)])[-rank:]
        totals = [full - size for full, size in zip(whole, sizes, strict=True)]
        if min(totals) < 0 and "output_shape" not in attributes:
            raise InputError(f"runtimes disagree on {mode} where the window is smaller than the stride")
        before = [max(0, total // 2 if mode == "SAME_UPPER" else total - total // 2) for total in totals]
    else:
        pads = get("pads", [0] * 2 * rank) if mode == "NOTSET" else [0] * 2 * rank
        before = pads[:rank]
        sizes = [full - first - last for full, first, last in zip(whole, before, pads[rank:], strict=True)]
    return (x[0], w[1] * get("group", 1), *sizes), before
