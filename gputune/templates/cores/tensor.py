"""The cores that multiply 16 × 16 tiles on tensor cores."""

from dataclasses import dataclass

from gputune.core.dtype import FLOAT16
from gputune.core.space import Config
from gputune.templates.cores.core import Core


@dataclass(frozen=True)
class TensorCore(Core):
    reads_per_fragment: int = 1

    on_tensor_cores = True
    transposes = False
    warp_sizes = (16, 32, 64)
    depths = (16, 32, 64)

    def default_tiles(self, size: int) -> Config:
        size = min(size, 64)
        return {"block_m": size, "block_n": size, "warp_m": size // 2, "warp_n": size // 2, "block_k": 32}

    def padding(self, k_major: bool, rows: int, block_k: int, vector: int) -> int:
        return 8 * (rows if k_major else block_k)

    def fragment_registers(self, config: Config) -> int:
        return int(config["warp_m"] + config["warp_n"]) // 2

    def fragment_reads(self, config: Config, depth: int) -> tuple[float, float]:
        passes = depth * (config["warp_m"] + config["warp_n"]) / 64
        return passes / 4 * self.reads_per_fragment, passes


WMMA = TensorCore("wmma", (FLOAT16,), write_run=4, staging_bytes=1024, reads_per_fragment=2)
# mma.sync depends on fragment layouts, which WMMA does not.
MMA = TensorCore("mma", (FLOAT16,), write_run=2, first_capability=80, can_be_default=False)
