"""Pooling as ONNX and PyTorch describe it, turned into a workload where one can compute it."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from gputune.core.errors import InputError
from gputune.core.shapes import image_shape, repeated
from gputune.graph.ir import Graph, Node
from gputune.templates.ops.pool2d import Pool2d


def describe_pooling(
    node: Node,
    graph: Graph,
    kind: str,
    window: Sequence[int] | None = None,
    stride: Sequence[int] | int | None = None,
    padding: Sequence[int] | int = 0,
    dilation: Sequence[int] | int = 1,
    count_include_pad: bool = True,
) -> None:
    """Sets the node's workload, or leaves the node as it is. Its attributes may name a layout."""
    (x, dtype), y = graph.values[node.inputs[0]], graph.values[node.outputs[0]]
    if x is None or y.shape is None or len(x) != 4 or len(y.shape) != 4 or dtype is None or dtype != y.dtype:
        return
    layout = node.attributes.get("layout", "NCHW")
    with contextlib.suppress(InputError):
        shape = image_shape(layout, x[0], x[1], x[2:])
        pool = Pool2d(shape, window, stride, padding, kind, dilation=dilation, layout=layout, dtype=dtype)
        # Under ceil_mode a last window reaches past the padding, and what lies there never counts.
        steps = repeated("stride", stride or pool.stride, (2,), 1)
        axes = zip(y.shape[2:], steps, pool.window, pool.dilation, pool.padded_size, strict=True)
        past = [max(0, (count - 1) * step + (taps - 1) * gap + 1 - size) for count, step, taps, gap, size in axes]
        if any(past) and kind == "average" and count_include_pad and any(pool.padding):
            return
        edges = (*pool.padding[:2], pool.padding[2] + past[0], pool.padding[3] + past[1])
        pool = replace(pool, stride=steps, padding=edges, count_include_pad=count_include_pad and not any(past))
        if pool.output_size == y.shape[2:]:
            node.workload = pool
