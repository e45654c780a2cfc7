"""Winograd's algorithm for float32 3×3 convolutions at stride 1: 2.25 or 4 times fewer multiplications."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gputune.core.analytic import Work
from gputune.core.dtype import FLOAT32
from gputune.core.kernel import Buffer, Kernel
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores.simt import SIMT
from gputune.templates.windows import build_window_kernel

if TYPE_CHECKING:
    from gputune.templates.ops.conv2d import Conv2d
from gputune.templates.cores import main_loop
from gputune.templates.cores.main_loop import Operand, Product, Tiling
from gputune.templates.source import flat_launch
from gputune.templates.variant import Rule, Variant, ceil_div


class Winograd(Variant):
    """F(tile × tile, 3 × 3)."""

    workload: "Conv2d"

    def __init__(self, workload: "Conv2d", target: Target, tile: int) -> None:
        super().__init__(workload, target)
        self.tile = tile

    @property
    def name(self) -> str:
        return f"winograd{self.tile}"

    def applies(self) -> bool:
        conv = self.workload
        plain = (conv.window, conv.stride, conv.dilation, conv.groups) == ((3, 3), (1, 1), (1, 1), 1)
        return plain and SIMT.serves(conv.element, self.target)

    @cached_property
    def tiles(self) -> int:
        conv = self.workload
        return ceil_div(conv.batch * math.prod(ceil_div(size, self.tile) for size in conv.output_size), 4) * 4

    @cached_property
    def product(self) -> Product:
        conv, points = self.workload, (self.tile + 2) ** 2
        weights = Operand(False, conv.filters, points * conv.channels * conv.filters)
        patches = Operand(
            conv.channels_last, conv.channels if conv.channels_last else self.tiles, points * conv.channels * self.tiles
        )
        if conv.channels_last:
            return Product(
                SIMT, FLOAT32, points, self.tiles, conv.filters, conv.channels, patches, weights, conv.filters
            )
        return Product(SIMT, FLOAT32, points, conv.filters, self.tiles, conv.channels, weights, patches, self.tiles)

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return main_loop.loop_knobs(SIMT, FLOAT32, splits=(1,))

    def probes(self) -> list[Config]:
        return main_loop.loop_probes(SIMT, split=1)

    def rules(self) -> list[Rule]:
        return main_loop.loop_rules(self.product, self.target)

    def pruning(self) -> list[Rule]:
        # With few channels, the transforms cost more than the multiplications that they save.
        worthwhile = min(self.workload.channels, self.workload.filters) >= 16
        return [lambda block_m: worthwhile, *main_loop.loop_pruning(self.product, self.target)]

    def error_gain(self, config: Config) -> float:
        # F(2, 3) only halves and adds. F(4, 3) divides by 6 and 24, and its sums cancel.
        return 1 if self.tile == 2 else 16

    def fewest_flops(self) -> float:
        return self.workload.flops / 9 * (self.tile + 2) ** 2 / self.tile**2

    def render(self, config: Config) -> Kernel:
        conv, loop, points = self.workload, Tiling(self.product, config), self.product.groups
        buffers = [
            Buffer("packed", "float32", (points, conv.channels * conv.filters), "packed"),
            Buffer("patches", "float32", (points, conv.channels * self.tiles), "scratch"),
            Buffer("products", "float32", (points, conv.filters * self.tiles), "scratch"),
        ]
        operands = ("patches", "packed") if conv.channels_last else ("packed", "patches")
        launches = [
            flat_launch(f"{conv.name}_repack", conv.channels * conv.filters, ("w", "packed"), once=True),
            flat_launch(f"{conv.name}_input", conv.channels * self.tiles, ("x", "patches")),
            loop.launch(conv.name, (*operands, "products")),
            flat_launch(f"{conv.name}_output", conv.filters * self.tiles, ("products", *conv.epilogue_args)),
        ]
        constants = loop.constants() | {"tile": self.tile}
        return build_window_kernel(
            conv,
            "ops/conv2d_winograd.cu",
            launches,
            constants,
            loop.sizes(),
            extra_buffers=buffers,
            core_header=SIMT.header,
        )

    def work(self, config: Config) -> list[Work]:
        conv, points = self.workload, self.product.groups
        patch_bytes = 4 * points * conv.channels * self.tiles
        patches = main_loop.spilled_to_memory(patch_bytes, self.target)
        products = main_loop.spilled_to_memory(4 * self.product.outputs, self.target)
        written = self.tile**2 * (1 + conv.residual)
        multiply = Tiling(self.product, config).work(self.target, 4)
        return [
            main_loop.flat_work(
                conv.channels * self.tiles, 2 * points, 4, 4 * math.prod(conv.input) + patches, 50 + 10 * points
            ),
            replace(multiply, memory_bytes=multiply.memory_bytes - patch_bytes + patches + products),
            main_loop.flat_work(
                conv.filters * self.tiles,
                points + written,
                4,
                products + 4 * math.prod(conv.output) * (1 + conv.residual),
                50 + 5 * points + 6 * written,
            ),
        ]
