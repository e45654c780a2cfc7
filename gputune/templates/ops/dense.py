"""Dense on the main loop."""

from functools import cached_property

from gputune.core.kernel import Kernel
from gputune.core.space import Config
from gputune.core.workload import Dense
from gputune.templates.cores.gemm import Gemm
from gputune.templates.cores.main_loop import Operand, Product, Tiling
from gputune.templates.source import build_kernel


class DenseGemm(Gemm[Dense]):
    file = "ops/dense.cu"

    @cached_property
    def product(self) -> Product:
        m, n, k = self.workload.rows, self.workload.features, self.workload.depth
        return Product(self.core, 1, m, n, k, Operand(True, k, m * k), Operand(True, k, n * k), write_run=n)

    def render(self, config: Config) -> Kernel:
        loop = Tiling(self.product, config)
        launches, scratch = self.launches(loop, ("x", "w"))
        return build_kernel(
            self.workload,
            self.text,
            launches,
            sizes=loop.sizes(),
            knobs=loop.constants(),
            switches={"splits_k": loop.split_k > 1},
            extra_buffers=scratch,
        )
