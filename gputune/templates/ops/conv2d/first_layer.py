"""Direct convolution of an image with at most 4 channels."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gputune.core.analytic import Work
from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.variant import Rule, Variant, widest
from gputune.templates.windows import build_window_kernel

if TYPE_CHECKING:
    from gputune.templates.ops.conv2d.operator import Conv2d


class FirstLayer(Variant):
    workload: "Conv2d"
    name = "first_layer"
    takes_ranges = True

    def applies(self) -> bool:
        conv = self.workload
        return conv.groups == 1 and conv.channels <= 4 and max(conv.window) <= 20

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {"threads": (64, 128, 256), "thread_pixels": (1, 2, 4, 8), "thread_filters": (4, 8, 16, 32)}

    def rules(self) -> list[Rule]:
        return [lambda thread_filters: self._shared_bytes(thread_filters) <= self.target.shared_per_block]

    def pruning(self) -> list[Rule]:
        conv = self.workload
        return [
            lambda thread_filters: thread_filters < max(8, 2 * conv.filters),
            lambda thread_pixels, thread_filters: thread_pixels * thread_filters <= 64,
            # A row of the window is unrolled, and has to fit the instruction cache.
            lambda thread_pixels, thread_filters: thread_pixels * thread_filters * conv.depth // conv.window[0] <= 2048,
        ]

    def probes(self) -> list[Config]:
        return [
            {"threads": 64, "thread_pixels": 1, "thread_filters": 4},
            {"threads": 256, "thread_pixels": 8, "thread_filters": 32},
        ]

    def render(self, config: Config) -> Kernel:
        conv, filters = self.workload, config["thread_filters"]
        launch = Launch(
            conv.name, (self._blocks(config),), (config["threads"],), tuple(conv.shapes), self._shared_bytes(filters)
        )
        return build_window_kernel(
            conv, "ops/conv2d/first_layer.cu", [launch], config | {"write_vec": self._write_vec(filters)}
        )

    def work(self, config: Config) -> list[Work]:
        conv, pixels, filters = self.workload, config["thread_pixels"], config["thread_filters"]
        stores = pixels * filters // self._write_vec(filters) * (1 + conv.residual)
        staging = ceil_div(conv.depth * filters, config["threads"])
        lane_bytes = conv.stride[1] * conv.itemsize * (conv.channels if conv.channels_last else 1)
        written = pixels * max(filters * conv.itemsize, 32 if conv.channels_last else 0) * (1 + conv.residual)
        work = Work(
            blocks=self._blocks(config),
            threads=config["threads"],
            registers=32 + pixels * (filters + 8) + filters,
            shared_bytes=self._shared_bytes(filters),
            memory_bytes=(conv.touched_inputs() + math.prod(conv.output) * (1 + conv.residual)) * conv.itemsize,
            cache_bytes=config["threads"] * (written + pixels * lane_bytes * conv.window[0] * conv.channels),
            fmas=conv.depth * pixels * filters,
            instructions=60
            + conv.depth * (3 * pixels + filters / 4)
            + 15 * staging
            + 4 * stores
            + 3 * pixels * filters,
            load_store_cycles=conv.depth * (pixels * max(1, lane_bytes / 4) + filters / 2)
            + stores * (16 if conv.channels_last else 1),
            trips=2 + conv.window[0] / 2,
            barriers=1,
        )
        return [work]

    def _write_vec(self, filters: int) -> int:
        conv = self.workload
        return widest(conv.filters, min(filters, 16 // conv.itemsize)) if conv.channels_last else 1

    def _shared_bytes(self, filters: int) -> int:
        return self.workload.depth * filters * 4

    def _blocks(self, config: Config) -> int:
        pixel_blocks = ceil_div(self.workload.pixels, config["threads"] * config["thread_pixels"])
        return pixel_blocks * ceil_div(self.workload.filters, config["thread_filters"])
