"""A launch's machine code, and which of the SM's units each instruction takes."""

import functools
import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass

from gputune.backend.sass import find_disassembler
from gputune.core.kernel import Launch

FMA, ALU, TENSOR, SPECIAL, SHARED, LOAD, STORE, BARRIER, CONTROL = range(9)
UNITS = {
    FMA: "FFMA FMUL FADD IMAD IDP",
    TENSOR: "HMMA HADD2 HMUL2 HFMA2 HSET2 HSETP2",  # float16 arithmetic shares the tensor cores' port
    SPECIAL: "MUFU F2F F2I I2F I2I FRND POPC FLO BREV S2R",
    SHARED: "LDS STS ATOMS SHFL LDC LDL STL",
    LOAD: "LDG LD ATOMG ATOM",
    STORE: "STG ST RED",
    BARRIER: "BAR",
    CONTROL: "BRA EXIT CALL RET NOP BSSY BSYNC BMOV BREAK WARPSYNC YIELD DEPBAR MEMBAR ERRBAR CCTL",
}
UNIT_OF = {name: unit for unit, names in UNITS.items() for name in names.split()}
ARITHMETIC = {"FFMA", "FMUL", "FADD", "FMNMX", "FSEL", "FSET", "FCHK", "FRND", "F2F", *UNITS[TENSOR].split()}
DATA = ARITHMETIC | {"LDG", "LDS", "SHFL"}
SKIPPED = ARITHMETIC | {"BAR", *UNITS[CONTROL].split()[4:]}


@dataclass(frozen=True)
class Program:
    cubin: bytes
    launch: Launch
    buffer_bytes: tuple[int, ...]  # of its arguments
    whole_tiles: int = 0  # as in main_loop.cuh

    @property
    def params(self) -> bytes:
        """Buffer i starts at (i + 1) << 36."""
        values = [*(at + 1 << 36 for at in range(len(self.buffer_bytes))), *self.launch.values]
        return struct.pack(f"<{len(values)}q", *values)


@dataclass
class Instruction:
    text: str
    guard: str | None
    op: str
    mods: list[str]
    args: list[str]
    control: int

    @property
    def width(self) -> int:
        return next(
            (
                size
                for mod, size in (("128", 16), ("64", 8), ("U16", 2), ("S16", 2), ("U8", 1), ("S8", 1))
                if mod in self.mods
            ),
            4,
        )

    @property
    def meets_other_blocks(self) -> bool:
        return self.op in ("ATOMG", "MEMBAR") or (self.op == "LDG" and {"STRONG", "GPU"} <= set(self.mods))

    @functools.cached_property
    def results(self) -> list[str]:
        """The registers that it writes, if it makes data and not addresses."""
        if self.op not in DATA or not (first := re.fullmatch(r"R(\d+)", self.args[self.op == "SHFL"])):
            return []
        return [f"R{int(first[1]) + at}" for at in range(2 if self.op == "HMMA" else max(1, self.width // 4))]

    def timing(self) -> list[int]:
        """A row of the engine's `Op`."""
        unit, c = UNIT_OF.get(self.op, ALU), self.control
        busy = 4 if self.op == "IMAD" and {"WIDE", "HI"} & set(self.mods) else 8 if unit == SPECIAL else 2
        if unit in (SHARED, LOAD, STORE):
            busy = max(4, 2 + self.width // 2) if self.op in ("STS", "STG") else 4
        sources = [int(m[1]) if (m := re.fullmatch(r"[-|~]*R(\d+)\|?", arg)) else -1 for arg in self.args[1:4]]
        sources = sources if unit in (FMA, ALU) and len(sources) == 3 else [-1] * 3
        multiplies = {"FFMA": 1, "HMMA": 2}.get(self.op, 0)
        control = c & 15, 1 - (c >> 4 & 1), c >> 5 & 7, c >> 8 & 7, c >> 11 & 63, c >> 17 & 7
        return [unit, busy, multiplies, *control, self.width, self.meets_other_blocks, *sources]


@functools.cache
def disassemble(cubin: bytes, entry: str) -> tuple[list[Instruction], dict[str, int], int]:
    """The entry's instructions, labels and register count."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [find_disassembler() or "nvdisasm", "-hex", "-c", file.name]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or not re.search("sm_?70", listing := done.stdout, re.I):
        raise SystemExit(f"the cycle model needs a V100's cubin, and version 12 of nvdisasm. {done.stderr.strip()}")
    head, _, body = listing.partition(f"\n.text.{entry}:")
    code, labels = [], {}
    pattern = r"^(\S+):|/\*[0-9a-f]+\*/\s+((?:@(!?P\w+)\s+)?([A-Z][\w.]*)([^;]*));\s*/\* \w+ \*/\s*/\* (\w+)"
    for m in re.finditer(pattern, body.partition("\n//-----")[0], re.M):
        if m[1]:
            labels[m[1]] = len(code)
            continue
        op, *mods = m[4].split(".")
        args = [arg.strip().replace(".reuse", "") for arg in m[5].split(",") if arg.strip()]
        code.append(Instruction(m[2].strip(), m[3], op, mods, args, int(m[6], 16) >> 41))
    return code, labels, int(re.findall(r"SHI_REGISTERS=(\d+)", head)[-1])


def elf_section(elf: bytes, name: str) -> bytes:
    (table,), (size, count, names) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HHH", elf, 0x3A)
    heads = [struct.unpack_from("<IIQQQQ", elf, table + i * size) for i in range(count)]
    return next(
        (elf[h[4] : h[4] + h[5]] for h in heads if elf.startswith(name.encode() + b"\0", heads[names][4] + h[0])), b""
    )
