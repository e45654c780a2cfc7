"""What all of attention's variants tell common.cuh."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from gputune.core.kernel import Buffer, Kernel, Launch
from gputune.core.ranges import Size
from gputune.core.space import Config
from gputune.templates.source import build_kernel
from gputune.templates.variant import Variant, widest

if TYPE_CHECKING:
    from gputune.templates.ops.attention.operator import Attention

MOST_BLOCKS = 2**31 - 1  # along a grid's first axis
MOST_OVERHANG = 2048  # rows past a tensor's end for which a kernel forms an offset


class AttentionVariant(Variant):
    workload: "Attention"
    takes_ranges = True

    @property
    def vec(self) -> int:
        """The elements in one access. In every layout, each row starts at a multiple of the head size."""
        return widest(self.workload.size, 16 // self.workload.itemsize)

    @property
    def least_bytes(self) -> int:
        return int(self.workload.bytes_read() + math.prod(self.workload.output) * self.workload.itemsize)

    def build(
        self,
        launches: Iterable[Launch],
        knobs: Config,
        switches: Mapping[str, str | bool],
        scratch: Iterable[Buffer] = (),
    ) -> Kernel:
        layer = self.workload
        mask = layer.mask or (1, 1, 1, 1)
        axes = dict(zip(("mask_batch", "mask_heads", "mask_queries", "mask_keys"), mask, strict=True))
        mask_vec = 1 if isinstance(layer.keys, Size) else widest(mask[3], 4)
        sizes = {"heads": layer.heads, "key_heads": layer.key_heads, "queries": layer.queries, "keys": layer.keys}
        return build_kernel(
            layer,
            f"ops/attention/{self.name}.cu",
            launches,
            sizes=sizes | {"batch": layer.batch},
            knobs={**knobs, "head_size": layer.size, "vec": self.vec, "mask_vec": mask_vec},
            switches={
                "scale": f"({layer.factor:.9e}f)",
                "causal": layer.causal,
                "masked": layer.mask is not None,
                "added_mask": layer.mask_kind != "boolean",
                **({"float32_mask": True} if layer.mask_kind == "added_float32" else {}),
                **{name: size != 1 for name, size in axes.items()},
                "joined": layer.layout == "joined",
                "by_rows": layer.layout != "heads",
                "merged": layer.merged,
                "reads_length": layer.reads_length,
                **switches,
            },
            extra_buffers=scratch,
            reach=MOST_OVERHANG * (layer.heads + 2 * layer.key_heads) * layer.size,
        )
