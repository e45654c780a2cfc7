"""Dense, and its variants on the main loop."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gputune.core.errors import InputError
from gputune.core.kernel import Kernel
from gputune.core.shapes import Shape
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Array, VendorCall
from gputune.templates.cores import CORES
from gputune.templates.cores.gemm import Gemm
from gputune.templates.cores.product import Operand, Product
from gputune.templates.cores.tiling import Tiling
from gputune.templates.ops.dense_gemv import Gemv
from gputune.templates.shrink import smaller_size
from gputune.templates.source import build_kernel
from gputune.templates.variant import Variant
from gputune.templates.weighted import Weighted


@dataclass(frozen=True)
class Dense(Weighted):
    """x · wᵀ, for x of any rank and w of shape (features, depth)."""

    op = "dense"
    vendor_library = "cublas"
    input: Shape
    weight: Shape
    dtype: str = "float32"
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    precision: str | None = None

    def _check(self) -> None:
        if not self.input or len(self.weight) != 2 or self.input[-1] != self.weight[1]:
            raise InputError(
                f"dense needs an input [..., K] and a weight [N, K] with one K, "
                f"not {list(self.input)} and {list(self.weight)}"
            )

    @property
    def rows(self) -> int:
        return math.prod(self.input[:-1])

    @property
    def features(self) -> int:
        return self.weight[0]

    @property
    def depth(self) -> int:
        return self.weight[1]

    @property
    def output(self) -> Shape:
        return (*self.input[:-1], self.features)

    def variants(self, target: Target) -> Sequence[Variant]:
        return [Gemv(self, target), *(DenseGemm(self, target, core) for core in CORES)]

    def operate(self, x: Array, w: Array) -> Array:
        return np.asarray(x.reshape(-1, self.depth) @ w.T).reshape(self.output)

    def smaller(self) -> "Dense":
        depth = smaller_size(self.depth)
        return replace(self, input=(smaller_size(self.rows), depth), weight=(smaller_size(self.features), depth))

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        def rows(tensor: Any) -> Any:
            return tensor.view(-1, tensor.shape[-1])

        linear, finish = torch.nn.functional.linear, functools.partial(self.finish, torch)
        yield "linear", lambda x, w, bias=None, residual=None: finish(linear(x, w, bias), residual)
        if self.bias and not self.residual and self.activation == "relu":
            yield "fused addmm and relu", lambda x, w, bias: torch._addmm_activation(bias, rows(x), w.t())
        if self.residual and not self.bias:
            yield "addmm", lambda x, w, residual: finish(torch.addmm(rows(residual), rows(x), w.t()))


class DenseGemm(Gemm):
    workload: Dense

    @cached_property
    def product(self) -> Product:
        m, n, k = self.workload.rows, self.workload.features, self.workload.depth
        return self.product_of(1, m, n, k, Operand(True, k, m * k), Operand(True, k, n * k), run=n)

    def render(self, config: Config) -> Kernel:
        loop = Tiling(self.product, config)
        launches, scratch = self.launches(loop, ("x", "w"))
        return build_kernel(
            self.workload,
            "ops/dense.cu",
            launches,
            sizes=loop.sizes(),
            knobs=loop.constants(),
            switches=loop.macros(),
            extra_buffers=scratch,
            core_header=self.core.header,
        )
