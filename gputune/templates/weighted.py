"""What the operators with an input, a weight and a fused epilogue share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gputune.core.activation import find_activation
from gputune.core.dtype import FLOAT32, OPERAND_TYPES, PRECISIONS, TF32, DType
from gputune.core.errors import InputError, one_of
from gputune.core.sampling import normal_values
from gputune.core.shapes import Shape, whole_numbers
from gputune.core.workload import Array, CheckInputs, CheckValues, Tolerance, Workload

MOST_REDONE = 10**7  # FLOPs, for a row of the check that takes the slow path


class Weighted(Workload):
    """Output = activation(op(x, w) + bias + residual)."""

    always_named = ("dtype", "bias", "residual", "activation")
    input: Shape
    weight: Shape
    bias: bool
    residual: bool
    activation: str | None
    precision: str | None

    def __post_init__(self) -> None:
        self._set(input=whole_numbers("the input shape", self.input, 1, ranges=True))
        self._set(weight=whole_numbers("the weight shape", self.weight, 1, ranges=True))
        self._set(bias=bool(one_of("bias", self.bias, (False, True))))
        self._set(residual=bool(one_of("residual", self.residual, (False, True))))
        find_activation(self.activation)
        super().__post_init__()
        if one_of("precision", self.precision, PRECISIONS) and self.element is not FLOAT32:
            raise InputError(f"precision {self.precision!r} is for float32, not {self.dtype}")

    @property
    def operand_type(self) -> DType:
        return OPERAND_TYPES[self.precision] if self.precision else self.element

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many products are summed into one output element."""

    @abstractmethod
    def operate(self, x: Array, w: Array) -> Array:
        """The reference, without the epilogue."""

    @property
    def channel_axis(self) -> int:
        """The output axis that the bias runs along."""
        return -1

    @property
    def depth_axes(self) -> tuple[int, int] | None:
        """Those of x and w that are summed over together, if the kernels may scale both."""
        return None

    @property
    def scaled_rows(self) -> int:
        """The parts of x that have a scale of their own."""
        return math.prod(self.input[:-1])

    @property
    def may_spread_nan(self) -> bool:
        return False

    @property
    def input_shapes(self) -> dict[str, Shape]:
        shapes = {"x": self.input, "w": self.weight}
        if self.bias:
            shapes["bias"] = (self.output[self.channel_axis],)
        if self.residual:
            shapes["residual"] = self.output
        return shapes

    @property
    def operand_shapes(self) -> list[Shape]:
        return [self.input, self.weight]

    @property
    def operand_args(self) -> tuple[str, ...]:
        return "x", "w"

    @property
    def epilogue_args(self) -> tuple[str, ...]:
        return tuple(self.shapes)[len(self.operand_args) :]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * self.depth

    def reference(self, inputs: Mapping[str, Array]) -> Array:
        result = self.operate(inputs["x"], inputs["w"])
        if self.bias:
            shape = [1] * result.ndim
            shape[self.channel_axis] = -1
            result = result + inputs["bias"].reshape(shape)
        if self.residual:
            result = result + inputs["residual"]
        with np.errstate(over="ignore"):
            return np.asarray(find_activation(self.activation).compute(result), order="C")

    def check_inputs(self, rng: np.random.Generator) -> Iterator[CheckInputs]:
        # Weights are scaled to give outputs of about unit variance, or relu6 would hide most of them.
        scale = 1 / math.sqrt(self.depth)
        exact_scale = 2.0 ** -min(14, math.ceil(math.log2(2.5 / scale)))

        def integers(shape: Shape, scale: float) -> Array:
            return np.asarray(np.array([-2, -1, 1, 2], np.float32)[rng.integers(0, 4, shape, np.uint8)] * scale)

        def normal(shape: Shape, scale: float) -> Array:
            return rng.standard_normal(shape, np.float32) * np.float32(scale)

        def drawn(draw: Callable[[Shape, float], Array], weight_scale: float) -> dict[str, Array]:
            shapes = self.input_shapes.items()
            return self._held_exactly({name: draw(shape, weight_scale if name == "w" else 1) for name, shape in shapes})

        yield CheckInputs(drawn(integers, exact_scale), integers=True)
        ordinary = drawn(normal, scale)
        if self.operand_type.is_scalable and self.depth_axes:
            yield CheckInputs(ordinary | self._out_of_range(ordinary["x"], ordinary["w"], *self.depth_axes))
        yield CheckInputs(ordinary)

    def _out_of_range(self, x: Array, w: Array, x_axis: int, w_axis: int) -> dict[str, Array]:
        """Operands far outside float16's range. A few rows span more than it has, or hold an infinity or a NaN."""
        x, w = x * np.float32(2.0**-40), w * np.float32(2.0**40)
        rows, filters = np.moveaxis(x, x_axis, -1), np.moveaxis(w, w_axis, -1)
        depth = filters.shape[-1]
        # A huge number meets only zeros, so the result depends on the small ones beside it.
        rows[..., ::depth], filters.flat[0] = 0, 2.0**100
        if depth > 2 and self.flops < MOST_REDONE * self.scaled_rows:
            filters[..., -1], rows.flat[depth - 1] = 0, 2.0**20
            for row, value in enumerate(() if self.may_spread_nan else (np.inf, np.nan), 1):
                rows.flat[row * rows.shape[-1] + 1 : row * rows.shape[-1] + 2] = value
        return {"x": x, "w": w}

    def check_values(self, rng: np.random.Generator) -> CheckValues:
        arrays = {name: normal_values(rng) for name in self.input_shapes}
        return CheckValues(self._held_exactly(arrays | {"w": arrays["w"] / np.float32(math.sqrt(self.depth))}))

    def _held_exactly(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Operands that TF32 holds exactly leave only the sums' error, so the check stays as sharp."""
        cut = ("x", "w") if self.operand_type is TF32 else ()
        return arrays | {name: (arrays[name].view(np.uint32) >> 13 << 13).view(np.float32) for name in cut}

    def tolerance(self, integers: bool, gain: float) -> Tolerance:
        if integers and gain == 1:
            return (0, 0) if find_activation(self.activation).exact else (self.element.epsilon, 2e-6)
        return self.element.epsilon, gain * self.summation_error(self.depth, self.operand_type)

    def finish(self, torch: Any, y: Any, residual: Any = None) -> Any:
        """The residual and the activation in PyTorch, in place where it can."""
        return find_activation(self.activation).pytorch(
            torch.nn.functional, y if residual is None else y.add_(residual)
        )

    def settings(self) -> list[str]:
        fused = ["bias" * self.bias, "residual" * self.residual, self.activation]
        return [*super().settings(), *filter(None, [self.precision, "".join(f"+{part}" for part in fused if part)])]

    def macros(self) -> dict[str, str | bool]:
        return {
            "activation": find_activation(self.activation).cuda,
            "has_bias": self.bias,
            "has_residual": self.residual,
            "image_varies": False,
        }

    def sizes(self) -> tuple[int, ...]:
        channels = self.output[self.channel_axis] if self.output else 1
        return math.prod(self.output) // channels, channels, self.depth, math.prod(self.weight)

    def saved_elements(self) -> int:
        # The gradients of GELU and SiLU need the value before the activation. ReLU's can use the output.
        return super().saved_elements() * (1 if find_activation(self.activation).exact else 2)
