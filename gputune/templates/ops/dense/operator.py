"""Dense, and its variants on the main loop."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gputune.core import quantization
from gputune.core.activation import find_activation
from gputune.core.dtype import FLOAT16
from gputune.core.errors import InputError, one_of
from gputune.core.kernel import Kernel
from gputune.core.sampling import VALUES, Sampler, positions
from gputune.core.shapes import Shape
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Array, CheckInputs, CheckValues, Tolerance, VendorCall
from gputune.templates.cores import CORES
from gputune.templates.cores.extents import Lines
from gputune.templates.cores.gemm import Gemm
from gputune.templates.cores.product import Operand, Product
from gputune.templates.cores.tiling import Tiling
from gputune.templates.ops.dense.gemv import Gemv
from gputune.templates.ops.dense.tensor_gemv import TensorGemv
from gputune.templates.shrink import smaller_size
from gputune.templates.variant import Variant
from gputune.templates.weighted import Weighted


@dataclass(frozen=True)
class Dense(Weighted):
    """x · wᵀ, for x of any rank and w of shape (features, depth).

    `gated` gives activation(x · w₁ᵀ) × (x · w₂ᵀ), where w₁ and w₂ are the first and the second half of w's rows.
    With `weight_bits`, w is quantized in groups of `group` along the depth.
    """

    op = "dense"
    vendor_library = "cublas"
    where_ranges = "only for the leading axes of its input"
    header: ClassVar[str] = "cores/weights.cuh"  # how the kernels for few rows read its weights, and finish
    input: Shape
    weight: Shape
    dtype: str = "float32"
    bias: bool = False
    residual: bool = False
    activation: str | None = None
    precision: str | None = None
    gated: bool = field(default=False, kw_only=True)
    weight_bits: int | None = field(default=None, kw_only=True)
    group: int = field(default=quantization.GROUP, kw_only=True)

    def _check(self) -> None:
        if not self.input or len(self.weight) != 2 or self.input[-1] != self.weight[1]:
            raise InputError(
                f"dense needs an input [..., K] and a weight [N, K] with one K, "
                f"not {list(self.input)} and {list(self.weight)}"
            )
        self._set(gated=bool(one_of("gated", self.gated, (False, True))))
        if self.gated and (self.weight[0] % 2 or self.residual):
            raise InputError(
                f"a gated dense layer needs an even number of rows in its weight {list(self.weight)}, and no residual"
            )
        if self.weight_bits is not None:
            bits, group = quantization.checked_format(self.weight_bits, self.group)
            self._set(weight_bits=bits, group=group)
            if self.precision:
                raise InputError(f"precision {self.precision!r} is not for quantized weights")
        elif self.group != quantization.GROUP:
            raise InputError("group is for quantized weights; give weight_bits too")

    @property
    def rows(self) -> int:
        return math.prod(self.input[:-1])

    @property
    def features(self) -> int:
        return self.weight[0] // 2 if self.gated else self.weight[0]

    @property
    def depth(self) -> int:
        return self.weight[1]

    @property
    def is_paired(self) -> bool:
        """Whether two neighbouring sums are finished together."""
        return self.gated

    @property
    def staged_bytes(self) -> int:
        """Of shared memory, for a copy of the inputs."""
        return 0

    @property
    def depth_axes(self) -> tuple[int, int] | None:
        return None if self.weight_bits else (-1, -1)

    @property
    def output(self) -> Shape:
        return (*self.input[:-1], self.features)

    @property
    def input_shapes(self) -> dict[str, Shape]:
        shapes = {"x": self.input, "w": self.weight}
        if self.weight_bits:
            shapes["w"], shapes["scales"] = quantization.packed_shapes(self.weight, self.weight_bits, self.group)
        shapes |= {name: shape for name, shape in super().input_shapes.items() if name not in shapes}
        return shapes | ({"bias": self.weight[:1]} if self.bias else {})

    @property
    def operand_args(self) -> tuple[str, ...]:
        return ("x", "w", "scales") if self.weight_bits else ("x", "w")

    def dtype_of(self, buffer: str) -> str:
        return "uint8" if buffer == "w" and self.weight_bits else self.dtype

    @property
    def flops(self) -> int:
        return 2 * self.rows * math.prod(self.weight)

    def free_sizes(self) -> dict[str, int]:
        return {"rows": self.rows}

    def with_sizes(self, sizes: Mapping[str, int]) -> "Dense":
        return replace(self, input=(sizes["rows"], self.depth))

    def variants(self, target: Target) -> Sequence[Variant]:
        return [TensorGemv(self, target), Gemv(self, target), *(DenseGemm(self, target, core) for core in CORES)]

    def operate(self, x: Array, w: Array) -> Array:
        return np.asarray(x.reshape(-1, self.depth) @ w.T).reshape(*x.shape[:-1], -1)

    def reference(self, inputs: Mapping[str, Array]) -> Array:
        inputs = self.vendor_inputs(inputs)
        if not self.gated:
            return super().reference(inputs)
        gates, values = np.split(self.operate(inputs["x"], inputs["w"]) + inputs.get("bias", 0), 2, axis=-1)
        with np.errstate(over="ignore"):
            return np.asarray(find_activation(self.activation).compute(gates) * values)

    def vendor_inputs(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        if not self.weight_bits:
            return inputs
        w = quantization.dequantize(inputs["w"], inputs["scales"], self.weight_bits, self.group, self.depth)
        return {name: w if name == "w" else array for name, array in inputs.items() if name != "scales"}

    def check_inputs(self, rng: np.random.Generator) -> Iterator[CheckInputs]:
        shapes = self.input_shapes
        for arrays, integers in super().check_inputs(rng):
            yield CheckInputs({**arrays, **self._quantized(rng, shapes["w"], shapes.get("scales", ())[:2])}, integers)

    def check_values(self, rng: np.random.Generator) -> CheckValues:
        return CheckValues({**super().check_values(rng).arrays, **self._quantized(rng, (VALUES,), (VALUES,))})

    def _quantized(self, rng: np.random.Generator, codes: Shape, groups: Shape) -> dict[str, Array]:
        """Random weights whose scales are powers of two, so that widening them is exact in any type."""
        if not (bits := self.weight_bits):
            return {}
        power = min(14, bits + round(math.log2(self.depth) / 2))
        scales = np.stack([2.0 ** (rng.integers(0, 2, groups) - power), rng.integers(0, 2**bits, groups)], -1)
        return {"w": rng.integers(0, 256, codes, np.uint8), "scales": scales}

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        rows, features = (sampler.choose(size, self.depth) for size in (self.rows, self.features))
        lines = np.concatenate([features, self.features + features]) if self.gated else features
        outputs = positions((self.rows, self.features), rows, features)
        by_row = {"x": positions((self.rows, self.depth), rows), "residual": outputs}
        places = {
            name: by_row[name] if name in by_row else positions(s, lines) for name, s in self.input_shapes.items()
        }
        return outputs, self.reference({name: sampler.read(name, each) for name, each in places.items()})

    def tolerance(self, integers: bool, gain: float) -> Tolerance:
        relative, absolute = super().tolerance(integers, gain)
        # Each factor's error is multiplied by the other, which may be several times the usual.
        return (2 * self.element.epsilon, 8 * max(absolute, 2e-6)) if self.gated else (relative, absolute)

    def settings(self) -> list[str]:
        quantized = f"int{self.weight_bits}/{self.group}" * bool(self.weight_bits)
        return [*super().settings(), *filter(None, ("gated" * self.gated, quantized))]

    def macros(self) -> dict[str, str | bool]:
        forms: dict[str, str | bool] = {"gated": self.gated, "quantized": bool(self.weight_bits)}
        forms |= {"projection": False, "normed": False}
        if self.weight_bits:
            forms |= {
                "weight_bits": str(self.weight_bits),
                "group": str(self.group),
                "half_weights": self.element is FLOAT16,
            }
        return super().macros() | forms

    def saved_elements(self) -> int:
        return 3 * math.prod(self.output) if self.gated else super().saved_elements()

    def smaller(self) -> "Dense":
        depth = smaller_size(self.depth)
        return replace(self, input=(smaller_size(self.rows), depth), weight=(smaller_size(self.weight[0]), depth))

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        def rows(tensor: Any) -> Any:
            return tensor.view(-1, tensor.shape[-1])

        linear, finish = torch.nn.functional.linear, functools.partial(self.finish, torch)
        if self.gated:

            def gated(x: Any, w: Any, bias: Any = None) -> Any:
                gates, values = linear(x, w, bias).chunk(2, -1)
                return finish(gates) * values

            yield "linear, then the gate", gated
            return
        yield "linear", lambda x, w, bias=None, residual=None: finish(linear(x, w, bias), residual)
        if self.bias and not self.residual and self.activation == "relu":
            yield "fused addmm and relu", lambda x, w, bias: torch._addmm_activation(bias, rows(x), w.t())
        if self.residual and not self.bias:
            yield "addmm", lambda x, w, residual: finish(torch.addmm(rows(residual), rows(x), w.t()))


class DenseGemm(Gemm):
    workload: Dense

    @cached_property
    def product(self) -> Product:
        dense = self.workload
        m, (n, k) = dense.rows, dense.weight
        weights = Operand(True, k, n * k, bits=dense.weight_bits or 0)
        return self.product_of(1, m, n, k, Operand(True, k, m * k), weights, run=n, gated=dense.gated)

    def lines(self) -> tuple[Lines, Lines]:
        features, depth = self.workload.weight
        return Lines("x", self.workload.rows, depth), Lines("w", features, depth, is_weight=True)

    def render(self, config: Config) -> Kernel:
        return self.render_product("ops/dense/gemm.cu", Tiling(self.product, config))
