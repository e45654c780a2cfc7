"""Attention for few queries, which splits the keys across blocks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gputune.core.analytic import L2_CYCLES, Work
from gputune.core.kernel import ARRIVALS, MAX_REGISTERS, Buffer, Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.ops.attention.variant import MOST_BLOCKS, AttentionVariant
from gputune.templates.source import FLAT_THREADS, flat_launch
from gputune.templates.variant import Rule, min_blocks

MOST_QUERIES = 16
ROWS = (1, 2, 3, 4, 5, 6, 7, 8)
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)


class Split(AttentionVariant):
    name = "split"

    def applies(self) -> bool:
        return self.workload.queries <= MOST_QUERIES and self._tiles(1) <= MOST_BLOCKS

    @property
    def team(self) -> int:
        """The lanes that share a key."""
        return min(32, 1 << (self.workload.size // self.vec - 1).bit_length())

    @property
    def parts(self) -> int:
        """A lane's accesses to a key."""
        return ceil_div(self.workload.size, self.team * self.vec)

    @property
    def share_line(self) -> int:
        return ceil_div(self.workload.size, 4) * 4 + 4

    @property
    def all_rows(self) -> int:
        """The queries that share a key head."""
        return self.workload.queries * (self.workload.heads // self.workload.key_heads)

    @property
    def even_rows(self) -> list[int]:
        """For each number of blocks that a key head's rows can be shared among, the fewest rows that do."""
        return sorted({math.ceil(self.all_rows / math.ceil(self.all_rows / rows)) for rows in ROWS})

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {"threads": (64, 128, 256), "rows": ROWS, "depth": (1, 2, 4, 8), "splits": SPLITS}

    def pruning(self) -> list[Rule]:
        keys = self.workload.seen_keys
        return [
            lambda rows: rows in self.even_rows[-3:],
            lambda rows, depth: self._registers(rows, depth) <= MAX_REGISTERS,
            lambda rows, splits: splits == 1 or self._tiles(rows) * splits <= 16 * self.target.sms,
            lambda threads, depth, splits: (
                (threads, depth, splits) == (64, 1, 1) or threads // self.team * depth * splits < 2 * keys
            ),
        ]

    def default(self) -> Config | None:
        if self.workload.queries > 4:
            return None
        rows = self.even_rows[-1]
        wanted = min(2 * self.target.sms / self._tiles(rows), self.workload.seen_keys / 128)
        splits = max(each for each in SPLITS if each <= max(1, wanted))
        return {"threads": 128, "rows": rows, "depth": 4 if rows <= 4 and self.parts <= 2 else 1, "splits": splits}

    def probes(self) -> list[Config]:
        return [
            {"threads": 64, "rows": 1, "depth": 1, "splits": 1},
            {"threads": 256, "rows": 3, "depth": 4, "splits": 6},
        ]

    def render(self, config: Config) -> Kernel:
        layer, threads, rows, splits = self.workload, config["threads"], config["rows"], config["splits"]
        tiles, shared = self._tiles(rows), self._shared_bytes(config)
        launches, scratch = [], []
        if splits > 1:
            launches = [flat_launch(f"{layer.name}_clear", int(tiles), (ARRIVALS,))]
            scratch = [
                Buffer("partials", "float32", (tiles, splits, rows, self.share_line), "scratch"),
                Buffer(ARRIVALS, "int32", (tiles,), "scratch"),
            ]
        args = (*layer.shapes, *(buffer.name for buffer in scratch))
        registers = min(self._registers(rows, config["depth"]) + 16, MAX_REGISTERS)
        knobs = {
            "team": self.team,
            "parts": self.parts,
            "share_line": self.share_line,
            "tiles": tiles,
            "flat_threads": FLAT_THREADS,
            "min_blocks": min_blocks(self.target, int(tiles) * splits, threads, registers, shared),
        }
        launches.append(Launch(layer.name, (tiles, splits), (threads,), args, shared))
        return self.build(launches, config | knobs, {"splits_keys": splits > 1}, scratch)

    def work(self, config: Config) -> list[Work]:
        layer, rows, depth, splits = self.workload, config["rows"], config["depth"], config["splits"]
        keys, own = math.ceil(layer.seen_keys / splits), self.parts * self.vec
        rounds = math.ceil(keys / (config["threads"] // self.team * depth))
        steps = self.team.bit_length() - 1
        shuffles = rows * (rounds * depth * steps + (own + 2) * (5 - steps))
        each_key = 4 * self.parts + 2 * own * layer.element.is_narrow + rows * (6 + 3 * bool(layer.mask))
        work = Work(
            blocks=int(self._tiles(rows)) * splits,
            threads=config["threads"],
            registers=min(self._registers(rows, depth), MAX_REGISTERS),
            shared_bytes=self._shared_bytes(config),
            memory_bytes=self.least_bytes,
            cache_bytes=2 * (keys + rows) * layer.size * layer.itemsize + 8 * rows * self.share_line * (splits > 1),
            fmas=rounds * rows * own * (2 * depth + 1),
            instructions=150 + 2 * shuffles + rounds * depth * each_key,
            load_store_cycles=shuffles + rounds * depth * own * layer.itemsize / 2,
            trips=rounds,
            serial_trips=1 + (splits > 1),
            tail_cycles=(splits > 1) * math.ceil(splits / 8) * L2_CYCLES,
            barriers=1 + 2 * (splits > 1),
        )
        return [work]

    def _tiles(self, rows: int) -> int:
        return ceil_div(self.all_rows, rows) * self.workload.key_heads * self.workload.batch

    def _registers(self, rows: int, depth: int) -> int:
        own, words = self.parts * self.vec, self.parts * ceil_div(self.vec * self.workload.itemsize, 4)
        return 32 + own + rows * (2 * own + depth + 3 + 3 * bool(self.workload.mask)) + 2 * depth * words

    def _shared_bytes(self, config: Config) -> int:
        return int(config["threads"] // 32 * config["rows"] * self.share_line * 4)
