"""A linear layer whose weight stays packed, and the operator `gputune::dense` that it calls."""

from typing import Any

import torch
from torch import Tensor

from gputune.core import quantization


def unpack(words: Tensor, shifts: Any, bits: int) -> Tensor:
    """Each row's codes, from int32 words in which they start at the bits `shifts`."""
    return (words[..., None] >> _beside(words, shifts)).bitwise_and_(2**bits - 1).flatten(1)


def pack(codes: Tensor, bits: int) -> Tensor:
    """As `quantization.pack`, on any device."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % quantization.ROW_MULTIPLE))
    fields = padded.unflatten(1, (-1, 32 // bits)) << _beside(codes, quantization.shifts(bits))
    return fields.sum(2, dtype=torch.int32).view(torch.uint8)


@torch.library.custom_op("gputune::dense", mutates_args=())  # type: ignore[untyped-decorator]
def dense(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, bits: int, group: int) -> Tensor:
    """What PyTorch runs where gputune's kernels do not."""
    depth = x.shape[-1]
    levels = unpack(codes.view(torch.int32), quantization.shifts(bits), bits)[:, :depth].to(scales.dtype)
    scale, zero = scales[:, torch.arange(depth, device=x.device) // group].unbind(2)
    return torch.nn.functional.linear(x, levels.sub_(zero).mul_(scale), bias)


@dense.register_fake  # type: ignore[untyped-decorator]
def _(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, bits: int, group: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


class DepthOrder(torch.nn.Module):  # type: ignore[misc]
    """Layers with equal orders share one of these, since `.to` would give each its own copy of a shared buffer."""

    def __init__(self, order: Tensor) -> None:
        super().__init__()
        self.register_buffer("order", order)


class PackedLinear(torch.nn.Module):  # type: ignore[misc]
    """Its buffers start unset. With an `order`, column i of the weight is for the input's element order[i]."""

    def __init__(self, features: int, depth: int, bits: int, group: int, dtype: Any) -> None:
        super().__init__()
        self.out_features, self.in_features, self.bits, self.group = features, depth, bits, group
        codes, scales = quantization.packed_shapes((features, depth), bits, group)
        self.register_buffer("codes", torch.empty(codes, dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(scales, dtype=dtype))
        self.register_parameter("bias", None)
        self.sorting: DepthOrder | None = None

    @property
    def order(self) -> Tensor | None:
        return None if self.sorting is None else self.sorting.order

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.order is None else x.index_select(-1, self.order)
        return torch.ops.gputune.dense(x, self.codes, self.scales, self.bias, self.bits, self.group)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bits={self.bits}, group={self.group}"


def _beside(words: Tensor, shifts: Any) -> Tensor:
    return torch.tensor([int(shift) for shift in shifts], dtype=torch.int32, device=words.device)
