"""A launch's time, from the walks of the busiest SM's blocks."""

import argparse
import ctypes
import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cycles.code import ALU, FMA, SPECIAL, TENSOR, Program
from benchmarks.cycles.walk import Walk
from gputune.backend.cache import load_library
from gputune.backend.host.device import host_compiler
from gputune.core import analytic
from gputune.core.kernel import Kernel
from gputune.core.target import TARGETS

V100 = TARGETS["v100"]
SMS, CLOCK_HZ = V100.sms, V100.clock_hz
REASONS = (
    "other instructions",
    "global load",
    "shared memory",
    "tensor result",
    "conversion or exp",
    "barrier or fence",
    "full queue",
    "no warp",
)


@dataclass(frozen=True)
class Machine:
    """Cycles, unless named otherwise. docs/cycle-model.md gives the sources."""

    shared_latency: float = 19
    l1_latency: float = 28
    l2_latency: float = analytic.L2_CYCLES  # for atomics, fences and what other blocks have just stored
    miss_latency: float = (
        analytic.MEMORY_CYCLES
    )  # every other miss pays DRAM's: blocks that share a tile ask for it together
    l2_bytes: float = analytic.L2_BYTES_PER_CYCLE  # a cycle, for each SM
    dram_bytes: float = V100.bandwidth * analytic.DRAM_EFFICIENCY / CLOCK_HZ / SMS

    l2_burst: float = 0  # for how long an SM may save up its share of L2, to spend it at 64 bytes a cycle
    tensor_latency: float = 14
    special_latency: float = 18
    barrier_latency: float = 20
    branch_latency: float = 6
    block_latency: float = 200
    queue_depth: float = 8  # memory instructions, for each scheduler
    bank_conflict: float = 1  # for three registers of one parity
    wide_loads: float = 0  # 1: a shared load takes a pass for each word, even if lanes share it
    policy: float = 0  # stay with a warp, then take 0: the oldest, 1: the youngest; 2: take turns


USUAL = Machine()


def machine_of(text: str) -> Machine:
    """From changes such as "policy=1,queue_depth=4"."""
    changes = dict(each.partition("=")[::2] for each in text.split(",") if each)
    if not all(name in vars(USUAL) and re.fullmatch(r"\d+\.?\d*", value) for name, value in changes.items()):
        raise argparse.ArgumentTypeError(f"each change is NAME=NUMBER, with one of: {', '.join(vars(USUAL))}")
    machine = Machine(**{name: float(value) for name, value in changes.items()})
    if not min(machine.l2_bytes, machine.dram_bytes, machine.queue_depth):
        raise argparse.ArgumentTypeError("no rate or depth may be zero")
    return machine


@functools.cache
def engine() -> Any:
    source = Path(__file__).with_name("engine.cpp").read_text()
    function = load_library([*host_compiler(), "-O2", "-std=c++17"], source, ".cpp").simulate
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_void_p] * 5 + [ctypes.c_int] * 4
    return function


