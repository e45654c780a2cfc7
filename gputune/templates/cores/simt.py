"""The float32 units as a core: each thread has a tile of sums in registers."""

from typing import ClassVar

from gputune.core.dtype import BFLOAT16, FLOAT32, SPLIT, TF32, DType
from gputune.core.space import Config
from gputune.templates.cores.core import Core
from gputune.templates.cores.product import Product
from gputune.templates.variant import Rule, widest


class SimtCore(Core):
    on_tensor_cores = False
    transposes = True
    block_sizes = (16, 32, 48, 56, 64, 112, 128, 256)
    warp_sizes = (8, 16, 24, 28, 32, 48, 56, 64)
    own_knobs: ClassVar = {"thread_m": (2, 4, 6, 7, 8, 16), "thread_n": (2, 4, 6, 7, 8)}

    def depths(self, dtype: DType) -> tuple[int, ...]:
        return 8, 16, 32, 64

    def stored_bytes(self, dtype: DType) -> int:
        return 4

    def default_tiles(self, dtype: DType) -> list[Config]:
        knobs = ("block_m", "block_n", "warp_m", "warp_n", "thread_m", "thread_n", "block_k", "split_warps")
        rows = (
            (32, 32, 16, 32, 4, 4, 8, 1),
            (16, 64, 16, 32, 4, 4, 32, 2),
            (32, 32, 32, 32, 8, 4, 32, 4),
            (64, 64, 32, 32, 8, 4, 16, 1),
            (64, 64, 32, 32, 8, 4, 32, 2),
            (64, 128, 32, 64, 8, 8, 8, 1),
            (128, 64, 32, 64, 8, 8, 8, 1),
            (128, 128, 32, 64, 8, 8, 8, 1),
        )
        return [dict(zip(knobs, row, strict=True)) for row in rows]

    def rules(self) -> list[Rule]:
        def threads_fill_warp(warp_m: int, warp_n: int, thread_m: int, thread_n: int) -> bool:
            whole = warp_m % (2 * thread_m) == 0 and warp_n % thread_n == 0
            return whole and warp_m * warp_n == 32 * thread_m * thread_n

        return [threads_fill_warp]

    def pruning(self) -> list[Rule]:
        def square_lanes(warp_m: int, thread_m: int, thread_n: int) -> bool:
            return warp_m // thread_m in (4, 8) and thread_n / 2 < thread_m <= 2 * thread_n

        return [square_lanes]

    def most_staged_words(self, sums: int) -> int:
        return 16 if sums >= 56 else 32

    def tile_bytes(self, product: Product, k_major: bool, rows: int, block_k: int, vector: int) -> int:
        return 4 * (rows * block_k + (max(32, 4 * block_k // vector) if k_major else 0))

    def fragment_registers(self, config: Config) -> int:
        return int(2 * (config["thread_m"] + config["thread_n"]))

    def fragment_reads(self, product: Product, config: Config) -> tuple[float, float]:
        # Lanes share addresses in pairs, so a wavefront serves a warp two floats each.
        sizes = config["thread_m"], config["thread_n"]
        return sum(size / widest(size, 4) for size in sizes), sum(size / widest(size, 2) for size in sizes)

    def runs(self, config: Config) -> tuple[int, int]:
        return widest(config["thread_n"], 4), config["warp_n"] // config["thread_n"]


SIMT = SimtCore("simt", "cores/simt.cuh", (FLOAT32, TF32, SPLIT, BFLOAT16))
