"""Keeps attention's boolean masks boolean on the way to ONNX.

PyTorch's exporter would add them to the scores. That is another workload than the module's, and gives no zeros for a
row that is wholly hidden.
"""

from typing import Any

import torch


class BooleanMasks(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = function is torch.nn.functional.scaled_dot_product_attention
        result = _spelt_out(*args, **kwargs or {}) if is_attention else None
        return function(*args, **kwargs or {}) if result is None else result


def _spelt_out(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is None or attn_mask.dtype != torch.bool or dropout_p or is_causal or enable_gqa:
        return None
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-2, -1)
    weights = torch.where(attn_mask, scores, -torch.inf).softmax(-1)
    return torch.where(weights.isnan(), 0.0, weights) @ value
