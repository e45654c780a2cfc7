"""Workloads: what a layer computes, on given shapes. An operator is a subclass, in templates/ops."""

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gputune.core.dtype import DTYPES, FLOAT32, DType, dtype_name
from gputune.core.errors import InputError, shown
from gputune.core.ranges import Range, Size
from gputune.core.sampling import Sampler, normal_values
from gputune.core.shapes import MAX_RANK, Shape, format_shape

if TYPE_CHECKING:
    from gputune.core.target import Target
    from gputune.templates.variant import Variant

Array = NDArray[Any]
Tolerance = tuple[float, float]  # relative, absolute
VendorCall = tuple[str, Callable[..., Any]]  # a label, and a function of PyTorch tensors by buffer name

MAX_ELEMENTS = 2**40
OUTPUT = "y"


class CheckInputs(NamedTuple):
    arrays: Mapping[str, Array]
    integers: bool = False  # they are small multiples of a power of two, so sums have no rounding error


class CheckValues(NamedTuple):
    """For each input, the few values that it is drawn from. A row of several stays together."""

    arrays: Mapping[str, Array]
    gain: float = 1  # how much more error they cause than `check_inputs`


class Workload(ABC):
    """Subclasses are frozen dataclasses."""

    op: ClassVar[str]
    # Any other field is left out of the identity while it has its default, so that adding one renames nothing.
    always_named: ClassVar[tuple[str, ...]] = ("dtype",)
    vendor_library: ClassVar[str | None] = None  # "cudnn" or "cublas", where PyTorch's precision settings apply
    where_ranges: ClassVar[str] = "nowhere"  # ends the message "OP takes a Range ..."
    dtype: str

    def __post_init__(self) -> None:
        self._set(dtype=dtype_name(self.dtype))
        self._check()
        for shape in self.shapes.values():
            if len(shape) > MAX_RANK or math.prod(shape) > MAX_ELEMENTS:
                raise InputError(f"shape {shown(list(shape))} is past the limits of {MAX_RANK} axes and 2^40 elements")
        if self._has_range():
            plain = {name: int(size) for name, size in self.free_sizes().items()}
            if not self.ranges or self.with_sizes(plain)._has_range():
                raise InputError(f"{self.describe()}: {self.op} takes a Range {self.where_ranges}")

    def _has_range(self) -> bool:
        shapes = (value for value in vars(self).values() if isinstance(value, tuple))
        return any(isinstance(size, Range) for shape in shapes for size in shape)

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    # What an operator has to declare.

    @abstractmethod
    def _check(self) -> None:
        """Normalise the operator's own fields, and refuse those that do not go together."""

    @property
    @abstractmethod
    def input_shapes(self) -> dict[str, Shape]:
        """By buffer name, in the order that kernels take them."""

    @property
    @abstractmethod
    def output(self) -> Shape: ...

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def variants(self, target: "Target") -> Sequence["Variant"]:
        """The first one that applies and has a default supplies the operator's."""

    @abstractmethod
    def reference(self, inputs: Mapping[str, Array]) -> Array:
        """The right output, in plain NumPy at the precision of the arrays given."""

    @abstractmethod
    def tolerance(self, integers: bool, gain: float) -> Tolerance:
        """The error allowed on such check inputs, of a variant that rounds `gain` times as much as a plain one."""

    @abstractmethod
    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        """Every reasonable way to compute it in PyTorch, whose order of axes the tensors have."""

    # What it may declare.

    def check_inputs(self, rng: np.random.Generator) -> Iterator[CheckInputs]:
        """At least two sets, in any floating-point type."""
        for _ in range(2):
            yield CheckInputs(
                {name: rng.standard_normal(shape, np.float32) for name, shape in self.input_shapes.items()}
            )

    def check_values(self, rng: np.random.Generator) -> CheckValues:
        """For the check on first use, whose inputs have to be quick to make at any size, and in C too."""
        return CheckValues({name: normal_values(rng) for name in self.input_shapes})

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        """Some places in the flat output, and the reference there. This takes all; an operator can be quicker."""
        inputs = {name: sampler.whole(name, shape) for name, shape in self.input_shapes.items()}
        return np.arange(math.prod(self.output)), self.reference(inputs)

    @property
    def in_place(self) -> tuple[str, ...]:
        """The inputs that it writes to. Doing so again changes nothing more."""
        return ()

    def changes(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """As `reference`, for those."""
        return {}

    def samples(self, sampler: Sampler) -> dict[str, tuple[Array, Array]]:
        """As `sample`, for all that it writes."""
        return {OUTPUT: self.sample(sampler)}

    def least_sizes(self) -> dict[str, int]:
        """The lowest value of each free size."""
        return dict.fromkeys(self.free_sizes(), 1)

    def size_limits(self) -> dict[str, int]:
        """The highest values of those free sizes that have one."""
        return {}

    def free_sizes(self) -> dict[str, int]:
        """The sizes that may be ranges, by name. The one that matters most to speed comes first."""
        return {}

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        """With other values for all of `free_sizes`. Shapes that make no difference to a kernel are spelt one way."""
        return self

    def dtype_of(self, buffer: str) -> str:
        return self.dtype

    def vendor_inputs(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """What `vendor_calls` take, where that differs from what our kernels do."""
        return inputs

    def smaller(self) -> "Workload":
        """One with the same remainders and variants, which stands in where this one is too large for the CPU."""
        return self

    def reference_steps(self) -> int:
        """How often the reference goes round a loop in Python."""
        return 1

    def settings(self) -> list[str]:
        """The words that follow the operator and its shapes, where it is described for people."""
        return [] if self.element is FLOAT32 else [self.dtype]

    def macros(self) -> dict[str, str | bool]:
        """What all its kernels' sources define."""
        return {}

    def pytorch_axes(self, buffer: str) -> Shape | None:
        """For a tensor of images or filters, the permutation that gives PyTorch's order of axes."""
        return None

    @property
    def operand_type(self) -> DType:
        """What its multiplications take."""
        return self.element

    def bytes_read(self) -> int:
        narrower = (self.itemsize - np.dtype(self.dtype_of(name)).itemsize for name in self.input_shapes)
        saved = sum(each * math.prod(shape) for each, shape in zip(narrower, self.input_shapes.values(), strict=True))
        return self.elements_read() * self.itemsize - saved

    def elements_read(self) -> int:
        """Those that no kernel can avoid reading."""
        return sum(map(math.prod, self.input_shapes.values()))

    def sizes(self) -> tuple[int, ...]:
        """Figures by which workloads of one operator are near each other."""
        return math.prod(self.output), self.elements_read()

    def saved_elements(self) -> int:
        """What its backward pass keeps."""
        return math.prod(self.output)

    @property
    def operand_shapes(self) -> list[Shape]:
        """Those that its name and description give."""
        return list(self.input_shapes.values())

    # What follows from that.

    @property
    def element(self) -> DType:
        return DTYPES[self.dtype]

    @property
    def itemsize(self) -> int:
        return self.element.itemsize

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """All the tensors, by buffer name. Those that it writes come last, starting with the output."""
        shapes = self.input_shapes
        written = {name: shapes[name] for name in self.in_place}
        return {name: shape for name, shape in shapes.items() if name not in written} | {OUTPUT: self.output} | written

    @cached_property
    def name(self) -> str:
        """A C identifier that depends on the workload alone."""
        digest = hashlib.sha256(json.dumps(self.to_dict(), sort_keys=True).encode()).hexdigest()
        shapes = "_".join(map(format_shape, self.operand_shapes)).replace("..", "to")
        return f"{self.op}_{shapes[:60]}_{digest[:10]}"

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """Those of `free_sizes` that vary."""
        sizes = self.free_sizes().items()
        return {name: Range(size.low, int(size)).named(name) for name, size in sizes if isinstance(size, Size)}

    def within(self, ranges: Mapping[str, int]) -> Self:
        """With these in place of some of its ranges, and names on all that are left."""
        sizes = {**self.free_sizes(), **self.ranges, **ranges}
        return self.with_sizes({name: s.named(name) if isinstance(s, Range) else s for name, s in sizes.items()})

    def pieces(self) -> list[Self]:
        """What is tuned in its place, each for one kernel: the first of its ranges is cut up."""
        if not self.ranges:
            return [self]
        name, whole = next(iter(self.ranges.items()))
        return [self.within({name: piece}) for piece in whole.pieces()]

    def serves(self, other: "Workload") -> bool:
        """Whether a kernel for its ranges computes the other."""
        ours, sizes = self.free_sizes() | self.ranges, other.free_sizes()
        if type(other) is not type(self) or list(ours) != list(sizes):
            return False
        inside = all(
            sizes[name] in size if isinstance(size, Range) else sizes[name] == size for name, size in ours.items()
        )
        return inside and self.with_sizes(sizes) == other.with_sizes(sizes)

    def fitted(self, shapes: Mapping[str, Sequence[int]]) -> Self:
        """With each range replaced by the size that these inputs have there."""
        found = {
            id(ours): theirs
            for name, shape in shapes.items()
            for ours, theirs in zip(self.input_shapes.get(name, ()), shape, strict=False)
        }
        return self.with_each_size(lambda size: found.get(id(size), size) if isinstance(size, Range) else size)

    def with_each_size(self, change: Callable[[int], int]) -> Self:
        shapes = ((field.name, getattr(self, field.name)) for field in fields(self))  # type: ignore[arg-type]
        changes = {name: tuple(map(change, shape)) for name, shape in shapes if isinstance(shape, tuple)}
        return replace(self, **changes)  # type: ignore[type-var]

    def describe(self) -> str:
        return " ".join([self.op, *map(format_shape, self.operand_shapes), *self.settings()])

    def to_dict(self) -> dict[str, Any]:
        described: dict[str, Any] = {"op": self.op}
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.name in self.always_named or field.default is MISSING or value != field.default:
                described[field.name] = list(map(_plain, value)) if isinstance(value, tuple) else value
        return described

    def summation_error(self, terms: int, operands: DType = FLOAT32) -> float:
        """A bound on the error of float32 sums with unit variance.

        Rounding to nearest gives a random walk. A tensor core truncates the sum after each step, which loses up to a
        unit in its last place and half of one on average. A sum on its way to 4 has units of about 2 epsilons, and the
        bound allows twice that.
        """
        drift = 2 * terms / operands.truncated_products if operands.truncated_products else 0
        return (8 * (math.sqrt(terms) + 4) + drift) * FLOAT32.epsilon


def _plain(size: int) -> Any:
    return {"range": [size.low, size.high]} if isinstance(size, Range) else size
