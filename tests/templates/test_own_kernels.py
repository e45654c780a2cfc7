"""Mistakes and unusual values in users' templates."""

import dataclasses

import numpy as np
import pytest
from support import Scale

import gputune as gt
from gputune.backend import nvrtc
from gputune.backend.host.device import HostDevice
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError
from gputune.runner.check import compare
from gputune.templates.tunable import Case


class Mistaken(Scale):
    def reference(self, inputs):
        return 3 * inputs["x"]


class Choosy(Scale):
    def render(self, config):
        if config["body"] == "wrong":
            raise ValueError("not this one")
        return super().render(config)


@pytest.mark.long
def test_a_corrected_reference_or_tolerance_starts_afresh(tmp_path):
    loose = Mistaken("right")
    loose.atol = 100
    results = [
        gt.tune(gt.Task(t), tmp_path / "r.h5", runner="offline") for t in (Mistaken("right"), Scale("right"), loose)
    ]
    assert [(r.new_trials, bool(r.tasks[0].dropped)) for r in results] == [(1, True), (1, False), (1, False)]


@pytest.mark.long
def test_a_config_that_does_not_render_is_one_failed_trial(runner):
    [task] = gt.tune(gt.Task(Choosy("right", "wrong", "also right")), runner=runner).tasks
    assert task.trials == 3 and "right" in task.config["body"]


def test_a_template_may_have_flags_of_its_own():
    kernel = dataclasses.replace(Scale("right").render({"body": "right"}), flags=("--std=c++11",))
    assert list(nvrtc.build(kernel, TARGETS["v100"]).usage) == ["scale"]


def test_an_infinity_or_a_nan_in_the_reference_must_be_matched():
    expected = np.array([1, -np.inf, np.nan])
    compare(HostDevice(), expected.astype(np.float32), Case({}, expected), (1e-4, 1e-4))
    for got in ([1, 0, np.nan], [1, np.inf, np.nan], [1, -np.inf, 0], [np.nan, -np.inf, np.nan]):
        with pytest.raises(TrialError, match="wrong"):
            compare(HostDevice(), np.float32(got), Case({}, expected), (1e-4, 1e-4))


def test_a_number_stands_for_one_axis_and_bad_members_are_named():
    assert gt.Launch("k", 8, 32, ["x"]).grid == (8, 1, 1) and gt.Buffer("x", "float32", 256).shape == (256,)
    template = Scale("right")
    template.flops = None
    with pytest.raises(gt.Error, match="flops must be"):
        gt.tune(gt.Task(template), runner="offline")
