"""The settings and costs of writer.cuh."""

import math
from dataclasses import dataclass

from gputune.core.ranges import ceil_div
from gputune.templates.cores.product import Product
from gputune.templates.variant import widest

WRITES = ("registers", "rows", "images")
SPARE_REGISTERS = 32  # for a batch of bias and residual


@dataclass(frozen=True)
class Writing:
    """How one block's sums reach the output."""

    product: Product
    write: str
    block_m: int
    block_n: int
    threads: int  # all of the block's
    sums: int  # of each thread that has any
    runs: tuple[int, int]  # as the core gives them

    @property
    def vec(self) -> int:
        if self.write == "images":
            return 4
        return widest(self.product.output.run, self.runs[0] if self.write == "registers" else 4)

    @property
    def pieces(self) -> int:
        """A writing thread's stores."""
        if self.write == "registers":
            return self.sums // self.vec
        return ceil_div(self.block_m * self.product.step_n(self.block_n, self.write) // self.vec, self.threads)

    @property
    def piece_registers(self) -> int:
        output = self.product.output
        own_bias = output.has_bias * {"registers": 0, "rows": 1, "images": 2}[self.write]
        return max(1, own_bias + output.has_residual * ceil_div(self.vec * self.product.itemsize, 4))

    @property
    def spare_registers(self) -> int:
        return SPARE_REGISTERS + self.sums * (self.write != "registers" and self.sums > 32)

    @property
    def batches(self) -> int:
        """Round trips for the bias and the residual."""
        output = self.product.output
        if not output.has_residual and self.write == "registers":
            return int(output.has_bias)
        return ceil_div(self.pieces * self.piece_registers, self.spare_registers) * (
            output.has_bias or output.has_residual
        )

    @property
    def shared_bytes(self) -> int:
        staging = self.block_m * self.block_n // (32 * self.sums) * self.product.core.staging_bytes
        return staging + (0 if self.write == "registers" else 4 * self.block_m * (self.block_n + 4))

    def constants(self, reads_early: bool) -> dict[str, int]:
        images = self.write == "images"
        return {
            "write_vec": self.vec,
            "most_pieces": self.spare_registers // self.piece_registers,
            "reads_early": reads_early,
            "whole_images": images,
            "image": self.product.output.run if images else 1,
            "step_n": self.product.step_n(self.block_n, self.write),
        }

    def costs(self) -> tuple[float, float, float]:
        """A thread's instructions, its warp's wavefronts and lines, and the bytes of sectors that the block touches."""
        product, output, size = self.product, self.product.output, self.vec * self.product.itemsize
        use, lines = request_pattern(product, self.write, self.block_n, self.vec, self.runs)
        accesses = 1 + output.has_residual
        writers = 1 if self.write != "registers" else self.block_m * self.block_n / (self.sums * self.threads)
        instructions = writers * self.pieces * (3 * self.vec + 3 * accesses + (12 if self.write == "images" else 2))
        passes = writers * self.pieces * accesses * max(lines, size / 4)
        share = self.block_m * self.block_n / self.threads
        passes += share * product.core.drain_wavefronts(product)
        if self.write != "registers":
            instructions += share * (4 if self.write == "images" else 0.5)
            passes += share * (3 if self.write == "images" else 2.5) + self.pieces * output.has_bias
        written = self.block_m * product.step_n(self.block_n, self.write) * product.itemsize
        return instructions, passes, accesses * written / use


def request_pattern(product: Product, write: str, block_n: int, vec: int, runs: tuple[int, int]) -> tuple[float, float]:
    """The share of each sector that a warp's store fills, and the 128-byte lines that it touches."""
    run, itemsize = product.output.run, product.itemsize
    wanted = 32 * vec * itemsize
    if write == "images":
        return 1, wanted / 128
    # The lanes cover spans of neighbours, each in another row or image.
    covered = 32 * (runs[0] if write == "registers" else vec) * itemsize
    span = min(runs[0] * runs[1] if write == "registers" else min(32 * vec, block_n), run) * itemsize
    aligned = widest(math.gcd(run * itemsize, span), 128)
    spans = covered / span
    return wanted / (spans * (span + max(0, 32 - aligned))), spans * max(1, (span + 128 - aligned) / 128)
