"""A probe is one run of a kernel as plain data: seeded inputs, and the bounds within which some outputs must lie."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gputune.backend.host.device import HostDevice, HostModule
from gputune.core.errors import Error
from gputune.core.kernel import Kernel
from gputune.core.sampling import VALUES, Sampler, Seeded, normal_values, seeded
from gputune.core.space import Config
from gputune.core.trial import TrialError
from gputune.core.workload import OUTPUT, Array, Tolerance, Workload
from gputune.graph.generated.types import element_of
from gputune.graph.plan import Signature
from gputune.templates.built_in import BuiltInKernel

# Up to these, every output is compared.
WHOLE_FLOPS = 2**31
WHOLE_ELEMENTS = 2**22
WHOLE_STEPS = 2**9
EXPORTED = 256  # outputs, for each probe
RANGE_STEP = 258  # above a range's lowest size: more than any tile, and no multiple of one
RANGE_ELEMENTS = 2**19  # that such a step may add
GENERATED_BLOCKS = 8


@dataclass(frozen=True, eq=False)
class Probe:
    sizes: Mapping[str, int]  # for a kernel with ranges
    inputs: Mapping[str, Seeded]
    nbytes: Mapping[str, int]  # of the buffers that are smaller at those sizes
    places: Array  # in the flat output
    low: Array  # in the output's dtype
    high: Array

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
        return {"sizes": self.sizes, "inputs": inputs, "nbytes": self.nbytes, **sample}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Probe":
        inputs = {name: Seeded(_array(s["values"]), s["seed"], s["period"]) for name, s in values["inputs"].items()}
        sample = np.array(values["places"], np.int64), _array(values["low"]), _array(values["high"])
        return cls(values["sizes"], inputs, values["nbytes"], *sample)


def _listed(array: Array) -> dict[str, Any]:
    return {"dtype": array.dtype.name, "shape": array.shape, "bits": array.tobytes().hex()}


def _array(listed: Mapping[str, Any]) -> Array:
    return np.frombuffer(bytes.fromhex(listed["bits"]), listed["dtype"]).reshape(listed["shape"])


def operator_probes(operator: BuiltInKernel, config: Config) -> list[Probe]:
    """From the operator's reference. A kernel with ranges gets one at its lowest sizes, and one further up."""
    workload = operator.workload
    # A kernel from another GPU may be of a variant that this one would not choose.
    [gain] = (v.error_gain(config) for v in workload.variants(operator.target) if v.name == config["variant"])
    return [_probe(workload.within(sizes) if sizes else workload, sizes, gain) for sizes in _checked_sizes(workload)]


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


def _probe(workload: Workload, sizes: Mapping[str, int], gain: float) -> Probe:
    rng = np.random.default_rng(0)
    values = workload.check_values(rng)
    inputs = seeded({name: np.asarray(values.arrays[name], workload.dtype_of(name)) for name in workload.input_shapes})
    is_small = workload.flops <= WHOLE_FLOPS and _elements(workload) <= WHOLE_ELEMENTS
    kind = Workload if is_small and workload.reference_steps() <= WHOLE_STEPS else type(workload)
    places, expected = kind.sample(workload, Sampler(inputs, rng))
    itemsizes = {name: np.dtype(workload.dtype_of(name)).itemsize for name in workload.shapes}
    nbytes = {name: math.prod(shape) * itemsizes[name] for name, shape in workload.shapes.items()}
    tolerance = workload.tolerance(False, gain * values.gain)
    return Probe(sizes, inputs, nbytes, *_bounded(places, expected, tolerance, workload.dtype))


def _bounded(places: Array, expected: Array, tolerance: Tolerance, dtype: str) -> tuple[Array, Array, Array]:
    """Only where a number is expected."""
    places, expected = places.reshape(-1), np.asarray(expected, np.float64).reshape(-1)
    kept = np.isfinite(expected)
    error = tolerance[0] * np.abs(expected[kept]) + tolerance[1]
    with np.errstate(over="ignore"):
        return places[kept], (expected[kept] - error).astype(dtype), (expected[kept] + error).astype(dtype)


def generated_probe(kernel: Kernel, signature: Signature) -> Probe:
    """From a few blocks of the same source on the CPU, as a chain of operators has no other reference."""
    rng, dtype, [launch] = np.random.default_rng(0), signature.dtypes[OUTPUT], kernel.launches
    try:
        module, launch = HostModule(kernel.source, [launch.entry], kernel.flags), launch.at(signature.sizes)
    except (Error, TrialError) as error:
        raise Error(f"a model's generated kernels are checked against their results on the CPU, but {error}") from error
    blocks = Sampler({}, rng).choose(launch.grid[0], most=GENERATED_BLOCKS)
    places = (blocks[:, None] * signature.per_block + np.arange(signature.per_block)).reshape(-1)
    places = places[places < signature.results]
    for is_signed in (True, False):  # for the sake of roots and logarithms
        names = (name for name in signature.dtypes if name != OUTPUT)
        inputs = seeded({name: _values(rng, signature, name, is_signed) for name in names})
        arrays = {buffer.name: HostDevice().empty(buffer.shape, "uint8") for buffer in kernel.buffers}
        for name, each in inputs.items():
            block, array = each.block.view("uint8"), arrays[name]
            for start in range(0, array.size, block.size):
                array[start : start + block.size] = block[: array.size - start]
        for block in blocks:
            module.launch(launch, [arrays[name] for name in launch.args], blocks=range(block, block + 1))
        if element_of(dtype).kind != "float":
            exact = arrays[OUTPUT].view(f"uint{8 * np.dtype(dtype).itemsize}")[places]
            return Probe(signature.sizes, inputs, {}, places, exact, exact)
        expected = arrays[OUTPUT].view(dtype)[places].astype(np.float64)
        if np.isfinite(expected).all():
            break
    # The two devices' exp and log differ in the last places, and later operators may magnify that.
    relative, sizes = max(2.0**-10, 4 * signature.epsilon), np.abs(expected[np.isfinite(expected)])
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 0
    return Probe(
        signature.sizes, inputs, {}, *_bounded(places, expected, (relative, relative * typical + 1e-30), dtype)
    )


def _values(rng: np.random.Generator, signature: Signature, name: str, is_signed: bool) -> Array:
    dtype = signature.dtypes[name]
    if name in signature.tables:
        return np.asarray(rng.choice(signature.tables[name].reshape(-1), VALUES))
    if "float" not in dtype:
        return rng.integers(2 if dtype == "bool" else 16, size=VALUES).astype(dtype)
    return np.asarray(normal_values(rng) if is_signed else rng.uniform(0.25, 2, VALUES)).astype(dtype)
