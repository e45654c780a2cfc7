"""A first layer on tensor cores, which stages its patch of the image once."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gputune.core.analytic import Work
from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores.core import Core
from gputune.templates.cores.product import Destination, Operand, Product
from gputune.templates.cores.tiling import slice_threads
from gputune.templates.cores.writer import Writing
from gputune.templates.source import FLAT_THREADS, flat_launch
from gputune.templates.variant import Rule, Variant, min_blocks
from gputune.templates.windows import build_window_kernel

if TYPE_CHECKING:
    from gputune.templates.ops.conv2d.operator import Conv2d

TILE_W = 16


class Stem(Variant):
    workload: "Conv2d"
    takes_ranges = True  # a block lies within one image, so only the grid follows the batch

    def __init__(self, workload: "Conv2d", target: Target, core: Core) -> None:
        super().__init__(workload, target)
        self.core = core
        # Each window has to start at a multiple of 16 bytes, and its rows are padded to whole steps of the core.
        self.lanes = 8 if workload.stride[1] % 2 else 4
        self.row_depth = ceil_div(workload.window[1] * self.lanes, 16) * 16
        self.weight_line = workload.window[0] * self.row_depth + 8

    @property
    def name(self) -> str:
        return f"{self.core.name}_stem"

    def applies(self) -> bool:
        conv = self.workload
        small = conv.groups == 1 and conv.channels <= 4 and max(conv.window) <= 11 and max(conv.stride) <= 4
        is_served = self.core.serves(conv.element, self.target) and not self.core.scales(conv.element)
        return small and conv.dilation == (1, 1) and conv.element.is_narrow and is_served

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {"tile_h": (2, 4, 8, 16), "block_filters": (16, 32, 64), "warp_pixels": (16, 32, 64)}

    def rules(self) -> list[Rule]:
        return [
            lambda tile_h, warp_pixels: 2 * warp_pixels <= tile_h * TILE_W <= 8 * warp_pixels,
            lambda tile_h, block_filters: self._shared_bytes(tile_h, block_filters) <= self.target.shared_per_block,
        ]

    def pruning(self) -> list[Rule]:
        conv = self.workload
        return [
            lambda block_filters: block_filters < max(32, 2 * conv.filters),
            lambda tile_h: tile_h < max(4, 2 * conv.output_size[0]),
        ]

    def default(self) -> Config | None:
        return self.fastest(self.configs())

    def probes(self) -> list[Config]:
        return [
            {"tile_h": 2, "block_filters": 16, "warp_pixels": 16},
            {"tile_h": 16, "block_filters": 64, "warp_pixels": 64},
        ]

    def render(self, config: Config) -> Kernel:
        conv, (tiles, writing), filters = self.workload, self._layout(config), config["block_filters"]
        product, shared_bytes = writing.product, self._shared_bytes(config["tile_h"], filters)
        blocks, packed = (
            product.blocks(writing.block_m, writing.block_n),
            ceil_div(conv.filters, filters) * filters * self.weight_line,
        )
        launches = [
            flat_launch(f"{conv.name}_repack", packed, ("w", "packed"), once=True),
            Launch(conv.name, (blocks,), (writing.threads,), ("x", "packed", *conv.epilogue_args), shared_bytes),
        ]
        constants = config | tiles | writing.constants(reads_early=writing.sums <= 32)
        constants |= {"block_k": self.row_depth, "lanes": self.lanes, "split_warps": 1, "threads": writing.threads}
        constants |= {"flat_threads": FLAT_THREADS, "shared_bytes": shared_bytes}
        constants["min_blocks"] = min_blocks(
            self.target, blocks, writing.threads, self._registers(config), shared_bytes
        )
        macros = self.core.macros(conv.element, self.target) | dict.fromkeys(("gathers", "gated", "quantized"), False)
        buffers = [Buffer("packed", conv.dtype, (packed,), "packed")]
        sizes = {"m": product.m, "n": product.n}
        return build_window_kernel(
            conv, "ops/conv2d/stem.cu", launches, constants, sizes, macros, buffers, self.core.header
        )

    def work(self, config: Config) -> list[Work]:
        conv, (tiles, writing) = self.workload, self._layout(config)
        product, threads, patch = writing.product, writing.threads, self._patch(config["tile_h"])
        reads, wavefronts = (each * product.k for each in self.core.fragment_reads(product, tiles))
        instructions, passes, written = writing.costs()
        pixels, pieces = ceil_div(patch, threads), ceil_div(config["block_filters"] * self.weight_line // 8, threads)
        work = Work(
            blocks=product.blocks(writing.block_m, writing.block_n),
            threads=threads,
            registers=self._registers(config),
            shared_bytes=self._shared_bytes(config["tile_h"], config["block_filters"]),
            memory_bytes=(conv.touched_inputs() + math.prod(conv.output) * (1 + conv.residual)) * conv.itemsize,
            cache_bytes=2 * (patch * conv.channels + config["block_filters"] * self.weight_line) + written,
            tensor_fmas=writing.sums * product.k,
            instructions=60 + reads + instructions + pixels * (12 + 2 * conv.channels) + 2 * pieces,
            load_store_cycles=wavefronts + passes + pixels * (2 * conv.channels + self.lanes / 2) + 8 * pieces,
            serial_trips=writing.batches * (writing.sums > 32),
            barriers=1,
        )
        return [work]

    def _layout(self, config: Config) -> tuple[Config, Writing]:
        """The block and warp tiles, with n along the output's contiguous axis."""
        conv, tile_h, filters = self.workload, config["tile_h"], config["block_filters"]
        pixels = (
            conv.batch * ceil_div(conv.output_size[0], tile_h) * tile_h * ceil_div(conv.output_size[1], TILE_W) * TILE_W
        )
        sides = [(pixels, tile_h * TILE_W, config["warp_pixels"]), (conv.filters, filters, filters)]
        (m, block_m, warp_m), (n, block_n, warp_n) = sides if conv.channels_last else sides[::-1]
        output = Destination(conv.filters if conv.channels_last else conv.output_size[1], conv.bias, conv.residual)
        staged, depth = Operand(True, self.row_depth, 0), conv.window[0] * self.row_depth
        product = Product(self.core, conv.element, self.target, 1, m, n, depth, staged, staged, output)
        tiles = {"block_m": block_m, "block_n": block_n, "warp_m": warp_m, "warp_n": warp_n}
        threads, sums = slice_threads(block_m, block_n, warp_m, warp_n), warp_m * warp_n // 32
        return tiles, Writing(product, "registers", block_m, block_n, threads, sums, self.core.runs(tiles))

    def _patch(self, tile_h: int) -> int:
        """In pixels."""
        (stride_h, stride_w), row_taps = self.workload.stride, self.row_depth // self.lanes
        return ((tile_h - 1) * stride_h + self.workload.window[0]) * ((TILE_W - 1) * stride_w + row_taps)

    def _shared_bytes(self, tile_h: int, block_filters: int) -> int:
        return 2 * (block_filters * self.weight_line + self._patch(tile_h) * self.lanes)

    def _registers(self, config: Config) -> int:
        return min(255, 96 + int(config["warp_pixels"] * config["block_filters"]) // 32)
