"""What the operators that slide a window over images share, and the constants that windows.cuh needs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gputune.core.errors import InputError, one_of
from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.ranges import Size, ceil_div, lowest, shifted
from gputune.core.sampling import Sampler
from gputune.core.shapes import LAYOUTS, WINDOW_LIMIT, Shape, format_shape, image_shape, repeated
from gputune.core.workload import OUTPUT, Array, Workload
from gputune.templates.shrink import TILE_PERIOD, smaller_size
from gputune.templates.source import build_kernel

OVERHANG = 8  # the most output pixels that a thread's tile can reach past an edge
IMAGE_PERIOD = 8  # Winograd's tiles divide this, along one side of an image


class Windowed(Workload):
    """`padding` is (top, left, bottom, right)."""

    where_ranges = "only for its batch"
    input: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    layout: str

    if TYPE_CHECKING:  # a field or a property, as the operator likes

        @property
        def window(self) -> Shape: ...

    def _set_geometry(self, stride: Any, padding: Any, dilation: Any, layout: str) -> None:
        self._set(
            stride=repeated("stride", stride, (2,), 1),
            padding=repeated("padding", padding, (2, 4), 0),
            dilation=repeated("dilation", dilation, (2,), 1),
            layout=one_of("layout", layout, LAYOUTS),
        )

    def _check_geometry(self, given: str) -> None:
        if any(lowest(size) < 1 for size in self.output_size):
            raise InputError(
                f"{self.op} of {given}: at dilation {list(self.dilation)} the window is larger than "
                f"the padded image, {list(map(lowest, self.padded_size))}"
            )
        if max(*self.stride, *self.dilation, *self.padding, *self.window) >= WINDOW_LIMIT:
            raise InputError(f"{self.op} of {given}: window, stride, dilation and padding must be below 2^20")

    @property
    def channels_last(self) -> bool:
        return self.layout == "NHWC"

    @property
    def channel_axis(self) -> int:
        return 3 if self.channels_last else 1

    @property
    def batch(self) -> int:
        return self.input[0]

    def free_sizes(self) -> dict[str, int]:
        return {"batch": self.batch}

    def with_sizes(self, sizes: Mapping[str, int]) -> Self:
        return replace(self, input=(sizes["batch"], *self.input[1:]))  # type: ignore[type-var]

    @property
    def channels(self) -> int:
        return self.input[self.channel_axis]

    @property
    def group_channels(self) -> int:
        """The input channels that one output channel reads."""
        return 1

    @property
    def filters(self) -> int:
        return self.channels

    @property
    def input_size(self) -> Shape:
        return self.input[1:3] if self.channels_last else self.input[2:]

    @property
    def image_varies(self) -> bool:
        return any(isinstance(size, Size) for size in self.input_size)

    @property
    def padded_size(self) -> Shape:
        return tuple(shifted(self.input_size[axis], self.padding[axis] + self.padding[axis + 2]) for axis in (0, 1))

    @cached_property
    def output_size(self) -> Shape:
        axes = zip(self.padded_size, self.window, self.dilation, self.stride, strict=True)
        starts = [(shifted(size, (1 - taps) * dilation), stride) for size, taps, dilation, stride in axes]
        # A symbolic size has to come to the very expression that a graph has.
        return tuple(ceil_div(n, step) if isinstance(n, Size) else (n - 1) // step + 1 for n, step in starts)

    @property
    def pixels(self) -> int:
        """Output positions in the whole batch."""
        return self.batch * math.prod(self.output_size)

    @property
    def output(self) -> Shape:
        return image_shape(self.layout, self.batch, self.filters, self.output_size)

    def touched_inputs(self) -> int:
        """Input elements that lie under some window: a stride can skip others."""
        return self.batch * self.channels * self._touched_pixels

    @cached_property
    def _touched_pixels(self) -> int:
        pixels = 1
        for axis in (0, 1):
            starts, first, last = self._reach(axis)
            # Taps with one remainder see overlapping ranges; the longest is a lower bound on their union.
            longest = np.zeros(self.stride[axis], np.int64)
            np.maximum.at(longest, starts % self.stride[axis], last - first)
            pixels *= int(longest.sum())
        return pixels

    def _reach(self, axis: int) -> tuple[Array, Array, Array]:
        """For each tap: where it lies for the first output, and the range of outputs for which it lies in the image."""
        starts = np.arange(self.window[axis]) * self.dilation[axis] - self.padding[axis]
        edges = -((starts - np.array([[0], [self.input_size[axis]]])) // self.stride[axis])
        first, last = edges.clip(0, self.output_size[axis])
        return starts, first, last

    def reference_steps(self) -> int:
        return math.prod(self.window)

    def elements_read(self) -> int:
        return super().elements_read() - math.prod(self.input) + self.touched_inputs()

    def taps(self, x: Array, fill: float = 0) -> Iterator[Array]:
        """What each position of the window sees of NCHW images, row by row. The padded images may be far larger."""
        along = [
            [
                (slice(first, last), slice(start + first * step, start + last * step, step))
                for start, first, last in zip(*self._reach(axis), strict=True)
            ]
            for axis, step in enumerate(self.stride)
        ]
        for (rows, input_rows), (columns, input_columns) in itertools.product(*along):
            seen = np.full((*x.shape[:2], *self.output_size), fill, x.dtype)
            seen[:, :, rows, columns] = x[:, :, input_rows, input_columns]
            yield seen

    def places(self, buffer: str, *indices: Array) -> Array:
        """In the flat buffer, for indices in PyTorch's order of axes, which broadcast."""
        shape, axes = self.shapes[buffer], self.pytorch_axes(buffer) or ()
        return np.asarray(sum(at * math.prod(shape[axis + 1 :]) for at, axis in zip(indices, axes, strict=True)))

    def sampled_windows(self, sampler: Sampler, channels: Array, filters: Array) -> tuple[Array, Array, Array]:
        """For a few pixels: the places of these filters' outputs; what lies under the windows, as one small NCHW image
        each; and which of that is no padding."""
        pixels = sampler.choose(self.pixels, len(channels) * math.prod(self.window))
        image, *corner = np.unravel_index(pixels.reshape(-1, 1, 1, 1), (self.batch, *self.output_size))
        rows, columns = (
            corner[axis] * self.stride[axis] - self.padding[axis] + taps * self.dilation[axis]
            for axis, taps in enumerate(np.ix_(*map(np.arange, self.window)))
        )
        inside = (rows >= 0) & (rows < self.input_size[0]) & (columns >= 0) & (columns < self.input_size[1])
        x = sampler.read("x", self.places("x", image, channels.reshape(-1, 1, 1), rows, columns))
        return self.places(OUTPUT, image, filters.reshape(-1, 1, 1), *corner), x, inside

    def pytorch_axes(self, buffer: str) -> Shape | None:
        return (0, 3, 1, 2) if self.channels_last else (0, 1, 2, 3)

    def settings(self) -> list[str]:
        words = [
            letter + format_shape(values if len(set(values)) > 1 else values[:1])
            for letter, values, usual in (("s", self.stride, 1), ("p", self.padding, 0), ("d", self.dilation, 1))
            if set(values) != {usual}
        ]
        return [*words, *self.own_settings(), *([self.layout] if self.channels_last else []), *super().settings()]

    def own_settings(self) -> list[str]:
        return []

    def smaller_input(self, channels: int) -> Shape:
        """With the fewest pixels that still span two images and leave the same partial tile."""

        def sizes(size: int) -> list[int]:
            return [*range(smaller_size(size, IMAGE_PERIOD), min(size, 2 * TILE_PERIOD), IMAGE_PERIOD), size]

        def input_size(*output_size: int) -> Shape:
            axes = zip(self.input_size, self.output_size, output_size, self.stride, strict=True)
            return tuple(size - (old - new) * stride for size, old, new, stride in axes)

        choices = (
            (batch, height, width)
            for batch in {*range(min(self.batch, 2), min(self.batch, TILE_PERIOD + 2)), self.batch}
            for height in sizes(self.output_size[0])
            for width in sizes(self.output_size[1])
            if (batch * height * width - self.pixels) % TILE_PERIOD == 0 and min(input_size(height, width)) >= 1
        )
        batch, *output_size = min(choices, key=lambda choice: (math.prod(choice), choice))
        return image_shape(self.layout, batch, channels, input_size(*output_size))


