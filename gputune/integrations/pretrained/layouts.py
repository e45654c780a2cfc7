"""From a layer's tensors as GPTQ and AWQ store them to ours.

All keep codes and zeros in int32 words, from the lowest bits up. Below, n is the number of codes in a word.

    layout          qweight                 qzeros                          scales
    gptq, gptq_v2   [depth / n, features]   [groups, features / n]          [groups, features]
    gemm            [depth, features / n]   [groups, features / n]          [groups, features]
    gemv            [features, depth / n]   [features, padded groups / n]   [features, padded groups]

A word of gemm holds its even features first, and then the odd ones. GPTQ's `g_idx` has the group of each input.
"""

from dataclasses import dataclass
from typing import Any

import torch

from gputune.core import quantization
from gputune.core.errors import InputError
from gputune.integrations.pretrained.files import Stored, pieces
from gputune.integrations.pretrained.packed import PackedLinear, pack, unpack
from gputune.integrations.pretrained.scheme import Scheme


@dataclass(frozen=True)
class StoredLayer:
    scheme: Scheme
    qweight: Stored
    qzeros: Stored
    scales: Stored
    g_idx: Stored | None

    def check(self, layer: PackedLinear) -> None:
        features, depth, groups, n = layer.out_features, layer.in_features, layer.scales.shape[1], 32 // layer.bits
        codes, zeros, scales = (-(-depth // n), features), (groups, -(-features // n)), (groups, features)
        if self.scheme.layout == "gemm":
            codes = depth, zeros[1]
        elif self.scheme.layout == "gemv":
            multiple = {32: 4, 64: 2}.get(layer.group, 1)
            words = -(-groups // (n * multiple)) * multiple
            codes, zeros, scales = codes[::-1], (features, words), (features, words * n)
        for stored, shape in ((self.qweight, codes), (self.qzeros, zeros)):
            stored.check(shape, ("I32",))
        self.scales.check(scales)
        if self.g_idx:
            self.g_idx.check((depth,), ("I32", "I64"))

    def order(self, layer: PackedLinear) -> Any:
        """The inputs sorted by their groups, or None if they are already."""
        if self.g_idx is None:
            return None
        groups, order = self.g_idx.mapped().sort(stable=True)
        if not torch.equal(groups.long(), (inputs := torch.arange(layer.in_features)) // layer.group):
            raise InputError(f"{self.g_idx} does not divide the inputs into groups of {layer.group}")
        return None if torch.equal(order, inputs) else order.int()

    def fill(self, layer: PackedLinear) -> None:
        """On the layer's device, a few features at a time."""
        features, depth, bits, device = layer.out_features, layer.in_features, layer.bits, layer.codes.device
        layout, groups = self.scheme.layout, layer.scales.shape[1]
        shifts = quantization.shifts(bits) if layout == "gemm" else range(0, 32, bits)
        for part, values in enumerate((self.scales.mapped().to(device), self._zeros(shifts, device))):
            layer.scales[..., part] = (values if layout == "gemv" else values.T)[:features, :groups]
        if not layer.scales.isfinite().all():
            raise InputError(f"{self.scales} has values that are NaN or infinite in {layer.scales.dtype}")
        words = self.qweight.mapped().to(device)
        for rows in pieces((features, depth)):
            if layout == "gemm":
                codes = unpack(words[:, rows.start // 8 : rows.stop // 8], shifts, bits).T[: features - rows.start]
            else:
                codes = unpack((words if layout == "gemv" else words.T)[rows].contiguous(), shifts, bits)[:, :depth]
            layer.codes[rows] = pack(codes if layer.order is None else codes.index_select(1, layer.order), bits)

    def _zeros(self, shifts: Any, device: Any) -> Any:
        words, bits = self.qzeros.mapped().to(device), self.scheme.bits
        if self.scheme.layout != "gptq":
            return unpack(words, shifts, bits)
        # The first version stores each zero less one. GPTQModel subtracts whole words, so a 0 borrows from the next.
        if self.scheme.by_gptqmodel:
            return unpack(words + sum(1 << shift for shift in shifts), shifts, bits)
        return (unpack(words, shifts, bits) + 1) % 2**bits
