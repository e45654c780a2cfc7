"""`quantize`, and the packed weights that `lib.dense` takes."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from gputune.backend.tensors import as_numpy, as_tensor
from gputune.core import quantization
from gputune.core.dtype import dtype_name
from gputune.core.errors import InputError
from gputune.core.shapes import Shape
from gputune.core.workload import Array


@dataclass(frozen=True, eq=False)
class Quantized:
    """Its arrays are of the same library, and on the same device, as the weight that it was made from."""

    codes: Any  # the kernel's `w`
    scales: Any  # for each row and group, the scale and the zero
    shape: Shape
    bits: int
    group: int

    def dequantize(self) -> Any:
        """The weight that it stands for, in the original's dtype."""
        codes, scales = _on_host(self.codes), _on_host(self.scales)
        return _beside(self.scales, quantization.dequantize(codes, scales, self.bits, self.group, self.shape[1]))


def quantize(w: Any, bits: int = 4, group: int = quantization.GROUP) -> Quantized:
    """Rounds a dense layer's weight to the nearest of 2^bits levels, with a scale and a zero for each group."""
    bits, group = quantization.checked_format(bits, group)
    weight = _on_host(w)
    if weight.ndim != 2 or not weight.size:
        raise InputError(f"quantize needs a weight of shape [features, depth], not {list(weight.shape)}")
    codes, scales = quantization.quantize(weight, dtype_name(w.dtype), bits, group)
    return Quantized(_beside(w, codes), _beside(w, scales), weight.shape, bits, group)


def _is_of(module: str, kind: str, array: Any) -> bool:
    return module in sys.modules and isinstance(array, getattr(sys.modules[module], kind))


def _on_host(array: Any) -> Array:
    if _is_of("torch", "Tensor", array):
        return as_numpy(sys.modules["torch"], array.cpu())
    if not isinstance(array, np.ndarray) and not _is_of("cupy", "ndarray", array):
        raise InputError(f"the weight must be a NumPy or CuPy array or a PyTorch tensor, not {type(array).__name__}")
    return np.asarray(array.get() if hasattr(array, "get") else array)


def _beside(like: Any, values: Array) -> Any:
    if _is_of("torch", "Tensor", like):
        return as_tensor(sys.modules["torch"], values).to(like.device)
    if _is_of("cupy", "ndarray", like):
        with (cupy := sys.modules["cupy"]).cuda.Device(like.data.device_id):
            return cupy.asarray(values)
    return values
