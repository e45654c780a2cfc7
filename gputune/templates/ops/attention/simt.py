"""Attention on the float32 units, for any dtype on any GPU."""

from gputune.core.space import Config
from gputune.templates.ops.attention.tiles import Products, Tiled


class Simt(Tiled):
    name = "simt"
    on_tensor_cores = False
    column_step = 32
    warp_sizes = (4, 8, 16, 32)

    @property
    def vec(self) -> int:
        """Four floats are the widest store to shared memory."""
        return min(super().vec, 4)

    def default(self) -> Config:
        """Four warps, with as many queries as the registers and a third or so of the shared memory allow."""
        block_m, block_n = (64, 32) if self.depth <= 64 else (32, 32) if self.depth <= 128 else (16, 16)
        while block_m > 16 and block_m >= 2 * self.workload.queries:
            block_m //= 2
        return {"block_m": block_m, "warp_m": block_m // 4, "block_n": block_n}

    def shared_bytes(self, block_m: int, block_n: int) -> int:
        return super().shared_bytes(block_m, block_n) + 4 * block_m * (block_n + 8)

    def operand_registers(self, config: Config) -> int:
        return int(config["warp_m"] + 24)

    def products(self, config: Config) -> Products:
        rows, block_n = config["warp_m"] / 4, config["block_n"]
        shared = rows * (self.workload.size + block_n) / 4  # a whole team reads the same
        own = block_n * (self.workload.size + self.depth) / 32
        stores = rows * block_n / 8
        return Products(shared + own + stores, 2 * shared + 4 * own + stores)
