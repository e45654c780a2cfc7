"""What the main loop needs to know about a kind of multiply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from gputune.core.dtype import DType
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.templates.variant import Rule


@dataclass(frozen=True)
class Core(ABC):
    """Its CUDA side is NAME.cuh in this folder."""

    name: str
    dtypes: tuple[DType, ...]
    write_run: int  # the sums that it hands to the epilogue side by side
    first_capability: int = 70
    can_be_default: bool = True
    staging_bytes: int = 0  # of shared memory that its epilogue takes for each warp

    on_tensor_cores: ClassVar[bool]
    transposes: ClassVar[bool]  # whether a K-major operand is turned on its way into shared memory
    warp_sizes: ClassVar[tuple[int, ...]]
    depths: ClassVar[tuple[int, ...]]  # the values of block_k
    own_knobs: ClassVar[Mapping[str, tuple[int, ...]]] = {}

    @property
    def header(self) -> str:
        return f"cores/{self.name}.cuh"

    def serves(self, dtype: DType, target: Target) -> bool:
        return dtype in self.dtypes and target.capability >= self.first_capability

    @abstractmethod
    def default_tiles(self, size: int) -> Config:
        """The block, warp and depth for a square block of at most that size: 32, 64 or 128."""

    def rules(self) -> list[Rule]:
        return []

    def pruning(self) -> list[Rule]:
        return []

    def most_staged_words(self, sums: int) -> int:
        """How many registers a thread with so many sums can spare for prefetching."""
        return 32

    @abstractmethod
    def padding(self, k_major: bool, rows: int, block_k: int, vector: int) -> int:
        """The elements that an operand's SharedTile has beyond its own."""

    @abstractmethod
    def fragment_registers(self, config: Config) -> int: ...

    @abstractmethod
    def fragment_reads(self, config: Config, depth: int) -> tuple[float, float]:
        """A thread's instructions, and its warp's passes through shared memory, over that depth."""
