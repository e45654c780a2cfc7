"""Broadcast-add with sizes that are read at launch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from gputune.core.analytic import Work
from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import Size, ceil_div, formula_of, in_c
from gputune.core.space import Config
from gputune.templates.source import build_kernel
from gputune.templates.variant import Rule, Variant, widest

if TYPE_CHECKING:
    from gputune.templates.ops.broadcast_add.operator import BroadcastAdd


class Axis(NamedTuple):
    """Neighbours that broadcast alike, merged."""

    sizes: tuple[int, ...]
    present: tuple[bool, ...]  # in x and in w


class Ranged(Variant):
    """It computes fixed sizes too, but `elementwise` is never slower there."""

    workload: "BroadcastAdd"
    name = "ranged"
    takes_ranges = True

    @cached_property
    def axes(self) -> list[Axis]:
        """Innermost first. A Range differs from 1, whatever its ends."""
        add = self.workload
        along = [(size, x, w) for size, x, w in zip(add.output, *add.aligned, strict=True) if size != 1]
        runs = itertools.groupby(reversed(along), key=lambda axis: (axis[1] != 1, axis[2] != 1))
        return [Axis(tuple(axis[0] for axis in run), present) for present, run in runs] or [Axis((1,), (True, True))]

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {"threads": (64, 128, 256, 512), "vec": self.workload.element.vector_widths}

    def pruning(self) -> list[Rule]:
        add = self.workload
        is_small = math.prod(add.output) < self.target.sms * 2048
        return [lambda vec: bool(add.ranges) and (is_small or vec * add.itemsize >= 8)]

    def default(self) -> Config | None:
        return {"threads": 256, "vec": 16 // self.workload.itemsize} if self.workload.ranges else None

    def probes(self) -> list[Config]:
        return [{"threads": 64, "vec": 1}, {"threads": 512, "vec": 4}]

    def render(self, config: Config) -> Kernel:
        add, given = self.workload, {name: f"given_{name}" for name in self.workload.ranges}
        sizes = (in_c(formula_of(math.prod(axis.sizes)), given) for axis in self.axes)
        switches = {"axis_sizes": ", ".join(f"index_t({size})" for size in sizes)}
        for operand, name in enumerate("xw"):
            switches[f"{name}_axes"] = f"{sum(axis.present[operand] << at for at, axis in enumerate(self.axes))}ull"
        return build_kernel(
            add,
            "ops/broadcast_add/ranged.cu",
            [Launch(add.name, (self._blocks(config),), (config["threads"],), tuple(add.shapes))],
            sizes={"elements": math.prod(add.output)},
            knobs=config | {"rank": len(self.axes), "run": self._run(config["vec"])},
            switches=switches,
        )

    def work(self, config: Config) -> list[Work]:
        add, vec, rank = self.workload, config["vec"], len(self.axes)
        whole = sum(all(axis.present[operand] for axis in self.axes) for operand in (0, 1))
        gathers = (2 - whole) * vec // self._run(vec)
        divisions = sum(any(isinstance(size, Size) for size in axis.sizes) for axis in self.axes[:-1])
        work = Work(
            blocks=self._blocks(config),
            threads=config["threads"],
            registers=16 + 2 * vec + 2 * rank,
            memory_bytes=sum(map(math.prod, add.shapes.values())) * add.itemsize,
            cache_bytes=config["threads"] * vec * add.itemsize * (1 + whole),
            instructions=15 + 3 * vec + 20 * divisions + 4 * (whole + gathers * rank),
            load_store_cycles=(1 + whole + gathers) * max(1, vec * add.itemsize / 4),
        )
        return [work]

    def _run(self, vec: int) -> int:
        """It divides the innermost axis at every size."""
        return widest(math.prod(size for size in self.axes[0].sizes if not isinstance(size, Size)), vec)

    def _blocks(self, config: Config) -> int:
        return ceil_div(math.prod(self.workload.output), config["threads"] * config["vec"])
