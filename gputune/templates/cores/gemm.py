"""What dense and conv2d share when each is one matrix product: gemm_entries.cuh, with its split-K."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gputune.core.analytic import Work
from gputune.core.kernel import Buffer, Launch
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores import main_loop
from gputune.templates.cores.core import Core
from gputune.templates.cores.main_loop import Product, Tiling
from gputune.templates.source import flat_launch
from gputune.templates.variant import Rule, Variant
from gputune.templates.weighted import Weighted


class Gemm(Variant):
    workload: Weighted

    def __init__(self, workload: Weighted, target: Target, core: Core) -> None:
        super().__init__(workload, target)
        self.core = core

    @property
    def name(self) -> str:
        return self.core.name

    @property
    @abstractmethod
    def product(self) -> Product: ...

    def applies(self) -> bool:
        return self.core.serves(self.workload.element, self.target)

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return main_loop.loop_knobs(self.core, self.workload.element)

    def rules(self) -> list[Rule]:
        return main_loop.loop_rules(self.product, self.target)

    def pruning(self) -> list[Rule]:
        return main_loop.loop_pruning(self.product, self.target)

    def default(self) -> Config | None:
        return main_loop.loop_default(self.product) if self.core.can_be_default else None

    def probes(self) -> list[Config]:
        return main_loop.loop_probes(self.core)

    def launches(self, loop: Tiling, operands: tuple[str, str]) -> tuple[list[Launch], list[Buffer]]:
        """The launches, and the scratch buffers that they need."""
        name, finish = self.workload.name, self.workload.epilogue_args
        if loop.split_k == 1:
            return [loop.launch(name, operands + finish)], []
        outputs = loop.product.outputs
        launches = [
            loop.launch(name, (*operands, "partials")),
            flat_launch(f"{name}_reduce", outputs // loop.write_vec, ("partials", *finish)),
        ]
        return launches, [Buffer("partials", "float32", (loop.split_k, outputs), "scratch")]

    def work(self, config: Config) -> list[Work]:
        loop = Tiling(self.product, config)
        outputs, vec = loop.product.outputs, loop.write_vec
        finish_bytes = self.workload.itemsize * (1 + self.workload.residual)
        if loop.split_k == 1:
            work = loop.work(self.target, finish_bytes)
            return [replace(work, memory_bytes=work.memory_bytes + outputs * finish_bytes)]
        work = loop.work(self.target, 4)
        spilled = main_loop.spilled_to_memory(4 * outputs * loop.split_k, self.target)
        accesses = loop.split_k + 1 + self.workload.residual
        reduce = main_loop.flat_work(
            outputs // vec, accesses, 4 * vec, spilled + outputs * finish_bytes, 30 + accesses * (vec + 2)
        )
        return [replace(work, memory_bytes=work.memory_bytes + spilled), reduce]
