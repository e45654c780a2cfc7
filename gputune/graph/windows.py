"""What ONNX's settings of a window come to."""

from collections.abc import Mapping, Sequence
from typing import Any

from gputune.core.shapes import Shape


def window_padding(attributes: Mapping[str, Any], sizes: Shape, window: Sequence[int]) -> list[int]:
    """Each spatial axis's padding before, then each one's after, with auto_pad resolved."""
    mode, rank = attributes.get("auto_pad", "NOTSET"), len(sizes)
    if not mode.startswith("SAME"):
        return list(attributes.get("pads", [0] * 2 * rank)) if mode == "NOTSET" else [0] * 2 * rank
    axes = zip(
        sizes, window, attributes.get("strides", [1] * rank), attributes.get("dilations", [1] * rank), strict=True
    )
    totals = [max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0) for size, taps, step, gap in axes]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def pooled_shape(attributes: Mapping[str, Any], shape: Shape) -> Shape:
    """ONNX's own inference, before opset 22, counts a last window that starts in the padding."""
    window, rank = attributes["kernel_shape"], len(shape) - 2
    pads, sizes = window_padding(attributes, shape[2:], window), []
    for axis, size in enumerate(shape[2:]):
        step, gap = attributes.get("strides", [1] * rank)[axis], attributes.get("dilations", [1] * rank)[axis]
        room = size + pads[axis] + pads[axis + rank] - (window[axis] - 1) * gap - 1
        last = room // step
        if attributes.get("ceil_mode"):
            last = max(min(-(-room // step), (size + pads[axis] - 1) // step), last)
        sizes.append(last + 1)
    if any(size < 1 for size in sizes):
        raise ValueError(f"the window {list(window)} does not fit an input of shape {list(shape)}")
    return (*shape[:2], *sizes)
