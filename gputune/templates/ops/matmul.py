"""The product of two operands that both change, on the main loop."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gputune.core.errors import InputError
from gputune.core.kernel import Kernel
from gputune.core.sampling import Sampler, broadcast_positions, positions
from gputune.core.shapes import Shape, aligned_shapes, broadcast_shape
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Array, VendorCall
from gputune.templates.cores import CORES
from gputune.templates.cores.extents import Lines
from gputune.templates.cores.gemm import Gemm
from gputune.templates.cores.product import Operand, Product
from gputune.templates.cores.tiling import Tiling
from gputune.templates.shrink import smaller_size
from gputune.templates.variant import Variant
from gputune.templates.weighted import Weighted


@dataclass(frozen=True)
class Matmul(Weighted):
    """input @ weight, as numpy.matmul has it."""

    op = "matmul"
    vendor_library = "cublas"
    where_ranges = "only for its first batch axis, and for the rows of its first operand"
    bias = False
    residual = False
    activation = None
    input: Shape
    weight: Shape
    dtype: str = "float32"
    precision: str | None = None

    def _check(self) -> None:
        if not self.input or not self.weight or self.input[-1] != self.weight[-2:][0]:
            raise InputError(
                f"matmul needs operands [..., M, K] and [..., K, N] with one K, "
                f"not {list(self.input)} and {list(self.weight)}"
            )

    @cached_property
    def batch(self) -> Shape:
        return broadcast_shape(self.input[:-2], self.weight[:-2])

    @property
    def rows(self) -> int:
        return self.input[-2] if len(self.input) > 1 else 1

    @property
    def columns(self) -> int:
        return self.weight[-1] if len(self.weight) > 1 else 1

    @property
    def depth(self) -> int:
        return self.input[-1]

    @property
    def depth_axes(self) -> tuple[int, int]:
        return -1, -min(2, len(self.weight))

    @property
    def output(self) -> Shape:
        return (*self.batch, *self.input[-2:-1], *self.weight[1:][-1:])

    def free_sizes(self) -> dict[str, int]:
        return ({"rows": self.rows} if len(self.input) > 1 else {}) | ({"batch": self.batch[0]} if self.batch else {})

    def with_sizes(self, sizes: Mapping[str, int]) -> "Matmul":
        a, b = list(self.input), list(self.weight)
        if "rows" in sizes:
            a[-2] = sizes["rows"]
        for shape in (a, b):
            if self.batch and len(shape) == len(self.batch) + 2 and shape[0] == self.batch[0]:
                shape[0] = sizes["batch"]
        return replace(self, input=tuple(a), weight=tuple(b))

    def variants(self, target: Target) -> Sequence[Variant]:
        return [BatchedGemm(self, target, core) for core in CORES]

    def operate(self, x: Array, w: Array) -> Array:
        return np.asarray(x @ w)

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        count, m, n, k = math.prod(self.batch), self.rows, self.columns, self.depth
        batch = sampler.choose(count, most=4)
        rows, columns = (sampler.choose(size, len(batch) * k) for size in (m, n))
        a, b = (broadcast_positions(shape[:-2], self.batch, batch) for shape in (self.input, self.weight))
        x = sampler.read("x", positions((count, m, k), a, rows))
        w = sampler.read("w", positions((count, k, n), b, np.arange(k), columns))
        return positions((count, m, n), batch, rows, columns), self.operate(x, w)

    def smaller(self) -> "Matmul":
        def shrunk(shape: Shape) -> Shape:
            return (
                *(min(int(size), 3 if len(self.batch) < 3 else 2) for size in shape[:-2]),
                *map(smaller_size, shape[-2:]),
            )

        return replace(self, input=shrunk(self.input), weight=shrunk(self.weight))

    def sizes(self) -> tuple[int, ...]:
        return math.prod(self.batch), self.rows, self.columns, self.depth

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        yield "matmul", lambda x, w: torch.matmul(x, w)


class BatchedGemm(Gemm):
    workload: Matmul

    @cached_property
    def product(self) -> Product:
        matmul = self.workload
        m, n, k = matmul.rows, matmul.columns, matmul.depth
        a, b = Operand(True, k, math.prod(matmul.input)), Operand(False, n, math.prod(matmul.weight))
        return self.product_of(math.prod(matmul.batch), m, n, k, a, b, run=n)

    def lines(self) -> tuple[Lines, Lines]:
        matmul = self.workload
        a = Lines("x", math.prod(matmul.input[:-1]), matmul.depth)
        return a, Lines("w", math.prod(matmul.weight[:-2]), matmul.depth, matmul.columns)

    def render(self, config: Config) -> Kernel:
        matmul = self.workload
        sizes = {"sizes": matmul.batch[::-1] or (1,)}
        for name, shape in zip("ab", aligned_shapes(matmul.input[:-2], matmul.weight[:-2]), strict=True):
            strides = (math.prod(shape[at + 1 :]) if size != 1 else 0 for at, size in enumerate(shape))
            sizes[f"{name}_strides"] = tuple(strides)[::-1] or (0,)
        return self.render_product("ops/matmul.cu", Tiling(self.product, config), sizes, {"rank": len(sizes["sizes"])})
