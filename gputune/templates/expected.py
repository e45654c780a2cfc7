"""What a kernel has to leave in a buffer, for any dtype."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gputune.core.kernel import BUFFER_DTYPES
from gputune.core.workload import Array

Allowed = tuple[float | None, float | None]  # relative and absolute; None for the dtype's default


class Expected(NamedTuple):
    values: Array  # float64, or else as the buffer holds them
    tolerance: Any
    dtype: Any = None  # in the second case, what its elements stand for

    @classmethod
    def of(cls, values: Array, dtype: np.dtype[Any], allowed: Allowed) -> "Expected":
        if dtype.name in BUFFER_DTYPES and "float" in dtype.name:
            wide = np.asarray(values, np.float64, order="C")
            with np.errstate(over="ignore"):
                if (overflows := np.isinf(wide.astype(dtype)) & np.isfinite(wide)).any():
                    wide = np.where(overflows, np.copysign(np.inf, wide), wide)
            return cls(wide, _filled_in(allowed, dtype, wide))
        return cls(as_buffer(values.astype(dtype)), allowed, dtype)

    def is_met_by(self, other: "Expected") -> bool:
        if self.dtype is None:
            relative, absolute = self.tolerance
            return bool(np.isclose(other.values, self.values, relative, absolute, equal_nan=True).all())
        got, wanted = (each.values.reshape(-1).view(self.dtype) for each in (other, self))
        return not wrong_elements(got, wanted, self.tolerance).any()


def as_buffer(array: Array) -> Any:
    """A dtype that no buffer has, such as a struct, becomes a last axis of bytes."""
    array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return array if array.dtype.name in BUFFER_DTYPES else array.reshape(-1).view(np.uint8).reshape(*array.shape, -1)


def widened(array: Any) -> Any:
    """A copy for a reference to compute with."""
    name = array.dtype.name
    return array.astype(np.float64 if "float" in name else np.complex128 if "complex" in name else array.dtype)


def wrong_elements(got: Array, wanted: Array, allowed: Allowed) -> Array:
    """For each entry of the first axis. Integers get no relative error."""
    dtype = got.dtype
    if dtype.names:
        wrong = np.stack([wrong_elements(got[field], wanted[field], allowed) for field in dtype.names], axis=1)
    elif dtype.kind in "iub":
        distance = np.maximum(got, wanted).astype(np.uint64) - np.minimum(got, wanted).astype(np.uint64)
        wrong = distance > (allowed[1] or 0)
    elif "float" in dtype.name or dtype.kind == "c":
        wanted = widened(wanted)
        wrong = ~np.isclose(widened(got), wanted, *_filled_in(allowed, dtype, wanted), equal_nan=True)
    else:
        wrong = got != wanted
    return np.asarray(wrong.reshape(len(got), -1).any(1))


def _filled_in(allowed: Allowed, dtype: np.dtype[Any], wanted: Array) -> tuple[float, float]:
    """The absolute error follows the typical value, so that small results are checked too.

    Each size counts once, or a common filler such as FLT_MAX would be typical.
    """
    relative, absolute = allowed
    kind = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    if relative is None:
        step = float(kind.eps)
        relative = 1e-9 if step < 1e-9 else max(1e-4, min(4 * step, max(step, 1 / 32)))
    if absolute is None:
        sizes = np.unique(np.abs(wanted[np.isfinite(wanted) & (wanted != 0)]))
        # Fast maths flushes denormals to zero, but not those of float16 or narrower types.
        underflow = float(kind.smallest_normal if kind.nexp >= 8 else kind.smallest_subnormal)
        absolute = max(relative * float(sizes[(sizes.size - 1) // 2]), underflow) if sizes.size else 0
    return relative, absolute


def is_all_nan(arrays: Iterable[Array]) -> bool:
    """Such answers would let nearly any kernel pass."""
    return not any((array == array).any() for array in arrays)
