"""The operators of ONNX that become several nodes of the graph."""

from gputune.frontend.onnx.expansions import composites, einsum, quantized, recurrent, selection  # noqa: F401 (they register)
from gputune.frontend.onnx.expansions.call import EXPANSIONS

__all__ = ["EXPANSIONS"]
