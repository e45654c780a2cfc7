"""What operators share when each is one matrix product: gemm_entries.cuh, with its split-K."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gputune.core.analytic import Work
from gputune.core.kernel import ARRIVALS, Buffer, Kernel, Launch
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores import main_loop
from gputune.templates.cores.core import Core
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

    def product_of(
        self, groups: int, m: int, n: int, k: int, a: Operand, b: Operand, run: int, **output: bool
    ) -> Product:
        workload = self.workload
        destination = Destination(run, workload.bias, workload.residual, **output)
        return Product(self.core, workload.operand_type, self.target, groups, m, n, k, a, b, destination)

    def applies(self) -> bool:
        return self.core.serves(self.workload.operand_type, self.target)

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
        if loop.split_k == 1:
            return [loop.launch(name, operands + finish)], []
        launches = [
            flat_launch(f"{name}_clear", int(loop.blocks), (ARRIVALS,)),
            loop.launch(name, (*operands, "partials", ARRIVALS, *finish)),
        ]
        partials = Buffer("partials", "float32", (loop.blocks, loop.split_k, loop.block_m * loop.block_n), "scratch")
        return launches, [partials, Buffer(ARRIVALS, "int32", (loop.blocks,), "scratch")]

    def render_product(
        self, file: str, loop: Tiling, sizes: Mapping[str, Any] | None = None, knobs: Config | None = None
    ) -> Kernel:
        """For an operator whose A and B are its own inputs, in order."""
        launches, scratch = self.launches(loop, self.workload.operand_args)
        return build_kernel(
            self.workload,
            file,
            launches,
            sizes=loop.sizes() | dict(sizes or {}),
            knobs=loop.constants() | (knobs or {}),
            switches=loop.macros(),
            extra_buffers=scratch,
            core_header=self.core.header,
        )

    def work(self, config: Config) -> list[Work]:
        loop, workload = Tiling(self.product, config), self.workload
        work, partials = loop.work(), 4 * loop.product.outputs * loop.split_k * (loop.split_k > 1)
        finished = math.prod(workload.output) * workload.itemsize * (1 + workload.residual)
        return [replace(work, memory_bytes=work.memory_bytes + finished + 2 * spilled_to_memory(partials, self.target))]
