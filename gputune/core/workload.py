"""Workloads: what a layer computes, with every shape fixed."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from gputune.core.errors import InputError, one_of, whole_number

Shape = tuple[int, ...]

DTYPES = ("float32", "float16")
LAYOUTS = ("NCHW", "NHWC")
ACTIVATIONS = (None, "relu", "relu6", "gelu", "silu")
MAX_RANK = 64
MAX_ELEMENTS = 2**40


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def dtype_name(dtype: Any) -> str:
    """The name of a supported dtype, given as text or as NumPy, CuPy or PyTorch spell it."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return one_of("dtype", name, DTYPES)


def _numbers(name: str, values: Any, minimum: int) -> Shape:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"{name} must be a sequence of whole numbers, not {values!r}")
    values = tuple(values)
    return tuple(whole_number(f"each number of {name} {list(values)}", value, minimum) for value in values)


def _repeated(name: str, value: Any, lengths: Shape, minimum: int) -> Shape:
    """One number, or one of `lengths` numbers, repeated up to the longest length."""
    values = _numbers(name, value, minimum) if isinstance(value, Iterable) else (whole_number(name, value, minimum),)
    if len(values) not in (1, *lengths):
        raise InputError(f"{name} takes 1 or {' or '.join(map(str, lengths))} numbers, not {list(values)}")
    return values * (max(lengths) // len(values))


class Workload(ABC):
    """Output = activation(op(x, w) + bias + residual)."""

    op: ClassVar[str]
    input: Shape
    weight: Shape
    dtype: str
    bias: bool
    residual: bool
    activation: str | None

    def __post_init__(self) -> None:
        self._set(input=_numbers("the input shape", self.input, 1), weight=_numbers("the weight shape", self.weight, 1))
        self._set(dtype=dtype_name(self.dtype))
        self._set(bias=bool(one_of("bias", self.bias, (False, True))))
        self._set(residual=bool(one_of("residual", self.residual, (False, True))))
        one_of("activation", self.activation, ACTIVATIONS)
        self._check()
        for shape in self.shapes.values():
            if len(shape) > MAX_RANK or math.prod(shape) > MAX_ELEMENTS:
                raise InputError(f"shape {list(shape)} is past the limits of {MAX_RANK} axes and 2^40 elements")

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    @abstractmethod
    def _check(self) -> None:
        """Normalise the operator's own fields, and refuse shapes that do not go together."""

    @property
    @abstractmethod
    def output(self) -> Shape: ...

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many products are summed into one output element."""

    @property
    def channel_axis(self) -> int:
        """The output axis that the bias runs along."""
        return -1

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * self.depth

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The tensors, by buffer name, in the order that kernels take them."""
        shapes = {"x": self.input, "w": self.weight}
        if self.bias:
            shapes["bias"] = (self.output[self.channel_axis],)
        if self.residual:
            shapes["residual"] = self.output
        return shapes | {"y": self.output}

    @cached_property
    def name(self) -> str:
        """A C identifier that depends on the workload alone."""
        digest = hashlib.sha256(json.dumps(self.to_dict(), sort_keys=True).encode()).hexdigest()
        shapes = f"{format_shape(self.input)}_{format_shape(self.weight)}"
        return f"{self.op}_{shapes[:60]}_{digest[:10]}"

    def to_dict(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return {"op": self.op} | {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


@dataclass(frozen=True)
class Dense(Workload):
    """x · wᵀ, for x of any rank and w of shape (features, depth)."""

    op = "dense"
    input: Shape
    weight: Shape
    dtype: str = "float32"
    bias: bool = False
    residual: bool = False
    activation: str | None = None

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


@dataclass(frozen=True, init=False)
class Conv2d(Workload):
    """Cross-correlation. NCHW goes with OIHW weights, and NHWC with HWIO.

    `padding` is p, (ph, pw) or (top, left, bottom, right).
    """

    op = "conv2d"
    input: Shape
    weight: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    layout: str
    dtype: str
    bias: bool
    residual: bool
    activation: str | None

    def __init__(
        self,
        input: Iterable[int],
        weight: Iterable[int],
        stride: int | Iterable[int] = 1,
        padding: int | Iterable[int] = 0,
        dilation: int | Iterable[int] = 1,
        groups: int = 1,
        layout: str = "NCHW",
        dtype: str = "float32",
        bias: bool = False,
        residual: bool = False,
        activation: str | None = None,
    ) -> None:
        self._set(
            stride=_repeated("stride", stride, (2,), 1),
            padding=_repeated("padding", padding, (2, 4), 0),
            dilation=_repeated("dilation", dilation, (2,), 1),
            groups=whole_number("groups", groups, 1),
            layout=one_of("layout", layout, LAYOUTS),
        )
        self._set(input=input, weight=weight, dtype=dtype, bias=bias, residual=residual, activation=activation)
        self.__post_init__()

    def _check(self) -> None:
        weight_layout = "HWIO" if self.channels_last else "OIHW"
        given = f"input {list(self.input)} ({self.layout}) and weight {list(self.weight)} ({weight_layout})"
        if len(self.input) != 4 or len(self.weight) != 4:
            raise InputError(f"conv2d needs two shapes of 4 axes, not {given}")
        if self.channels != self.group_channels * self.groups:
            raise InputError(
                f"conv2d of {given}: the input has {self.channels} channels, "
                f"but the weight takes {self.group_channels} in each of {self.groups} groups"
            )
        if self.filters % self.groups:
            raise InputError(f"conv2d of {given}: {self.filters} filters do not divide into {self.groups} groups")
        if min(self.output_size) < 1:
            raise InputError(
                f"conv2d of {given}: at dilation {list(self.dilation)} the window is larger than "
                f"the padded image, {list(self.padded_size)}"
            )
        if max(*self.stride, *self.dilation, *self.padding) >= 2**20:
            raise InputError(f"conv2d of {given}: stride, dilation and padding must be below 2^20")

    @property
    def channels_last(self) -> bool:
        return self.layout == "NHWC"

    @property
    def channel_axis(self) -> int:
        return 3 if self.channels_last else 1

    @property
    def batch(self) -> int:
        return self.input[0]

    @property
    def channels(self) -> int:
        return self.input[self.channel_axis]

    @property
    def group_channels(self) -> int:
        return self.weight[2 if self.channels_last else 1]

    @property
    def filters(self) -> int:
        return self.weight[3 if self.channels_last else 0]

    @property
    def window(self) -> Shape:
        return self.weight[:2] if self.channels_last else self.weight[2:]

    @property
    def input_size(self) -> Shape:
        return self.input[1:3] if self.channels_last else self.input[2:]

    @property
    def padded_size(self) -> Shape:
        return tuple(self.input_size[axis] + self.padding[axis] + self.padding[axis + 2] for axis in (0, 1))

    @cached_property
    def output_size(self) -> Shape:
        axes = zip(self.padded_size, self.window, self.dilation, self.stride, strict=True)
        return tuple((size - (taps - 1) * dilation - 1) // stride + 1 for size, taps, dilation, stride in axes)

    @property
    def pixels(self) -> int:
        """Output positions in the whole batch."""
        return self.batch * math.prod(self.output_size)

    @property
    def output(self) -> Shape:
        return image_shape(self.layout, self.batch, self.filters, self.output_size)

    @property
    def depth(self) -> int:
        return self.group_channels * math.prod(self.window)


def image_shape(layout: str, batch: int, channels: int, size: Shape) -> Shape:
    return (batch, *size, channels) if layout == "NHWC" else (batch, channels, *size)


def filter_shape(layout: str, filters: int, channels: int, window: Shape) -> Shape:
    return (*window, channels, filters) if layout == "NHWC" else (filters, channels, *window)


def _aligned(first: Shape, second: Shape) -> tuple[Shape, Shape]:
    """Both shapes at the larger rank."""
    extra = len(first) - len(second)
    return (1,) * -extra + first, (1,) * extra + second


def broadcast_shape(first: Shape, second: Shape) -> Shape:
    pairs = list(zip(*_aligned(first, second), strict=True))
    for axis, (a, b) in enumerate(pairs):
        if a != b and 1 not in (a, b):
            raise InputError(
                f"shapes {list(first)} and {list(second)} cannot broadcast: "
                f"axis {axis} has sizes {a} and {b}, and neither is 1"
            )
    return tuple(b if a == 1 else a for a, b in pairs)


@dataclass(frozen=True)
class BroadcastAdd(Workload):
    """input + weight, by NumPy's broadcasting rules."""

    op = "broadcast_add"
    bias = False
    residual = False
    input: Shape
    weight: Shape
    dtype: str = "float32"
    activation: str | None = None

    def _check(self) -> None:
        broadcast_shape(self.input, self.weight)

    @property
    def aligned(self) -> tuple[Shape, Shape]:
        return _aligned(self.input, self.weight)

    @cached_property
    def output(self) -> Shape:
        return broadcast_shape(self.input, self.weight)

    @property
    def depth(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return math.prod(self.output)


OPERATORS: dict[str, type[Workload]] = {"dense": Dense, "conv2d": Conv2d, "broadcast_add": BroadcastAdd}


def workload_from_dict(values: Mapping[str, Any]) -> Workload:
    arguments = dict(values)
    return OPERATORS[one_of("op", arguments.pop("op", None), OPERATORS)](**arguments)
