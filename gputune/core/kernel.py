"""A rendered kernel: its source, buffers and launches, and whether a GPU can run them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gputune.core.dtype import DTYPES
from gputune.core.errors import InputError, one_of, shown, whole_number
from gputune.core.ranges import Formula, Size, checked_formula, evaluate, formula_of
from gputune.core.shapes import whole_numbers
from gputune.core.target import Target

# CuPy adds -ftz=true to whatever it compiles, so every other path passes it too.
FLAGS = ("--std=c++17", "-ftz=true")
USERS_FILE = "#define GPUTUNE 1\n"  # how the source of a SourceKernel starts
INOUT = "inout"  # changed in place
CONSTANT = "constant"  # copied to the __constant__ variable of its name
ROLES = ("input", "output", "scratch", "packed", INOUT, CONSTANT)
GIVEN, WRITTEN = ("input", INOUT, CONSTANT), ("output", INOUT)
BUFFER_DTYPES = (
    *(*DTYPES, "float64", "bool", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)
# A scratch buffer of counters. A launch of its own sets them to zero, and the launch that counts leaves them so.
ARRIVALS = "gputune_arrivals"
REGISTERS_PER_SM = 65536
MAX_REGISTERS = 255


def is_built_in(source: str) -> bool:
    return "GPUTUNE_HOST" in source and not source.startswith(USERS_FILE)


def identifier(what: str, name: Any) -> str:
    """Names become C symbols and file names, so nothing else may pass."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", name):
        raise InputError(f"{what} must be a C identifier of at most 200 characters, not {name!r}")
    return name


def _sizes(given: Any) -> Iterable[Any]:
    """A number stands for one axis."""
    sizes = given if isinstance(given, Iterable) else (given,)
    return (int(size) if isinstance(size, Size) else size for size in sizes) if not isinstance(given, str) else given


