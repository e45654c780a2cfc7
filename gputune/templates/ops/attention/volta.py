"""Attention on the V100's tensor cores."""

from gputune.core.space import Config
from gputune.templates.cores.tensor import VOLTA
from gputune.templates.ops.attention.tiles import Products, Tiled


class Volta(Tiled):
    name = "volta"
    column_step = 32

    def applies(self) -> bool:
        return VOLTA.serves(self.workload.element, self.target)

    def operand_registers(self, config: Config) -> int:
        held = config["hold_queries"] * config["warp_m"] * self.depth // 32
        return int(held + config["warp_m"] // 2 + config["block_n"] // 4)

    def products(self, config: Config) -> Products:
        scores = config["warp_m"] * config["block_n"] / 32
        queries = 0 if config["hold_queries"] else config["warp_m"]
        reads = (queries + 2 * config["block_n"]) * self.depth / 128
        shuffles = 0.75 * scores
        return Products(reads + shuffles + 2.25 * scores, 4 * reads + shuffles)
