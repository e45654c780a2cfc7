"""What the variants for at most 16 rows share."""

from typing import TYPE_CHECKING

from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.space import Config
from gputune.templates.source import build_kernel
from gputune.templates.variant import Variant, min_blocks

if TYPE_CHECKING:
    from gputune.templates.ops.dense.operator import Dense

MOST_ROWS = 16


class FewRows(Variant):
    workload: "Dense"
    takes_ranges = True

    def applies(self) -> bool:
        return self.workload.rows <= MOST_ROWS

    @property
    def has_rival(self) -> bool:
        """Whether the main loop's variants serve the layer too."""
        return self.workload.op == "dense"

    def shared_bytes(self, for_sums: int) -> int:
        staged = self.workload.staged_bytes
        return ceil_div(for_sums, 16) * 16 + staged if staged else for_sums

    @property
    def staging(self) -> int:
        """The inputs that each block normalises."""
        return self.workload.staged_bytes // self.workload.itemsize

    def build(self, config: Config, blocks: int, registers: int, shared: int, **switches: bool) -> Kernel:
        dense, threads = self.workload, config["threads"]
        resident = min_blocks(self.target, blocks, threads, registers, shared)
        return build_kernel(
            dense,
            f"ops/dense/{self.name}.cu",
            [Launch(dense.name, (blocks,), (threads,), tuple(dense.shapes), shared)],
            sizes={"m": dense.rows, "n": dense.weight[0], "k": dense.depth, "keys": dense.free_sizes().get("keys", 0)},
            knobs=config | {"min_blocks": resident, "staged_at": shared - dense.staged_bytes},
            switches=switches,
            core_header=dense.header,
        )
