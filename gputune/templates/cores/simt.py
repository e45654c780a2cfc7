"""The float32 units as a core: each thread has a tile of sums in registers."""

from typing import ClassVar

from gputune.core.dtype import FLOAT32
from gputune.core.space import Config
from gputune.templates.cores.core import Core
from gputune.templates.variant import Rule, ceil_div


class SimtCore(Core):
    on_tensor_cores = False
    transposes = True
    warp_sizes = (8, 16, 32, 64)
    depths = (8, 16, 32)
    own_knobs: ClassVar = {"thread_m": (2, 4, 8, 16), "thread_n": (2, 4, 8)}

    def default_tiles(self, size: int) -> Config:
        warp_m, warp_n, thread = (32, 64, 8) if size == 128 else (16, 32, 4)
        tiles = {"block_m": size, "block_n": size, "warp_m": warp_m, "warp_n": warp_n}
        return tiles | {"thread_m": thread, "thread_n": thread, "block_k": 8}

    def rules(self) -> list[Rule]:
        def threads_fill_warp(warp_m: int, warp_n: int, thread_m: int, thread_n: int) -> bool:
            return warp_m * warp_n == 32 * thread_m * thread_n and warp_m > thread_m and warp_n >= thread_n

        return [threads_fill_warp]

    def pruning(self) -> list[Rule]:
        def square_lanes(warp_m: int, thread_m: int, thread_n: int) -> bool:
            return warp_m // thread_m in (4, 8) and thread_n <= thread_m <= 2 * thread_n

        return [square_lanes]

    def most_staged_words(self, sums: int) -> int:
        return 16 if sums >= 64 else 32

    def padding(self, k_major: bool, rows: int, block_k: int, vector: int) -> int:
        return max(32, 4 * block_k // vector) if k_major else 0

    def fragment_registers(self, config: Config) -> int:
        return int(2 * (config["thread_m"] + config["thread_n"]))

    def fragment_reads(self, config: Config, depth: int) -> tuple[float, float]:
        # Lanes share addresses in pairs, so a pass serves a warp two floats each.
        m, n = config["thread_m"], config["thread_n"]
        return depth * (ceil_div(m, 4) + ceil_div(n, 4)), depth * (m + n) / 2


SIMT = SimtCore("simt", (FLOAT32,), write_run=4)
