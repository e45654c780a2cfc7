"""The cores that multiply tiles of 16 × 16 on tensor cores."""

from abc import abstractmethod

from gputune.core.dtype import BFLOAT16, FLOAT16, SPLIT, TF32, DType
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores.core import Core
from gputune.templates.cores.product import Product


class TensorCore(Core):
    on_tensor_cores = True
    transposes = False
    block_sizes = (16, 32, 48, 64, 80, 96, 112, 128, 160, 256)
    warp_sizes = (16, 32, 48, 64, 80, 112)

    def scales(self, dtype: DType) -> bool:
        return dtype is SPLIT

    def part_bytes(self, dtype: DType) -> int:
        """Of what the tensor cores multiply."""
        return 2 if self.scales(dtype) else dtype.itemsize

    def macros(self, dtype: DType, target: Target) -> dict[str, str | bool]:
        return {"scaled": self.scales(dtype), "split_floats": dtype is SPLIT, "rounds_to_tf32": dtype is TF32}

    def depths(self, dtype: DType) -> tuple[int, ...]:
        return tuple(size // self.part_bytes(dtype) for size in (32, 64, 128, 256))

    def default_tiles(self, dtype: DType) -> list[Config]:
        knobs = ("block_m", "block_n", "warp_m", "warp_n", "block_k", "split_warps")
        shallow, usual, deep, deepest = self.depths(dtype)
        usual = shallow if dtype is SPLIT else usual
        rows = (
            (32, 32, 16, 16, usual, 1),
            (16, 64, 16, 32, deepest, 4),
            (32, 32, 32, 32, deep, 4),
            (32, 64, 32, 32, deepest, 4),
            (64, 64, 32, 32, usual, 1),
            (64, 64, 32, 32, deep, 2),
            (64, 128, 32, 64, usual, 1),
            (128, 64, 64, 32, usual, 1),
            (128, 128, 64, 32, usual, 1),
            (128, 128, 64, 64, usual, 1),
            (128, 256, 64, 64, usual, 1),
        )
        return [dict(zip(knobs, row, strict=True)) for row in rows]

    def most_staged_words(self, sums: int) -> int:
        return 40 if 64 < sums <= 80 else 32

    def fragment_registers(self, config: Config) -> int:
        return int(config["warp_m"] + config["warp_n"]) // 2


class PaddedCore(TensorCore):
    """With the tiles of tensor_tile.cuh."""

    @abstractmethod
    def row_read_bytes(self, dtype: DType, target: Target) -> int:
        """What one wavefront takes from each line of a tile that is not K-major."""

    def macros(self, dtype: DType, target: Target) -> dict[str, str | bool]:
        return super().macros(dtype, target) | {"row_read_bytes": str(self.row_read_bytes(dtype, target))}

    def tile_bytes(self, product: Product, k_major: bool, rows: int, block_k: int, vector: int) -> int:
        lines, length = (rows, block_k) if k_major else (block_k, rows)
        unit = 16 if k_major else self.row_read_bytes(product.dtype, product.target)
        return product.parts * lines * (length * self.part_bytes(product.dtype) // unit | 1) * unit


class Wmma(PaddedCore):
    staging_bytes = 1024

    def row_read_bytes(self, dtype: DType, target: Target) -> int:
        return 32 if target.capability < 75 else 16

    def fragment_reads(self, product: Product, config: Config) -> tuple[float, float]:
        a, b = config["warp_m"] / 16, config["warp_n"] / 16
        if product.target.capability >= 75:  # one ldmatrix for each fragment
            return (a + b) / 16, 4 * (a + b) / 16
        # On sm_70 each lane holds twice its share. A K-major A that cannot become the B has two-way conflicts too.
        loads = a * (2 if product.a.k_major else 4) + b * (2 if product.b.k_major else 4)
        return loads / 16, (a * (16 if product.a.k_major and product.b.k_major else 8) + b * 8) / 16

    def drain_wavefronts(self, product: Product) -> float:
        return 3


class Mma(PaddedCore):
    reads_ahead = True

    def row_read_bytes(self, dtype: DType, target: Target) -> int:
        return 8 * self.part_bytes(dtype)

    def macros(self, dtype: DType, target: Target) -> dict[str, str | bool]:
        instructions = {BFLOAT16: "mma_16x8x16_bf16", TF32: "mma_16x8x8_tf32"}
        return super().macros(dtype, target) | {"mma_instruction": instructions.get(dtype, "mma_16x8x16")}

    def fragment_reads(self, product: Product, config: Config) -> tuple[float, float]:
        step, sides = (
            32 / self.part_bytes(product.dtype),
            ((product.a, config["warp_m"] / 16), (product.b, config["warp_n"] / 16)),
        )
        # TF32 is loaded register by register, unless it is K-major.
        each = [4 if product.dtype is TF32 and not side.k_major else 1 for side, _ in sides]
        return sum(n * count for n, (_, count) in zip(each, sides, strict=True)) / step, sum(
            4 * count for _, count in sides
        ) / step

    def drain_wavefronts(self, product: Product) -> float:
        return 0.5


class Volta(TensorCore):
    reads_ahead = True

    def scales(self, dtype: DType) -> bool:
        return dtype.is_scalable

    def tile_bytes(self, product: Product, k_major: bool, rows: int, block_k: int, vector: int) -> int:
        return product.itemsize * rows * block_k

    def fragment_reads(self, product: Product, config: Config) -> tuple[float, float]:
        a, b = config["warp_m"] / 16, config["warp_n"] / 16
        return (a * (1 if product.a.k_major else 2) + b * (1 if product.b.k_major else 2)) / 8, 4 * (a + b) / 8

    def drain_wavefronts(self, product: Product) -> float:
        return 0 if product.b.k_major else 0.5


WMMA = Wmma("wmma", "cores/wmma.cuh", (FLOAT16,))
# These depend on fragment layouts, which WMMA does not. Later GPUs only imitate Volta's instruction, and slowly.
VOLTA = Volta("volta", "cores/volta.cuh", (FLOAT16, BFLOAT16, SPLIT), range(70, 75))
MMA = Mma("mma", "cores/mma.cuh", (FLOAT16, BFLOAT16, TF32, SPLIT), range(80, 1000))
