"""The analytic model: a launch's time from a plain description of its work."""

import math
from dataclasses import dataclass

from gputune.core.dtype import DType
from gputune.core.kernel import MAX_REGISTERS, REGISTERS_PER_SM, resident_blocks
from gputune.core.target import Target

# For Volta and later GPUs. None is fitted to a table of timings. The first four are as RRZE-HPC's gpu-benches measures
# them: the launch on an A100 and an H200, and the others on a V100.
LAUNCH_SECONDS = 1.3e-6  # between dependent nodes of a CUDA graph
MEMORY_CYCLES = 425  # a round trip to DRAM
L2_CYCLES = 212
L2_BYTES_PER_CYCLE = 20  # for each SM, when all of them ask at once
SM_BYTES_PER_CYCLE = 64  # from L2, for one that asks alone
BARRIER_CYCLES = 40
DRAM_EFFICIENCY = 0.88  # a plain copy's share of the data-sheet bandwidth
SPILLING = 1.15  # short of registers, ptxas also waits for loads early; by the cycle model in benchmarks/
SCHEDULERS = 4
LONE_WARP_ISSUE_CYCLES = 2  # one warp cannot issue on every cycle


@dataclass(frozen=True)
class Work:
    """What one launch does. Counts are for one thread, unless they say otherwise."""

    blocks: int
    threads: int
    registers: int
    memory_bytes: float  # the whole launch's DRAM traffic
    cache_bytes: float  # one block's traffic with L2
    fmas: float = 0  # float32 multiply-adds
    tensor_fmas: float = 0  # a thread's share of the multiply-adds on tensor cores
    instructions: float = 0  # all others
    load_store_cycles: float = 0  # one warp's passes through shared memory and L1, of 128 bytes each
    trips: float = 1  # round trips to memory that follow one another
    prefetch: int = 0  # how many of those are in flight while the block computes
    serial_trips: float = 0  # further ones, during which the block has nothing else to do
    tail_cycles: float = 0  # what the launch waits for once, after its last wave
    barriers: float = 0
    shared_bytes: int = 0  # for each block
    spill_bytes: int = 0  # spill loads and stores on each trip


def register_cap(threads: int) -> int:
    """The most registers that each thread of such a block can have. Each scheduler has its own, for whole warps."""
    return min(MAX_REGISTERS, REGISTERS_PER_SM // (SCHEDULERS * 32) // math.ceil(threads / (SCHEDULERS * 32)) // 8 * 8)


def occupancy(work: Work, target: Target) -> int:
    """Resident blocks on an SM."""
    registers = min(work.registers, register_cap(work.threads))
    return max(1, resident_blocks(target, work.threads, registers, work.shared_bytes))


def estimate(work: Work, target: Target) -> float:
    """Seconds for the launch."""
    resident = occupancy(work, target)
    full_waves, rest = divmod(math.ceil(work.blocks / target.sms), resident)
    cycles = full_waves * _wave_cycles(work, target, resident) + (_wave_cycles(work, target, rest) if rest else 0)
    cycles *= SPILLING if work.spill_bytes else 1
    memory_seconds = work.memory_bytes / (target.bandwidth * DRAM_EFFICIENCY)
    return LAUNCH_SECONDS + _bottleneck(cycles / target.clock_hz, memory_seconds) + work.tail_cycles / target.clock_hz


def roofline(flops: float, memory_bytes: float, dtype: DType, target: Target) -> float:
    """Seconds that no kernel can beat, with its data starting in DRAM."""
    return max(flops / target.peak_flops(dtype), memory_bytes / target.bandwidth)


def _wave_cycles(work: Work, target: Target, blocks: int) -> float:
    """Cycles for one SM to finish `blocks` blocks that are resident together."""
    warps = blocks * math.ceil(work.threads / 32)
    spills = work.spill_bytes / 4 * work.trips

    # What one warp asks of its scheduler.
    arithmetic = 32 * SCHEDULERS * (work.fmas / target.fma_lanes + work.tensor_fmas / target.tensor_lanes)
    issue = work.fmas + work.tensor_fmas / (8 if target.capability < 75 else 32) + work.instructions + spills

    # Its time with the SM to itself: prefetching hides the wait behind the computing.
    computing = max(arithmetic, issue * LONE_WARP_ISSUE_CYCLES) + work.barriers * BARRIER_CYCLES
    waiting = work.trips * MEMORY_CYCLES
    alone = max(computing, waiting / work.prefetch) if work.prefetch else computing + waiting
    # Nothing in the block hides its first tile or its serial trips. Other blocks on the SM hide them in part.
    exposed = (bool(work.prefetch) + work.serial_trips) * MEMORY_CYCLES

    per_scheduler = math.ceil(warps / SCHEDULERS)
    # SMs with no block leave their share of L2's bandwidth to the others.
    cache_rate = min(SM_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE * max(1, target.sms / work.blocks))
    return exposed / blocks + _bottleneck(
        alone + exposed * (1 - 1 / blocks),
        per_scheduler * arithmetic,
        per_scheduler * issue,
        warps * (work.load_store_cycles + spills),
        blocks * work.cache_bytes / cache_rate,
    )


def _bottleneck(*demands: float) -> float:
    """A little over the largest demand, and more so when others come close: overlap is never perfect."""
    return float(sum(demand**4 for demand in demands) ** 0.25)
