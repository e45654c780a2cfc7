"""A built-in workload on a target, together with every variant that can compute it there."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from gputune.core import analytic
from gputune.core.analytic import Work
from gputune.core.kernel import Kernel
from gputune.core.ranges import Range
from gputune.core.space import Config, Space
from gputune.core.target import Target
from gputune.core.workload import Tolerance, Workload
from gputune.templates.tunable import Case, Tunable

HOST_BYTES = 2**30
HOST_FLOPS = 10**11
HOST_STEPS = 2**18


class BuiltInKernel(Tunable):
    def __init__(self, workload: Workload, target: Target) -> None:
        self.workload = workload
        self.target = target
        self.name = workload.name
        self.identity = workload.to_dict()
        self.flops = workload.flops
        variants = (workload.within({}) if workload.ranges else workload).variants(target)
        self.variants = {v.name: v for v in variants if (v.takes_ranges or not workload.ranges) and v.applies()}
        self._sized = BuiltInKernel(workload.within(self._typical_sizes), target) if workload.ranges else None
        # Similar tasks have the same variants, and about as many FLOPs for each byte.
        flops, traffic = self.least_work
        self.family = (
            f"{workload.op} {workload.operand_type.name} {list(self.variants)} {round(math.log2(flops / traffic))}"
        )

    @property
    def typical(self) -> "BuiltInKernel":
        """What its times stand for."""
        return self._sized or self

    @cached_property
    def fingerprint(self) -> str:
        return " ".join(f"{name}={variant.fingerprint}" for name, variant in sorted(self.variants.items()))

    def is_unchanged(self, template: str, config: Config) -> bool:
        if (variant := self.variants.get(config.get("variant", ""))) is None:
            return False
        return f"{variant.name}={variant.fingerprint}" in template.split()

    def space(self) -> Space:
        variants = list(self.variants.values())
        variants = [variant for variant in variants if variant.dominates()] or variants
        configs = (config for variant in variants for config in variant.configs())
        return Space.from_configs([self.default(), *filter(self._scales_well, configs)])

    def _scales_well(self, config: Config) -> bool:
        """A config may just fill the GPU at the size that is timed, and need a whole further wave at the highest."""
        if not self.workload.ranges:
            return True
        highest = sum(analytic.estimate(work, self.target) for work in self.variants[config["variant"]].work(config))
        return highest <= self.estimate(config) * (self.flops / self.typical.flops + 0.1)

    def default(self) -> Config:
        """An operator lists its variants fastest first."""
        return next({"variant": v.name} | config for v in self.variants.values() if (config := v.default()))

    def plainest(self) -> Config:
        """The config with the least in it to go wrong: one launch, and no buffers of its own."""
        return next({"variant": v.name} | config for v in reversed(self.variants.values()) if (config := v.plainest()))

    def problem(self, config: Config) -> str | None:
        """Why the config is not valid for this workload and target, or None."""
        if config.get("variant") not in list(self.variants):
            return f"on {self.target.name}, variant must be one of {', '.join(self.variants)}"
        return self.variants[config["variant"]].problem(config)

    def render(self, config: Config) -> Kernel:
        # One text for a config, in whatever order the search or the records list its knobs.
        variant = self.variants[config["variant"]]
        return variant.render(dict(sorted((variant.usual | config).items())))

    def work(self, config: Config) -> list[Work]:
        name = config["variant"]
        return (self.typical.variants.get(name) or self.variants[name]).work(config)

    def roofline(self) -> float:
        return analytic.roofline(*self.least_work, self.workload.operand_type, self.target)

    def smaller(self) -> tuple[Tunable, str]:
        workload = _at_highest(self.workload).smaller()
        if workload == _at_highest(self.workload):
            return super().smaller()
        if ranges := self.workload.ranges:
            sizes = workload.free_sizes()
            workload = workload.within(
                {name: Range(min(ranges[name].low, sizes[name]), sizes[name]) for name in ranges}
            )
        shapes = " and ".join(str(list(shape)) for shape in workload.operand_shapes)
        return BuiltInKernel(workload, self.target), f"smaller shape {shapes}"

    def host_obstacle(self) -> str | None:
        workload = _at_highest(self.workload).smaller()
        nbytes = sum(map(math.prod, workload.shapes.values())) * workload.itemsize
        if nbytes <= HOST_BYTES and workload.flops <= HOST_FLOPS and workload.reference_steps() <= HOST_STEPS:
            return None
        return (
            f"it is too large to check on a CPU: its smallest stand-in, {workload.describe()}, "
            "is past the limits of 1 GiB, 10^11 FLOPs and 2^18 positions in a window"
        )

    def cases(self) -> list[Case]:
        """A kernel with ranges is checked at their ends too. The last case is the one that is timed."""
        ranges = self.workload.ranges.items()
        if not ranges:
            return _cases(self.workload)
        ends = ({name: size.low for name, size in ranges}, {name: size.high for name, size in ranges})
        every = [*(sizes for sizes in ends if sizes != self._typical_sizes), self._typical_sizes]
        return [replace(case, sizes=sizes) for sizes in every for case in _cases(self.workload.within(sizes))]

    @cached_property
    def _typical_sizes(self) -> dict[str, int]:
        """The middle of each range: what is best at the highest size leaves the GPU half idle at the lowest.

        The ranges that are not cut into pieces get odd sizes, for the check's sake.
        """
        return {
            name: max(size.low, (size.low + size.high) // 2 - 1 | 1) if index else (size.low + size.high) // 2
            for index, (name, size) in enumerate(self.workload.ranges.items())
        }

    def tolerance(self, config: Config, case: Case) -> Tolerance:
        return self.workload.tolerance(case.integers, self.variants[config["variant"]].error_gain(config))

    @property
    def work_done(self) -> tuple[float, float]:
        return self.typical.flops, self.least_work[1]

    @cached_property
    def least_work(self) -> tuple[float, float]:
        """FLOPs and bytes that no variant can do without."""
        workload, variants = self.typical.workload, self.typical.variants.values()
        flops = min(variant.fewest_flops() for variant in variants)
        return flops, workload.bytes_read() + math.prod(workload.output) * workload.itemsize


def _at_highest(workload: Workload) -> Workload:
    return workload.within({name: size.high for name, size in workload.ranges.items()}) if workload.ranges else workload


def _cases(workload: Workload) -> list[Case]:
    cases = []
    for arrays, integers in workload.check_inputs(np.random.default_rng(0)):
        inputs = {name: np.asarray(array, workload.dtype_of(name)) for name, array in arrays.items()}
        wide = {name: array.astype(np.float64) for name, array in inputs.items()}
        with np.errstate(invalid="ignore"):
            expected = workload.reference(wide)
        cases.append(Case(inputs, np.asarray(expected, np.float64), integers, changed=workload.changes(wide)))
    return cases
