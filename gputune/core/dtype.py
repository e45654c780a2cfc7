"""The element types that kernels compute in."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gputune.core.errors import one_of


@dataclass(frozen=True)
class DType:
    """Sums are float32 for all of them. The type's CUDA side is templates/cores/NAME.cuh."""

    name: str  # as NumPy and PyTorch spell it
    itemsize: int
    epsilon: float
    on_tensor_cores: bool
    spellings: str  # the others that a layer list may use

    @property
    def vector_widths(self) -> tuple[int, ...]:
        """Elements in one access, up to 16 bytes."""
        return tuple(width for width in (1, 2, 4, 8, 16) if width * self.itemsize <= 16)

    @property
    def is_narrow(self) -> bool:
        """Whether a value has to be converted before float32 units can compute with it."""
        return self.itemsize < 4


FLOAT32 = DType("float32", 4, 2.0**-23, False, "fp32 f32 float single")
FLOAT16 = DType("float16", 2, 2.0**-10, True, "fp16 f16 half")
DTYPES = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16)}


def dtype_name(dtype: Any) -> str:
    """The name of a supported dtype, given as text or as NumPy, CuPy or PyTorch spell it."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return one_of("dtype", name, DTYPES)
