"""Executes one block's integer instructions, to learn its branches and its addresses. All data is taken to be zero."""

import functools
import math
import re
import struct
from collections import Counter, OrderedDict, defaultdict
from typing import Any

import numpy as np

from benchmarks.cycles.code import SHARED, SKIPPED, UNIT_OF, Instruction, Program, disassemble, elf_section

WORD = 0xFFFFFFFF
Lanes = Any  # an array with a value for each thread


def shared_passes(addresses: list[int], active: list[bool], width: int, is_load: bool) -> int:
    """For one warp. A load serves twice the lanes in a phase where neighbours read in pairs."""
    lanes = 128 // max(width, 4)
    paired = any(
        all(addresses[i] == addresses[i ^ x] for i in range(32) if active[i] and active[i ^ x]) for x in (1, 2)
    )
    lanes = min(32, 2 * lanes) if is_load and paired else lanes
    total = 0
    for first in range(0, 32, lanes):
        words = {
            addresses[i] // 4 + w for i in range(first, first + lanes) if active[i] for w in range(max(1, width // 4))
        }
        total += max(Counter(word % 32 for word in words).values(), default=0)
    return total


def signed(value: Lanes) -> Lanes:
    return (value ^ 0x80000000) - 0x80000000


def as_float(value: Lanes) -> Lanes:
    return value.astype(np.uint32).view(np.float32)


def as_bits(value: Lanes) -> Lanes:
    return value.astype(np.float32).view(np.uint32).astype(np.int64)


def truth_table(a: Lanes, b: Lanes, c: Lanes, table: int) -> Lanes:
    return functools.reduce(
        np.bitwise_or,
        ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8) if table >> i & 1),
        0 * a,
    )


def is_predicate(arg: str) -> bool:
    return arg.lstrip("!")[:1] == "P" and arg != "PR"


