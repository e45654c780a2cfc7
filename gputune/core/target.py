"""Targets: descriptions of a GPU to compile and estimate for."""

from dataclasses import dataclass, replace

from gputune.core.dtype import DType
from gputune.core.errors import one_of

KIB = 2**10
MIB = 2**20
GIB = 2**30


@dataclass(frozen=True)
class Target:
    name: str
    capability: int  # 70 for sm_70
    sms: int
    clock_hz: float
    memory_bytes: int
    bandwidth: float  # bytes a second
    l2_bytes: int
    shared_per_sm: int
    shared_per_block: int
    threads_per_sm: int
    blocks_per_sm: int
    fma_lanes: int  # float32 multiply-adds per SM and cycle
    tensor_lanes: int  # float16 multiply-adds per SM and cycle, on tensor cores

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    def peak_flops(self, dtype: DType) -> float:
        lanes = self.tensor_lanes / dtype.tensor_turns if dtype.on_tensor_cores(self.capability) else self.fma_lanes
        return 2 * self.sms * self.clock_hz * lanes


# Data-sheet figures at boost clocks; the SXM board, with the smaller memory, where there are several.
_H100 = Target("h100", 90, 132, 1.98e9, 80 * GIB, 3350e9, 50 * MIB, 228 * KIB, 227 * KIB, 2048, 32, 128, 2048)
TARGETS = {
    target.name: target
    for target in (
        Target("v100", 70, 80, 1.53e9, 16 * GIB, 900e9, 6 * MIB, 96 * KIB, 96 * KIB, 2048, 32, 64, 512),
        Target("t4", 75, 40, 1.59e9, 16 * GIB, 320e9, 4 * MIB, 64 * KIB, 64 * KIB, 1024, 16, 64, 512),
        Target("a100", 80, 108, 1.41e9, 40 * GIB, 1555e9, 40 * MIB, 164 * KIB, 163 * KIB, 2048, 32, 64, 1024),
        Target("l4", 89, 58, 2.04e9, 24 * GIB, 300e9, 48 * MIB, 100 * KIB, 99 * KIB, 1536, 24, 128, 512),
        _H100,
        replace(_H100, name="h200", memory_bytes=141 * 10**9, bandwidth=4800e9),
    )
}


def find_target(name: str | None) -> Target:
    """The built-in target of that name, in any letter case; the V100 for None."""
    return TARGETS[one_of("target", "v100" if name is None else str(name).lower(), TARGETS)]


def nearest_target(capability: int) -> Target:
    """The built-in target whose SM is most like that of a GPU with this compute capability."""
    if capability in (86, 87) or capability >= 120:
        return TARGETS["l4"]
    return min(TARGETS.values(), key=lambda target: abs(target.capability - capability))
