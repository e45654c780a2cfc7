"""The launches that find the exponents of a scaled product's operands, for scaled.cuh."""

import math
from dataclasses import dataclass

from gputune.core.analytic import Work
from gputune.core.kernel import Buffer, Launch
from gputune.core.ranges import ceil_div, lowest
from gputune.core.target import Target
from gputune.templates.cores.product import padded
from gputune.templates.source import FLAT_THREADS, flat_launch
from gputune.templates.variant import widest

IN_FLIGHT = 8  # a thread's loads


def chunks(threads: int, pieces: int, most: int, target: Target) -> int:
    """The parts into which lines are cut to fill the GPU, where whole ones take so many threads of so many loads."""
    wanted = min(most, ceil_div(512 * target.sms, threads), ceil_div(pieces, IN_FLIGHT))
    return padded(int(wanted))


def scan_work(threads: int, pieces: int, vec: int, itemsize: int, memory_bytes: float) -> Work:
    return Work(
        blocks=math.ceil(threads / FLAT_THREADS),
        threads=FLAT_THREADS,
        registers=24 + IN_FLIGHT * max(1, vec * itemsize // 4),
        memory_bytes=memory_bytes,
        cache_bytes=FLAT_THREADS * pieces * vec * itemsize,
        instructions=60 + pieces * (4 + 4 * vec),
        load_store_cycles=pieces * max(1, vec * itemsize / 4),
        trips=math.ceil(pieces / IN_FLIGHT),
    )


@dataclass(frozen=True)
class Lines:
    """A tensor as [outer][length][inner]. Each line runs along the middle axis, and has one scale."""

    buffer: str
    outer: int
    length: int
    inner: int = 1
    is_weight: bool = False  # then they are found once


class Scan:
    def __init__(self, side: str, lines: Lines, itemsize: int, target: Target) -> None:
        self.side, self.lines, self.itemsize = side, lines, itemsize
        self.name = f"extents_{side}"
        team, self.vec = (32, widest(lines.length, 16 // itemsize)) if lines.inner == 1 else (1, 1)
        pieces = ceil_div(lines.length, team * self.vec)
        self.chunks = chunks(lowest(lines.outer) * lines.inner * team, pieces, 64 if team > 1 else 16, target)
        self.threads = lines.outer * (lines.inner * team * self.chunks)
        self.pieces = ceil_div(pieces, self.chunks)

    def sizes(self) -> dict[str, int]:
        own = {"outer": self.lines.outer, "length": self.lines.length, "inner": self.lines.inner}
        return {f"{self.side}_{name}": n for name, n in (own | {"scan_vec": self.vec, "chunks": self.chunks}).items()}

    def macros(self) -> dict[str, str | bool]:
        return {f"{self.side}_scan_params": "" if self.lines.is_weight else "SIZE_PARAMS"}

    def launch(self, kernel: str) -> Launch:
        return flat_launch(f"{kernel}_{self.name}", self.threads, (self.lines.buffer, self.name), self.lines.is_weight)

    def buffer(self) -> Buffer:
        lines = self.lines
        shape = (lines.outer, lines.inner, self.chunks)
        return Buffer(self.name, "int32", shape, "packed" if lines.is_weight else "scratch")

    def work(self) -> Work:
        nbytes = int(self.lines.outer) * self.lines.length * self.lines.inner * self.itemsize
        return scan_work(int(self.threads), self.pieces, self.vec, self.itemsize, nbytes)
