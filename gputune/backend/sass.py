"""Reads a cubin's main loop with nvdisasm."""

import os
import re
import shutil
import statistics
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from gputune.core.errors import Error

MULTIPLY_ADDS = ("FFMA", "HMMA")
INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?([A-Z][A-Z0-9_]*)([^;]*);")
LABEL = re.compile(r"^(\.L\w+):")


@dataclass(frozen=True)
class MainLoop:
    mix: dict[str, int]  # instructions by opcode, most frequent first
    # The median number of multiply-adds between a global load and the next shared store; None without such a pair.
    prefetch_distance: float | None

    @property
    def length(self) -> int:
        return sum(self.mix.values())


def find_disassembler() -> str | None:
    return shutil.which(os.environ.get("GPUTUNE_NVDISASM") or "nvdisasm")


def disassemble(cubin: Path) -> str:
    program = find_disassembler()
    if program is None:
        raise Error("nvdisasm was not found on PATH or in GPUTUNE_NVDISASM")
    done = subprocess.run([program, "--print-code", str(cubin)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"{program} failed (the V100 needs nvdisasm 12): {done.stderr.strip()}")
    return done.stdout


def main_loop(listing: str, entry: str) -> MainLoop | None:
    """The entry's loop with the most multiply-adds, or None if it has no such loop."""
    code = listing.partition(f"\n.text.{entry}:")[2].partition("\n.text.")[0]
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in code.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := INSTRUCTION.search(line):
            opcodes.append(instruction[1])
            goal = re.search(r"\.L\w+", instruction[2])
            if instruction[1] == "BRA" and goal and goal[0] in labels:
                loops.append(opcodes[labels[goal[0]] :])
    loop = max(loops, key=lambda body: (_multiply_adds(body), -len(body)), default=[])
    if not _multiply_adds(loop):
        return None
    distances = []
    if "STS" in loop:
        for at in (at for at, opcode in enumerate(loop) if opcode == "LDG"):
            onwards = loop[at:] + loop[:at]
            distances.append(_multiply_adds(onwards[: onwards.index("STS")]))
    return MainLoop(dict(Counter(loop).most_common()), statistics.median(distances) if distances else None)


def _multiply_adds(opcodes: list[str]) -> int:
    return sum(opcode in MULTIPLY_ADDS for opcode in opcodes)
