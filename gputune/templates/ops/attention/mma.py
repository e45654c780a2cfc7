"""Attention on the tensor cores of the T4 and later GPUs."""

from gputune.core.dtype import FLOAT16
from gputune.core.space import Config
from gputune.templates.cores.tensor import MMA
from gputune.templates.ops.attention.tiles import Products, Tiled


class Mma(Tiled):
    name = "mma"
    column_step = 16

    def applies(self) -> bool:
        element = self.workload.element
        return element.is_narrow and self.target.capability >= (75 if element is FLOAT16 else 80)

    def switches(self) -> dict[str, str | bool]:
        element = self.workload.element
        if self.target.capability < 80:
            return {"mma_instruction": "mma_in_two_steps", "pack": "pack_singly"}
        instruction = MMA.macros(element, self.target)["mma_instruction"]
        return {"mma_instruction": instruction, "pack": "pack_halves" if element is FLOAT16 else "pack_bfloats"}

    def operand_registers(self, config: Config) -> int:
        return int(config["hold_queries"] * config["warp_m"] * self.depth // 64 + config["warp_m"] // 4 + 16)

    def products(self, config: Config) -> Products:
        queries = 0 if config["hold_queries"] else config["warp_m"]
        reads = (queries + 2 * config["block_n"]) * self.depth / 256
        return Products(reads + config["warp_m"] * config["block_n"] / 64, 4 * reads)
