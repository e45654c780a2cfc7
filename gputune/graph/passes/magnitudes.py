"""Which of a graph's float32 values lie outside a narrow dtype's range."""

import math
from collections.abc import Mapping

import ml_dtypes
import numpy as np

from gputune.core.workload import Array
from gputune.graph.ir import Graph, Node
from gputune.graph.operators import RESHAPES

HEADROOM = 4  # for inputs that go further than the samples
PRODUCTS = ("Conv2d", "Dense", "MatMul")
NORMS = tuple(f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS"))
BOUNDED = ("Sin", "Cos", "Tanh", "Erf", "Sigmoid", "HardSigmoid", "Softsign", "Softmax")
POWERS = {"Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1.0}


def peak_of(array: Array) -> float:
    """Infinities do not count, as every dtype has them."""
    sizes = np.abs(distinct(array))
    return float(sizes.max(initial=0, where=sizes < math.inf))


def distinct(array: Array) -> Array:
    """Without what it only repeats."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


class Magnitudes:
    """A value counts as about 1, unless the samples or a constant that is out of range say otherwise.

    `peaks` has the largest number that the samples gave, by the name of a node or an input.
    """

    def __init__(self, graph: Graph, dtype: str, peaks: Mapping[str, float]) -> None:
        limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        self._lowest, self._highest = math.log2(limits.tiny), math.log2(limits.max)
        self._graph = graph
        self._logs = {name: self._log(peaks[name], HEADROOM) for name in graph.inputs if name in peaks}
        for node in graph.nodes:
            for name in node.inputs:
                if name in graph.constants and name not in self._logs and graph.values[name].dtype == "float32":
                    self._logs[name] = self._log(peak_of(graph.constants[name]))
            # A move may be one that the reader has put before a node, under that node's name.
            is_seen = node.name in peaks and node.op not in (*RESHAPES, "Transpose")
            log = self._log(peaks[node.name], HEADROOM) if is_seen else self._after(node)
            self._logs |= {name: log for name in node.outputs if name and graph.values[name].dtype == "float32"}

    def overflows(self, value: str) -> bool:
        return self._logs.get(value, 0) > self._highest

    def fits(self, value: str) -> bool:
        return self._lowest <= self._logs.get(value, 0) <= self._highest

    def _log(self, peak: float, headroom: float = 1) -> float:
        is_usual = not peak or self._lowest <= math.log2(peak) <= self._highest - math.log2(headroom)
        return 0 if is_usual else math.log2(peak * headroom if peak > 1 else peak)

    def _after(self, node: Node) -> float:
        logs = [self._logs.get(name, 0) for name in node.inputs]
        if node.op in BOUNDED or node.note:
            return 0
        if node.op in NORMS:  # its gain and offset
            return max(logs[1:3], default=0)
        if node.op in ("Mul", *PRODUCTS):
            return max([logs[0] + logs[1], *logs[2:3]])
        if node.op == "Div":
            return logs[0] - logs[1]
        if node.op in ("Pow", *POWERS):
            power = POWERS.get(node.op) or self._graph.scalar(node.inputs[1])
            return logs[0] * (power if math.isfinite(power) else 1)
        sources = {"Clip": node.inputs[:1], "Attention": node.inputs[2:3]}.get(node.op, node.inputs)
        floats = (name for name in sources if name and self._graph.values[name].dtype == "float32")
        return max((self._logs.get(name, 0) for name in floats), default=0)
