"""The checker's tolerances, against the tensor cores' rounding as Khattak and Mikaitis measured it."""

from dataclasses import replace

import numpy as np
import pytest
from support import built_in

import gputune as gt
from gputune.backend.host.device import HostDevice
from gputune.core.target import TARGETS

# The products in a step, and the bits that each keeps below the largest exponent.
RULES = [("float16", None, 4, 23), ("float16", None, 8, 24), ("float16", None, 16, 25)]
RULES += [
    ("bfloat16", None, 4, 23),
    ("bfloat16", None, 8, 24),
    ("bfloat16", None, 16, 25),
    ("float32", "tf32", 4, 24),
    ("float32", "tf32", 4, 25),
]


def exponent(values):
    return np.where(values == 0, -500, np.frexp(values)[1] - 1)


def truncated(values, unit_exponent):
    return np.ldexp(np.trunc(np.ldexp(values, -unit_exponent)), unit_exponent)


def tensor_core_sums(x, w, products, bits):
    sums = np.zeros((len(x), len(w)))
    for first in range(0, x.shape[1], products):
        a, b = x[:, None, first : first + products], w[None, :, first : first + products]
        unit = np.maximum((exponent(a) + exponent(b)).max(-1), exponent(sums)) - bits
        sums = truncated(sums, unit) + truncated(a * b, unit[..., None]).sum(-1)
        sums = truncated(sums, exponent(sums) - 23)
    return sums


@pytest.mark.long
@pytest.mark.parametrize("depth", [64, 1024, 8192])
@pytest.mark.parametrize(("dtype", "precision", "products", "bits"), RULES)
def test_tensor_core_sums_pass_with_a_margin_of_2_and_a_lost_term_does_not(dtype, precision, products, bits, depth):
    dense = gt.Dense((24, depth), (24, depth), dtype, precision=precision)
    exact, *_, usual = dense.check_inputs(np.random.default_rng(depth))
    for case in (exact, usual):
        x, w = (case.arrays[name].astype(dtype).astype(np.float64) for name in "xw")
        _, absolute = dense.tolerance(case.integers, 1)
        assert np.abs(tensor_core_sums(x, w, products, bits) - x @ w.T).max() <= absolute / 2
        assert np.abs(np.outer(x[:, 0], w[:, 0])).max() > absolute


@pytest.mark.parametrize(
    ("variant", "target", "dtype", "precision", "products", "bits"),
    [
        *((variant, "v100", "float16", None, 4, 23) for variant in ("volta", "wmma")),
        ("mma", "a100", "float16", None, 8, 24),
        ("mma", "h100", "bfloat16", None, 16, 25),
        ("mma", "a100", "float32", "tf32", 4, 24),
    ],
)
def test_the_cpus_twins_follow_the_rule_bit_for_bit(variant, target, dtype, precision, products, bits):
    """The kernel is changed to hand out its float32 sums."""
    dense = gt.Dense((32, 64), (32, 64), dtype, precision=precision)
    operator, device = built_in(dense, target), HostDevice(capability=TARGETS[target].capability)
    kernel = operator.render({"variant": variant} | operator.variants[variant].probes()[0])
    whole = "for (int i = 0; i < N; ++i) reinterpret_cast<float*>(y)[offset + i] = sums[i];"
    launcher = device.load(replace(kernel, source=kernel.source.replace("store(y + offset, result, exists);", whole)))
    *_, case = dense.check_inputs(np.random.default_rng(0))
    x, w = (device.put((case.arrays[name] * 1024).astype(dtype)) for name in "xw")
    launcher(kernel.launches[0], [x, w, y := device.empty((32, 32), "float32")])
    x, w = x.astype(np.float64), w.astype(np.float64)
    assert np.array_equal(y, tensor_core_sums(x, w, products, bits)) and not np.array_equal(y, np.float32(x @ w.T))
