"""Dense with at most 16 rows, which is bound by reading the weight."""

from collections.abc import Mapping, Sequence
from typing import Any

from gputune.core.analytic import Work
from gputune.core.kernel import Kernel
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.ops.dense.few_rows import FewRows
from gputune.templates.variant import Rule, widest


class Gemv(FewRows):
    name = "gemv"

    @property
    def x_vec(self) -> int:
        return widest(self.workload.depth, 16 // self.workload.itemsize)

    @property
    def vec(self) -> int:
        """The weights in one access."""
        return 128 // self.workload.weight_bits if self.workload.weight_bits else self.x_vec

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {
            "threads": (64, 128, 256),
            "team": (8, 16, 32, 64, 128, 256),
            "features": (1, 2, 4, 8),
            "depth": (1, 2, 4, 8),
        }

    def rules(self) -> list[Rule]:
        return [lambda threads, team: team <= threads, lambda features: features > self.workload.is_paired]

    def pruning(self) -> list[Rule]:
        vectors = ceil_div(self.workload.depth, self.vec)
        return [
            lambda team, depth: (team, depth) == (8, 1) or team * depth < 2 * vectors,
            lambda features, depth: features * depth <= 32 and features * self.workload.rows <= 64,
            lambda features: features <= self.workload.weight[0],
            # Each quantized weight is several instructions, for every row.
            lambda features, depth: features * depth * self.vec * self.workload.rows <= 4096,
        ]

    def default(self) -> Config | None:
        dense = self.workload
        if dense.rows > 4:
            return None if self.has_rival else {"threads": 128, "team": 32, "features": 4, "depth": 1}
        if dense.weight_bits:
            return {"threads": 128, "team": 32, "features": 4, "depth": 1}
        if self.staging:
            return self.fastest({"threads": 256, "team": 32, "features": features, "depth": 4} for features in (2, 4))
        return self.fastest(
            {"threads": 128, "team": team, "features": features, "depth": 4}
            for team in (32, 128)
            for features in (2, 4)
        )

    def probes(self) -> list[Config]:
        return [
            {"threads": 64, "team": 8, "features": 1, "depth": 1},
            {"threads": 256, "team": 128, "features": 8, "depth": 4},
        ]

    def render(self, config: Config) -> Kernel:
        knobs = config | {"vec": self.vec, "x_vec": self.x_vec}
        return self.build(knobs, self._blocks(config), self._registers(config), self._shared_bytes(config))

    def work(self, config: Config) -> list[Work]:
        dense, features, team = self.workload, config["features"], config["team"]
        rounds = ceil_div(dense.depth, team * self.vec * config["depth"])
        pieces, inputs = rounds * config["depth"] * features, rounds * config["depth"] * dense.rows * self.vec
        loads = pieces * (2 if dense.weight_bits else 1) + inputs // self.x_vec
        sums = features * dense.rows
        shuffles = sums * (min(team, 32).bit_length() - 1)
        conversions = dense.element.is_narrow * inputs + pieces * self.vec * (
            6 if dense.weight_bits else dense.element.is_narrow
        )
        row_bytes, weight_bytes = dense.depth * dense.itemsize, (dense.weight_bits or 0) / 8 or dense.itemsize
        work = Work(
            blocks=self._blocks(config),
            threads=config["threads"],
            registers=self._registers(config),
            shared_bytes=self._shared_bytes(config),
            memory_bytes=dense.weight[0] * dense.depth * weight_bytes + dense.rows * row_bytes,
            cache_bytes=config["threads"] // team * features * dense.depth * weight_bytes
            + dense.rows * row_bytes * (1 + bool(self.staging)),
            fmas=rounds * config["depth"] * self.vec * sums,
            instructions=40 + 2 * loads + conversions + 2 * shuffles + 9 * self.staging // config["threads"],
            load_store_cycles=(pieces * self.vec * weight_bytes + inputs * dense.itemsize * self.vec / self.x_vec) / 4
            + shuffles,
            trips=rounds,
            serial_trips=bool(self.staging),
            barriers=1 + 2 * bool(self.staging),
        )
        return [work]

    def _registers(self, config: Config) -> int:
        """Enough to have a whole round's weights in flight, and its inputs for up to two rows."""
        features, rows = config["features"], self.workload.rows
        widening = bool(self.workload.weight_bits) * (16 + features * (config["depth"] + 6))
        return int(min(255, 32 + features * rows + 4 * config["depth"] * (features + min(rows, 2)) + widening))

    def _blocks(self, config: Config) -> int:
        return ceil_div(self.workload.weight[0], config["threads"] // config["team"] * config["features"])

    def _shared_bytes(self, config: Config) -> int:
        sums = config["threads"] // min(config["team"], 32) * config["features"] * self.workload.rows
        return self.shared_bytes(int(4 * sums))
