"""A library's methods for single operators: each makes a workload from the arrays that it is given."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from gputune.core.dtype import dtype_name
from gputune.core.errors import InputError, one_of
from gputune.core.shapes import broadcast_shape
from gputune.library.loader import KernelLoader
from gputune.library.quantized import Quantized
from gputune.templates.ops.attention import Attention
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.ops.dense import Dense
from gputune.templates.ops.matmul import Matmul
from gputune.templates.ops.norm import Norm


class Operators:
    def __init__(self, loader: KernelLoader) -> None:
        self._loader = loader
        self._constants: dict[tuple[Any, ...], Any] = {}

    def dense(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        residual: Any = None,
        activation: str | None = None,
        *,
        precision: str | None = None,
        gated: bool = False,
        out: Any = None,
    ) -> Any:
        """`w` may come from `quantize`."""
        form: dict[str, Any] = {"gated": gated}
        weights, floats = {"w": w}, w
        if isinstance(w, Quantized):
            form |= {"weight_bits": w.bits, "group": w.group}
            weights, floats = {"w": w.codes, "scales": w.scales}, w.scales
        dtype, shape = self._describe(x=x, w=floats), tuple(x.shape)
        rows = tuple(size or 1 for size in shape[:-1])
        epilogue = (bias is not None, residual is not None, activation, precision)
        dense = Dense(rows + shape[-1:], w.shape, dtype, *epilogue, **form)
        if rows != shape[:-1]:
            return self._empty(x, (*shape[:-1], dense.features), dtype, out)
        return self._loader.kernel(dense)(x, **weights, bias=bias, residual=residual, out=out)

    def conv2d(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        residual: Any = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        layout: str = "NCHW",
        activation: str | None = None,
        *,
        precision: str | None = None,
        out: Any = None,
    ) -> Any:
        dtype, shape = self._describe(x=x, w=w), tuple(x.shape)
        empty = shape[:1] == (0,)
        rest = (bias is not None, residual is not None, activation, precision)
        conv = Conv2d(
            (1, *shape[1:]) if empty else shape, w.shape, stride, padding, dilation, groups, layout, dtype, *rest
        )
        if empty:
            return self._empty(x, (0, *conv.output[1:]), dtype, out)
        return self._loader.kernel(conv)(x, w, bias=bias, residual=residual, out=out)

    def broadcast_add(
        self, a: Any, b: Any, activation: str | None = None, *, on_mismatch: str = "error", out: Any = None
    ) -> Any:
        """With on_mismatch="truncate", the larger of two sizes that cannot broadcast is cut to the smaller."""
        dtype = self._describe(a=a, b=b)
        if one_of("on_mismatch", on_mismatch, ("error", "truncate")) == "truncate":
            a, b = _truncated(a, b)
        if 0 in (*a.shape, *b.shape):
            return self._empty(a, broadcast_shape(tuple(a.shape), tuple(b.shape)), dtype, out)
        return self._loader.kernel(BroadcastAdd(a.shape, b.shape, dtype, activation))(a, b, out=out)

    def matmul(self, a: Any, b: Any, *, precision: str | None = None, out: Any = None) -> Any:
        """As numpy.matmul."""
        dtype = self._describe(a=a, b=b)
        if 0 not in (*a.shape, *b.shape):
            return self._loader.kernel(Matmul(a.shape, b.shape, dtype, precision))(a, b, out=out)
        try:
            shape = np.matmul(*(np.broadcast_to(False, x.shape) for x in (a, b))).shape
        except ValueError as error:
            raise InputError(f"matmul of {list(a.shape)} and {list(b.shape)}: {error}") from error
        return self._zeros(a, shape, dtype, out)

    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        mask: Any = None,
        causal: bool = False,
        scale: float | None = None,
        *,
        out: Any = None,
    ) -> Any:
        """As PyTorch's scaled_dot_product_attention with enable_gqa=True. A fully masked row gives zeros."""
        dtype, kind = self._describe(q=q, k=k, v=v), "boolean"
        if mask is not None and self._loader.arrays.of("mask", mask).dtype("bool") != mask.dtype:
            kind = "added"
        if 0 in (*q.shape, *k.shape):
            return self._zeros(q, tuple(q.shape), dtype, out)
        attention = Attention(
            q.shape, k.shape, causal, None if mask is None else mask.shape, dtype, scale=scale, mask_kind=kind
        )
        return self._loader.kernel(attention)(q, k, v, mask=mask, out=out)

    def layer_norm(
        self, x: Any, w: Any, bias: Any = None, eps: float = 1e-5, *, residual: Any = None, out: Any = None
    ) -> Any:
        """Over the last axis of x + residual."""
        return self._norm("layer", x, {"w": w, "bias": bias}, eps, residual, out)

    def rms_norm(self, x: Any, w: Any, eps: float = 1e-6, *, residual: Any = None, out: Any = None) -> Any:
        return self._norm("rms", x, {"w": w}, eps, residual, out)

    def softmax(self, x: Any, *, residual: Any = None, out: Any = None) -> Any:
        return self._norm("softmax", x, {}, None, residual, out)

    def _norm(self, kind: str, x: Any, parameters: dict[str, Any], eps: float | None, residual: Any, out: Any) -> Any:
        dtype = self._describe(x=x)
        if 0 in x.shape:
            return self._empty(x, tuple(x.shape), dtype, out)
        kernel = self._loader.kernel(Norm(x.shape, kind, dtype, eps=eps, residual=residual is not None))
        given = {name: self._neutral(x, name == "w") if array is None else array for name, array in parameters.items()}
        return kernel(x, **given, residual=residual, out=out)

    def _neutral(self, x: Any, value: float) -> Any:
        """A row of ones or zeros in place of a parameter, so that one kernel serves with and without it."""
        library, key = self._loader.arrays.of("x", x), (type(x), x.shape[-1], x.dtype, value)
        if key not in self._constants:
            self._constants[key] = library.put(np.full(x.shape[-1], value, dtype_name(x.dtype)))
        return self._constants[key]

    def _zeros(self, like: Any, shape: tuple[int, ...], dtype: str, out: Any) -> Any:
        result, library = self._empty(like, shape, dtype, out), self._loader.arrays.of("x", like)
        if math.prod(shape):
            library.copy(result, library.put(np.zeros(shape, dtype)))
        return result

    def _describe(self, **arrays: Any) -> str:
        """The arrays' one dtype."""
        for name, array in arrays.items():
            self._loader.arrays.of(name, array)
        dtypes = {name: dtype_name(array.dtype) for name, array in arrays.items()}
        if len(set(dtypes.values())) > 1:
            raise InputError(f"the arrays must have one dtype, not {dtypes}")
        return next(iter(dtypes.values()))

    def _empty(self, like: Any, shape: tuple[int, ...], dtype: str, out: Any) -> Any:
        if out is not None and self._describe(x=like, out=out) and tuple(out.shape) != shape:
            raise InputError(f"out must have shape {list(shape)}, not {list(out.shape)}")
        return self._loader.arrays.of("x", like).empty(shape, dtype) if out is None else out


def _truncated(a: Any, b: Any) -> tuple[Any, Any]:
    for axis in range(-min(a.ndim, b.ndim), 0):
        sizes = a.shape[axis], b.shape[axis]
        if sizes[0] != sizes[1] and 1 not in sizes:
            number = max(a.ndim, b.ndim) + axis
            warnings.warn(
                f"axis {number} has sizes {sizes[0]} and {sizes[1]}; cutting it to {min(sizes)} drops data",
                stacklevel=3,
            )
            cut = (..., slice(min(sizes)), *[slice(None)] * (-axis - 1))
            a, b = a[cut], b[cut]
    return a, b