@dataclass(frozen=True)
class Buffer:
    """A C-contiguous array in device memory."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    role: str = "input"
    alignment: int = 16

    def __post_init__(self) -> None:
        identifier("a buffer's name", self.name)
        if isinstance(self.dtype, np.dtype) or (isinstance(self.dtype, type) and issubclass(self.dtype, np.generic)):
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        one_of(f"the dtype of buffer {self.name}", self.dtype, BUFFER_DTYPES)
        whole_number(f"the alignment of buffer {self.name}", self.alignment, 1)
        one_of(f"the role of buffer {self.name}", self.role, ROLES)
        object.__setattr__(self, "shape", whole_numbers(f"the shape of {self.name}", _sizes(self.shape), 1))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Scalar:
    """An argument that is passed by value."""

    name: str
    dtype: str  # as V12 for a struct of 12 bytes
    bits: str  # its bytes, in hexadecimal

    @classmethod
    def of(cls, name: str, value: object) -> "Scalar":
        if not isinstance(value, np.generic) or value.dtype.hasobject or not value.nbytes:
            raise InputError(
                f"argument {name} must be a NumPy array or scalar, such as np.int32(1) or np.float32(0.5), so that "
                f"its type is known; not {shown(value)}"
            )
        dtype = value.dtype.name if value.dtype.name in BUFFER_DTYPES else f"V{value.nbytes}"
        return cls(identifier("an argument's name", name), dtype, np.asarray(value).tobytes().hex())

    @property
    def value(self) -> Any:
        return np.frombuffer(bytes.fromhex(self.bits), self.dtype)[0]


@dataclass(frozen=True)
class Launch:
    """One call of a `__global__` function, such as `sum` or `sum<float, 4>`, on the named buffers and values."""

    entry: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[str, ...]
    shared_bytes: int = 0  # dynamic shared memory
    once: bool = False  # fills a packed buffer, so it need only run when the weights change
    # Where sizes vary: the arguments that follow the buffers, each a long long, and how the grid follows them.
    scalars: tuple[tuple[str, int], ...] = field(default=(), kw_only=True, repr=False)
    grid_formula: tuple[Formula, ...] = field(default=(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.entry, str) or not re.fullmatch(r"[A-Za-z_:][\w:<>,*+\-/() ]{0,999}", self.entry, re.A):
            raise InputError(f"a launch's entry must be a function's name, as C++ spells it, not {shown(self.entry)}")
        grid = self.grid if isinstance(self.grid, tuple) else (self.grid,)
        if any(isinstance(size, Size) for size in grid):
            object.__setattr__(self, "grid_formula", (*map(formula_of, grid), 1, 1)[:3])
        for name in ("grid", "block"):
            sizes = whole_numbers(f"the {name}", _sizes(getattr(self, name)), 0)
            object.__setattr__(self, name, sizes + (1,) * (3 - len(sizes)))
        object.__setattr__(self, "args", tuple(self.args))
        object.__setattr__(self, "shared_bytes", whole_number("shared_bytes", self.shared_bytes, 0))

    @cached_property
    def values(self) -> tuple[np.int64, ...]:
        return tuple(np.int64(value) for _, value in self.scalars)

    def at(self, sizes: Mapping[str, int]) -> "Launch":
        grid = tuple(evaluate(formula, sizes) for formula in self.grid_formula) or self.grid
        return replace(self, grid=grid, scalars=tuple((name, sizes[name]) for name, _ in self.scalars))

    @property
    def clears(self) -> bool:
        """Whoever owns the scratch need only run such a launch once."""
        return self.args == (ARRIVALS,)

    @property
    def threads(self) -> int:
        return math.prod(self.block)


class Upload(Launch):
    """No launch, though a launcher takes it as one: copies a buffer to the __constant__ variable of its name."""


DeviceArray = Any  # CuPy's, or NumPy's on the CPU
Launcher = Callable[[Launch, Sequence[DeviceArray]], object]  # a NumPy scalar among the arrays is passed by value


@dataclass(frozen=True)
class Kernel:
    """Source that includes only CUDA's headers, and the launches that compute the outputs, in order."""

    source: str
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]
    flags: tuple[str, ...] = FLAGS
    # Each size's name, lowest and highest. Like a launch's, it is not in the repr, by which users' templates are known.
    ranges: tuple[tuple[str, int, int], ...] = field(default=(), kw_only=True, repr=False)
    values: Any = field(default=(), kw_only=True, repr=False)  # given as NumPy scalars by name, and kept as Scalars
    # Once it is built: the entries and constants that C++ has mangled, each with its name in the cubin.
    symbols: tuple[tuple[str, str], ...] = field(default=(), kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.values, Mapping):
            object.__setattr__(self, "values", tuple(Scalar.of(*item) for item in self.values.items()))
        if not isinstance(self.values, tuple) or not all(isinstance(each, Scalar) for each in self.values):
            raise InputError(f"a kernel's values must be a dict of NumPy scalars, not {shown(self.values)}")
        for name in ("buffers", "launches", "flags"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        names = [each.name for each in (*self.buffers, *self.values)]
        if len(set(names)) < len(names) or not self.with_role(*WRITTEN):
            raise InputError(f"a kernel's buffers and values need distinct names, and one must be an output: {names}")
        if all(launch.once for launch in self.launches):
            raise InputError("a kernel needs a launch that runs on every call")
        for launch in self.launches:
            for arg in launch.args:
                one_of(f"an argument of {launch.entry}", arg, names)

    def with_role(self, *roles: str) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role in roles]

    def symbol(self, name: str) -> str:
        return dict(self.symbols).get(name, name)

    @property
    def output(self) -> Buffer:
        """The first, if there are several."""
        return self.with_role(*WRITTEN)[0]

    @property
    def is_built_in(self) -> bool:
        return is_built_in(self.source)

    @property
    def is_plain(self) -> bool:
        """Whether it takes only arrays, and fills one."""
        return not self.values and [b.role for b in self.with_role(*WRITTEN, CONSTANT)] == ["output"]

    @property
    def uploading(self) -> list[Launch]:
        """What comes before the launches of a call."""
        return [Upload(buffer.name, (1,), (1,), (buffer.name,)) for buffer in self.with_role(CONSTANT)]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    @property
    def repacking(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.once]

    @property
    def computing(self) -> list[Launch]:
        """The launches that no call can do without."""
        return [launch for launch in self.launches if not launch.once and not launch.clears]

    def at(self, sizes: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]]) -> "Kernel":
        """A kernel with ranges, for one call. Its scratch stays as large as the highest sizes need."""
        buffers = tuple(replace(buffer, shape=shapes.get(buffer.name, buffer.shape)) for buffer in self.buffers)
        return replace(self, buffers=buffers, launches=tuple(launch.at(sizes) for launch in self.launches))

    def to_dict(self) -> dict[str, Any]:
        """The fields that most kernels do not use are left out where they are empty."""
        optional = ("ranges", "scalars", "grid_formula", "values", "symbols")
        return asdict(self, dict_factory=lambda pairs: {k: v for k, v in pairs if v != () or k not in optional})

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Kernel":
        ranges = tuple(
            (identifier("a size's name", name), whole_number(name, low, 0), whole_number(name, high, 0))
            for name, low, high in values.get("ranges", ())
        )
        launches = []
        for launch in values["launches"]:
            scalars = dict(launch.get("scalars", ()))
            formulas = tuple(checked_formula(each, scalars) for each in launch.get("grid_formula", ()))
            launches.append(Launch(**launch | {"scalars": tuple(scalars.items()), "grid_formula": formulas}))
        buffers = tuple(Buffer(**buffer) for buffer in values["buffers"])
        by_value = tuple(Scalar(**each) for each in values.get("values", ()))
        symbols = tuple((name, symbol) for name, symbol in values.get("symbols", ()))
        return cls(
            values["source"], buffers, tuple(launches), values["flags"], ranges=ranges, values=by_value, symbols=symbols
        )


