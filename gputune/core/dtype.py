"""The element types that kernels compute in."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np

from gputune.core.errors import one_of


@dataclass(frozen=True)
class DType:
    """Sums are float32 for all of them. The type's CUDA side is templates/cores/NAME.cuh."""

    name: str  # as NumPy and PyTorch spell it
    itemsize: int
    epsilon: float
    spellings: str  # the others that a layer list may use
    tensor_capability: int | None = None  # the first GPU generation whose tensor cores multiply it
    truncated_products: int = 0  # how few those add in a step whose truncation always shrinks the sum
    tensor_turns: int = 1  # the time of one of its products on tensor cores, in float16 ones
    is_scalable: bool = False  # whether a V100's tensor cores take it too, scaled into float16's range

    @property
    def vector_widths(self) -> tuple[int, ...]:
        """Elements in one access, up to 16 bytes."""
        return tuple(width for width in (1, 2, 4, 8, 16) if width * self.itemsize <= 16)

    def on_tensor_cores(self, capability: int) -> bool:
        is_native = self.tensor_capability is not None and capability >= self.tensor_capability
        return is_native or (self.is_scalable and capability < 75)

    @property
    def is_narrow(self) -> bool:
        """Whether a value has to be converted before float32 units can compute with it."""
        return self.itemsize < 4


FLOAT32 = DType("float32", 4, 2.0**-23, "fp32 f32 float single")
FLOAT16 = DType("float16", 2, 2.0**-10, "fp16 f16 half", 70, 8)
BFLOAT16 = DType("bfloat16", 2, 2.0**-7, "bf16 bfloat", 80, 8, is_scalable=True)
DTYPES = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16)}
# No tensor has these types. They are what float32 operands become, where a workload's precision allows.
TF32 = DType("tf32", 4, 2.0**-10, "tf_32 tensorfloat32", 80, 4, tensor_turns=2)
SPLIT = DType("split", 4, 2.0**-23, "", 80, tensor_turns=3, is_scalable=True)  # a high and a low float16
OPERAND_TYPES = {dtype.name: dtype for dtype in (TF32, SPLIT)}
PRECISIONS = (None, *OPERAND_TYPES)


def dtype_name(dtype: Any) -> str:
    """The name of a supported dtype, given as text or as NumPy, CuPy or PyTorch spell it."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return one_of("dtype", name, DTYPES)
