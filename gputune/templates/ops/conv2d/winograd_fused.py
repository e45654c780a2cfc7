"""Winograd's algorithm in one launch, for layers with so few channels that its scratch would outweigh the tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gputune.core.analytic import LONE_WARP_ISSUE_CYCLES, MEMORY_CYCLES, Work, register_cap
from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.ops.conv2d.winograd import WinogradBase
from gputune.templates.source import FLAT_THREADS
from gputune.templates.variant import Rule, min_blocks, widest
from gputune.templates.windows import build_window_kernel

MOST_CHANNELS = 128


class FusedWinograd(WinogradBase):
    @property
    def name(self) -> str:
        return f"winograd{self.tile}_fused"

    def applies(self) -> bool:
        return super().applies() and self.workload.channels <= MOST_CHANNELS

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {
            "block_tiles": (8, 16, 32),
            "block_filters": (16, 32, 64),
            "thread_tiles": (4, 8),
            "thread_filters": (4, 8, 16),
            "block_k": (4, 8, 16),
        }

    def rules(self) -> list[Rule]:
        def is_whole(
            block_tiles: int, block_filters: int, thread_tiles: int, thread_filters: int, block_k: int
        ) -> bool:
            team = block_tiles // thread_tiles * (block_filters // thread_filters)
            threads, weights = self.points * team, block_k * block_filters // self._weight_vec()
            fills = block_tiles >= 2 * thread_tiles and threads % 32 == 0 and threads <= 1024 and weights % team == 0
            return fills and block_tiles * block_k <= threads

        def fits(block_tiles: int, block_filters: int, block_k: int) -> bool:
            return self._shared_bytes(block_tiles, block_filters, block_k) <= self.target.shared_per_block

        return [is_whole, fits]

    def pruning(self) -> list[Rule]:
        def has_registers(
            block_tiles: int, block_filters: int, thread_tiles: int, thread_filters: int, block_k: int
        ) -> bool:
            config = {"block_tiles": block_tiles, "block_filters": block_filters, "block_k": block_k}
            config |= {"thread_tiles": thread_tiles, "thread_filters": thread_filters}
            return self._registers(config) <= register_cap(self._threads(config))

        return [lambda block_filters: self.is_worthwhile and block_filters < 2 * self.workload.filters, has_registers]

    def probes(self) -> list[Config]:
        return [{"block_tiles": 16, "block_filters": 32, "thread_tiles": 8, "thread_filters": 4, "block_k": 8}]

    def render(self, config: Config) -> Kernel:
        conv, threads, blocks = self.workload, self._threads(config), self._blocks(config)
        shared_bytes = self._shared_bytes(config["block_tiles"], config["block_filters"], config["block_k"])
        launch = Launch(conv.name, (blocks,), (threads,), ("x", "packed", *conv.epilogue_args), shared_bytes)
        constants = config | {"tile": self.tile, "threads": threads, "flat_threads": FLAT_THREADS}
        constants |= {"x_vec": self._input_vec(), "w_vec": self._weight_vec(), "shared_bytes": shared_bytes}
        constants["min_blocks"] = min_blocks(self.target, blocks, threads, self._registers(config), shared_bytes)
        repack, packed = self.repacking()
        return build_window_kernel(
            conv, "ops/conv2d/winograd_fused.cu", [repack, launch], constants, extra_buffers=[packed]
        )

    def work(self, config: Config) -> list[Work]:
        conv, points, threads, depth = self.workload, self.points, self._threads(config), config["block_k"]
        tiles, filters, chunks = config["block_tiles"], config["block_filters"], ceil_div(conv.channels, depth)
        sums, reads = (
            config["thread_tiles"] * config["thread_filters"],
            depth * (config["thread_tiles"] + config["thread_filters"]) / 4,
        )
        patches, weights = tiles * depth / threads, points * depth * filters / self._weight_vec() / threads
        transform = (self.tile + 2) * 2 * (4 if self.tile == 2 else 12)
        # Neighbouring lanes load patches a tile apart, or in NHWC a few channels of each of several patches.
        side_by_side = min(tiles, ceil_div(conv.output_size[1], self.tile))
        lines = 32 / depth if conv.channels_last else 32 / side_by_side + self.tile
        loads = (self.tile + 2) * (2 + self.tile / self._input_vec())
        items, written = tiles * filters / threads, self.tile**2 * (1 + conv.residual)
        fetched = 4 * depth * (points * filters + tiles * self.tile * (self.tile + 2))
        # The other warps wait at the barrier while a few transform the patches.
        transforming = chunks * (points + transform) * LONE_WARP_ISSUE_CYCLES
        work = Work(
            blocks=self._blocks(config),
            threads=threads,
            registers=min(self._registers(config), register_cap(threads)),
            shared_bytes=self._shared_bytes(tiles, filters, depth),
            memory_bytes=4
            * (
                math.prod(conv.input)
                + math.prod(conv.output) * (1 + conv.residual)
                + points * conv.channels * conv.filters
            ),
            cache_bytes=chunks * fetched + 4 * tiles * filters * written,
            fmas=chunks * depth * sums,
            instructions=80
            + chunks * (12 + reads + patches * (2 * loads + points + transform) + 3 * weights)
            + sums / 4
            + items * (30 + points + transform + 6 * written),
            load_store_cycles=chunks
            * (2 * reads + patches * (loads * lines + points) + 2 * self._weight_vec() * weights)
            + 2 * sums
            + items * (points + 2 * written),
            trips=chunks,
            prefetch=1,
            serial_trips=math.ceil(items / 2) * (conv.bias or conv.residual) + transforming / MEMORY_CYCLES,
            barriers=2 * chunks + 1,
        )
        return [work]

    def _input_vec(self) -> int:
        """For the columns of a patch between its first and last."""
        conv = self.workload
        return 1 if conv.channels_last or conv.padding[1] != 1 else widest(conv.input[3], self.tile)

    def _weight_vec(self) -> int:
        return widest(self.workload.filters, 4)

    def _threads(self, config: Config) -> int:
        return int(
            self.points
            * config["block_tiles"]
            // config["thread_tiles"]
            * (config["block_filters"] // config["thread_filters"])
        )

    def _blocks(self, config: Config) -> int:
        return ceil_div(self.tiles, config["block_tiles"]) * ceil_div(self.workload.filters, config["block_filters"])

    def _registers(self, config: Config) -> int:
        tiles, filters = config["thread_tiles"], config["thread_filters"]
        staged = self.points + self.points * config["block_k"] * config["block_filters"] // self._threads(config)
        return int(tiles * filters + tiles + filters + staged + 32)

    def _shared_bytes(self, tiles: int, filters: int, depth: int) -> int:
        last = self.workload.channels_last
        products = tiles * (filters + 4) if last else filters * (tiles + 4)
        return 4 * self.points * max(depth * (tiles + 4 * last + filters) + 32, products)