@dataclass(frozen=True)
class Usage:
    """The compiler's figures for one entry."""

    registers: int
    spill_bytes: int
    static_shared_bytes: int


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks fit on an SM at once."""
    warps = math.ceil(threads / 32)
    # Each quarter of an SM hands out its registers by the warp, 256 at a time.
    warps_by_registers = 4 * (REGISTERS_PER_SM // 4 // (math.ceil(max(registers, 1) / 8) * 256))
    reserved = target.shared_per_sm - target.shared_per_block
    by_shared = target.shared_per_sm // max(math.ceil(shared_bytes / 256) * 256 + reserved, 1)
    return min(target.blocks_per_sm, target.threads_per_sm // 32 // warps, warps_by_registers // warps, by_shared)


def launch_problem(kernel: Kernel, target: Target, usage: Mapping[str, Usage] | None = None) -> str | None:
    """Why `target` would refuse to launch the kernel, or None. Registers count once `usage` is known."""
    for launch in kernel.launches:
        used = usage[launch.entry] if usage else Usage(0, 0, 0)
        shared = launch.shared_bytes + used.static_shared_bytes
        limits = [
            ("grid", launch.grid, (2**31 - 1, 65535, 65535)),
            ("block", launch.block, (1024, 1024, 64)),
            ("thread count", (launch.threads,), (1024,)),
        ]
        for what, sizes, most in limits:
            if len(sizes) != len(most) or not all(1 <= n <= limit for n, limit in zip(sizes, most, strict=True)):
                return f"{launch.entry}: {what} {list(sizes)} is not between 1 and {list(most)}"
        if shared > target.shared_per_block:
            return f"{launch.entry}: {shared} bytes of shared memory; {target.name} allows {target.shared_per_block}"
        if used.registers > MAX_REGISTERS or not resident_blocks(target, launch.threads, used.registers, shared):
            return f"{launch.entry}: {launch.threads} threads of {used.registers} registers do not fit on an SM"
    return None
