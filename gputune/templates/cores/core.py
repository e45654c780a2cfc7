"""What the main loop needs to know about a kind of multiply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from gputune.core.dtype import DType
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.cores.product import Product
from gputune.templates.variant import Rule


@dataclass(frozen=True)
class Core(ABC):
    name: str
    header: str  # its CUDA side
    dtypes: tuple[DType, ...]
    capabilities: range = range(70, 1000)

    on_tensor_cores: ClassVar[bool]
    transposes: ClassVar[bool]  # whether a K-major operand is turned on its way into shared memory
    block_sizes: ClassVar[tuple[int, ...]]
    warp_sizes: ClassVar[tuple[int, ...]]
    own_knobs: ClassVar[Mapping[str, tuple[int, ...]]] = {}
    reads_ahead: ClassVar[bool] = False  # whether it can hold a step's fragments over a barrier, as `early` needs
    staging_bytes: ClassVar[int] = 0  # of shared memory that its drain takes for each warp

    def serves(self, dtype: DType, target: Target) -> bool:
        return dtype in self.dtypes and target.capability in self.capabilities

    @abstractmethod
    def depths(self, dtype: DType) -> tuple[int, ...]:
        """The values of block_k. A slice of a block takes at least the first."""

    def stored_bytes(self, dtype: DType) -> int:
        """Of an element in shared memory."""
        return dtype.itemsize

    def scales(self, dtype: DType) -> bool:
        """Whether it takes the type as float16 numbers, through scaled.cuh."""
        return False

    def macros(self, dtype: DType, target: Target) -> dict[str, str | bool]:
        return {}

    @abstractmethod
    def default_tiles(self, dtype: DType) -> list[Config]:
        """The blocks, warps and depths that a default chooses among. The first is small, and fits any product."""

    def rules(self) -> list[Rule]:
        return []

    def pruning(self) -> list[Rule]:
        return []

    def most_staged_words(self, sums: int) -> int:
        """How many registers a thread with so many sums can spare for prefetching."""
        return 32

    @abstractmethod
    def tile_bytes(self, product: Product, k_major: bool, rows: int, block_k: int, vector: int) -> int:
        """Of an operand's SharedTile."""

    @abstractmethod
    def fragment_registers(self, config: Config) -> int: ...

    @abstractmethod
    def fragment_reads(self, product: Product, config: Config) -> tuple[float, float]:
        """A thread's instructions, and its warp's wavefronts through shared memory, for each k."""

    def runs(self, config: Config) -> tuple[int, int]:
        """The sums that a lane has side by side, and the lanes whose runs follow one another."""
        return 4, 4

    def drain_wavefronts(self, product: Product) -> float:
        """For each of a thread's sums, on their way into such runs."""
        return 0
