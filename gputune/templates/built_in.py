"""The built-in operators: a workload together with every variant that can compute it."""

import hashlib
import math
from functools import cached_property
from typing import Any

import numpy as np

from gputune.core import analytic
from gputune.core.analytic import Work
from gputune.core.kernel import Kernel
from gputune.core.space import Config, Space
from gputune.core.target import Target
from gputune.core.workload import BroadcastAdd, Conv2d, Dense, Workload
from gputune.templates.ops.broadcast_add import Elementwise
from gputune.templates.ops.conv2d import ImplicitGemm, RepackedGemm
from gputune.templates.ops.conv2d_depthwise import Depthwise
from gputune.templates.ops.conv2d_first_layer import FirstLayer
from gputune.templates.ops.conv2d_geometry import touched_inputs
from gputune.templates.ops.conv2d_winograd import Winograd
from gputune.templates.ops.dense import DenseGemm
from gputune.templates.ops.dense_gemv import Gemv
from gputune.templates.reference import Array, reference
from gputune.templates.shrink import shrink
from gputune.templates.tunable import Case, Tolerance, Tunable
from gputune.templates.variant import Variant

CORES = ("simt", "wmma", "mma")


def variants_of(workload: Workload) -> list[Variant[Any]]:
    """The first one that applies and has a default supplies the operator's."""
    match workload:
        case Dense():
            return [Gemv(workload), *(DenseGemm(workload, core) for core in CORES)]
        case Conv2d():
            gemms = [gemm(workload, core) for gemm in (ImplicitGemm, RepackedGemm) for core in CORES]
            return [Depthwise(workload), *gemms, FirstLayer(workload), Winograd(workload, 2), Winograd(workload, 4)]
        case BroadcastAdd():
            return [Elementwise(workload)]
    raise NotImplementedError(f"{workload.op} has no template")


class BuiltInKernel(Tunable):
    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.name = workload.name
        self.identity = workload.to_dict()
        self.flops = workload.flops
        self.variants = {variant.name: variant for variant in variants_of(workload) if variant.applies()}
        # Similar tasks have the same variants, and about as many FLOPs for each byte.
        flops, traffic = self.least_work
        self.family = f"{workload.op} {workload.dtype} {list(self.variants)} {round(math.log2(flops / traffic))}"

    @cached_property
    def fingerprint(self) -> str:
        texts = [variant.text for variant in self.variants.values()]
        return hashlib.sha256(repr((texts, self.render(self.default()))).encode()).hexdigest()[:16]

    def space(self, target: Target) -> Space:
        variants = list(self.variants.values())
        variants = [variant for variant in variants if variant.dominates()] or variants
        return Space.from_configs([self.default(), *(config for v in variants for config in v.configs(target))])

    def default(self) -> Config:
        return next({"variant": v.name} | config for v in self.variants.values() if (config := v.default()))

    def problem(self, config: Config, target: Target) -> str | None:
        """Why the config is not valid for this workload, or None."""
        if config.get("variant") not in list(self.variants):
            return f"variant must be one of {', '.join(self.variants)}"
        return self.variants[config["variant"]].problem(config, target)

    def render(self, config: Config) -> Kernel:
        # One text for a config, in whatever order the search or the records list its knobs.
        return self.variants[config["variant"]].render(dict(sorted(config.items())))

    def work(self, config: Config, target: Target) -> list[Work]:
        return self.variants[config["variant"]].work(config, target)

    def roofline(self, target: Target) -> float:
        return analytic.roofline(*self.least_work, self.workload.dtype, target)

    def smaller(self) -> "BuiltInKernel":
        return BuiltInKernel(shrink(self.workload))

    def cases(self) -> list[Case]:
        rng = np.random.default_rng(0)
        # Weights are scaled to give outputs of about unit variance, or relu6 would hide most of them.
        scale = 1 / math.sqrt(self.workload.depth)
        exact_scale = 2.0 ** -min(14, math.ceil(math.log2(2.5 / scale)))

        def integers(shape: tuple[int, ...], scale: float) -> Array:
            return np.asarray(np.array([-2, -1, 1, 2], np.float32)[rng.integers(0, 4, shape, np.uint8)] * scale)

        def normal(shape: tuple[int, ...], scale: float) -> Array:
            return rng.standard_normal(shape, np.float32) * np.float32(scale)

        cases = []
        for draw, weight_scale in ((integers, exact_scale), (normal, scale)):
            inputs = {
                name: np.asarray(draw(shape, weight_scale if name == "w" else 1), self.workload.dtype)
                for name, shape in self.workload.shapes.items()
                if name != "y"
            }
            expected = reference(self.workload, {name: array.astype(np.float64) for name, array in inputs.items()})
            cases.append(Case(inputs, expected, integers=draw is integers))
        return cases

    def tolerance(self, config: Config, case: Case) -> Tolerance:
        workload = self.workload
        gain = self.variants[config["variant"]].error_gain(config)
        rounding = float(np.finfo(workload.dtype).eps)
        if case.integers and gain == 1:
            return (rounding, 2e-6) if workload.activation in ("gelu", "silu") else (0, 0)
        return rounding, gain * summation_error(workload)

    @cached_property
    def least_work(self) -> tuple[float, float]:
        """FLOPs and bytes that no variant can do without."""
        elements = {name: math.prod(shape) for name, shape in self.workload.shapes.items()}
        if isinstance(self.workload, Conv2d):
            elements["x"] = touched_inputs(self.workload)
        flops = min(variant.fewest_flops() for variant in self.variants.values())
        return flops, sum(elements.values()) * self.workload.itemsize


def summation_error(workload: Workload) -> float:
    """A bound on the error of float32 sums with unit variance. Tensor cores truncate, so theirs grows faster."""
    drift = workload.depth / 4 if workload.dtype == "float16" else 0
    return (8 * (math.sqrt(workload.depth) + 4) + drift) * 2.0**-23
