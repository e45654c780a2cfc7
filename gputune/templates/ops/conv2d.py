"""Conv2d as an implicit GEMM on the main loop."""

import math
from functools import cached_property

from gputune.core.kernel import Buffer, Kernel
from gputune.core.space import Config
from gputune.core.workload import Conv2d
from gputune.templates.cores.gemm import Gemm
from gputune.templates.cores.main_loop import Operand, Product, Tiling
from gputune.templates.ops.conv2d_geometry import build_conv_kernel, touched_inputs
from gputune.templates.source import flat_launch


class ImplicitGemm(Gemm[Conv2d]):
    file = "ops/conv2d.cu"
    repacks = False

    @cached_property
    def product(self) -> Product:
        conv = self.workload
        filters, image = conv.filters // conv.groups, math.prod(conv.output_size)
        one_tap = conv.window == (1, 1)
        pointwise = one_tap and conv.stride == (1, 1) and not any(conv.padding)
        hwio = conv.channels_last or self.repacks
        weights = Operand(not hwio, filters if hwio else conv.depth, math.prod(conv.weight))
        index_cost = 0 if pointwise else 2 if one_tap or (hwio and conv.group_channels % 8 == 0) else 14
        if conv.channels_last:
            windows = Operand(True, conv.group_channels, touched_inputs(conv), index_cost)
            return Product(self.core, conv.groups, conv.pixels, filters, conv.depth, windows, weights, filters)
        windows = Operand(
            False, image if pointwise else 1, touched_inputs(conv), index_cost, 1 / min(conv.stride[1], 8)
        )
        return Product(self.core, conv.groups, filters, conv.pixels, conv.depth, weights, windows, image)

    def render(self, config: Config) -> Kernel:
        conv, loop = self.workload, Tiling(self.product, config)
        weights = "packed" if self.repacks else "w"
        launches, buffers = self.launches(loop, ("x", weights) if conv.channels_last else (weights, "x"))
        if self.repacks:
            launches.insert(0, flat_launch(f"{conv.name}_repack", math.prod(conv.weight), ("w", "packed"), once=True))
            buffers.append(Buffer("packed", conv.dtype, (conv.depth, conv.filters), "packed"))
        switches = {"splits_k": loop.split_k > 1, "repack": self.repacks}
        return build_conv_kernel(conv, self.text, launches, loop.constants(), loop.sizes(), switches, buffers)


class RepackedGemm(ImplicitGemm):
    """Turns OIHW weights into HWIO once, so that a tile lies within one tap and needs no transposing."""

    repacks = True

    @property
    def name(self) -> str:
        return f"{self.core}_repacked"

    def applies(self) -> bool:
        return super().applies() and not self.workload.channels_last

    def default(self) -> None:
        return None