def build_window_kernel(
    workload: Windowed,
    file: str,
    launches: Iterable[Launch],
    knobs: Mapping[str, Any],
    sizes: Mapping[str, int] | None = None,
    switches: Mapping[str, str | bool] | None = None,
    extra_buffers: Iterable[Buffer] = (),
    core_header: str = "",
) -> Kernel:
    batch, channels = workload.batch, workload.channels
    geometry = {"batch": batch, "channels": channels, "filters": workload.filters}
    geometry["conv_groups"] = channels // workload.group_channels
    pairs = {
        "in": workload.input_size,
        "out": workload.output_size,
        "window": workload.window,
        "stride": workload.stride,
        "dilation": workload.dilation,
    }
    for name, (height, width) in pairs.items():
        geometry |= {f"{name}_h": height, f"{name}_w": width}
    geometry |= {"pad_top": workload.padding[0], "pad_left": workload.padding[1]}
    extent = math.prod(size + OVERHANG * step for size, step in zip(workload.padded_size, workload.stride, strict=True))
    return build_kernel(
        workload,
        file,
        launches,
        sizes=geometry | dict(sizes or {}),
        knobs=knobs,
        switches={
            "channels_last": workload.channels_last,
            "padded": any(workload.padding),
            "turns": False,
            "image_varies": workload.image_varies,
            **(switches or {}),
        },
        extra_buffers=extra_buffers,
        reach=channels * (batch * math.prod(workload.input_size) + extent),
        core_header=core_header,
    )
