"""Dense in float16 with at most 16 rows, on tensor cores."""

from collections.abc import Mapping, Sequence
from typing import Any

from gputune.core.analytic import Work
from gputune.core.dtype import FLOAT16
from gputune.core.kernel import Kernel
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.ops.dense.few_rows import FewRows
from gputune.templates.variant import Rule, widest


class TensorGemv(FewRows):
    name = "tensor_gemv"

    def applies(self) -> bool:
        dense = self.workload
        is_needed = bool(dense.weight_bits) or not self.has_rival
        return is_needed and dense.element is FLOAT16 and dense.depth % 8 == 0 and super().applies()

    @property
    def is_volta(self) -> bool:
        return self.target.capability < 75

    @property
    def vec(self) -> int:
        """The weights in one access."""
        return 128 // (self.workload.weight_bits or 16)

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {"threads": (64, 128, 256, 512), "team": (1, 2, 4, 8, 16), "tiles": (1, 2, 4)}

    def rules(self) -> list[Rule]:
        return [
            lambda threads, team: 32 * team <= threads,
            lambda threads, tiles: self._registers(tiles) <= min(232, 2**16 // threads),
            lambda threads, team, tiles: (
                self._shared({"threads": threads, "team": team, "tiles": tiles}) <= self.target.shared_per_block
            ),
        ]

    def pruning(self) -> list[Rule]:
        return [lambda team: team == 1 or team * 2 * self.vec < self.workload.depth]

    def default(self) -> Config | None:
        return self.fastest(self.configs()) if self.workload.weight_bits or self.workload.rows > 4 else None

    def probes(self) -> list[Config]:
        return [{"threads": 64, "team": 1, "tiles": 1}, {"threads": 256, "team": 4, "tiles": 2}]

    def render(self, config: Config) -> Kernel:
        registers = self._registers(config["tiles"])
        return self.build(config, self._blocks(config), registers, self._shared(config), volta=self.is_volta)

    def work(self, config: Config) -> list[Work]:
        dense, pieces, rows = self.workload, 2 * config["tiles"], int(self.workload.rows)
        rounds, row_tiles = ceil_div(dense.depth, config["team"] * 4 * self.vec), ceil_div(rows, 8)
        weight_bytes = dense.depth * (16 / self.vec + bool(dense.weight_bits) * 4 / dense.group)
        sums = config["tiles"] * rows * (2 if self.is_volta else 0.5)
        work = Work(
            blocks=self._blocks(config),
            threads=config["threads"],
            registers=self._registers(config["tiles"]),
            shared_bytes=self._shared(config),
            memory_bytes=dense.weight[0] * weight_bytes + 2 * rows * dense.depth,
            cache_bytes=self._features(config) * weight_bytes + 2 * rows * dense.depth,
            # On a V100, float16 arithmetic takes the tensor cores' turns.
            tensor_fmas=rounds * pieces * self.vec * 8 * (row_tiles + self.is_volta),
            instructions=80
            + rounds * (20 + pieces * (12 + self.vec * (2 - self.is_volta)))
            + 5 * sums
            + 9 * self.staging // config["threads"],
            load_store_cycles=rounds * (16 * pieces + self.vec / 8 * max(4, rows * self.vec / 16)) + 3 * sums,
            trips=rounds,
            serial_trips=(dense.bias or dense.residual) + bool(self.staging),
            # Nothing is left to load while the SM's warps work through their last round.
            tail_cycles=self._blocks(config) * config["threads"] / 32 / self.target.sms * pieces * self.vec,
            barriers=1 + 2 * bool(self.staging),
        )
        return [work]

    def _registers(self, tiles: int) -> int:
        row_tiles, scales = ceil_div(int(self.workload.rows), 8), self.vec // widest(self.workload.group, self.vec)
        return 32 + row_tiles * (self.vec // 2 + tiles * (16 if self.is_volta else 4)) + 2 * tiles * (8 + 2 * scales)

    def _features(self, config: Config) -> int:
        return int(config["threads"] // 32 // config["team"] * config["tiles"] * 16)

    def _blocks(self, config: Config) -> int:
        return ceil_div(self.workload.weight[0], self._features(config))

    def _shared(self, config: Config) -> int:
        return self.shared_bytes(4 * config["team"] * int(self.workload.rows) * (self._features(config) + 2))
