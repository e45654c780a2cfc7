"""Computes the nodes of an ONNX model that read only constants, within a budget: a few bytes can ask for terabytes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gputune.core.shapes import MAX_RANK
from gputune.frontend.onnx.file import import_onnx, require_bounded
from gputune.graph import constants
from gputune.graph.ir import Node, Value

VIEWS = ("Constant", "ConstantOfShape", "Expand", "Slice", "Squeeze", "Transpose", "Unsqueeze")  # these cost nothing
# These are computed in Python, an element or a tap at a time.
LOOPED = (
    *("Erf", "Gelu", "Resize", "Upsample", "GridSample", "RoiAlign", "ScatterND", "ScatterElements"),
    *("AveragePool", "MaxPool", "LpPool", "MaxUnpool", "LRN", "ConvTranspose", "DeformConv", "Col2Im"),
    "NonMaxSuppression",
)
PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul", "Gemm", "Einsum", "Conv", "ConvInteger", "QLinearConv", "Det")

REINTERPRETING = ("BitCast",)  # a wider operand would have other bits
PLAIN_TYPES = {"bfloat16", *(np.dtype(code).name for code in "?bhiqBHIQefd")}

FREE_STEPS = 2**28  # a step is about what NumPy takes for one element
STEPS_PER_WEIGHT = 16
LOOPED_STEPS = 256
TAP_STEPS = 2**12
PRODUCTS_PER_STEP = 64


class Folder:
    def __init__(self, weight_elements: int) -> None:
        self._steps_left = FREE_STEPS + STEPS_PER_WEIGHT * weight_elements

    def fold(self, proto: Any, node: Node, results: Sequence[Value], inputs: Sequence[Any]) -> list[Any]:
        for name, value in zip(node.outputs, results, strict=True):
            require_bounded(name, value.shape or ())
        self.charge(node, results, inputs)
        to_array = import_onnx().numpy_helper.to_array
        if node.op == "Constant" and "value" in node.attributes:
            return [to_array(node.attributes["value"])]
        if node.op == "ConstantOfShape":
            fill = to_array(node.attributes["value"]).reshape(()) if "value" in node.attributes else np.float32(0)
            require_bounded(node.outputs[0], shape := tuple(inputs[0][: MAX_RANK + 1].tolist()))
            return [np.broadcast_to(fill, shape)]
        # A cast to a float of 8 bits or fewer saturates, and a string is parsed.
        is_plain = not node.op.startswith("Cast") or {inputs[0].dtype.name, results[0].dtype} <= PLAIN_TYPES
        is_inference = not any(node.outputs[1:]) and not node.attributes.get("training_mode")
        if node.op in constants.FUNCTIONS and is_plain and is_inference:
            return [constants.computed(node, results[0], inputs)]
        if results[0].dtype not in constants.NARROW or node.op in REINTERPRETING:
            return self._evaluated(proto, node, inputs)
        made = zip(self._evaluated(proto, node, list(map(constants.widened, inputs))), results, strict=False)
        return [constants.converted(array, value.dtype) for array, value in made]

    def _evaluated(self, proto: Any, node: Node, inputs: Sequence[Any]) -> list[Any]:
        from onnx.reference import ReferenceEvaluator

        helper = import_onnx().helper  # given a node alone, the evaluator takes the newest opset
        ports = (list(map(helper.make_empty_tensor_value_info, names)) for names in (proto.input, proto.output))
        evaluator = ReferenceEvaluator(
            helper.make_graph([proto], "", *ports), opsets={proto.domain: node.attributes["opset"]}
        )
        with np.errstate(all="ignore"):
            return list(evaluator.run(None, dict(zip(proto.input, inputs, strict=True))))

    def charge(self, node: Node, results: Sequence[Value], inputs: Sequence[Any]) -> None:
        self._steps_left -= _steps(node, results, inputs)
        if self._steps_left < 0:
            raise ValueError(
                "computing the model's constants passes the limit of 2^28 steps, "
                f"and {STEPS_PER_WEIGHT} for each element of its weights; store them as weights"
            )


def _steps(node: Node, results: Sequence[Value], inputs: Sequence[Any]) -> int:
    if node.op in VIEWS:
        return 0
    read = [array.size for array in inputs if array is not None]
    made = sum(math.prod(value.shape or ()) for value in results)
    steps = made if node.op in ("Gather", "GatherND") else max([made, *read])
    if node.op in PRODUCTS:  # m × k, k × n and m × n elements make m × k × n products
        steps += math.isqrt(made * math.prod(read)) // PRODUCTS_PER_STEP
    if node.op in LOOPED:
        steps *= LOOPED_STEPS * max(1, math.prod(node.attributes.get("kernel_shape", ())))
    if node.op in ("Conv", "ConvTranspose", "LRN"):
        steps += TAP_STEPS * (node.attributes["size"] if node.op == "LRN" else math.prod(inputs[1].shape[2:]))
    return max(0, int(steps))
