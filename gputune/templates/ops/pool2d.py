"""Max and average pooling."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gputune.core.analytic import Work
from gputune.core.errors import InputError, one_of
from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.sampling import VALUES, Sampler
from gputune.core.shapes import LAYOUTS, Shape, format_shape, repeated, whole_numbers
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Array, CheckInputs, CheckValues, Tolerance, VendorCall
from gputune.templates.shrink import smaller_size
from gputune.templates.variant import Rule, Variant, widest
from gputune.templates.windows import Windowed, build_window_kernel

KINDS = ("max", "average")


@dataclass(frozen=True, init=False)
class Pool2d(Windowed):
    """With no `window` it takes the whole image, and with no `stride` the windows lie side by side.

    `padding` is as for Conv2d, and never wins a maximum. `count_include_pad` says whether it counts towards an average.
    """

    op = "pool2d"
    input: Shape
    window: Shape
    stride: Shape
    padding: Shape
    kind: str
    dilation: Shape
    count_include_pad: bool
    layout: str
    dtype: str

    def __init__(
        self,
        input: Iterable[int],
        window: int | Iterable[int] | None = None,
        stride: int | Iterable[int] | None = None,
        padding: int | Iterable[int] = 0,
        kind: str = "max",
        *,
        dilation: int | Iterable[int] = 1,
        count_include_pad: bool = True,
        layout: str = "NCHW",
        dtype: str = "float32",
    ) -> None:
        self._set(input=whole_numbers("the input shape", input, 1, ranges=True))
        self._set(layout=one_of("layout", layout, LAYOUTS))
        if len(self.input) != 4:
            raise InputError(f"pool2d needs an input of 4 axes, not {list(self.input)}")
        self._set(window=self.input_size if window is None else repeated("window", window, (2,), 1))
        self._set_geometry(self.window if stride is None else stride, padding, dilation, layout)
        self._set(kind=one_of("kind", kind, KINDS), dtype=dtype)
        self._set(count_include_pad=bool(one_of("count_include_pad", count_include_pad, (False, True))))
        self.__post_init__()

    def _check(self) -> None:
        given = f"input {list(self.input)} ({self.layout}) and window {list(self.window)}"
        self._check_geometry(given)
        spans = [(taps - 1) * gap + 1 for taps, gap in zip(self.window, self.dilation, strict=True)]
        if any(pad >= span for pad, span in zip(self.padding, spans * 2, strict=True)):
            raise InputError(f"pool2d of {given}: with padding {list(self.padding)}, some windows hold nothing else")
        if self.kind == "average" and self.dilation != (1, 1):
            raise InputError(f"pool2d of {given}: only max pooling takes a dilation")
        # Settings that make no difference are spelt one way.
        axes = zip(self.stride, spans, self.padded_size, strict=True)
        self._set(stride=tuple(1 if span == size else step for step, span, size in axes))
        self._set(count_include_pad=self.count_include_pad or self.kind == "max" or not any(self.padding))

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return {"x": self.input}

    @property
    def flops(self) -> int:
        return math.prod(self.output) * math.prod(self.window)

    @property
    def _is_global(self) -> bool:
        return self.window == self.input_size and not any(self.padding)

    def reference_steps(self) -> int:
        return 1 if self._is_global else super().reference_steps()

    def variants(self, target: Target) -> Sequence[Variant]:
        return [Teams(self, target)]

    def reference(self, inputs: Mapping[str, Array]) -> Array:
        x = inputs["x"].transpose(self.pytorch_axes("x"))
        if self._is_global:
            y = (x.max if self.kind == "max" else x.mean)(axis=(2, 3), keepdims=True)
        elif self.kind == "max":
            y = functools.reduce(np.maximum, self.taps(x, -np.inf))
        else:
            counts = sum(self.taps(np.ones_like(x[:1, :1]), self.count_include_pad))
            y = functools.reduce(np.add, self.taps(x)) / counts
        return np.ascontiguousarray(y.transpose(0, 2, 3, 1) if self.channels_last else y)

    def check_inputs(self, rng: np.random.Generator) -> Iterator[CheckInputs]:
        # Among negative numbers, padding that is taken for zeros wins a maximum, and moves an average.
        yield CheckInputs({"x": -1 - rng.random(self.input, np.float32)})
        yield CheckInputs({"x": rng.standard_normal(self.input, np.float32)})

    def check_values(self, rng: np.random.Generator) -> CheckValues:
        return CheckValues({"x": -2 * rng.random(VALUES)})

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        channels = sampler.choose(self.channels, 16 * math.prod(self.window))
        outputs, x, inside = self.sampled_windows(sampler, channels, channels)
        if self.kind == "max":
            return outputs, np.where(inside, x, -np.inf).max((2, 3))
        return outputs, (x * inside).sum((2, 3)) / (inside | self.count_include_pad).sum((2, 3))

    def tolerance(self, integers: bool, gain: float) -> Tolerance:
        return (0, 0) if self.kind == "max" else (self.element.epsilon, self.summation_error(math.prod(self.window)))

    def smaller(self) -> "Pool2d":
        return replace(self, input=self.smaller_input(smaller_size(self.channels, 32)))

    def settings(self) -> list[str]:
        return [self.kind, format_shape(self.window), *super().settings()]

    def own_settings(self) -> list[str]:
        return [] if self.count_include_pad else ["-padding"]

    def sizes(self) -> tuple[int, ...]:
        return self.pixels, self.channels, math.prod(self.window)

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        functional, (top, left, bottom, right) = torch.nn.functional, self.padding
        # PyTorch's own padding is even, and at most half of the window.
        own = (top, left) == (bottom, right) and 2 * top <= self.window[0] and 2 * left <= self.window[1]
        settings = (self.window, self.stride, (top, left) if own else 0)

        def padded(x: Any, fill: float = 0) -> Any:
            return x if own else functional.pad(x, (left, right, top, bottom), value=fill)

        def average(x: Any) -> Any:
            y = functional.avg_pool2d(padded(x), *settings, count_include_pad=self.count_include_pad)
            if own or self.count_include_pad:
                return y
            return y / functional.avg_pool2d(padded(torch.ones_like(x[:1, :1])), *settings)

        if self.kind == "max":
            yield "max_pool2d", lambda x: functional.max_pool2d(padded(x, -math.inf), *settings, self.dilation)
        else:
            yield "avg_pool2d", average
        if self._is_global:
            yield "reduction", lambda x: (x.amax if self.kind == "max" else x.mean)((2, 3), True)


class Teams(Variant):
    name = "teams"
    takes_ranges = True
    workload: Pool2d

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        teams = (1, 2, 4, 8, 16, 32, 64, 128, 256)
        return {"threads": (64, 128, 256), "team": teams, "vec": self.workload.element.vector_widths}

    def rules(self) -> list[Rule]:
        return [lambda threads, team: team <= threads, lambda vec: self._run() % vec == 0]

    def pruning(self) -> list[Rule]:
        return [lambda team: team == 1 or 2 * team <= math.prod(self.workload.window)]

    def default(self) -> Config:
        """A team only for a large window, and then one that leaves each thread at least four taps."""
        taps = math.prod(self.workload.window)
        team = 1 if taps < 32 else min(256, 2 ** int(math.log2(taps / 4)))
        return {"threads": max(128, team), "team": team, "vec": widest(self._run(), 16 // self.workload.itemsize)}

    def probes(self) -> list[Config]:
        return [{"threads": 64, "team": 1, "vec": 1}, {"threads": 256, "team": 128, "vec": 4}]

    def render(self, config: Config) -> Kernel:
        pool = self.workload
        launch = Launch(
            pool.name, (self._blocks(config),), (config["threads"],), ("x", "y"), self._shared_bytes(config)
        )
        switches = {"takes_max": pool.kind == "max", "skips_padding": not pool.count_include_pad}
        return build_window_kernel(pool, "ops/pool2d.cu", [launch], config, switches=switches)

    def work(self, config: Config) -> list[Work]:
        pool, team, vec = self.workload, config["team"], config["vec"]
        loads, shuffles = ceil_div(math.prod(pool.window), team), vec * int(math.log2(min(team, 32)))
        # The bytes between the accesses of neighbouring lanes; each line that a warp spans takes a pass.
        step = math.prod(pool.window) if pool.pixels == pool.batch else pool.stride[1]
        apart = pool.itemsize * (vec if pool.channels_last else step / team)
        passes = min(32, max(1, apart / 4, team if pool.channels_last else 1))
        work = Work(
            blocks=self._blocks(config),
            threads=config["threads"],
            registers=24 + 2 * vec + min(loads, 16),
            shared_bytes=self._shared_bytes(config),
            memory_bytes=(pool.touched_inputs() + math.prod(pool.output)) * pool.itemsize,
            cache_bytes=pool.touched_inputs() * pool.itemsize / self._blocks(config),
            instructions=40 + loads * (6 + vec * (2 + pool.element.is_narrow)) + 3 * shuffles,
            load_store_cycles=loads * passes + shuffles,
            trips=ceil_div(loads, 16) + 1,
            barriers=team > 32,
        )
        return [work]

    def _run(self) -> int:
        """Channels that can share an access."""
        return self.workload.channels if self.workload.channels_last else 1

    def _blocks(self, config: Config) -> int:
        return ceil_div(ceil_div(math.prod(self.workload.output), config["vec"]), config["threads"] // config["team"])

    def _shared_bytes(self, config: Config) -> int:
        return int(config["threads"] // 32 * (config["vec"] + 1) * 4) if config["team"] > 32 else 0
