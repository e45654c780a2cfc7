"""The checker's tolerances, against the tensor cores' rounding as Khattak and Mikaitis measured it."""

import numpy as np
import pytest

import gputune as gt

# The products in a step, and the bits that each keeps below the largest exponent.
RULES = [("float16", None, 4, 23), ("float16", None, 8, 24), ("float16", None, 16, 25)]
RULES += [("bfloat16", None, 8, 24), ("bfloat16", None, 16, 25), ("float32", "tf32", 4, 24), ("float32", "tf32", 4, 25)]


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
    for case in dense.check_inputs(np.random.default_rng(depth)):
        x, w = (case.arrays[name].astype(dtype).astype(np.float64) for name in "xw")
        _, absolute = dense.tolerance(case.integers, 1)
        assert np.abs(tensor_core_sums(x, w, products, bits) - x @ w.T).max() <= absolute / 2
        assert np.abs(np.outer(x[:, 0], w[:, 0])).max() > absolute
