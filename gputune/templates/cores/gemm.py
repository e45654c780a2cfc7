"""What operators share when each is one matrix product: gemm_entries.cuh, with its split-K."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from gputune.core.analytic import Work
from gputune.core.kernel import ARRIVALS, Buffer, Kernel, Launch
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores import main_loop
from gputune.templates.cores.core import Core
from gputune.templates.cores.extents import Lines, Scan
from gputune.templates.cores.product import Destination, Operand, Product
from gputune.templates.cores.tiling import USUAL, Tiling
from gputune.templates.source import build_kernel, flat_launch, spilled_to_memory
from gputune.templates.variant import Rule, Variant
from gputune.templates.weighted import Weighted


class Gemm(Variant):
    workload: Weighted
    usual = USUAL
    takes_ranges = True

    def __init__(self, workload: Weighted, target: Target, core: Core) -> None:
        super().__init__(workload, target)
        self.core = core

    @property
    def name(self) -> str:
        return self.core.name

    @property
    @abstractmethod
    def product(self) -> Product: ...

    @abstractmethod
    def lines(self) -> tuple[Lines, Lines]:
        """Of A and of B, for a scaled product."""

    @cached_property
    def scans(self) -> list[Scan]:
        sides = zip("ab", self.lines(), strict=True) if self.product.is_scaled else ()
        return [Scan(side, lines, self.workload.itemsize, self.target) for side, lines in sides]

    def sizes(self, loop: Tiling) -> dict[str, Any]:
        return loop.sizes() | {name: size for scan in self.scans for name, size in scan.sizes().items()}

    def macros(self, loop: Tiling) -> dict[str, str | bool]:
        return loop.macros() | {name: text for scan in self.scans for name, text in scan.macros().items()}

    def product_of(
        self, groups: int, m: int, n: int, k: int, a: Operand, b: Operand, run: int, **output: bool
    ) -> Product:
        workload = self.workload
        destination = Destination(run, workload.bias, workload.residual, **output)
        return Product(self.core, workload.operand_type, self.target, groups, m, n, k, a, b, destination)

    def applies(self) -> bool:
        serves = self.core.serves(self.workload.operand_type, self.target)
        return serves and not (self.product.is_scaled and self.product.b.bits)

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return main_loop.loop_knobs(self.product)

    def rules(self) -> list[Rule]:
        return main_loop.loop_rules(self.product)

    def pruning(self) -> list[Rule]:
        return main_loop.loop_pruning(self.product)

    def default(self) -> Config | None:
        return self.fastest(main_loop.loop_defaults(self.product))

    def plainest(self) -> Config | None:
        return self.brief(main_loop.loop_plainest(self.product)) if self.default() else None

    def probes(self) -> list[Config]:
        return main_loop.loop_probes(self.product)

    def launches(self, loop: Tiling, operands: tuple[str, ...]) -> tuple[list[Launch], list[Buffer]]:
        """The launches, and the scratch buffers that they need."""
        name, finish = self.workload.name, self.workload.epilogue_args
        scans = sorted((scan.launch(name) for scan in self.scans), key=lambda launch: not launch.once)
        extents = [scan.buffer() for scan in self.scans]
        operands += tuple(buffer.name for buffer in extents)
        if loop.split_k == 1:
            return [*scans, loop.launch(name, operands + finish)], extents
        launches = [
            flat_launch(f"{name}_clear", int(loop.split_tiles), (ARRIVALS,)),
            *scans,
            loop.launch(name, (*operands, "partials", ARRIVALS, *finish)),
        ]
        partials = Buffer(
            "partials", "float32", (loop.split_tiles, loop.split_k, loop.block_m * loop.block_n), "scratch"
        )
        return launches, [*extents, partials, Buffer(ARRIVALS, "int32", (loop.split_tiles,), "scratch")]

    def render_product(
        self, file: str, loop: Tiling, sizes: Mapping[str, Any] | None = None, knobs: Config | None = None
    ) -> Kernel:
        """For an operator whose A and B are its own inputs, in order."""
        launches, scratch = self.launches(loop, self.workload.operand_args)
        return build_kernel(
            self.workload,
            file,
            launches,
            sizes=self.sizes(loop) | dict(sizes or {}),
            knobs=loop.constants() | (knobs or {}),
            switches=self.macros(loop),
            extra_buffers=scratch,
            core_header=self.core.header,
        )

    def work(self, config: Config) -> list[Work]:
        loop, workload = Tiling(self.product, config), self.workload
        work, partials = loop.work(), 4 * loop.product.outputs * loop.split_k * (loop.split_k > 1)
        partials = partials * loop.split_tiles // loop.blocks
        finished = math.prod(workload.output) * workload.itemsize * (1 + workload.residual)
        work = replace(work, memory_bytes=work.memory_bytes + finished + 2 * spilled_to_memory(partials, self.target))
        return [*(scan.work() for scan in self.scans if not scan.lines.is_weight), work]
