"""Sizes that vary: tuning, lookup and calls. test_templates.py checks the kernels themselves."""

import pickle
import random

import numpy as np
import pytest
from support import assert_close, built_in, random_inputs, to_device

import gputune as gt
from gputune.backend import nvrtc
from gputune.backend.host.device import HostDevice
from gputune.core.trial import TrialError
from gputune.runner import jobs
from gputune.templates.ops import workload_from_dict

R = gt.Range


def test_any_range_is_covered_once_by_at_most_8_pieces():
    rng = random.Random(0)
    for low, high in [(1, 1), (1, 512), *(sorted(int(2 ** rng.uniform(0, 30)) for _ in "ab") for _ in range(200))]:
        pieces = R(low, high).pieces()
        assert len(pieces) <= 8 and pieces[-1].high == high
        assert [piece.low for piece in pieces] == [low, *(piece.high + 1 for piece in pieces[:-1])]
    assert [piece.high for piece in R(1, 512).pieces()] == [1, 4, 16, 32, 64, 128, 256, 512]


def test_a_range_is_part_of_a_workloads_identity():
    ranged, fixed = (gt.Dense((rows, 8), (4, 8)) for rows in (R(1, 512), 512))
    assert ranged != fixed and ranged.name != fixed.name and ranged.describe() == "dense 1..512x8 4x8"
    assert workload_from_dict(ranged.to_dict()) == ranged == pickle.loads(pickle.dumps(ranged))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: R(0, 4), "lowest size"),
        (lambda: R(5, 4), "highest size"),
        (lambda: R(1, 2.5), "highest size"),
        (lambda: gt.Dense((4, R(1, 8)), (4, R(1, 8))), "leading axes"),
        (lambda: gt.Dense((R(1, 4), 8), (R(1, 4), 8)), "leading axes"),
        (lambda: gt.Conv2d((1, 3, R(4, 8), 8), (4, 3, 3, 3)), "batch"),
        (lambda: gt.Conv2d((1, 3, 8, 8), (4, 3, 3, 3), stride=R(1, 2)), "stride"),
        (lambda: gt.Matmul((4, 8), (8, R(1, 4))), "first batch axis"),
    ],
)
def test_a_range_in_the_wrong_place_is_named(make, message):
    with pytest.raises(gt.Error, match=message):
        make()


@pytest.mark.long
def test_one_tuning_run_serves_every_size_with_no_further_kernel(runner, tmp_path, monkeypatch):
    layer = gt.Dense((R(1, 2), R(2, 9), 24), (20, 24), bias=True, activation="relu")
    [result] = gt.tune(gt.Task(layer, name="fc"), tmp_path / "r.h5", 5, runner=runner).tasks
    assert (result.name, result.trials, result.workload) == ("fc", 5, layer.to_dict()) and result.seconds
    lib = gt.load(tmp_path / "r.h5", runner, strict=True)
    lib.prepare([layer])
    inputs = {name: to_device(runner, array) for name, array in random_inputs(layer.within({"rows": 18})).items()}
    bound = lib.bind(layer, w=inputs["w"], bias=inputs["bias"])
    monkeypatch.setattr(nvrtc, "build", None)
    monkeypatch.setattr(type(lib._loader._gate), "_load", None)
    for shape in ((1, 2), (1, 3), (2, 2), (1, 7), (2, 7), (2, 9)):
        sized = gt.Dense((*shape, 24), (20, 24), bias=True, activation="relu")
        values, match = random_inputs(layer.within({"rows": 18})), lib.lookup(sized)
        values["x"] = values["x"][: sized.rows].reshape(sized.input)
        assert match.found == "range" and sized.rows in match.serves.input[0] and match.seconds is None
        x = to_device(runner, values["x"])
        assert_close(lib.dense(x, inputs["w"], inputs["bias"], activation="relu"), sized.reference(values))
        assert_close(bound(x), sized.reference(values))
    for rows in (1, 19):
        x = to_device(runner, np.ones((1, rows, 24), "float32"))
        with pytest.raises(gt.Error, match="strict=True"):
            lib.dense(x, inputs["w"], inputs["bias"], activation="relu")
        with pytest.raises(gt.Error, match="lie outside"):
            bound(x)


def test_a_record_for_one_size_comes_before_its_range(tmp_path):
    gt.tune([gt.Dense((rows, 8), (4, 8)) for rows in (R(3, 4), 4)], tmp_path / "r.h5", 2, runner="offline")
    lib = gt.load(tmp_path / "r.h5", "offline")
    found = [lib.lookup(gt.Dense((rows, 8), (4, 8))).found for rows in (3, 4, 5)]
    assert found == ["range", "exact", "nearest"]
    assert lib.lookup(gt.Dense((3, 8), (4, 8), bias=True)).serves is None


def test_a_kernel_that_ignores_its_size_is_caught(monkeypatch):
    operator = built_in(gt.Dense((R(17, 32), 8), (16, 8)))
    load = HostDevice.load
    assert jobs.check_on_host(operator, operator.default(), 60)

    def stuck(device, kernel):
        source = kernel.source.replace("index_t(given_rows)", "M")
        return load(device, gt.Kernel(source, kernel.buffers, kernel.launches))

    monkeypatch.setattr(HostDevice, "load", stuck)
    with pytest.raises(TrialError):
        jobs.check_on_host(operator, operator.default(), 60)


def test_a_part_of_a_tuned_range_is_served_and_more_is_not(tmp_path):
    gt.tune([gt.Norm((rows, 8), "softmax") for rows in (R(9, 11), R(12, 16))], tmp_path / "r.h5", 2, runner="offline")
    lib, x = gt.load(tmp_path / "r.h5", "offline", strict=True), np.zeros((13, 8), "float32")
    assert_close(lib.bind(gt.Norm((R(10, 14), 8), "softmax"))(x), x + 1 / 8)
    for call in (lambda: lib.lookup(gt.Norm((R(8, 16), 8), "softmax")), lambda: lib.matmul(x, x.T)):
        with pytest.raises(gt.Error, match="strict=True"):
            call()


@pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
def test_bind_takes_what_broadcasts_as_it_was_declared():
    lib, x = gt.load(None, "offline"), np.ones((3, 8), "float32")
    assert_close(lib.bind(gt.BroadcastAdd((R(3, 4), 8), (8,)), w=x[0])(x), 2 * x)
    with pytest.raises(gt.Error, match="residual cannot be fixed"):
        lib.bind(gt.Dense((R(3, 4), 8), (8, 8), residual=True), residual=x)


def test_an_objective_knows_a_task_with_ranges_by_its_name(caplog):
    seen, task = [], gt.Task(gt.Norm((R(1, 2), 8), "softmax"), name="n")
    gt.tune(task, trials=1, runner="offline", early_stopping=5, objective=lambda times: seen.append(dict(times)) or 1)
    assert [list(times) for times in seen] == [["n"]] and "1 of 2 tasks are untried" in caplog.text