class Walk:
    """Runs all threads of one block together, lowest address first, and notes what each warp does."""

    def __init__(self, program: Program, block: int, arrives_last: bool = False) -> None:
        self.program, self.arrives_last, self.told = program, arrives_last, None
        self.launch = launch = program.launch
        self.code, self.labels, self.registers = disassemble(program.cubin, launch.entry)
        self.warps = math.ceil(math.prod(launch.block) / 32)
        by_registers = 4 * (64 // math.ceil(self.registers / 8)) // self.warps
        self.resident = min(
            32, 64 // self.warps, by_registers, 98304 // max(math.ceil(launch.shared_bytes / 256) * 256, 1)
        )
        carved = next(kib for kib in (0, 8, 16, 32, 64, 96) if kib * 1024 >= self.resident * launch.shared_bytes)
        self.l1, self.l1_lines = OrderedDict(), (128 - carved) * 8 // self.resident
        self.thread = thread = np.arange(32 * self.warps, dtype=np.int64)
        self.zero, (bx, by, _) = 0 * thread, launch.block
        self.r, self.p = defaultdict(lambda: self.zero), defaultdict(lambda: thread < 0, PT=thread >= 0)
        self.r |= {
            "SR_TID.X": thread % bx,
            "SR_TID.Y": thread // bx % by,
            "SR_TID.Z": thread // bx // by,
            "SR_LANEID": thread % 32,
        }
        self.r |= {
            f"SR_CTAID.{axis}": self.zero + index
            for axis, index in zip("XYZ", np.unravel_index(block, launch.grid, order="F"), strict=True)
        }
        first_bank = struct.pack("<6I", *launch.block, *launch.grid).ljust(0x160, b"\0") + program.params
        self.banks = {0: first_bank, 2: elf_section(program.cubin, f".nv.constant2.{launch.entry}")}
        self.steps, self.accesses, self.passes, self.unknown = [], {}, {}, set()
        with np.errstate(all="ignore"):
            self.run()

    def run(self) -> None:
        waiting = {0: self.thread < math.prod(self.launch.block)}
        while waiting:
            here = waiting.pop(pc := min(waiting))
            warps = sum(1 << w for w in np.flatnonzero(here.reshape(-1, 32).any(1)).tolist())
            while True:
                one = self.code[pc]
                self.steps.append((pc, warps))
                pc += 1
                if one.op not in SKIPPED:
                    self.on = here & self.test(one.guard) if one.guard else here
                    if one.op in ("BRA", "EXIT", "CALL", "RET"):
                        here = here & ~self.leave(one, waiting)
                        break
                    self.execute(one)
                else:
                    self.r.update(dict.fromkeys(one.results, self.zero))
                if pc in waiting:
                    break
            if here.any():
                waiting[pc] = waiting.get(pc, False) | here
            if len(self.steps) > 1_000_000:
                raise SystemExit(f"{self.launch.entry} does not end; not modelled: {self.unknown}")

    def leave(self, one: Instruction, waiting: dict[int, Lanes]) -> Lanes:
        taken = self.on & self.test(one.args[0]) if one.args and is_predicate(one.args[0]) else self.on
        if one.mods[:1] == ["DIV"]:  # warps are taken to have come together again
            return taken & False
        if one.op != "EXIT" and taken.any():
            target = (
                int(self.value(one.args[0].split()[0])[taken][0]) // 16
                if one.op == "RET"
                else self.labels[one.args[-1][2:-1]]
            )
            waiting[target] = waiting.get(target, False) | taken
        return taken

    def test(self, arg: str) -> Lanes:
        return ~self.p[arg[1:]] if arg[0] == "!" else self.p[arg]

    def value(self, arg: str, high: int = 0) -> Lanes:
        if arg.lstrip("-").startswith("0x"):
            return self.zero + (int(arg, 16) >> 32 * high & WORD)
        if arg[0] in "-~":
            return (~self.value(arg[1:], high) + (arg[0] == "-")) & WORD
        if m := re.fullmatch(r"c\[(\w+)\]\s*\[(0x\w+)\]", arg):
            at = int(m[2], 16) + 4 * high
            return self.zero + int.from_bytes(self.banks.get(int(m[1], 16), b"")[at : at + 4], "little")
        return self.r[f"R{int(arg[1:]) + high}" if high and arg[1:].isdigit() else arg]

    def real(self, arg: str) -> Lanes:
        """A register's sign is left out, as data is zero."""
        is_constant = not re.search(r"R|c\[", arg)
        return self.zero + float(arg.replace("QNAN", "NAN")) if is_constant else as_float(self.value(arg.strip("-|")))

    def addend(self, arg: str) -> Lanes:
        """Negation may carry."""
        return (~self.value(arg[1:]) & WORD) + 1 if arg[0] == "-" and arg[1] != "0" else self.value(arg)

    def put(self, arg: str, value: Lanes, high: int = 0) -> None:
        if is_predicate(arg):
            if arg != "PT":
                self.p[arg] = np.where(self.on, value, self.p[arg])
        elif arg != "RZ":
            name = f"R{int(arg[1:]) + high}"
            self.r[name] = np.where(self.on, value & WORD, self.r[name])

    def execute(self, one: Instruction) -> None:
        op, mods, a, value, put, test = one.op, one.mods, one.args, self.value, self.put, self.test
        plain = [arg for arg in a[1:] if not is_predicate(arg)]
        number = value if "U32" in mods else lambda arg: signed(value(arg))
        if op in ("LDS", "STS", "ATOMS", "LDG", "STG", "LD", "ST", "ATOMG", "RED"):
            self.access(one)
            self.r.update(dict.fromkeys(one.results, self.zero))
            if op == "ATOMG" and "INC" in mods:  # the count of earlier arrivals
                put(a[1], value(a[3]) * self.arrives_last)
                self.told = {}
            elif self.told is not None and op in ("STS", "LDS") and one.width == 4 and self.on.any():
                place = int(self.address(one)[self.on][0])  # one thread tells the block whether it came last
                if op == "STS":
                    self.told[place] = int(value(a[1])[self.on][0])
                elif place in self.told:
                    put(a[0], self.zero + self.told[place])
        elif op in ("LDL", "STL"):  # spills, which may hold addresses
            slot = int(self.address(one)[0]) // 4
            for high in range(max(1, one.width // 4)):
                if op == "STL":
                    self.r[slot + high] = np.where(self.on, value(a[1], high), self.r[slot + high])
                else:
                    put(a[0], self.r[slot + high], high)
            self.accesses[len(self.steps) - 1] = [(max(1, one.width // 4), 0, 0)] * self.warps
        elif op in ("MOV", "S2R", "CS2R", "LDC"):
            for high, moved in enumerate(
                [value(a[1], high) for high in range(1 + ("64" in mods or (op == "CS2R" and "32" not in mods)))]
            ):
                put(a[0], moved, high)
        elif op == "IMAD":
            product, carry = number(plain[0]) * number(plain[1]), test(a[-1]) if "X" in mods else 0
            if "WIDE" in mods or "HI" in mods:
                total = product + value(plain[2]) + (value(plain[2], 1) << 32) + carry
                for high, part in enumerate((total, total >> 32) if "WIDE" in mods else (total >> 32,)):
                    put(a[0], part, high)
            else:
                put(a[0], product + value(plain[2]) + carry)
        elif op in ("IADD3", "LEA"):
            if op == "IADD3":
                total = sum(map(self.addend, plain)) + (test(a[-2]) * 1 + test(a[-1]) if "X" in mods else 0)
            else:
                low, shift = value(plain[0]), int(plain[-1], 16)
                top = signed(low) >> 32 if "SX32" in mods else value(plain[2]) if "HI" in mods else 0
                total = (
                    ((top << 32 | low) << shift >> 32 * ("HI" in mods) & WORD)
                    + value(plain[1])
                    + (test(a[-1]) if "X" in mods else 0)
                )
            put(a[0], total)
            for carries, arg in enumerate(a[1:3] if is_predicate(a[1]) else ()):
                if is_predicate(arg):
                    put(arg, total >> 32 > carries)
        elif op == "LOP3":
            rest = a[is_predicate(a[0]) :]
            result = truth_table(*map(value, rest[1:4]), int(rest[4], 16)) & WORD
            put(rest[0], result)
            if is_predicate(a[0]):
                put(a[0], result != 0)
        elif op == "PLOP3":
            put(a[0], truth_table(*(test(arg) * 1 for arg in a[2:5]), int(a[5], 16)) & 1 > 0)
        elif op == "SHF":
            low, top = value(a[1]), value(a[3])
            shift = (
                value(a[2]) & 31 if "W" in mods else np.minimum(value(a[2]), 63 if {"U64", "S64"} & set(mods) else 32)
            )
            if "L" in mods:
                put(a[0], (top << 32 | low) << shift >> 32 * ("HI" in mods))
            else:
                put(
                    a[0],
                    (signed(top) if {"S32", "S64"} & set(mods) else top) >> shift
                    if "HI" in mods
                    else (top << 32 | low) >> shift,
                )
        elif op in ("ISETP", "FSETP"):
            x, y = (number(arg) if op == "ISETP" else self.real(arg) for arg in a[2:4])
            result = {
                "LT": x < y,
                "LE": x <= y,
                "GT": x > y,
                "GE": x >= y,
                "EQ": x == y,
                "NE": x != y,
                "NU": x == x,
            }.get(mods[0][:2], x != x)
            result = np.where(x == y, test(a[5]), result) if "EX" in mods else result
            combine, other = (
                np.logical_or if "OR" in mods else np.logical_xor if "XOR" in mods else np.logical_and,
                test(a[4]),
            )
            put(a[0], combine(result, other))
            put(a[1], combine(~result, other))
        elif op == "SEL":
            put(a[0], np.where(test(a[3]), value(a[1]), value(a[2])))
        elif op == "IMNMX":
            put(a[0], np.where(test(a[3]) == (number(a[1]) < number(a[2])), value(a[1]), value(a[2])))
        elif op == "IDP":  # ptxas multiplies a 16-bit number by a small constant with it
            parts = ((value(a[1]) >> 16 * i & 0xFFFF, value(a[2]) >> 8 * i + 16 * ("HI" in mods) & 255) for i in (0, 1))
            self.unknown |= set() if mods[0] == "2A" and {"U16", "U8"} <= set(mods) else {".".join([op, *mods])}
            put(a[0], sum(x * y for x, y in parts) + value(a[3]))
        elif op == "IABS":
            put(a[0], abs(number(a[1])))
        elif op == "PRMT":
            both, choices = value(a[3]) << 32 | value(a[1]), [value(a[2]) >> 4 * i & 15 for i in range(4)]
            picked = [both >> 8 * (choice & 7) & 255 for choice in choices]
            put(a[0], sum(np.where(choices[i] & 8, (picked[i] >> 7) * 255, picked[i]) << 8 * i for i in range(4)))
        elif op in ("P2R", "R2P"):
            byte = next((8 * int(mod[1]) for mod in [*mods, a[1][-2:]] if re.fullmatch(r"B\d", mod)), 0)
            if op == "P2R":
                mask = value(a[3]) << byte
                put(a[0], value(a[2]) & ~mask | sum(self.p[f"P{i}"] * 1 << i + byte for i in range(7)) & mask)
            for i in range(7 * (op == "R2P")):
                if int(a[2], 16) >> i & 1:
                    put(f"P{i}", value(a[1].partition(".")[0]) >> i + byte & 1 > 0)
        elif op == "SHFL":
            put(a[1], value(a[2])[self.thread & ~31 | value(a[3]) & 31] if mods[0] == "IDX" else self.zero)
        elif op == "VOTE":
            votes = test(a[-1]).reshape(-1, 32)
            put(a[-2], (np.all if mods[0] == "ALL" else np.any)(votes, 1).repeat(32))
            if len(a) > 2:
                put(a[0], (votes @ 2 ** np.arange(32)).repeat(32))
        elif op == "I2F":  # these three make a division
            put(a[0], as_bits(number(a[1])))
        elif op == "MUFU":
            put(a[0], as_bits(1 / as_float(value(a[1]))))
        elif op == "F2I":
            put(a[0], np.nan_to_num(as_float(value(a[1]))).astype(np.int64))
        elif self.on.any():
            self.unknown.add(op)

    def address(self, one: Instruction) -> Lanes:
        is_global, total = UNIT_OF[one.op] != SHARED, self.zero
        for part in next(arg for arg in one.args if arg[0] == "[")[1:-1].split("+"):
            name, _, scale = part.partition(".X")
            total = total + (
                int(name, 16)
                if "0x" in name
                else self.value(name) * int(scale or 1) + (self.value(name, 1) << 32) * is_global
            )
        return total if is_global else total & 0xFFFFFF

    def access(self, one: Instruction) -> None:
        """Notes each warp's passes through the load/store unit, its sectors to or from L2, and their buffer."""
        address, rows = self.address(one), []
        if UNIT_OF[one.op] == SHARED:
            key = (one.op, one.width, (address - address[0] // 128 * 128).tobytes(), self.on.tobytes())
            if key not in self.passes:
                warps = zip(address.reshape(-1, 32).tolist(), self.on.reshape(-1, 32).tolist(), strict=True)
                self.passes[key] = [(shared_passes(*warp, one.width, one.op == "LDS"), 0, 0) for warp in warps]
            self.accesses[len(self.steps) - 1] = self.passes[key]
            return
        self.unknown |= {one.op} & {"LD", "ST"}  # of generic addresses
        for lanes, active in zip(address.reshape(-1, 32), self.on.reshape(-1, 32), strict=True):
            sectors = set((lanes[active] // 32).tolist())
            buffer = min(sectors, default=0) >> 31
            if sectors and not (
                0 < buffer <= len(self.program.buffer_bytes)
                and max(sectors) * 32 % 2**36 < self.program.buffer_bytes[buffer - 1]
            ):
                self.unknown.add("an address outside the buffers")
                buffer = 0
            passes = max(len({sector // 4 for sector in sectors}), math.ceil(active.sum() * one.width / 128))
            rows.append(
                (
                    passes,
                    sum(map(self.misses, sectors)) if one.op == "LDG" and not one.meets_other_blocks else len(sectors),
                    buffer,
                )
            )
        self.accesses[len(self.steps) - 1] = rows

    def misses(self, sector: int) -> bool:
        held = self.l1.pop(sector // 4, 0)
        self.l1[sector // 4] = held | 1 << sector % 4
        if len(self.l1) > self.l1_lines:
            self.l1.popitem(last=False)
        return not held >> sector % 4 & 1

    @functools.cached_property
    def traces(self) -> list[np.ndarray]:
        """Rows of the engine's `Step`, for each warp. Each buffer comes from DRAM once, shared among all blocks."""
        pcs, masks = np.array(self.steps).T
        table = np.zeros((len(pcs), self.warps, 4), np.float32)
        table[:, :, 0] = pcs[:, None]
        if self.accesses:
            table[list(self.accesses), :, 1:] = list(self.accesses.values())
        loads = (
            np.array([one.op == "LDG" and not one.meets_other_blocks for one in self.code])[pcs][:, None]
            * table[:, :, 2]
        )
        buffers = table[:, :, 3].astype(int)
        asked = (
            np.bincount(buffers.ravel(), loads.ravel(), len(self.program.buffer_bytes) + 1)
            * 32
            * math.prod(self.launch.grid)
        )
        table[:, :, 3] = (
            loads * np.minimum(1, np.array([0, *self.program.buffer_bytes]) / np.maximum(asked, 1))[buffers]
        )
        return [table[masks >> warp & 1 > 0, warp] for warp in range(self.warps)]
