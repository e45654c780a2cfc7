"""The probe of a generated kernel. A chain of operators has no reference but its own source, run on the CPU."""

import ctypes
import re
from collections.abc import Mapping

import numpy as np

from gputune.backend.host.device import HostDevice, HostModule
from gputune.core.errors import Error
from gputune.core.kernel import Kernel
from gputune.core.sampling import VALUES, Sampler, Seeded, normal_values, seeded
from gputune.core.trial import TrialError
from gputune.core.workload import OUTPUT, Array
from gputune.library.checks.probe import Probe, bounded
from gputune.plan.generated.types import element_of
from gputune.plan.plan import Signature

BLOCKS = 8
# The floats to draw from, where the normal ones leave a root or a logarithm with no value.
OTHER_FLOATS = ((0.25, 2), (0, 1), (4, 100), (-100, -0.25))
# A GPU rounds these otherwise than the CPU, so they are moved by a few units in the last place to see what follows.
INEXACT = re.compile(r"\b(_*(?:expm1|exp|log1p|log|a?(?:sin|cos|tan)h?|erfc?|pow|rsqrt)f?)\(")
ROUNDS = 8
NUDGING = """int nudging_round;
template <class Function, class... Arguments>
auto nudged(Function function, Arguments... arguments) {
    const auto value = function(arguments...);
    const int units = int((unsigned(__float_as_int(float(value))) + nudging_round) * 2654435761u >> 29) - 4;
    return decltype(value)(value * (1 + (nudging_round ? units : 0) * (sizeof value == 4 ? 0x1p-23 : 0x1p-52)));
}
"""


def generated_probes(kernel: Kernel, signature: Signature) -> list[Probe]:
    """One, unless all the inputs that are tried give nothing but NaN."""
    rng, dtype, twin = np.random.default_rng(0), signature.dtypes[OUTPUT], _Twin(kernel, signature)
    found = []
    for floats in (None, *OTHER_FLOATS):
        inputs = seeded({name: _values(rng, signature, name, floats) for name in signature.dtypes if name != OUTPUT})
        places, results = twin.results(inputs)
        if element_of(dtype).kind == "float":
            sample = _float_bounds(places, results.view(dtype).astype(np.float64), signature)
        else:
            steady = (results == results[0]).all(0)
            sample = places[steady], results[0, steady], results[0, steady]
        found.append(Probe(signature.sizes, inputs, {}, *sample))
        if 2 * len(found[-1].places) > len(places):
            break
    best = max(found, key=lambda probe: len(probe.places))
    return [best] if len(best.places) else []


def _float_bounds(places: Array, results: Array, signature: Signature) -> tuple[Array, Array, Array]:
    low, high = results.min(0), results.max(0)
    with np.errstate(invalid="ignore"):
        spread = np.where(low == high, 0, 2 * (high - low))
        sizes, relative = np.abs(low[np.isfinite(low) & (low != 0)]), max(2.0**-10, 4 * signature.epsilon)
        absolute = relative * (float(np.median(sizes)) if sizes.size else 0) + 1e-30  # a GPU flushes denormals
        return bounded(places, low - spread, high + spread, (relative, absolute), signature.dtypes[OUTPUT])


def _values(rng: np.random.Generator, signature: Signature, name: str, floats: tuple[float, float] | None) -> Array:
    dtype = signature.dtypes[name]
    if name in signature.tables:
        return np.asarray(rng.choice(signature.tables[name].reshape(-1), VALUES))
    if "float" not in dtype:
        return rng.integers(1 if floats and signature.scatters else 2 if dtype == "bool" else 16, size=VALUES).astype(
            dtype
        )
    return np.asarray(rng.uniform(*floats, VALUES) if floats else normal_values(rng)).astype(dtype)


class _Twin:
    """A few of the kernel's blocks, on the CPU."""

    def __init__(self, kernel: Kernel, signature: Signature) -> None:
        self._kernel, self._launch = kernel, kernel.launches[0].at(signature.sizes)
        self._bits = f"uint{8 * np.dtype(signature.dtypes[OUTPUT]).itemsize}"
        self._blocks = Sampler({}, np.random.default_rng(0)).choose(self._launch.grid[0], most=BLOCKS)
        places = (self._blocks[:, None] * signature.per_block + np.arange(signature.per_block)).reshape(-1)
        self._places = None if signature.scatters else places[places < signature.results]
        source, calls = INEXACT.subn(r"nudged([](auto... given) { return \1(given...); }, ", kernel.source)
        self._rounds = ROUNDS if calls else 1
        try:
            self._module = HostModule(NUDGING + source, [self._launch.entry], kernel.flags, constants=["nudging_round"])
        except (Error, TrialError) as error:
            raise Error(f"a model's generated kernels are checked against the CPU, but {error}") from error

    def results(self, inputs: Mapping[str, Seeded]) -> tuple[Array, Array]:
        """The places that it writes, and the bits there, in a row for each round."""
        arrays = {buffer.name: HostDevice().empty(buffer.shape, "uint8") for buffer in self._kernel.buffers}
        for name, each in inputs.items():
            block, array = each.block.view("uint8"), arrays[name]
            for start in range(0, array.size, block.size):
                array[start : start + block.size] = block[: array.size - start]
        rows, given = [], [arrays[name] for name in self._launch.args]
        output, places = arrays[OUTPUT].view(self._bits), self._places
        if places is None:
            output[:] = unwritten = np.iinfo(self._bits).max
        for number in range(self._rounds):
            ctypes.c_int.from_address(self._module.address_of("nudging_round")).value = number
            for at in self._blocks:
                self._module.launch(self._launch, given, blocks=range(at, at + 1))
            places = np.flatnonzero(output != unwritten) if places is None else places
            rows.append(output[places])
        return np.asarray(places), np.stack(rows)
