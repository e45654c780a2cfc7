"""One config of the main loop: its constants, its launch and its costs."""

import math
from functools import cached_property
from typing import Any

from gputune.core import analytic
from gputune.core.analytic import Work, register_cap
from gputune.core.dtype import FLOAT16, TF32
from gputune.core.kernel import Launch
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.cores.product import Product, loaded, padded
from gputune.templates.cores.writer import Writing
from gputune.templates.source import FLAT_THREADS
from gputune.templates.variant import min_blocks

# Configs leave these knobs out at these values.
USUAL: Config = {"split_warps": 1, "ahead": 1, "write": "registers", "early": 0, "tail": 0}

# For the stalls of a loop on tensor cores. They are fitted to the cycle model in benchmarks/, on ten V100 layers.
ROUND_CYCLES = 150  # for the barrier to empty the pipelines, and for the first fragments to fill them again
LANDING_BYTES = 128  # of a tile, in each cycle
CONVERTED_BYTES = 32


def slice_threads(block_m: int, block_n: int, warp_m: int, warp_n: int) -> int:
    return block_m // warp_m * (block_n // warp_n) * 32


class Tiling:
    def __init__(self, product: Product, config: Config) -> None:
        self.product = product
        self.config = config = USUAL | config
        self.block_m, self.block_n, self.block_k = config["block_m"], config["block_n"], config["block_k"]
        self.stages: int = config["stages"]
        self.split_k: int = config["split_k"]
        self.slices: int = config["split_warps"]
        self.ahead: int = config["ahead"]
        self.threads = slice_threads(self.block_m, self.block_n, config["warp_m"], config["warp_n"]) * self.slices
        self.sums: int = config["warp_m"] * config["warp_n"] // 32
        self.blocks = product.blocks(self.block_m, product.step_n(self.block_n, config["write"]))
        self.whole_tiles = self.blocks // product.target.sms * product.target.sms if config["tail"] else 0
        # A difference would lose the formula of a count that depends on a range.
        self.split_tiles = self.blocks - self.whole_tiles if self.whole_tiles else self.blocks
        self.launched = self.whole_tiles + self.split_tiles * self.split_k
        self.vectors = product.vectors(config["vector"], self.stages)
        self.writing = Writing(
            product, config["write"], self.block_m, self.block_n, self.threads, self.sums, product.core.runs(config)
        )
        # Before the loop, where there are registers to hold them and every block will need them.
        self.reads_early = self.split_k == 1 and self.sums <= 32 and self.writing.batches == 1
        stage_bytes = product.stage_bytes(self.block_m, self.block_n, self.block_k, config["vector"], self.stages)
        shares = (self.slices - 1) * 4 * self.block_m * self.block_n
        self.shared_bytes = max(self.stages * stage_bytes, shares, self.writing.shared_bytes)
        self.launch_bytes = self.shared_bytes + product.scale_bytes(self.block_m, self.block_n)
        # Global accesses that a thread makes for each tile, of A and of B.
        self.accesses = [
            ceil_div(loaded(rows, operand) * self.block_k, vector * self.threads)
            for rows, operand, vector in zip(
                (self.block_m, self.block_n), (product.a, product.b), self.vectors, strict=True
            )
        ]

    def sizes(self) -> dict[str, int]:
        return {"groups": self.product.groups, "m": self.product.m, "n": self.product.n, "k": self.product.k}

    def constants(self) -> dict[str, Any]:
        knobs = {knob: value for knob, value in self.config.items() if knob not in ("write", "ahead", "tail")}
        # Promise ptxas no more resident blocks than the registers can do without spilling.
        budget = 128 if self.registers <= 128 else 256
        return (
            knobs
            | self.writing.constants(self.reads_early)
            | {
                "threads": self.threads,
                "flat_threads": FLAT_THREADS,
                "min_blocks": min_blocks(self.product.target, self.launched, self.threads, budget, self.launch_bytes),
                "whole_tiles": self.whole_tiles,
                "register_tiles": self.ahead,
                "shares_at_once": self._shares_at_once(),
                "a_vec": self.vectors[0],
                "b_vec": self.vectors[1],
                "shared_bytes": self.shared_bytes,
                "scaled_rows": padded(self.block_m) + padded(self.block_n),
                "doubt": self._doubt(),
            }
        )

    def macros(self) -> dict[str, str | bool]:
        switches = {"splits_k": self.split_k > 1, "gathers": self.config["write"] != "registers"}
        switches |= {"gated": self.product.output.gated, "quantized": self.product.b.bits > 0}
        return self.product.core.macros(self.product.dtype, self.product.target) | switches

    def launch(self, entry: str, args: tuple[str, ...]) -> Launch:
        grid = (self.launched,) if self.whole_tiles else (self.blocks, self.split_k)
        return Launch(entry, grid, (self.threads,), args, self.launch_bytes)

    @cached_property
    def registers(self) -> int:
        """A guess, until the compiler has spoken."""
        product, loading = self.product, 0
        for operand, accesses, vector in zip((product.a, product.b), self.accesses, self.vectors, strict=True):
            words = math.ceil(vector * product.bytes_each(operand) / 4) + bool(operand.bits)
            staged = words * self.ahead if self.stages <= 2 else 0
            loading += accesses * (staged + (2 if operand.index_cost else 1)) + (4 if operand.index_cost else 0)
        early = self.reads_early * (
            4 + product.output.has_residual * self.writing.pieces * self.writing.piece_registers
        )
        fragments = product.parts * product.core.fragment_registers(self.config)
        fragments += (product.parts - 1) * self.config["warp_n"] // 2 + 8 * product.is_scaled
        loading += 8 * self.config["early"]
        return int(self.sums + fragments + loading + early + 20)

    def work(self) -> Work:
        """Its memory traffic is that of the operands alone."""
        product, core = self.product, self.product.core
        # The figures are those of the busiest SM's average block.
        whole, shares = (
            self.whole_tiles // product.target.sms,
            ceil_div(self.split_tiles * self.split_k, product.target.sms),
        )
        splitting = (self.split_k > 1) * shares / (whole + shares)
        in_all = whole * ceil_div(product.k, self.block_k) + shares * ceil_div(product.k, self.block_k * self.split_k)
        tiles = in_all / (whole + shares)
        depth, finishes = tiles * self.block_k, 1 - splitting * (1 - 1 / self.split_k)
        instructions, passes = (
            product.parts * each * depth / self.slices for each in core.fragment_reads(product, self.config)
        )

        cache_bytes = 0.0
        sides = zip((product.a, product.b), (self.block_m, self.block_n), self.accesses, self.vectors, strict=True)
        for operand, rows, accesses, vector in sides:
            turned, size = core.transposes and operand.k_major, vector * product.bytes_each(operand)
            stores = 0 if self.stages > 2 else vector if turned else 1
            widening = vector * (core.stored_bytes(product.dtype) > product.itemsize)
            if operand.bits:
                widening = 20 if product.dtype is FLOAT16 else 32 + 40 * core.on_tensor_cores
            if product.is_scaled:
                widening = 1 + vector * (4 if product.parts == 1 else 6)
            if product.dtype is TF32 and core.on_tensor_cores:
                widening = 2 * vector + 2 * (self.stages > 2)
                passes += tiles * accesses * 2 * vector * (self.stages > 2)
            instructions += tiles * accesses * (2 + stores + widening + operand.index_cost)
            # A line of the tile that is shorter than 128 bytes still takes a pass of its own through L1.
            line_bytes = min((self.block_k if operand.k_major else rows) * product.bytes_each(operand), 128, 32 * size)
            wavefronts = max(1, vector * core.stored_bytes(product.dtype) / 4)
            passes += tiles * accesses * (wavefronts + 32 * size / line_bytes)
            cache_bytes += rows * depth * product.bytes_each(operand) / operand.sector_use

        # Every block hands in its share, and one in split_k finishes the tile.
        finishing = [each * finishes for each in self.writing.costs()]
        share = self.block_m * self.block_n / self.threads
        moved = 2 * share * (self.slices - 1 + splitting)
        multiplies = self.sums * depth / self.slices
        # A split step's sums are added apart, and in a narrow warp its three products wait for each other.
        adding = (product.parts - 1) * multiplies / 8 * (1 + 16 / self.config["warp_n"])
        instructions += adding + 12 * self.sums * product.is_scaled * finishes
        serial_trips, tail_cycles = self._waits_after_loop()
        return Work(
            blocks=self.launched,
            threads=self.threads,
            registers=min(self.registers, register_cap(self.threads)),
            shared_bytes=self.launch_bytes,
            memory_bytes=self._operand_traffic(),
            cache_bytes=cache_bytes + finishing[2] + 8 * self.block_m * self.block_n * splitting,
            fmas=0 if core.on_tensor_cores else multiplies,
            tensor_fmas=multiplies * product.dtype.tensor_turns if core.on_tensor_cores else 0,
            instructions=60 + instructions + 10 * tiles + finishing[0] + moved,
            load_store_cycles=passes + finishing[1] + moved,
            trips=tiles,
            prefetch=self.stages - 1 + self.ahead - 1,
            serial_trips=serial_trips * (splitting or 1)
            + tiles * self._stall(cache_bytes / tiles) / analytic.MEMORY_CYCLES,
            tail_cycles=tail_cycles,
            barriers=tiles * (2 if self.stages == 1 else 1) + 2 * (self.slices > 1) + 2 * splitting,
        )

    def _stall(self, tile_bytes: float) -> float:
        """The cycles for which all of a block's warps wait in each round of the loop. Float32 units are slow enough."""
        product = self.product
        if not product.core.on_tensor_cores or self.stages > 2:
            return 0
        # WMMA's large fragments are not read ahead, so each of its steps stalls.
        rounds: float = 1 + (not product.core.reads_ahead) * self.block_k / self.slices / 16
        if self.config["early"] or self.ahead > 1:
            return rounds * ROUND_CYCLES
        # ptxas waits for the next tile halfway through this one, and scaling it comes just before the barrier.
        converting = product.is_scaled * tile_bytes / CONVERTED_BYTES
        return rounds * ROUND_CYCLES + analytic.MEMORY_CYCLES / 2 + tile_bytes / LANDING_BYTES + converting

    def _doubt(self) -> int:
        """A row that lost digits puts a scaled sum off by K · 2^-10 at most, which one this large can bear."""
        depth = self.product.k
        return min(2**30, math.isqrt(depth) << 12 if self.product.parts == 2 else max(2**16, depth))

    def _shares_at_once(self) -> int:
        """Of split_k, as many as fit in the registers that the loop has left free."""
        most = max(1, (self.registers - 20) // self.sums - 1)
        return max(count for count in range(1, most + 1) if self.split_k % count == 0)

    def _waits_after_loop(self) -> tuple[float, float]:
        """The round trips of an average block, and the cycles by which the launch's last block takes longer."""
        if self.split_k == 1:
            return 0 if self.reads_early else self.writing.batches, 0
        # Every block waits for two fences and the counter. The last of each tile then reads every share by itself.
        trips = self.split_k // self._shares_at_once() + max(0, self.writing.batches - 1)
        adding = (
            trips * analytic.L2_CYCLES + 4 * self.block_m * self.block_n * self.split_k / analytic.SM_BYTES_PER_CYCLE
        )
        return (3 * analytic.L2_CYCLES + adding / self.split_k) / analytic.MEMORY_CYCLES, adding * (
            1 - 1 / self.split_k
        )

    def _operand_traffic(self) -> float:
        """DRAM bytes: each operand once if L2 holds B, or else the rows and columns of each wave of blocks."""
        product, target = self.product, self.product.target
        a_bytes, b_bytes = (each.elements * product.bytes_each(each) for each in (product.a, product.b))
        if b_bytes <= target.l2_bytes / 2 * product.groups:
            return a_bytes + b_bytes
        down, across = ceil_div(product.m, self.block_m), ceil_div(product.n, self.block_n)
        wave = 2 * target.sms
        wave_rows = min(down, max(self.config["swizzle"], wave / across))
        return float(a_bytes * math.ceil(across / min(across, wave / wave_rows)) + b_bytes * down / wave_rows)
