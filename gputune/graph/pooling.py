"""Gives a pooling node a workload, where a tuned kernel can compute it."""

import contextlib
from dataclasses import replace

from gputune.core.errors import InputError
from gputune.core.shapes import image_shape, repeated
from gputune.core.symbols import varies
from gputune.graph.ir import Graph, Node
from gputune.graph.windows import window_padding
from gputune.templates.ops.pool2d import Pool2d

KINDS = dict.fromkeys(("MaxPool", "GlobalMaxPool", "ReduceMax"), "max")
KINDS |= dict.fromkeys(("AveragePool", "GlobalAveragePool", "ReduceMean"), "average")


def describe_pooling(graph: Graph, node: Node) -> None:
    """Any other node stays as it is. Its attributes may name a layout."""
    if node.op not in KINDS:
        return
    (x, dtype), y, get = graph.values[node.inputs[0]], graph.values[node.outputs[0]], node.attributes.get
    if x is None or y.shape is None or len(x) != 4 or len(y.shape) != 4 or dtype is None or varies(*x[1:]):
        return
    if node.op.startswith("Reduce") and sorted(axis % 4 for axis in get("axes", ())) != [2, 3]:
        return
    kind, layout, window = KINDS[node.op], get("layout", "NCHW"), get("kernel_shape")
    stride, padding = (get("strides", 1), window_padding(node.attributes, x[2:], window)) if window else (None, 0)
    dilation, count_include_pad = get("dilations", 1), bool(get("count_include_pad", not window))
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
