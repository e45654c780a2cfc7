"""Spells out PyTorch's two operators for a whole transformer layer, which would hide its linear layers."""

from typing import Any

import torch
from torch.nn import functional

PADDING_MASK = 1  # of PyTorch's kinds of mask, the one that is (batch, keys)


def spell_out_fast_paths(module: Any) -> None:
    spellings = {torch._native_multi_head_attention: _attention, torch._transformer_encoder_layer_fwd: _encoder_layer}
    for node in module.graph.nodes:
        is_fast_path = node.op == "call_function" and node.target in spellings and not node.kwargs
        if is_fast_path and not node.args[0].meta["example_value"].is_nested:
            node.target = spellings[node.target]
    module.recompile()


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    output_weight: Any,
    output_bias: Any,
    mask: Any = None,
    gives_weights: bool = True,
    averages: bool = True,
    mask_kind: int | None = None,
) -> tuple[Any, Any]:
    if query is key and key is value:
        parts = functional.linear(query, weight, bias).chunk(3, -1)
    else:
        parts = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (part.unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in parts)
    if mask is not None:  # whatever its dtype, any entry but 0 hides
        mask = (mask[:, None, None] if mask_kind == PADDING_MASK and mask.ndim == 2 else mask) == 0
    weights = None
    if gives_weights:
        scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
        weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
        y, weights = weights @ v, weights.mean(1) if averages else weights
    else:
        y = functional.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(y.transpose(1, 2).flatten(2), output_weight, output_bias), weights


def _encoder_layer(x: Any, *settings: Any) -> Any:
    projections, (uses_gelu, norms_first, eps), parameters = settings[:6], settings[6:9], settings[9:17]
    mask, mask_kind = (*settings[17:], None, None)[:2]

    def attend(x: Any) -> Any:
        return _attention(x, x, x, *projections, mask, False, False, mask_kind)[0]  # type: ignore[call-arg]

    def feed(x: Any) -> Any:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *parameters[4:6])), *parameters[6:])

    for block, (gain, offset) in ((attend, parameters[:2]), (feed, parameters[2:4])):
        if norms_first:
            x = x + block(functional.layer_norm(x, x.shape[-1:], gain, offset, eps))
        else:
            x = functional.layer_norm(x + block(x), x.shape[-1:], gain, offset, eps)
    return x
