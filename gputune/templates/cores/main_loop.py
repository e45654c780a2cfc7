"""The knobs, rules and costs of main_loop.cuh, shared by every variant that is a matrix product."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gputune.core.analytic import Work, register_cap
from gputune.core.dtype import DType
from gputune.core.kernel import REGISTERS_PER_SM, Launch
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores.core import Core
from gputune.templates.source import FLAT_THREADS
from gputune.templates.variant import Rule, ceil_div, widest

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


class Operand(NamedTuple):
    k_major: bool
    run: int  # elements that lie side by side in memory, and are all there or all padding
    elements: int
    index_cost: int = 0  # instructions that each access spends on finding its element
    sector_use: float = 1  # the share of each fetched sector that is wanted


@dataclass(frozen=True)
class Product:
    """groups × (m × k by k × n), on one kind of core."""

    core: Core
    dtype: DType
    groups: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    write_run: int  # outputs that lie side by side along n

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def outputs(self) -> int:
        return self.groups * self.m * self.n

    def blocks(self, block_m: int, block_n: int) -> int:
        return self.groups * ceil_div(self.m, block_m) * ceil_div(self.n, block_n)


def loop_knobs(core: Core, dtype: DType, splits: Sequence[int] = SPLITS) -> dict[str, Sequence[Any]]:
    blocks = (16, 32, 64, 128, 256)
    return {
        "block_m": blocks,
        "block_n": blocks,
        "warp_m": core.warp_sizes,
        "warp_n": core.warp_sizes,
        **core.own_knobs,
        "block_k": core.depths,
        "vector": dtype.vector_widths,
        "stages": (1, 2, 3, 4),  # 2 prefetches through registers; more use cp.async
        "split_k": splits,
        "swizzle": (1, 8),
    }


def loop_default(product: Product) -> Config:
    """The largest of three square tiles that still gives an 80-SM GPU a block for each SM, split along a deep K."""
    size = next(
        (size for size in (128, 64) if product.blocks(size, size) >= 80 and min(product.m, product.n) >= size), 32
    )
    tiles = product.core.default_tiles(size)
    blocks = product.blocks(tiles["block_m"], tiles["block_n"])
    split = max(
        split for split in (1, 2, 4, 8, 16) if split == 1 or (blocks * split <= 320 and product.k >= 256 * split)
    )
    return tiles | {"vector": _widest_vector(product), "stages": 2, "split_k": split, "swizzle": 1}


def loop_probes(core: Core, split: int = 3) -> list[Config]:
    """Each kind of pipeline, with and without a split, on blocks that are and are not square."""
    knobs = ("block_m", "block_n", "block_k", "vector", "stages", "split_k", "swizzle")
    rows = (
        (32, 32, 16, 1, 1, 1, 1),
        (64, 128, 32, 4, 2, split, 8),
        (128, 64, 16, 4, 2, 1, 1),
        (64, 32, 32, 2, 4, split, 1),
    )
    warp = {"warp_m": 32, "warp_n": 32} | ({"thread_m": 8, "thread_n": 4} if core.own_knobs else {})
    return [warp | dict(zip(knobs, values, strict=True)) for values in rows]


def loop_rules(product: Product, target: Target) -> list[Rule]:
    def warps_fill_block(block_m: int, block_n: int, warp_m: int, warp_n: int) -> bool:
        return block_m >= warp_m and block_n >= warp_n and _threads(block_m, block_n, warp_m, warp_n) <= 512

    def gpu_has_instructions(stages: int) -> bool:
        return stages <= 2 or target.capability >= 80

    def copies_are_words(vector: int, stages: int) -> bool:
        return stages <= 2 or min(_vectors(product, vector, stages)) * product.itemsize >= 4

    def stages_fit(block_m: int, block_n: int, block_k: int, vector: int, stages: int) -> bool:
        return _stage_bytes(product, block_m, block_n, block_k, vector, stages) * stages <= target.shared_per_block

    return [warps_fill_block, gpu_has_instructions, copies_are_words, stages_fit, *product.core.rules()]


def loop_pruning(product: Product, target: Target) -> list[Rule]:
    full_vector = _widest_vector(product)
    fills_gpu = product.blocks(128, 128) >= 4 * target.sms
    operand_bytes = (product.a.elements + product.b.elements) * product.itemsize

    def little_padding(block_m: int, block_n: int) -> bool:
        sides = ((product.m, block_m), (product.n, block_n))
        return all(block == 16 or ceil_div(size, block) * block <= 1.5 * max(size, 22) for size, block in sides)

    def tile_suits_size(block_m: int, block_n: int) -> bool:
        # Small tiles only pay while large ones would leave SMs idle.
        smallest = min(64, product.m) * min(64, product.n) if fills_gpu else 0
        return smallest <= block_m * block_n <= 128 * 256 and max(block_m, block_n) <= 8 * min(block_m, block_n)

    def sound_block(block_m: int, block_n: int, warp_m: int, warp_n: int) -> bool:
        fewest = 64 if block_m * block_n > 512 else 32
        return fewest <= _threads(block_m, block_n, warp_m, warp_n) <= 256 and max(warp_m, warp_n) <= 2 * min(
            warp_m, warp_n
        )

    def light_staging(block_m: int, block_n: int, warp_m: int, warp_n: int, block_k: int) -> bool:
        threads = _threads(block_m, block_n, warp_m, warp_n)
        words = sum(
            rows * block_k / threads * (product.itemsize / 4 if operand.run % 2 == 0 else 1)
            for rows, operand in ((block_m, product.a), (block_n, product.b))
        )
        return words <= product.core.most_staged_words(warp_m * warp_n // 32)

    def depth_suits_size(block_k: int) -> bool:
        return block_k == product.core.depths[0] or ceil_div(product.k, block_k) * block_k <= 1.25 * product.k

    def wide_accesses(block_m: int, block_n: int, warp_m: int, warp_n: int, block_k: int, vector: int) -> bool:
        # Narrower vectors only pay where a tile is too small to give each thread a wide one.
        share = min(block_m, block_n) * block_k // _threads(block_m, block_n, warp_m, warp_n)
        return vector == full_vector or (vector == full_vector // 2 and share < full_vector)

    def stages_suit_depth(block_k: int, stages: int, split_k: int) -> bool:
        tiles = ceil_div(product.k, block_k * split_k)
        return tiles <= 4 if stages == 1 else tiles >= stages

    def split_fills_gpu(block_m: int, block_n: int, block_k: int, split_k: int) -> bool:
        blocks, tiles = product.blocks(block_m, block_n), ceil_div(product.k, block_k * split_k)
        even = tiles * block_k * split_k <= 1.15 * product.k
        return split_k == 1 or (even and tiles * block_k >= 32 and blocks * split_k <= 8 * target.sms)

    def swizzle_matters(block_m: int, block_n: int, swizzle: int) -> bool:
        several = product.m > block_m and product.n > 4 * block_n
        return swizzle == 1 or (
            several and operand_bytes > target.l2_bytes and product.blocks(block_m, block_n) > target.sms
        )

    rules: list[Rule] = [little_padding, tile_suits_size, sound_block, light_staging, depth_suits_size, wide_accesses]
    return [*rules, stages_suit_depth, split_fills_gpu, swizzle_matters, *product.core.pruning()]


class Tiling:
    """One config of the main loop, for one product."""

    def __init__(self, product: Product, config: Config) -> None:
        self.product = product
        self.config = config
        self.block_m, self.block_n, self.block_k = config["block_m"], config["block_n"], config["block_k"]
        self.stages: int = config["stages"]
        self.split_k: int = config["split_k"]
        self.threads = _threads(self.block_m, self.block_n, config["warp_m"], config["warp_n"])
        self.blocks = product.blocks(self.block_m, self.block_n)
        self.vectors = _vectors(product, config["vector"], self.stages)
        self.write_vec = widest(product.write_run, min(product.core.write_run, config.get("thread_n", 4)))
        stage_bytes = _stage_bytes(product, self.block_m, self.block_n, self.block_k, config["vector"], self.stages)
        self.shared_bytes = max(self.stages * stage_bytes, self.threads // 32 * product.core.staging_bytes)
        # Global accesses that a thread makes for each tile, of A and of B.
        self.accesses = [
            ceil_div(rows * self.block_k, vector * self.threads)
            for rows, vector in zip((self.block_m, self.block_n), self.vectors, strict=True)
        ]

    def sizes(self) -> dict[str, int]:
        return {"groups": self.product.groups, "m": self.product.m, "n": self.product.n, "k": self.product.k}

    def constants(self) -> dict[str, Any]:
        # Promise ptxas no more resident blocks than the registers can do without spilling.
        budget = 128 if self.registers() <= 128 else 256
        return self.config | {
            "threads": self.threads,
            "flat_threads": FLAT_THREADS,
            "min_blocks": max(1, REGISTERS_PER_SM // (budget * self.threads)),
            "a_vec": self.vectors[0],
            "b_vec": self.vectors[1],
            "write_vec": self.write_vec,
            "shared_bytes": self.shared_bytes,
        }

    def launch(self, entry: str, args: tuple[str, ...]) -> Launch:
        return Launch(entry, (self.blocks, self.split_k), (self.threads,), args, self.shared_bytes)

    def registers(self) -> int:
        """A guess, until the compiler has spoken."""
        config, product = self.config, self.product
        fragments = product.core.fragment_registers(config)
        loading = 0
        for operand, accesses, vector in zip((product.a, product.b), self.accesses, self.vectors, strict=True):
            staged = ceil_div(vector * product.itemsize, 4) if self.stages <= 2 else 0
            loading += accesses * (staged + (2 if operand.index_cost else 1)) + (4 if operand.index_cost else 0)
        return int(self.block_m * self.block_n // self.threads + fragments + loading + 20)

    def work(self, target: Target, bytes_per_output: int) -> Work:
        product, config = self.product, self.config
        tiles = ceil_div(product.k, self.block_k * self.split_k)
        depth = tiles * self.block_k
        sums = self.block_m * self.block_n // self.threads

        reads, passes = product.core.fragment_reads(config, depth)

        # Loading tiles.
        loading = cache_bytes = 0.0
        sides = zip((product.a, product.b), (self.block_m, self.block_n), self.accesses, self.vectors, strict=True)
        for operand, rows, accesses, vector in sides:
            stores = 0 if self.stages > 2 else vector if product.core.transposes and operand.k_major else 1
            loading += tiles * accesses * (2 + stores + operand.index_cost)
            line_bytes = (self.block_k if operand.k_major else rows) * product.itemsize
            tile_bytes = rows * depth * product.itemsize
            cache_bytes += tile_bytes / operand.sector_use
            passes += (
                tile_bytes / (self.threads / 32) * (1 / 128 + 1 / min(line_bytes, 128, 32 * vector * product.itemsize))
            )

        multiplies = sums * depth
        return Work(
            blocks=self.blocks * self.split_k,
            threads=self.threads,
            registers=min(self.registers(), register_cap(self.threads)),
            shared_bytes=self.shared_bytes,
            memory_bytes=self._operand_traffic(target),
            cache_bytes=cache_bytes + self.block_m * self.block_n * bytes_per_output,
            fmas=0 if product.core.on_tensor_cores else multiplies,
            tensor_fmas=multiplies if product.core.on_tensor_cores else 0,
            instructions=60 + reads + loading + 10 * tiles + sums * (2 + 6 / self.write_vec),
            load_store_cycles=passes + sums,
            trips=tiles,
            prefetch=self.stages - 1,
            barriers=tiles * (2 if self.stages == 1 else 1),
        )

    def _operand_traffic(self, target: Target) -> float:
        """DRAM bytes: each operand once if L2 holds B, or else the rows and columns of each wave of blocks."""
        product = self.product
        a_bytes, b_bytes = product.a.elements * product.itemsize, product.b.elements * product.itemsize
        if b_bytes <= target.l2_bytes / 2 * product.groups:
            return a_bytes + b_bytes
        down, across = ceil_div(product.m, self.block_m), ceil_div(product.n, self.block_n)
        wave = 2 * target.sms
        wave_rows = min(down, max(self.config["swizzle"], wave / across))
        return float(a_bytes * math.ceil(across / min(across, wave / wave_rows)) + b_bytes * down / wave_rows)


def flat_work(items: int, accesses: int, bytes_each: int, memory_bytes: float, instructions: int) -> Work:
    """A launch with one short thread for each item."""
    return Work(
        blocks=ceil_div(items, FLAT_THREADS),
        threads=FLAT_THREADS,
        registers=24 + accesses // 2,
        memory_bytes=memory_bytes,
        cache_bytes=FLAT_THREADS * accesses * bytes_each,
        instructions=instructions,
        load_store_cycles=accesses * bytes_each / 4,
        trips=2,
    )


def spilled_to_memory(scratch_bytes: float, target: Target) -> float:
    """The part of a scratch buffer that does not wait in L2 for the next launch."""
    return max(0.0, scratch_bytes - target.l2_bytes / 2)


def _threads(block_m: int, block_n: int, warp_m: int, warp_n: int) -> int:
    return block_m // warp_m * (block_n // warp_n) * 32


def _widest_vector(product: Product) -> int:
    return max(widest(operand.run, 16 // product.itemsize) for operand in (product.a, product.b))


def _vectors(product: Product, vector: int, stages: int) -> list[int]:
    """The widths that A and B really get. cp.async cannot transpose, so it moves such floats one by one."""
    single = product.core.transposes and stages > 2
    return [1 if single and operand.k_major else widest(operand.run, vector) for operand in (product.a, product.b)]


def _stage_bytes(product: Product, block_m: int, block_n: int, block_k: int, vector: int, stages: int) -> int:
    """The two SharedTile::SIZEs; a static_assert checks that this covers them."""
    elements = 0
    for operand, rows, width in zip(
        (product.a, product.b), (block_m, block_n), _vectors(product, vector, stages), strict=True
    ):
        elements += rows * block_k + product.core.padding(operand.k_major, rows, block_k, width)
    return elements * product.itemsize
