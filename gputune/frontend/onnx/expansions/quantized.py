"""QuantizeLinear and DequantizeLinear. On constants their nodes fold, so a quantized weight becomes a float one."""

import math

import ml_dtypes
import numpy as np

from gputune.frontend.onnx.expansions.call import Call, expansion
from gputune.frontend.onnx.file import import_onnx
from gputune.graph.operators import axis_of, replaced

QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


@expansion("DequantizeLinear")
def _dequantize(c: Call, x: str, scale: str, zero: str = "") -> str:
    to = c.to
    steps = to.emit("Sub", to.cast(x, "float32"), _spread(c, zero, x)) if zero else to.cast(x, "float32")
    return to.cast(to.emit("Mul", steps, _spread(c, scale, x)), c.dtype)


@expansion("QuantizeLinear")
def _quantize(c: Call, x: str, scale: str, zero: str = "") -> str:
    to, dtype, precision = c.to, c.dtype or "", c.to.graph.values[scale].dtype or ""
    if c.get("precision"):
        precision = import_onnx().helper.tensor_dtype_to_np_dtype(c.get("precision")).name
    precision = precision if precision in ("float16", "bfloat16") else "float32"
    steps = to.cast(to.emit("Div", to.cast(x, precision), to.cast(_spread(c, scale, x), precision)), "float32")
    steps = to.emit("Round", steps) if "int" in dtype else steps
    steps = to.emit("Add", steps, _spread(c, zero, x)) if zero else steps
    if "int" in dtype or c.get("saturate", 1):
        limits = ml_dtypes.iinfo(dtype) if "int" in dtype else ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        steps = to.emit("Clip", steps, min=float(limits.min), max=float(limits.max))
    return to.emit("Cast", steps, dtype=dtype, saturate=c.get("saturate", 1))


def _spread(c: Call, parameter: str, x: str) -> str:
    """In float32, so that it broadcasts to x. It is for the whole, or for each entry or block of an axis."""
    to, shape, own = c.to, c.to.graph.shape(x), c.to.graph.shape(parameter)
    parameter = to.cast(parameter, "float32")
    if math.prod(own) == 1:
        return to.reshaped(parameter, ())
    axis, block = axis_of(c.get("axis", 1), len(shape)), c.get("block_size")
    if own != (replaced(shape, axis, -(-shape[axis] // block)) if block else shape[axis : axis + 1]):
        raise ValueError(f"a scale or zero point of shape {list(own)} does not fit {list(shape)}")
    if not block:
        return to.along(parameter, axis, len(shape))
    return to.emit("Gather", parameter, to.constant(np.arange(int(shape[axis])) // block), axis=axis)
