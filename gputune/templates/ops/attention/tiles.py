"""The variants that take a tile of queries through tiles of keys, with the loop in loop.cuh."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from gputune.core.analytic import Work, register_cap
from gputune.core.kernel import MAX_REGISTERS, Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.ops.attention.variant import MOST_BLOCKS, AttentionVariant
from gputune.templates.variant import Rule, min_blocks

MOST_STAGED = 32  # registers that hold a tile on its way to shared memory


class Products(NamedTuple):
    """What a warp's two products cost for one tile of keys, apart from their multiply-adds."""

    instructions: float
    wavefronts: float


class Tiled(AttentionVariant):
    on_tensor_cores: ClassVar[bool] = True
    column_step: ClassVar[int]  # a head is padded to a multiple of it
    warp_sizes: ClassVar[tuple[int, ...]] = (16, 32)

    @abstractmethod
    def operand_registers(self, config: Config) -> int:
        """All that the core needs beside its scores and sums."""

    @abstractmethod
    def products(self, config: Config) -> Products: ...

    def switches(self) -> dict[str, str | bool]:
        return {}

    @property
    def depth(self) -> int:
        return ceil_div(self.workload.size, self.column_step) * self.column_step

    @property
    def stored_bytes(self) -> int:
        return self.workload.itemsize if self.on_tensor_cores else 4

    @property
    def copies_async(self) -> bool:
        itemsize = self.workload.itemsize
        return self.target.capability >= 80 and self.stored_bytes == itemsize and self.vec * itemsize >= 4

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        tiles = {"block_m": (16, 32, 64, 128), "warp_m": self.warp_sizes, "block_n": (16, 32, 64, 128)}
        return tiles | ({"hold_queries": (0, 1)} if self.on_tensor_cores else {})

    def rules(self) -> list[Rule]:
        return [
            lambda block_m, warp_m: warp_m <= block_m <= 8 * warp_m,
            lambda warp_m, block_n: warp_m * (self.depth + block_n) // 32 <= 192,
            lambda block_m, block_n: self.shared_bytes(block_m, block_n) <= self.target.shared_per_block,
        ]

    def pruning(self) -> list[Rule]:
        layer = self.workload
        return [
            lambda block_m: block_m < 2 * max(layer.queries, 16),
            # A lone warp has too much of each tile to load.
            lambda block_m, warp_m: block_m > warp_m or layer.queries <= 16,
            lambda block_n: block_n < 2 * max(layer.seen_keys, 16),
            lambda block_n: block_n > 16 or layer.seen_keys <= 32 or self.depth > 64,
        ]

    def configs(self) -> list[Config]:
        # Long rows take the compiler more registers than are counted here.
        most = MAX_REGISTERS if self.depth <= 128 else 232
        return [config for config in super().configs() if self.registers(config) <= most]

    def default(self) -> Config | None:
        """Among blocks of up to 64 keys that leave the compiler registers to spare."""
        return self.fastest(each for each in self.configs() if each["block_n"] <= 64 and self.registers(each) <= 216)

    def probes(self) -> list[Config]:
        tiles = [{"block_m": 16, "warp_m": 16, "block_n": 16}, {"block_m": 128, "warp_m": 32, "block_n": 64}]
        return [each | ({"hold_queries": at} if self.on_tensor_cores else {}) for at, each in enumerate(tiles)]

    def shared_bytes(self, block_m: int, block_n: int) -> int:
        return (block_m + 2 * block_n) * (self.depth * self.stored_bytes + 16)

    def registers(self, config: Config) -> int:
        layer, rows = self.workload, config["warp_m"] // (8 if self.on_tensor_cores else 4)
        scores, sums = (config["warp_m"] * size // 32 for size in (config["block_n"], self.depth))
        words = self._pieces(config) * ceil_div(self.vec * layer.itemsize, 4)
        staged = 2 * self._pieces(config) if self.copies_async else words if words <= MOST_STAGED else 16
        masks = 0 if layer.mask is None else 8 + (2 * rows + scores // 4 if layer.mask[2] != 1 else scores // rows)
        return int(32 + 3 * rows + scores + sums + staged + masks + self.operand_registers(config))

    def render(self, config: Config) -> Kernel:
        layer, threads, counts = self.workload, _threads(config), self._counts(config)
        blocks, shared = math.prod(counts), self.shared_bytes(config["block_m"], config["block_n"])
        spread = blocks > MOST_BLOCKS
        grid = tuple(sorted(counts, reverse=True)) if spread else (blocks,)
        # With room to spare, since a bound that is too tight makes the compiler spill.
        registers = min(self.registers(config) + 16, register_cap(threads))
        resident = min_blocks(self.target, int(blocks), threads, registers, shared)
        return self.launched(
            Launch(layer.name, grid, (threads,), tuple(layer.shapes), shared),
            config | {"threads": threads, "depth": self.depth, "most_staged": MOST_STAGED, "min_blocks": resident},
            {
                "stored_type": "scalar_t" if self.on_tensor_cores else "float",
                "scaled": False,
                "async": self.copies_async,
                "spread_grid": spread,
                **self.switches(),
            },
        )

    def launched(self, launch: Launch, knobs: Config, switches: Mapping[str, str | bool]) -> Kernel:
        return self.build([launch], knobs, switches)

    def work(self, config: Config) -> list[Work]:
        layer, block_m, block_n = self.workload, config["block_m"], config["block_n"]
        blocks, tiles = int(math.prod(self._counts(config))), self._key_tiles(config)
        scores, sums = (config["warp_m"] * size / 32 for size in (block_n, self.depth))
        products, pieces = self.products(config), 2 * self._pieces(config)
        fmas = tiles * scores * (layer.size + self.depth)
        mask_loads = 0 if layer.mask is None else scores / (2 if layer.mask[2] != 1 else 8)
        mask_bytes = 0 if layer.mask is None else min(layer.mask[2], block_m) * block_n * layer.mask_itemsize
        softmax = 5 * scores + sums + 40 + 3 * mask_loads
        row_bytes = layer.size * layer.itemsize
        work = Work(
            blocks=blocks,
            threads=_threads(config),
            registers=min(self.registers(config), MAX_REGISTERS),
            shared_bytes=self.shared_bytes(block_m, block_n),
            memory_bytes=self.least_bytes,
            cache_bytes=2 * block_m * row_bytes + tiles * (2 * block_n * row_bytes + mask_bytes),
            fmas=0 if self.on_tensor_cores else fmas,
            tensor_fmas=fmas if self.on_tensor_cores else 0,
            instructions=120 + 5 * sums + tiles * (softmax + products.instructions + 5 * pieces),
            load_store_cycles=tiles * (products.wavefronts + mask_loads + pieces * self.vec * self.stored_bytes / 2),
            trips=2 * tiles,
            prefetch=1,
            barriers=2 * tiles + 1,
        )
        return [work]

    def _counts(self, config: Config) -> tuple[int, int, int]:
        return ceil_div(self.workload.queries, config["block_m"]), self.workload.heads, self.workload.batch

    def _pieces(self, config: Config) -> int:
        """A thread's accesses to one tile of keys."""
        return ceil_div(config["block_n"] * self.depth // self.vec, _threads(config))

    def _key_tiles(self, config: Config) -> float:
        """For a block. Causal ones differ: an SM with many gets the mean, and one with few waits for the longest."""
        layer, block_n = self.workload, config["block_n"]
        longest = math.ceil(layer.seen_keys / block_n)
        mean = min(longest, (layer.pairs / layer.queries + (config["block_m"] + block_n) / 2) / block_n)
        return float(max(mean, longest / math.ceil(math.prod(self._counts(config)) / self.target.sms)))


def _threads(config: Config) -> int:
    return int(32 * config["block_m"] // config["warp_m"])
