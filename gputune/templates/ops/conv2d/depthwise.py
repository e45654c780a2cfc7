"""Direct depthwise convolution: one input channel for each filter."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gputune.core.analytic import Work
from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.variant import Rule, Variant, min_blocks, widest
from gputune.templates.windows import build_window_kernel

if TYPE_CHECKING:
    from gputune.templates.ops.conv2d.operator import Conv2d

MAX_TAPS = 81  # the weights stay in registers
MAX_PATCH = 400  # the loop over a thread's inputs is unrolled


class Depthwise(Variant):
    workload: "Conv2d"
    name = "depthwise"
    takes_ranges = True

    def applies(self) -> bool:
        conv = self.workload
        small = math.prod(conv.window) <= MAX_TAPS and self._patch(1, 1) <= MAX_PATCH
        return conv.group_channels == 1 and conv.groups > 1 and small

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {
            "threads": (64, 128, 256),
            "vec": self.workload.element.vector_widths,
            "tile_h": (1, 2, 4, 7, 8),
            "tile_w": (1, 2, 4, 7),
        }

    def rules(self) -> list[Rule]:
        return [lambda vec: self._run() % vec == 0, lambda tile_h, tile_w: self._patch(tile_h, tile_w) <= MAX_PATCH]

    def pruning(self) -> list[Rule]:
        height, width = self.workload.output_size
        return [
            lambda tile_h: ceil_div(height, tile_h) * tile_h <= 1.2 * height,
            lambda tile_w: ceil_div(width, tile_w) * tile_w <= 1.2 * width,
            lambda vec, tile_h, tile_w: self._registers(vec, tile_h, tile_w) <= 168,
        ]

    def dominates(self) -> bool:
        return self.workload.filters < 8 * self.workload.groups  # a matrix product's tiles would be nearly empty

    def default(self) -> Config:
        return {
            "threads": 128,
            "vec": widest(self._run(), 2),
            "tile_h": 2 if self._patch(2, 1) <= MAX_PATCH else 1,
            "tile_w": 1,
        }

    def probes(self) -> list[Config]:
        return [
            {"threads": 64, "vec": 1, "tile_h": 1, "tile_w": 1},
            {"threads": 256, "vec": 4, "tile_h": 8, "tile_w": 7},
        ]

    def render(self, config: Config) -> Kernel:
        conv = self.workload
        launch = Launch(conv.name, (self._blocks(config),), (config["threads"],), tuple(conv.shapes))
        # With room for the whole patch, all its loads are in flight together.
        vec, tile = config["vec"], (config["tile_h"], config["tile_w"])
        registers = min(255, self._registers(vec, *tile) + self._patch(*tile) * ceil_div(vec * conv.itemsize, 4))
        resident = min_blocks(self.target, self._blocks(config), config["threads"], registers)
        return build_window_kernel(conv, "ops/conv2d/depthwise.cu", [launch], config | {"min_blocks": resident})

    def work(self, config: Config) -> list[Work]:
        conv, vec, tile_h, tile_w = self.workload, config["vec"], config["tile_h"], config["tile_w"]
        taps, pixels = math.prod(conv.window), tile_h * tile_w
        loads = min(self._patch(tile_h, tile_w), taps * pixels)
        stores = pixels * (1 + conv.residual)
        # In NCHW, neighbouring lanes lie a whole tile apart, and each access spans that many more lines.
        spread = 1 if conv.channels_last else tile_w * conv.stride[1]
        access_bytes = vec * conv.itemsize
        work = Work(
            blocks=self._blocks(config),
            threads=config["threads"],
            registers=self._registers(vec, tile_h, tile_w),
            memory_bytes=(conv.touched_inputs() + math.prod(conv.output) * (1 + conv.residual)) * conv.itemsize,
            cache_bytes=config["threads"] * access_bytes * (loads / 2 + stores * spread),
            fmas=taps * pixels * vec,
            instructions=50 + (loads + taps) * (3 + vec * conv.element.is_narrow) + stores * (4 + 3 * vec),
            load_store_cycles=(loads + stores) * max(1, access_bytes * spread / 4) + taps * max(1, access_bytes / 4),
            trips=1,
        )
        return [work]

    def _run(self) -> int:
        """Channels that can share an access."""
        conv = self.workload
        return conv.channels if conv.channels_last and conv.filters == conv.channels else 1

    def _patch(self, *tile: int) -> int:
        conv = self.workload
        axes = zip(tile, conv.stride, conv.window, conv.dilation, strict=True)
        return math.prod((size - 1) * stride + (taps - 1) * dilation + 1 for size, stride, taps, dilation in axes)

    def _registers(self, vec: int, tile_h: int, tile_w: int) -> int:
        return 24 + vec * (math.prod(self.workload.window) + tile_h * tile_w + tile_w + self.workload.window[1])

    def _blocks(self, config: Config) -> int:
        conv = self.workload
        tiles = ceil_div(conv.output_size[0], config["tile_h"]) * ceil_div(conv.output_size[1], config["tile_w"])
        return ceil_div(conv.batch * (tiles * (conv.filters // config["vec"])), config["threads"])
