"""Group norm with a gain, an offset and an activation. With a group for each channel it is an instance norm."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from gputune.core.activation import find_activation
from gputune.core.analytic import L2_CYCLES, Work
from gputune.core.errors import InputError, one_of, whole_number
from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.ranges import Size, ceil_div
from gputune.core.sampling import VALUES, Sampler, positions
from gputune.core.shapes import Shape, image_shape, whole_numbers
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Array, CheckInputs, CheckValues, Tolerance, VendorCall, Workload
from gputune.templates.ops.norm import checked_eps
from gputune.templates.shrink import smaller_size
from gputune.templates.source import build_kernel, spilled_to_memory
from gputune.templates.variant import Rule, Variant, combinations, widest

USUAL_EPS = 1e-5
WIDEST_GROUP = 512  # channels in NHWC, where a block has a thread for each
MOMENTS_BYTES = 16


@dataclass(frozen=True)
class GroupNorm(Workload):
    """`input` has the batch, the channels and the pixels' axes, with the channels last in NHWC.

    `w` and `bias` have a value for each channel.
    """

    op = "group_norm"
    where_ranges = "only for its batch and its pixels"
    input: Shape
    groups: int = 32
    dtype: str = "float32"
    _: KW_ONLY
    eps: float = USUAL_EPS
    activation: str | None = None
    layout: str = "NCHW"

    def _check(self) -> None:
        self._set(input=whole_numbers("the input shape", self.input, 1, ranges=True))
        self._set(groups=whole_number("groups", self.groups, 1), eps=checked_eps(self.eps))
        one_of("layout", self.layout, ("NCHW", "NHWC"))
        find_activation(self.activation)
        if len(self.input) < 2:
            raise InputError("group_norm needs an input with a batch and channels")
        if self.channels % self.groups:
            raise InputError(f"{self.groups} groups do not divide {self.channels} channels")
        if self.channels_last and self.group > WIDEST_GROUP:
            raise InputError(f"in NHWC a group has at most {WIDEST_GROUP} channels, not {self.group}")

    @property
    def channels_last(self) -> bool:
        return self.layout == "NHWC"

    @property
    def channels(self) -> int:
        return self.input[-1 if self.channels_last else 1]

    @property
    def group(self) -> int:
        """Its channels."""
        return self.channels // self.groups

    @property
    def pixels(self) -> int:
        return math.prod(self.input[1:-1] if self.channels_last else self.input[2:])

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return {"x": self.input, "w": (self.channels,), "bias": (self.channels,)}

    @property
    def output(self) -> Shape:
        return self.input

    @property
    def operand_shapes(self) -> list[Shape]:
        return [self.input]

    @property
    def flops(self) -> int:
        return 6 * math.prod(self.input)

    def free_sizes(self) -> dict[str, int]:
        return {"pixels": self.pixels, "batch": self.input[0]}

    def with_sizes(self, sizes: Mapping[str, int]) -> "GroupNorm":
        return replace(self, input=image_shape(self.layout, sizes["batch"], self.channels, (sizes["pixels"],)))

    def variants(self, target: Target) -> Sequence[Variant]:
        return [Slabs(self, target)]

    def _grouped(self, x: Array) -> Array:
        """As [batch][groups][group][pixels]."""
        x = np.moveaxis(x, -1, 1) if self.channels_last else x
        return x.reshape(len(x), self.groups, self.group, -1)

    def _normalised(self, x: Array, whole: Array, w: Array, bias: Array) -> Array:
        """Some pixels of grouped values, given all."""
        with np.errstate(all="ignore"):
            mean, variance = whole.mean((2, 3), keepdims=True), whole.var((2, 3), keepdims=True)
            w, bias = (each.reshape(-1, self.group, 1) for each in (w, bias))
            y = (x - mean) / np.sqrt(variance + self.eps) * w + bias
            return np.asarray(find_activation(self.activation).compute(y))

    def reference(self, inputs: Mapping[str, Array]) -> Array:
        x = self._grouped(inputs["x"].astype(np.promote_types(inputs["x"].dtype, np.float32)))
        y = self._normalised(x, x, inputs["w"], inputs["bias"]).reshape(len(x), self.channels, -1)
        return (y.swapaxes(1, 2) if self.channels_last else y).reshape(self.input)

    def check_inputs(self, rng: np.random.Generator) -> Iterator[CheckInputs]:
        def case(x: Array) -> CheckInputs:
            return CheckInputs(
                {"x": x} | {key: rng.standard_normal(self.channels, np.float32) for key in ("w", "bias")}
            )

        def normal() -> Array:
            return rng.standard_normal(self.input, np.float32)

        yield case(1000 + 4 * np.round(normal()))  # E[x²] - E[x]² would lose the variance
        yield case(1024 * normal())  # whose squares are past float16's range
        # Each group's last element outweighs all the others, so that no sum can do without it.
        x = normal()
        self._grouped(x)[:, :, -1, -1] = min(2**15, math.ceil(1 + math.sqrt(self.group * self.pixels)))
        yield case(x)

    def check_values(self, rng: np.random.Generator) -> CheckValues:
        """They are whole steps apart, as a small group of nearly equal values would magnify any rounding."""
        return CheckValues({**super().check_values(rng).arrays, "x": rng.integers(-8, 24, VALUES) / 8})

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        batch, size = self.input[0], self.group * self.pixels
        images = sampler.choose(batch, size, most=3)
        channels = positions((self.groups, self.group), sampler.choose(self.groups, size * len(images), most=8))
        channels, shape = channels.reshape(-1), image_shape(self.layout, batch, self.channels, (self.pixels,))
        if self.channels_last:
            places = positions(shape, images, np.arange(self.pixels), channels).swapaxes(1, 2)
        else:
            places = positions(shape, images, channels)
        places = places.reshape(len(images), -1, self.group, self.pixels)
        x, pixels = sampler.read("x", places), sampler.choose(self.pixels, most=32)
        y = self._normalised(x[..., pixels], x, sampler.read("w", channels), sampler.read("bias", channels))
        return places[..., pixels], y

    def tolerance(self, integers: bool, gain: float) -> Tolerance:
        sums = self.summation_error(self.group * self.pixels)
        return self.element.epsilon + sums, 2 * sums

    def smaller(self) -> "GroupNorm":
        period = max(64, 2**18 // self.channels // 64 * 64)
        sizes = {"batch": min(int(self.input[0]), 2), "pixels": smaller_size(self.pixels, period)}
        return self if sizes == self.free_sizes() else self.with_sizes(sizes)

    def settings(self) -> list[str]:
        words = [f"g{self.groups}", f"eps={self.eps:g}" * (self.eps != USUAL_EPS), self.layout * self.channels_last]
        return [*filter(None, words), *super().settings(), *([f"+{self.activation}"] if self.activation else [])]

    def sizes(self) -> tuple[int, ...]:
        return self.input[0] * self.groups, self.group, self.pixels

    def macros(self) -> dict[str, str | bool]:
        activation = f"({find_activation(self.activation).cuda})"
        return {"is_nhwc": self.channels_last, "eps": f"{self.eps:e}f", "activation": activation}

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        activate, axis = find_activation(self.activation).pytorch, -1 if self.channels_last else 1

        def call(x: Any, w: Any, bias: Any) -> Any:
            y = torch.group_norm(x.movedim(axis, 1), self.groups, w, bias, self.eps)
            return activate(torch.nn.functional, y).movedim(1, axis)

        yield "group_norm", call


class Slabs(Variant):
    """`chunks` blocks share each `span` groups of an image. A thread has `items` vectors in flight."""

    name = "slabs"
    takes_ranges = True
    workload: GroupNorm

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        norm = self.workload
        spans = [span for span in range(1, WIDEST_GROUP + 1) if norm.groups % span == 0] if norm.channels_last else [1]
        return {
            "span": spans,
            "threads": (32, 64, 128, 256, 512),
            "items": (2, 4, 8),
            "chunks": (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 40, 64, 80, 160),
        }

    def rules(self) -> list[Rule]:
        return [
            lambda span, threads: self._columns(span) <= threads,
            lambda span, threads: self._shared_bytes(span, threads) + 8 * span <= 48 * 1024,
        ]

    def pruning(self) -> list[Rule]:
        def wastes_little(span: int) -> bool:
            return self._sector_use(span) >= 0.9 * best

        best = max(
            self._sector_use(span) for span in self.knobs()["span"] if span * self.workload.group <= WIDEST_GROUP
        )
        return [
            wastes_little,
            lambda span, items: items <= 4 or self._vec(span) * self.workload.itemsize < 16,
            lambda span, threads, items, chunks: (chunks - 1) * items * (threads // self._columns(span)) < self._rows(),
        ]

    def default(self) -> Config | None:
        return self.fastest(combinations({**self.knobs(), "items": (4,)}, self.rules() + self.pruning()))

    def plainest(self) -> Config | None:
        return (default := self.default()) and default | {"chunks": 1}

    def probes(self) -> list[Config]:
        return [{"span": 1, "threads": 512, "items": 2, "chunks": chunks} for chunks in (1, 3)]

    def render(self, config: Config) -> Kernel:
        norm, span, threads = self.workload, config["span"], config["threads"]
        grid, shared = (self._blocks(config),), self._shared_bytes(span, threads)
        launches = [
            Launch(f"{norm.name}_moments", grid, (threads,), ("x", "moments"), shared),
            Launch(norm.name, grid, (threads,), ("x", "w", "bias", "moments", "y"), 8 * span),
        ]
        if is_whole := config["chunks"] == 1:
            launches = [Launch(norm.name, grid, (threads,), tuple(norm.shapes), shared + 8 * span)]
        moments = Buffer("moments", "float32", (norm.input[0], norm.groups, config["chunks"], 4), "scratch")
        kernel = build_kernel(
            norm,
            "ops/group_norm.cu",
            launches,
            sizes={"channels": norm.channels, "groups": norm.groups, "pixels": norm.pixels},
            knobs=config | {"vec": self._vec(span), "team": self._team(span, threads)},
            switches={"is_whole": is_whole},
            extra_buffers=[] if is_whole else [moments],
            reach=math.prod(norm.input) + 2 * config["chunks"] * config["items"] * threads * norm.channels,
        )
        # An activation's exact division would branch for each element.
        return replace(kernel, flags=(*kernel.flags, "--prec-div=false"))

    def work(self, config: Config) -> list[Work]:
        norm, (span, threads, items, chunks) = (
            self.workload,
            (config[k] for k in ("span", "threads", "items", "chunks")),
        )
        vec, team, nbytes = self._vec(span), self._team(span, threads), int(math.prod(norm.input)) * norm.itemsize
        vectors = ceil_div(self._rows(), chunks * (threads // self._columns(span)))
        block_bytes = vectors * threads * vec * norm.itemsize / self._sector_use(span)
        slots = self._shared_bytes(span, threads) // MOMENTS_BYTES // threads
        passes = max(1, vec * norm.itemsize / 4)
        moments = Work(
            blocks=int(self._blocks(config)),
            threads=threads,
            registers=32 + items * ceil_div(vec * norm.itemsize, 4) + 4 * slots,
            shared_bytes=self._shared_bytes(span, threads),
            memory_bytes=nbytes,
            cache_bytes=block_bytes,
            fmas=3 * vectors * vec,
            instructions=120 + 20 * slots + vectors * (6 + vec * norm.element.is_narrow),
            load_store_cycles=vectors * passes + 12 * slots,
            trips=ceil_div(vectors, items),
            serial_trips=1,
            barriers=1,
        )
        writing = replace(
            moments,
            shared_bytes=8 * span,
            memory_bytes=nbytes + spilled_to_memory(nbytes, self.target),
            cache_bytes=2 * block_bytes + span * chunks * MOMENTS_BYTES,
            instructions=120 + vectors * (16 + vec * (3 + 20 * (not find_activation(norm.activation).exact))),
            load_store_cycles=2 * vectors * passes,
            tail_cycles=L2_CYCLES * ceil_div(chunks, 8 * team),
        )
        if chunks > 1:
            return [moments, writing]
        added = ("memory_bytes", "cache_bytes", "fmas", "instructions", "load_store_cycles", "trips", "barriers")
        both = {name: getattr(moments, name) + getattr(writing, name) for name in added}
        return [replace(moments, **both, registers=moments.registers + 4 * items)]

    def _vec(self, span: int) -> int:
        norm = self.workload
        is_flat = not norm.channels_last and not isinstance(norm.pixels, Size)
        return widest(norm.group * (norm.pixels if is_flat else span), 16 // norm.itemsize)

    def _columns(self, span: int) -> int:
        return span * self.workload.group // self._vec(span) if self.workload.channels_last else 1

    def _rows(self) -> int:
        norm = self.workload
        return int(norm.pixels) if norm.channels_last else int(norm.pixels) * norm.group // self._vec(1)

    def _blocks(self, config: Config) -> int:
        blocks: int = self.workload.input[0] * (self.workload.groups // config["span"] * config["chunks"])
        return blocks

    def _team(self, span: int, threads: int) -> int:
        """The lanes that merge a group's moments."""
        return min(32, 1 << max(0, (threads // span).bit_length() - 1))

    def _sector_use(self, span: int) -> float:
        """Of a slab's row, in pairs of sectors, as DRAM is read."""
        norm, nbytes = self.workload, span * self.workload.group * self.workload.itemsize
        return nbytes / (nbytes + 64 - math.gcd(nbytes, 64)) if norm.channels_last and span < norm.groups else 1

    def _shared_bytes(self, span: int, threads: int) -> int:
        vec = self._vec(span)
        return threads * MOMENTS_BYTES * (vec // widest(self.workload.group, vec) if self.workload.channels_last else 1)
