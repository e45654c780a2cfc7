"""Attention on the V100's tensor cores."""

from collections.abc import Mapping
from dataclasses import replace

from gputune.core.analytic import Work
from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.ranges import ceil_div, lowest
from gputune.core.space import Config
from gputune.templates.cores import extents
from gputune.templates.cores.tensor import VOLTA
from gputune.templates.ops.attention.tiles import Products, Tiled
from gputune.templates.source import FLAT_THREADS, flat_launch


class Volta(Tiled):
    name = "volta"
    column_step = 32

    def applies(self) -> bool:
        return VOLTA.serves(self.workload.element, self.target)

    @property
    def is_scaled(self) -> bool:
        return VOLTA.scales(self.workload.element)

    def launched(self, launch: Launch, knobs: Config, switches: Mapping[str, str | bool]) -> Kernel:
        if not self.is_scaled:
            return super().launched(launch, knobs, switches)
        layer, (slots, chunks, _) = self.workload, self._scan()
        inputs = tuple(name for name in layer.input_shapes if name != "mask")
        scan = flat_launch(f"{layer.name}_extents", layer.batch * (32 * slots * chunks), (*inputs, "extents"))
        return self.build(
            [scan, replace(launch, args=(*launch.args, "extents"))],
            knobs | {"chunks": chunks, "flat_threads": FLAT_THREADS},
            {**switches, "scaled": True, "stored_type": "f16"},
            [Buffer("extents", "int32", (layer.batch, slots, chunks), "scratch")],
        )

    def work(self, config: Config) -> list[Work]:
        slots, chunks, pieces = self._scan()
        threads = int(self.workload.batch) * 32 * slots * chunks
        scan = extents.scan_work(threads, ceil_div(pieces, chunks), self.vec, 2, self.workload.bytes_read())
        return [scan] * self.is_scaled + super().work(config)

    def _scan(self) -> tuple[int, int, int]:
        """The heads of q, k and v together, the warps that scan each, and the loads of one that did so alone."""
        layer = self.workload
        slots = layer.heads + 2 * layer.key_heads
        pieces = ceil_div(int(max(layer.queries, layer.keys)) * layer.size, 32 * self.vec)
        return slots, extents.chunks(32 * lowest(layer.batch) * slots, pieces, 16, self.target), pieces

    def operand_registers(self, config: Config) -> int:
        held = config["hold_queries"] * config["warp_m"] * self.depth // 32
        return int(8 * self.is_scaled + held + config["warp_m"] // 2 + config["block_n"] // 4)

    def products(self, config: Config) -> Products:
        scores = config["warp_m"] * config["block_n"] / 32
        queries = 0 if config["hold_queries"] else config["warp_m"]
        reads = (queries + 2 * config["block_n"]) * self.depth / 128
        shuffles = 0.75 * scores
        scaling = self.is_scaled * (scores + 7 * self._pieces(config) * self.vec)
        return Products(reads + shuffles + 2.25 * scores + scaling, 4 * reads + shuffles)
