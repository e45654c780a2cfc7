"""Which layers are NHWC, in a graph that does not say: those that would be in PyTorch, going by its strides."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gputune.core.shapes import Shape, image_shape
from gputune.core.symbols import hinted, varies
from gputune.graph.ir import Graph, Node
from gputune.graph.layer import TO_NHWC
from gputune.graph.operators import POINTWISE, RESHAPES
from gputune.graph.views import View
from gputune.templates.ops.pool2d import Pool2d

# Their result is channels-last if their images are.
KEEPING = (
    *("Conv2d", "ConvTranspose", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"),
    *("BatchNormalization", "Concat", "Pad", "Resize", "Upsample"),
)


def infer_layouts(graph: Graph) -> None:
    """Inputs and weights count as contiguous. A layout only says how a node is computed: shapes stay NCHW."""
    convolve_in_nhwc(graph)
    strides = _Strides(graph)
    for node in graph.nodes:
        strides.follow(node)
    if not any(map(strides.is_only_last, strides.known)):
        return
    # An image with one channel or one pixel is both at once, and goes with the rest of the network.
    for node in graph.nodes:
        if node.op == "Conv2d" or node.workload:
            last = strides.is_last(node.inputs[0] if node.workload else node.outputs[0])
        else:
            fits = node.op != "Add" or all(len(graph.shape(name)) == 4 for name in node.inputs)
            last = node.op in POINTWISE and fits and strides.is_only_last(node.outputs[0])
        if last:
            use_nhwc(graph, node)


def convolve_in_nhwc(graph: Graph) -> None:
    """The convolutions whose image varies, as only those kernels read its size at launch."""
    for node in graph.nodes:
        if node.op == "Conv2d" and not node.note and varies(*graph.shape(node.inputs[0])[2:]):
            node.attributes = node.attributes | {"layout": "NHWC"}


def use_nhwc(graph: Graph, node: Node) -> None:
    """A 1-D or transposed convolution stays NCHW, as its result is rearranged in that order."""
    if node.op == "Conv2d" and ("spread" in node.attributes or len(graph.shape(node.inputs[1])) == 3):
        return
    node.attributes = node.attributes | {"layout": "NHWC"}
    if isinstance(node.workload, Pool2d):
        x = graph.shape(node.inputs[0])
        node.workload = replace(node.workload, input=image_shape("NHWC", x[0], x[1], x[2:]), layout="NHWC")


def _packed(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of a tensor with no gaps, whose axes lie in this order."""
    return tuple(math.prod(shape[inner] for inner in order[order.index(at) + 1 :]) for at in range(len(shape)))


class _Strides:
    def __init__(self, graph: Graph) -> None:
        # Any layout gives the same values, so the choice needs no guard.
        values = {name: v._replace(shape=v.shape and tuple(map(hinted, v.shape))) for name, v in graph.values.items()}
        self.graph = replace(graph, values=values)
        self.known: dict[str, Shape] = {}  # any other value is contiguous

    def of(self, value: str) -> Shape:
        shape = self.graph.shape(value)
        return self.known.get(value) or _packed(shape, range(len(shape)))

    def is_last(self, value: str) -> bool:
        return self._lies(value, TO_NHWC)

    def is_only_last(self, value: str) -> bool:
        return self.is_last(value) and not self._lies(value, range(4))

    def follow(self, node: Node) -> None:
        if node.note or not (node.op == "Transpose" or any(name in self.known for name in node.inputs)):
            return
        for name in filter(None, node.outputs):
            shape = self.graph.shape(name)
            if min(shape, default=0) > 0 and len(strides := self._after(node, shape)) == len(shape):
                self.known[name] = strides

    def _after(self, node: Node, shape: Shape) -> Shape:
        """Nothing for a result that is contiguous."""
        graph, x = self.graph, node.inputs[0]
        if node.op in POINTWISE:
            # The first operand decides, unless it is broadcast along more of an image's axes than another.
            whole = [name for name in node.inputs if name and len(graph.shape(name)) == len(shape)]
            leader = min(whole, key=lambda name: graph.shape(name)[1:].count(1), default=None)
            return _packed(shape, self._order(leader)) if leader else ()
        if min(graph.shape(x), default=0) < 1:
            return ()
        if node.op == "Transpose":
            strides, order = self.of(x), node.attributes.get("perm") or range(len(shape))[::-1]
            return tuple(strides[at] for at in order) if sorted(order) == list(range(len(strides))) else ()
        if node.op in ("Slice", "Split"):
            return self.of(x)
        if node.op in RESHAPES:
            return self._viewed(x, shape)
        if node.op == "Conv2d" and node.inputs[1] in graph.constants and self._suggests_last(node.inputs[1]):
            return _packed(shape, TO_NHWC) if len(shape) == 4 else ()
        images = node.inputs if node.op == "Concat" else [x]
        keeps = (node.op in KEEPING or node.workload) and len(shape) == 4 and all(map(self._suggests_last, images))
        return _packed(shape, TO_NHWC) if keeps else ()

    def _viewed(self, value: str, shape: Shape) -> Shape:
        view = View.strided(self.graph.shape(value), self.of(value)).reshaped(shape)
        if view is None or any(len(axis) > 1 for axis in view.axes):
            return ()  # it takes a copy
        strides, outer = [], self.of(value)[-1]
        for axis in reversed(view.axes):
            size, stride = axis[0] if axis else (1, outer)
            strides.append(stride)
            outer = size * stride
        if shape[0] == 1:  # a batch of one stays outermost, as in a trace
            strides[-1] = max(size * stride for size, stride in zip(shape, reversed(strides), strict=True))
        return tuple(reversed(strides))

    def _order(self, value: str) -> list[int]:
        """Its axes, outermost first."""
        shape, strides = self.graph.shape(value), self.of(value)
        if self.is_only_last(value):
            return list(TO_NHWC)
        return sorted(range(len(shape)), key=lambda at: (-strides[at], -shape[at]))

    def _lies(self, value: str, order: Sequence[int]) -> bool:
        """As torch's is_contiguous, to which an axis of size 1 makes no difference."""
        shape = self.graph.shape(value)
        return len(shape) == 4 and View.strided(shape, self.of(value)) == View.whole(shape, order)

    def _suggests_last(self, value: str) -> bool:
        """As torch's suggest_memory_format, which allows gaps and heeds every axis."""
        shape, strides = self.graph.shape(value), self.of(value)
        if len(shape) != 4 or shape[1:] == (1, 1, 1):
            return False
        return all(strides[outer] >= strides[inner] * shape[inner] for outer, inner in ((3, 1), (2, 3), (0, 2)))
