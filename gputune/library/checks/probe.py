"""A probe is one run of a kernel as plain data: seeded inputs, and the bounds within which some outputs must lie."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gputune.core.sampling import Sampler, Seeded, seeded
from gputune.core.space import Config
from gputune.core.workload import OUTPUT, Array, Tolerance, Workload
from gputune.templates.built_in import BuiltInKernel

# Up to these, every output is compared.
WHOLE_FLOPS = 2**31
WHOLE_ELEMENTS = 2**22
WHOLE_STEPS = 2**9
EXPORTED = 256  # outputs, for each probe
RANGE_STEP = 258  # above a range's lowest size: more than any tile, and no multiple of one
RANGE_ELEMENTS = 2**19  # that such a step may add


@dataclass(frozen=True, eq=False)
class Probe:
    sizes: Mapping[str, int]  # for a kernel with ranges
    inputs: Mapping[str, Seeded]
    nbytes: Mapping[str, int]  # of the buffers that are smaller at those sizes
    places: Array  # in the flat output
    low: Array  # in the output's dtype
    high: Array
    output: str = OUTPUT  # or an input that the kernel writes to

    def thinned(self) -> "Probe":
        """Small enough for an export."""
        kept = Sampler({}, np.random.default_rng(0)).choose(len(self.places), most=EXPORTED)
        return replace(self, places=self.places[kept], low=self.low[kept], high=self.high[kept])

    def to_dict(self) -> dict[str, Any]:
        inputs = {
            name: {"values": _listed(each.values), "seed": each.seed, "period": each.period}
            for name, each in self.inputs.items()
        }
        sample = {"places": self.places.tolist(), "low": _listed(self.low), "high": _listed(self.high)}
        return {"sizes": self.sizes, "inputs": inputs, "nbytes": self.nbytes, **sample, "output": self.output}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Probe":
        inputs = {name: Seeded(_array(s["values"]), s["seed"], s["period"]) for name, s in values["inputs"].items()}
        sample = np.array(values["places"], np.int64), _array(values["low"]), _array(values["high"])
        return cls(values["sizes"], inputs, values["nbytes"], *sample, values.get("output", OUTPUT))


def _listed(array: Array) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape, "bits": array.tobytes().hex()}


def _array(listed: Mapping[str, Any]) -> Array:
    return np.frombuffer(bytes.fromhex(listed["bits"]), listed["dtype"]).reshape(listed["shape"])


def operator_probes(operator: BuiltInKernel, config: Config) -> list[Probe]:
    """From the operator's reference. A kernel with ranges gets one at its lowest sizes, and one further up."""
    workload = operator.workload
    # A kernel from another GPU may be of a variant that this one would not choose.
    [gain] = (v.error_gain(config) for v in workload.variants(operator.target) if v.name == config["variant"])
    return [
        probe
        for sizes in _checked_sizes(workload)
        for probe in _probes(workload.within(sizes) if sizes else workload, sizes, gain)
    ]


def _checked_sizes(workload: Workload) -> list[dict[str, int]]:
    lowest = {name: size.low for name, size in workload.ranges.items()}
    higher = {name: min(size.high, size.low + RANGE_STEP) for name, size in workload.ranges.items()}
    for name, low in reversed(lowest.items()):
        most = _elements(workload.within(lowest)) + RANGE_ELEMENTS
        while higher[name] > low + 1 and _elements(workload.within(higher)) > most:
            higher[name] = (low + higher[name]) // 2
    return [lowest, higher] if higher != lowest else [lowest]


def _elements(workload: Workload) -> int:
    return sum(map(math.prod, workload.shapes.values()))


def _probes(workload: Workload, sizes: Mapping[str, int], gain: float) -> Iterator[Probe]:
    rng = np.random.default_rng(0)
    values = workload.check_values(rng)
    inputs = seeded({name: np.asarray(values.arrays[name], workload.dtype_of(name)) for name in workload.input_shapes})
    is_small = workload.flops <= WHOLE_FLOPS and _elements(workload) <= WHOLE_ELEMENTS
    is_whole = is_small and workload.reference_steps() <= WHOLE_STEPS and not workload.in_place
    sampler = Sampler(inputs, rng)
    samples = {OUTPUT: Workload.sample(workload, sampler)} if is_whole else workload.samples(sampler)
    itemsizes = {name: np.dtype(workload.dtype_of(name)).itemsize for name in workload.shapes}
    nbytes = {name: math.prod(shape) * itemsizes[name] for name, shape in workload.shapes.items()}
    tolerance = workload.tolerance(False, gain * values.gain)
    for name, (places, expected) in samples.items():
        yield Probe(sizes, inputs, nbytes, *bounded(places, expected, expected, tolerance, workload.dtype), name)


def bounded(places: Array, low: Array, high: Array, tolerance: Tolerance, dtype: str) -> tuple[Array, Array, Array]:
    """The bounds, widened by the tolerance and in the dtype. Places with a NaN are left out."""
    places, low, high = (each.reshape(-1) for each in (places, low, high))
    kept = ~np.isnan(low) & ~np.isnan(high)

    def widened(bound: Array, sign: int) -> Array:
        error = tolerance[0] * np.abs(np.nan_to_num(bound, posinf=0, neginf=0)) + tolerance[1]
        with np.errstate(over="ignore"):
            return np.asarray(bound + sign * error).astype(dtype)

    return places[kept], widened(low[kept], -1), widened(high[kept], 1)
