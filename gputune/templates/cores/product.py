"""A matrix product, as the main loop sees it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gputune.core.dtype import DType
from gputune.core.ranges import ceil_div
from gputune.core.target import Target
from gputune.templates.variant import widest

if TYPE_CHECKING:
    from gputune.templates.cores.core import Core


class Operand(NamedTuple):
    k_major: bool
    run: int  # elements that lie side by side in memory, and are all there or all padding
    elements: int
    index_cost: int = 0  # instructions that each access spends on finding its element
    sector_use: float = 1  # the share of each fetched sector that is wanted
    bits: int = 0  # of each element, where they are quantized


class Destination(NamedTuple):
    run: int  # outputs that lie side by side along n
    has_bias: bool = False
    has_residual: bool = False
    rows_follow: bool = False  # such a run is an image, and the next row's comes right after it
    gated: bool = False  # neighbours along n make one output


@dataclass(frozen=True)
class Product:
    """groups × (m × k by k × n), on one kind of core."""

    core: "Core"
    dtype: DType
    target: Target
    groups: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    output: Destination

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_scaled(self) -> bool:
        return self.core.scales(self.dtype)

    @property
    def parts(self) -> int:
        """The numbers that stand for each element in shared memory."""
        return self.itemsize // 2 if self.is_scaled else 1

    def scale_bytes(self, block_m: int, block_n: int) -> int:
        """Of shared memory, for each row's factor and doubt."""
        return 8 * (padded(block_m) + padded(block_n)) * self.is_scaled

    @property
    def outputs(self) -> int:
        return self.groups * self.m * self.n

    def bytes_each(self, operand: Operand) -> float:
        return operand.bits / 8 or self.itemsize

    def blocks(self, block_m: int, step_n: int) -> int:
        return self.groups * ceil_div(self.m, block_m) * ceil_div(self.n, step_n)

    def holds_images(self, block_n: int) -> bool:
        """Whether a block that wide can take whole images, and write them in aligned fours."""
        return self.output.rows_follow and 4 <= self.output.run <= block_n and self.m * self.output.run % 4 == 0

    def step_n(self, block_n: int, write: str) -> int:
        """How far apart the blocks lie."""
        return max(1, block_n // self.output.run) * self.output.run if write == "images" else block_n

    def vectors(self, vector: int, stages: int) -> list[int]:
        """The widths that A and B really get. cp.async cannot transpose, so it moves such floats one by one."""
        single = self.core.transposes and stages > 2
        a, b = (1 if single and operand.k_major else widest(operand.run, vector) for operand in (self.a, self.b))
        return [a, 8 if self.b.bits else b]

    def stage_bytes(self, block_m: int, block_n: int, block_k: int, vector: int, stages: int) -> int:
        """The two SharedTile::SIZEs; a static_assert checks that this covers them."""
        sides = zip((self.a, self.b), (block_m, block_n), self.vectors(vector, stages), strict=True)
        return sum(
            self.core.tile_bytes(self, side.k_major, padded(rows), block_k, width) for side, rows, width in sides
        )


def loaded(rows: int, operand: Operand) -> int:
    """The rows that the loader brings in for a tile of so many."""
    return rows if operand.k_major and rows % 16 == 0 else padded(rows)


def padded(rows: int) -> int:
    """The power of two that a tile of so many rows takes in shared memory."""
    return 1 << (rows - 1).bit_length()
