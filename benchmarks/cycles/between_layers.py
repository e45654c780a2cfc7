"""Generated kernels and GroupNorm on a V100, by the cycle model. Needs nvdisasm 12, and no GPU.

A block's use of sectors is the distinct bytes that it reads and writes, over the sectors between its SM and L2. A
request's use gives L1 no credit. The model sends no store to DRAM, so each time is at least that of a plain copy.
"""

import argparse
import math
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gputune as gt
from benchmarks.chains import CHAINS, generated_kernels, planned
from benchmarks.cycles.code import Instruction, Program
from benchmarks.cycles.model import SMS, V100, programs, simulate
from benchmarks.cycles.walk import Walk
from gputune.backend import nvrtc
from gputune.core.analytic import DRAM_EFFICIENCY, LAUNCH_SECONDS
from gputune.templates.built_in import BuiltInKernel

DTYPES, TRIALS = ("float32", "float16"), 16
GROUP_NORMS = [(320, 64), (1280, 16), (512, 128), (128, 512)]  # channels, and the side of an image


class CountingWalk(Walk):
    def __init__(self, program: Program, block: int) -> None:
        self.touched: dict[int, set[tuple[int, int]]] = defaultdict(set)  # by buffer, each access's address and width
        self.sectors = self.requested_bytes = self.requested_sectors = 0
        super().__init__(program, block)

    def access(self, one: Instruction) -> None:
        super().access(one)
        if one.op not in ("LDG", "STG"):
            return
        warps = zip(self.address(one).reshape(-1, 32), self.on.reshape(-1, 32), strict=True)
        for (lanes, active), (_, sectors, buffer) in zip(warps, self.accesses[len(self.steps) - 1], strict=True):
            places = np.unique(lanes[active])
            self.touched[buffer] |= {(place, one.width) for place in places.tolist()}
            self.sectors += sectors
            self.requested_bytes += len(places) * one.width
            self.requested_sectors += len(np.unique(places // 32))


class Figures(NamedTuple):
    nbytes: float
    seconds: float
    block_use: float
    request_use: float
    doubts: str

    def share(self, launch_seconds: float = 0) -> float:
        return self.nbytes / (self.seconds + launch_seconds) / V100.bandwidth


def figures_of(program: Program) -> Figures:
    """Every block is taken to do what the busier of two in the middle does."""
    blocks = math.prod(program.launch.grid)
    walk = max((CountingWalk(program, (blocks - at) // 2) for at in (0, 2)[:blocks]), key=lambda each: each.sectors)
    own = {buffer: sum(width for _, width in each) for buffer, each in walk.touched.items() if buffer}
    nbytes = sum(min(size * blocks, program.buffer_bytes[buffer - 1]) for buffer, size in own.items())
    seconds = max(simulate([walk] * math.ceil(blocks / SMS)).seconds, nbytes / V100.bandwidth / DRAM_EFFICIENCY)
    uses = sum(own.values()) / 32 / walk.sectors, walk.requested_bytes / 32 / walk.requested_sectors
    return Figures(nbytes, seconds, *uses, ", ".join(sorted(walk.unknown)))


def show(label: str, found: Figures, launches: int = 1) -> None:
    shares = (found.block_use, found.request_use, found.share(), found.share(launches * LAUNCH_SECONDS))
    cells = (label, f"{found.nbytes / 1e6:.1f}", f"{1e6 * found.seconds:.1f}", *(f"{each:.0%}" for each in shares))
    print("| " + " | ".join([*cells, found.doubts]) + " |", flush=True)


def print_chains(names: list[str]) -> None:
    every = []
    with tempfile.TemporaryDirectory() as folder:
        for name, dtype in ((name, dtype) for name in names for dtype in DTYPES):
            for kernel in generated_kernels(planned(name, dtype, Path(folder), V100)):
                [program] = programs(kernel, nvrtc.build(kernel, V100).cubin)
                if kernel.nbytes > 1e6 and (found := figures_of(program)).nbytes > 1e6:
                    every.append(found)
                    show(f"{name}, {dtype}", found)
    for what, aim, values in (
        ("a block's use of sectors", 0.85, [each.block_use for each in every]),
        ("a request's use of sectors", 0.85, [each.request_use for each in every]),
        ("share of the bandwidth", 0.75, [each.share() for each in every]),
    ):
        reached = f"{sum(value >= aim for value in values)} of {len(values)} reach {aim:.0%}"
        print(f"{what}: lowest {min(values):.0%}, median {statistics.median(values):.0%}; {reached}")


def print_group_norm(channels: int, side: int, dtype: str, layout: str) -> None:
    """Its bytes are those of both launches, so the input counts twice."""
    shape = (1, side, side, channels) if layout == "NHWC" else (1, channels, side, side)
    norm = gt.GroupNorm(shape, 32, dtype, activation="silu", layout=layout)
    config = gt.tune(norm, trials=TRIALS, runner="offline", target="v100").tasks[0].config
    kernel = BuiltInKernel(norm, V100).render(config)
    each = [figures_of(program) for program in programs(kernel, nvrtc.build(kernel, V100).cubin)]
    nbytes, seconds, block_use, request_use, doubts = zip(*each, strict=True)
    label = " ".join([norm.describe(), *(f"{knob}={value}" for knob, value in config.items() if knob != "variant")])
    show(label, Figures(sum(nbytes), sum(seconds), min(block_use), min(request_use), "".join(doubts)), len(each))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="of the chains' names, or GroupNorm; by default all")
    words = parser.parse_args().words or [""]
    print("| kernel | MB | µs | a block's use | a request's | of 900 GB/s | with the launch | not modelled |")
    print("| --- " * 8 + "|")
    if chosen := [name for name in CHAINS if any(word in name for word in words)]:
        print_chains(chosen)
    for sizes in GROUP_NORMS if any(word in "GroupNorm" for word in words) else ():
        for element, order in ((element, order) for element in DTYPES for order in ("NCHW", "NHWC")):
            print_group_norm(*sizes, element, order)