def walk_blocks(program: Program) -> tuple[list[Walk], float]:
    """The busiest SM's blocks in their order, and the share of their time that counts."""
    launch = program.launch
    total = math.prod(launch.grid)
    count = math.ceil(total / SMS)
    middle = int(np.ravel_multi_index([size // 2 for size in launch.grid], launch.grid, order="F"))
    if whole := program.whole_tiles:
        shares = [Walk(program, total - 1)] * (count - whole // SMS - 1) + [Walk(program, total - 1, arrives_last=True)]
        return [Walk(program, whole // 2)] * (whole // SMS) + shares, 1
    typical = Walk(program, middle)
    if any(one.op == "ATOMG" for one in typical.code):  # blockIdx.y is a share of the depth
        last = math.ceil(count / launch.grid[1])
        return [typical] * (count - last) + [Walk(program, middle, arrives_last=True)] * last, 1
    if (
        count > 1
        and any(one.op == "MUFU" for one in typical.code)
        and len(Walk(program, 0).steps) > 1.2 * len(typical.steps)
    ):
        # Causal attention starts its longest blocks first, and the short ones level the SMs.
        return [Walk(program, (2 * i + 1) * total // (2 * count)) for i in range(count)], total / SMS / count
    return [typical] * count, 1


@dataclass
class Result:
    walks: list[Walk] = field(repr=False)
    cycles: float
    counted: float  # the share of those that is the launch's time
    busy: dict[str, float]  # each unit's share of the cycles
    mix: Counter  # the whole launch's instructions, counted once for each warp
    loop: range
    lost: np.ndarray = field(repr=False)  # shares of the cycles, by instruction and reason

    @property
    def seconds(self) -> float:
        return self.cycles * self.counted / CLOCK_HZ


def simulate(walks: list[Walk], counted: float = 1, machine: Machine = USUAL) -> Result:
    first, distinct = walks[0], list(dict.fromkeys(walks))
    share = len(walks) * counted * SMS / math.prod(first.launch.grid)  # the busiest SM also gets more of the bandwidth
    machine = replace(
        machine, l2_bytes=min(64, machine.l2_bytes * share), dram_bytes=min(64, machine.dram_bytes * share)
    )
    ops = np.array([one.timing() for one in first.code], np.int32)
    traces = [trace for walk in distinct for trace in walk.traces]
    starts = np.cumsum([0, *map(len, traces)])
    order = np.array([distinct.index(walk) * first.warps + warp for walk in walks for warp in range(first.warps)])
    steps, spans, lost = (
        np.concatenate(traces),
        np.stack([starts[order], starts[order + 1]], 1),
        np.zeros((len(ops), len(REASONS))),
    )
    arrays, multiplies = (ops, steps, spans, np.array(astuple(machine), float), lost), max(1, int(ops[:, 2].max()))
    cycles = engine()(*(array.ctypes.data for array in arrays), first.warps, len(walks), first.resident, multiplies)

    repeats = np.bincount(order).repeat(np.diff(starts))
    runs, mix = np.bincount(steps[:, 0].astype(int), repeats, len(ops)), Counter()
    for one, count in zip(first.code, runs, strict=True):
        mix[one.op] += count * counted * SMS / share

    def pipe(chosen: np.ndarray) -> float:
        return (runs * ops[:, 1])[chosen].sum() / 4

    passes, sectors, from_dram = repeats @ steps[:, 1:].astype(float)
    busy = {"multiplying": pipe(ops[:, 2] == multiplies), "issue": runs.sum() / 4}
    busy |= {
        name: pipe(ops[:, 0] == unit)
        for name, unit in (("FMA", FMA), ("ALU", ALU), ("tensor and half", TENSOR), ("special", SPECIAL))
    }
    busy |= {"load/store": passes, "L2": sectors * 32 / machine.l2_bytes, "DRAM": from_dram * 32 / machine.dram_bytes}
    repeated = np.flatnonzero(
        (np.bincount([pc for pc, _ in first.steps], minlength=len(ops)) > 1) & (runs > first.warps * len(walks))
    )
    loop = range(repeated[0], repeated[-1] + 1) if len(repeated) else range(len(ops))
    return Result(
        walks, cycles, counted, {name: used / cycles for name, used in busy.items()}, mix, loop, lost / 4 / cycles
    )


def describe(result: Result, hot: int = 0) -> str:
    walk, unknown = result.walks[0], sorted(set().union(*(walk.unknown for walk in result.walks)))
    lines = [
        f"  {result.seconds * 1e6:,.1f} us; {math.prod(walk.launch.grid)} blocks of {walk.warps} warps "
        f"and {walk.registers} registers; "
        f"the busiest SM runs {len(result.walks)}, and holds {walk.resident}"
        + (f"; NOT MODELLED: {', '.join(unknown)}" if unknown else ""),
        "  busy: " + ", ".join(f"{name} {share:.0%}" for name, share in result.busy.items()),
        f"  {result.mix.total():,.0f} instructions: "
        + ", ".join(f"{op} {n / result.mix.total():.1%}" for op, n in result.mix.most_common(9)),
    ]
    for name, part in (
        ("before", slice(result.loop.start)),
        ("loop", result.loop),
        ("after", slice(result.loop.stop, None)),
    ):
        shares = result.lost[part].sum(0)
        largest = ", ".join(f"{REASONS[i]} {shares[i]:.1%}" for i in np.argsort(-shares) if shares[i] >= 0.005)
        lines.append(f"  {name:6} loses {shares.sum():5.1%}: {largest}")
    for index in np.argsort(-result.lost, axis=None)[:hot]:
        pc, reason = divmod(index, len(REASONS))
        lines.append(f"    {result.lost[pc, reason]:5.1%} {REASONS[reason]} at {16 * pc:#x}: {walk.code[pc].text}")
    return "\n".join(lines)


def programs(kernel: Kernel, cubin: bytes) -> Iterator[Program]:
    """Its launches, but for the clearing of counters."""
    # A block reads one of a projection's w0, w1 and w2, and stands for those that read the others.
    alike = {name: re.sub(r"^(w|scales)\d$", r"\1", name) for name in (buffer.name for buffer in kernel.buffers)}
    sizes = {name: sum(b.nbytes for b in kernel.buffers if alike[b.name] == kind) for name, kind in alike.items()}
    whole = re.search(r"WHOLE_TILES = (\d+)", kernel.source)
    for launch in (each for each in kernel.launches if not each.clears):
        is_tailed = whole and "partials" in launch.args
        yield Program(cubin, launch, tuple(sizes[name] for name in launch.args), int(whole[1]) if is_tailed else 0)
