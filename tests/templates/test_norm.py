"""Layer norm, RMS norm and softmax. test_templates.py has their property tests."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, built_in, random_inputs

import gputune as gt
from gputune.backend import nvrtc
from gputune.backend.host.device import HostDevice
from gputune.core.target import TARGETS
from gputune.core.trial import Failure, TrialError
from gputune.runner.check import GuardedBuffers, check_kernel
from gputune.templates.tunable import Case
from gputune.tools.inspection import inspect_kernel

KINDS = ("layer", "rms", "softmax")
IN_REGISTERS, READ_TWICE = {"team": 96, "teams": 2, "held": 8}, {"team": 8, "teams": 4, "held": 8}


def check(norm, config=None, old="", new=""):
    operator = built_in(norm)
    config = operator.default() | (config or {})
    kernel = operator.render(config)
    assert old in kernel.source
    kernel, device = replace(kernel, source=kernel.source.replace(old, new)), HostDevice()
    for case in operator.cases():
        check_kernel(device, kernel, device.load(kernel), case, operator.tolerance(config, case))


def run(norm, config, inputs):
    kernel, device = built_in(norm).render({"variant": "rows"} | config), HostDevice()
    buffers = GuardedBuffers(device, kernel, Case(inputs, np.zeros(norm.output)))
    buffers.run(device.load(kernel))
    return buffers.arrays["y"]


@pytest.mark.parametrize("config", [IN_REGISTERS, READ_TWICE], ids=["in registers", "read twice"])
@pytest.mark.parametrize("kind", KINDS)
def test_infinities_nans_and_constant_rows_are_as_in_pytorch(kind, config):
    torch = pytest.importorskip("torch")
    norm = gt.Norm((8, 300), kind)
    inputs = random_inputs(norm)
    x = inputs["x"]
    x[0, 299], x[1, 7], x[2], x[3, :-1], x[4, ::2], x[5] = np.nan, np.inf, -np.inf, -np.inf, -np.inf, 12345.678
    x[6] = np.finfo(np.float32).min if kind == "softmax" else 0
    [(_, call)] = norm.vendor_calls(torch)
    expected = call(**{name: torch.from_numpy(array).double() for name, array in inputs.items()}).numpy()
    assert np.isnan(expected[0]).all() and np.isfinite(expected[5:]).all()
    assert_close(run(norm, config, inputs), expected)


@pytest.mark.parametrize("config", [IN_REGISTERS, READ_TWICE], ids=["in registers", "read twice"])
def test_a_mean_of_a_million_costs_no_accuracy(config):
    norm = gt.Norm((3, 768))
    inputs = random_inputs(norm)
    inputs["x"] += 1e6
    expected = norm.reference({name: array.astype(float) for name, array in inputs.items()})
    np.testing.assert_allclose(run(norm, config, inputs), expected, atol=5e-6)


@pytest.mark.parametrize(
    "norm",
    [gt.Norm((2, 150_001), "softmax", "float16"), gt.Norm((1_000_000,), residual=True), gt.Norm((70_002,), "rms")],
    ids=lambda norm: norm.describe(),
)
def test_rows_that_no_team_can_hold_are_right(norm):
    check(norm)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_checker_catches_a_one_pass_variance(dtype):
    with pytest.raises(TrialError) as caught:
        check(gt.Norm((4, 768), dtype=dtype), None, "centre = total[0] *", "centre = 0 *")
    assert caught.value.failure is Failure.WRONG


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("layer", "sums[0] += value * value;", "sums[0] += LAST ? 0 : value * value;"),
        ("rms", "sums[0] += value * value;", "sums[0] += LAST ? 0 : value * value;"),
        (
            "softmax",
            "sum += value = __expf(value - own_most);",
            "value = expf(value - own_most); sum += !LAST * value;",
        ),
    ],
)
def test_the_checker_catches_a_sum_without_the_last_element(kind, old, new):
    last = "(threadIdx.x == TEAM - 1 && &value == &share.values[ITEMS - 1][VEC - 1])"
    with pytest.raises(TrialError) as caught:
        check(gt.Norm((1, 4096), kind, "bfloat16"), None, old, new.replace("LAST", last))
    assert caught.value.failure is Failure.WRONG


def test_a_row_is_read_once_in_16_byte_accesses():
    operator = built_in(gt.Norm((64, 4096), "rms", "float16", residual=True))
    [launch] = inspect_kernel(operator.render(operator.default()), TARGETS["v100"])
    traffic, accesses = launch["traffic"], 4 * 4096 * 2 // 16  # of x, the residual, w and y
    assert (traffic["global_requests"], traffic["global_sectors"]) == (accesses // 32, accesses // 2)
    assert traffic["bank_conflicts"] == 0


@pytest.mark.parametrize(
    "norm",
    [gt.Norm((4096, 16384), dtype="float16", residual=True), gt.Norm((512, 50257), "softmax")],
    ids=lambda norm: norm.describe(),
)
def test_the_default_and_the_best_estimate_do_not_spill(norm):
    operator = built_in(norm)
    for config in (operator.default(), min(operator.space().configs(), key=operator.estimate)):
        [usage] = nvrtc.build(operator.render(config), operator.target).usage.values()
        assert usage.spill_bytes == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"input": ()}, "at least one axis"),
        ({"kind": "batch"}, "kind must be one of"),
        ({"kind": "softmax", "eps": 1e-5}, "takes no eps"),
        *(({"eps": eps}, "eps must be") for eps in (-1e-5, float("nan"), float("inf"), 1e-45, "1e-5", True)),
        ({"residual": "no"}, "residual must be"),
        ({"input": (4, gt.Range(1, 8))}, "only for its leading axes"),
    ],
)
def test_bad_settings_are_refused(keywords, message):
    with pytest.raises(gt.Error, match=message):
        gt.Norm(**{"input": (4, 8)} | keywords)


def test_eps_is_spelt_one_way():
    assert gt.Norm((4, 8), eps=np.float32(1e-5)) == gt.Norm((4, 8)) != gt.Norm((4, 8), eps=0)
    assert gt.Norm((4, 8), "rms", eps=np.float32(1e-5)).describe() == "norm 4x8 rms eps=1e-05"
