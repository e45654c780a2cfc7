"""Winograd's algorithm for float32 3×3 convolutions at stride 1: 2.25 or 4 times fewer multiplications."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gputune.core.analytic import Work
from gputune.core.dtype import FLOAT32
from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores.product import Destination
from gputune.templates.cores.simt import SIMT
from gputune.templates.cores.tiling import USUAL
from gputune.templates.source import flat_work, spilled_to_memory
from gputune.templates.windows import build_window_kernel

if TYPE_CHECKING:
    from gputune.templates.ops.conv2d.operator import Conv2d
from gputune.core.ranges import ceil_div
from gputune.templates.cores import main_loop
from gputune.templates.cores.product import Operand, Product
from gputune.templates.cores.tiling import Tiling
from gputune.templates.source import flat_launch
from gputune.templates.variant import Rule, Variant


class WinogradBase(Variant):
    """F(tile × tile, 3 × 3)."""

    workload: "Conv2d"
    takes_ranges = True

    def __init__(self, workload: "Conv2d", target: Target, tile: int) -> None:
        super().__init__(workload, target)
        self.tile = tile
        self.points = (tile + 2) ** 2

    def applies(self) -> bool:
        conv = self.workload
        plain = (conv.window, conv.stride, conv.dilation, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
        return plain and conv.element is FLOAT32

    @cached_property
    def tiles(self) -> int:
        conv = self.workload
        return ceil_div(conv.batch * math.prod(ceil_div(size, self.tile) for size in conv.output_size), 4) * 4

    @property
    def is_worthwhile(self) -> bool:
        """With few channels, the transforms cost more than the multiplications that they save."""
        return min(self.workload.channels, self.workload.filters) >= 16

    def error_gain(self, config: Config) -> float:
        # F(2, 3) only halves and adds. F(4, 3) divides by 6 and 24, and its sums cancel.
        return 1 if self.tile == 2 else 16

    def fewest_flops(self) -> float:
        return self.workload.flops / 9 * (self.tile + 2) ** 2 / self.tile**2

    def repacking(self) -> tuple[Launch, Buffer]:
        conv = self.workload
        launch = flat_launch(f"{conv.name}_repack", conv.channels * conv.filters, ("w", "packed"), once=True)
        return launch, Buffer("packed", "float32", (self.points, conv.channels * conv.filters), "packed")


class Winograd(WinogradBase):
    """In three launches, of which the second is the main loop."""

    usual = USUAL

    @property
    def name(self) -> str:
        return f"winograd{self.tile}"

    @cached_property
    def product(self) -> Product:
        conv, points = self.workload, self.points
        weights = Operand(False, conv.filters, points * conv.channels * conv.filters)
        patches = Operand(
            conv.channels_last, conv.channels if conv.channels_last else self.tiles, points * conv.channels * self.tiles
        )
        sides = [(self.tiles, patches), (conv.filters, weights)]
        (m, a), (n, b) = sides if conv.channels_last else sides[::-1]
        return Product(SIMT, FLOAT32, self.target, points, m, n, conv.channels, a, b, Destination(n))

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return main_loop.loop_knobs(self.product, is_whole_layer=False)

    def probes(self) -> list[Config]:
        return main_loop.loop_probes(self.product, is_whole_layer=False)

    def rules(self) -> list[Rule]:
        return main_loop.loop_rules(self.product)

    def pruning(self) -> list[Rule]:
        return [lambda block_m: self.is_worthwhile, *main_loop.loop_pruning(self.product)]

    def render(self, config: Config) -> Kernel:
        conv, loop, points = self.workload, Tiling(self.product, config), self.product.groups
        repack, packed = self.repacking()
        buffers = [
            packed,
            Buffer("patches", "float32", (points, conv.channels * self.tiles), "scratch"),
            Buffer("products", "float32", (points, conv.filters * self.tiles), "scratch"),
        ]
        operands = ("patches", "packed") if conv.channels_last else ("packed", "patches")
        launches = [
            repack,
            flat_launch(f"{conv.name}_input", conv.channels * self.tiles, ("x", "patches")),
            loop.launch(conv.name, (*operands, "products")),
            flat_launch(f"{conv.name}_output", conv.filters * self.tiles, ("products", *conv.epilogue_args)),
        ]
        constants = loop.constants() | {"tile": self.tile}
        return build_window_kernel(
            conv,
            "ops/conv2d/winograd.cu",
            launches,
            constants,
            loop.sizes(),
            loop.macros(),
            extra_buffers=buffers,
            core_header=SIMT.header,
        )

    def work(self, config: Config) -> list[Work]:
        conv, points = self.workload, self.product.groups
        patch_bytes = 4 * points * conv.channels * self.tiles
        patches = spilled_to_memory(patch_bytes, self.target)
        products = spilled_to_memory(4 * self.product.outputs, self.target)
        written = self.tile**2 * (1 + conv.residual)
        multiply = Tiling(self.product, config).work()
        return [
            flat_work(conv.channels * self.tiles, 2 * points, 4, 4 * math.prod(conv.input) + patches, 50 + 10 * points),
            replace(multiply, memory_bytes=multiply.memory_bytes - patch_bytes + patches + products),
            flat_work(
                conv.filters * self.tiles,
                points + written,
                4,
                products + 4 * math.prod(conv.output) * (1 + conv.residual),
                50 + 5 * points + 6 * written,
            ),
        ]
