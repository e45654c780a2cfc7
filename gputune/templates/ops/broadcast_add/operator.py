"""Broadcast-add at any rank."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gputune.core.analytic import Work
from gputune.core.kernel import Kernel, Launch
from gputune.core.ranges import ceil_div
from gputune.core.sampling import Sampler, broadcast_positions
from gputune.core.shapes import Shape, aligned_shapes, broadcast_shape
from gputune.core.space import Config
from gputune.core.target import Target
from gputune.core.workload import Array, VendorCall
from gputune.templates.ops.broadcast_add.ranged import Ranged
from gputune.templates.shrink import TILE_PERIOD, smaller_size
from gputune.templates.source import build_kernel
from gputune.templates.variant import Rule, Variant
from gputune.templates.weighted import Weighted


@dataclass(frozen=True)
class BroadcastAdd(Weighted):
    """input + weight, by NumPy's broadcasting rules. A Range faces the same Range, or 1."""

    op = "broadcast_add"
    bias = False
    residual = False
    precision = None
    input: Shape
    weight: Shape
    dtype: str = "float32"
    activation: str | None = None

    def _check(self) -> None:
        broadcast_shape(self.input, self.weight)

    @property
    def aligned(self) -> tuple[Shape, Shape]:
        return aligned_shapes(self.input, self.weight)

    @cached_property
    def output(self) -> Shape:
        return broadcast_shape(self.input, self.weight)

    @property
    def depth(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        return math.prod(self.output)

    def free_sizes(self) -> dict[str, int]:
        return {f"axis{axis}": self.output[axis] for axis in reversed(range(len(self.output)))}

    def with_sizes(self, sizes: Mapping[str, int]) -> "BroadcastAdd":
        x, w = (
            tuple(sizes[f"axis{axis}"] if size == self.output[axis] else 1 for axis, size in enumerate(shape))
            for shape in self.aligned
        )
        return replace(self, input=x, weight=w)

    def variants(self, target: Target) -> Sequence[Variant]:
        return [Elementwise(self, target), Ranged(self, target)]

    def operate(self, x: Array, w: Array) -> Array:
        return np.asarray(x + w)

    def sample(self, sampler: Sampler) -> tuple[Array, Array]:
        outputs = sampler.choose(math.prod(self.output), most=2**14)
        places = {name: broadcast_positions(shape, self.output, outputs) for name, shape in self.input_shapes.items()}
        return outputs, self.reference({name: sampler.read(name, each) for name, each in places.items()})

    def smaller(self) -> "BroadcastAdd":
        period = TILE_PERIOD if sum(size > 1 for size in self.output) <= 2 else 8
        x, w = (tuple(smaller_size(size, period) for size in shape) for shape in (self.input, self.weight))
        return replace(self, input=x, weight=w)

    def vendor_calls(self, torch: Any) -> Iterator[VendorCall]:
        yield "add", lambda x, w: self.finish(torch, x + w)


class Elementwise(Variant):
    workload: BroadcastAdd
    name = "elementwise"

    @cached_property
    def axes(self) -> list[tuple[int, tuple[bool, bool]]]:
        """Sizes, innermost first, with whether x and w have that axis. Neighbours that broadcast alike merge."""
        pairs = [pair for pair in zip(*self.workload.aligned, strict=True) if max(pair) > 1]
        runs = itertools.groupby(reversed(pairs), key=lambda pair: (pair[0] > 1, pair[1] > 1))
        return [(math.prod(map(max, run)), present) for present, run in runs] or [(1, (True, True))]

    def knobs(self) -> Mapping[str, Sequence[Any]]:
        return {"threads": (64, 128, 256, 512), "vec": self.workload.element.vector_widths, "items": (1, 2, 4, 8)}

    def pruning(self) -> list[Rule]:
        elements, itemsize = math.prod(self.workload.output), self.workload.itemsize
        return [
            lambda vec: vec * itemsize >= 8 or elements < self.target.sms * 2048,
            lambda threads, vec, items: items == 1 or threads * vec * items * self.target.sms <= elements,
            lambda vec, items: self._loads(vec) * items <= 32,
        ]

    def default(self) -> Config:
        return {"threads": 256, "vec": 16 // self.workload.itemsize, "items": 1}

    def probes(self) -> list[Config]:
        return [{"threads": 64, "vec": 1, "items": 1}, {"threads": 512, "vec": 4, "items": 8}]

    def render(self, config: Config) -> Kernel:
        add = self.workload
        sizes: dict[str, Any] = {"elements": math.prod(add.output), "sizes": tuple(size for size, _ in self.axes)}
        switches = {}
        for operand, name in enumerate(("x", "w")):
            own = [size if present[operand] else 1 for size, present in self.axes]
            sizes[f"{name}_strides"] = tuple(
                math.prod(own[:axis]) if present[operand] else 0 for axis, (_, present) in enumerate(self.axes)
            )
            switches[f"{name}_whole"] = self._whole(operand)
        launch = Launch(add.name, (self._blocks(config),), (config["threads"],), tuple(add.shapes))
        return build_kernel(
            add,
            "ops/broadcast_add/elementwise.cu",
            [launch],
            sizes=sizes,
            knobs=config | {"rank": len(self.axes)},
            switches=switches,
        )

    def work(self, config: Config) -> list[Work]:
        add, vec, items = self.workload, config["vec"], config["items"]
        loads = self._loads(vec)
        streams = 1 + self._whole(0) + self._whole(1)
        work = Work(
            blocks=self._blocks(config),
            threads=config["threads"],
            registers=16 + 2 * items * vec,
            memory_bytes=sum(map(math.prod, add.shapes.values())) * add.itemsize,
            cache_bytes=config["threads"] * items * vec * add.itemsize * streams,
            instructions=15 + items * (3 * vec + loads * 4 * len(self.axes)),
            load_store_cycles=items * (loads + 1) * max(1, vec * add.itemsize / 4),
        )
        return [work]

    def _whole(self, operand: int) -> bool:
        return all(present[operand] for _, present in self.axes)

    def _loads(self, vec: int) -> int:
        """Accesses for one vector of outputs."""
        return sum(1 if self._whole(operand) or self.axes[0][0] % vec == 0 else vec for operand in (0, 1))

    def _blocks(self, config: Config) -> int:
        vectors = max(1, math.prod(self.workload.output) // config["vec"])
        return ceil_div(vectors, config["threads"] * config["items"])
