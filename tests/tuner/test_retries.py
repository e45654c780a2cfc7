"""Failures that the machine may have caused are tried again, and those of the config itself are not."""

import itertools
from collections import Counter

import pytest
from own_kernels import X, Y, saxpy
from support import GRID, Scale, bowl

import gputune as gt
from gputune.core.trial import Failure, TrialError, is_final
from gputune.runner.base import Runner
from gputune.store.file import read_records
from gputune.store.series import all_series

SMALL = {"a": [1, 2, 3], "b": [6]}


def night(path, fails, knobs=SMALL, retime=False, **options):
    """The run's result, and how often each value of `a` was measured."""
    calls = Counter()

    def measure(config):
        calls[config["a"]] += 1
        return 1 / 0 if fails(config) else bowl(config)

    task = gt.FunctionTask("f", gt.Space(knobs), measure, retime=retime)
    return gt.tune(task, path, strategy="replay-func", **options), calls


@pytest.mark.long
@pytest.mark.parametrize("retime", [False, None, True])
@pytest.mark.parametrize("good_nights", [0, 1])
@pytest.mark.parametrize(("hit", "bad_nights"), [({1, 2, 3}, 1), ({1, 2, 3}, 7), ({3}, 1), ({3}, 2)])
def test_the_first_good_night_finds_the_winner(hit, bad_nights, good_nights, retime, tmp_path, cli):
    path = tmp_path / "r.h5"
    for down in [set()] * good_nights + [hit] * bad_nights + [set()]:
        [task] = night(path, lambda c, down=down: c["a"] in down, retime=retime, trials=3)[0].tasks
    assert (task.config, task.trials, task.dropped) == ({"a": 3, "b": 6}, 3, None)
    assert {(row["a"], row["failure"]) for row in gt.load_trials(path) if row["is_winner"]} == {(3, None)}


def test_the_same_budget_gives_as_many_good_trials_after_a_bad_night(tmp_path, caplog):
    assert night(tmp_path / "r.h5", lambda c: True, GRID, trials=100)[0].tasks[0].dropped
    result, calls = night(tmp_path / "r.h5", lambda c: False, GRID, trials=100)
    assert (result.new_trials, result.tasks[0].trials, calls.total()) == (36, 100, 100)
    assert not night(tmp_path / "r.h5", lambda c: False, GRID, trials=100)[1]


def test_a_task_with_no_valid_schedule_costs_later_nights_next_to_nothing(tmp_path):
    nights = [night(tmp_path / "r.h5", lambda c: True, GRID) for _ in range(6)]
    assert [calls.total() for _, calls in nights] == [64, 4, 4, 1, 1, 1]
    assert all(result.tasks[0].dropped for result, _ in nights)


def test_a_config_that_always_fails_is_tried_less_and_less(tmp_path):
    calls = [night(tmp_path / "r.h5", lambda c: c["a"] == 2)[1][2] for _ in range(16)]
    assert list(itertools.compress(itertools.count(1), calls)) == [1, 2, 3, 6, 15] and max(calls) == 1


@pytest.mark.parametrize(
    ("failure", "message", "final"),
    [
        ("wrong", "y[0] is 1, not 2", True),
        ("wrong", "the default config, which serves as the reference: it gives nothing but NaN", False),
        ("compile", 'k.cu(6): error: identifier "typo" is undefined', True),
        ("compile", "ptxas error   : Entry function 'k' uses too much shared data", True),
        ("compile", "NVRTC failed with status 1", False),
        ("compile", "the source does not build for the CPU: g++ failed: g++: fatal error: Killed signal", False),
        ("compile", "template t raised OSError: [Errno 5] Input/output error for {'a': 1}", False),
        ("memory", "its buffers take 40.0 GiB", True),
        ("memory", "Unable to allocate 3.0 GiB for an array", False),
        ("fault", "the kernel wrote after buffer y", True),
        ("fault", "cudaErrorIllegalAddress: an illegal memory access was encountered", True),
        ("fault", "CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered", False),
        ("fault", "the worker process died: Killed", False),
        ("timeout", "still running after 10 s", False),
    ],
)
def test_only_what_the_config_causes_is_final(failure, message, final):
    assert is_final(failure, message) == final


@pytest.fixture
def builds(monkeypatch):
    """Lists the bodies that are built. Those in its `down` time out."""

    class Builds(list):
        down = ()

    built, start_build = Builds(), Runner.start_build

    def timed_out():
        raise TrialError(Failure.TIMEOUT, "still running after 10 s")

    def start(runner, tunable, config):
        built.append(config["body"])
        return timed_out if config["body"] in built.down else start_build(runner, tunable, config)

    monkeypatch.setattr(Runner, "start_build", start)
    return built


@pytest.mark.long
def test_a_kernels_winner_comes_back_and_a_wrong_config_stays_out(runner, builds, tmp_path):
    template = Scale("compile", "right", "also right")

    def working(*down):
        builds[:], builds.down = [], down
        gt.tune(template, tmp_path / "r.h5", 3, runner=runner)
        [series] = all_series(read_records(tmp_path / "r.h5"))
        return {config["body"] for config, seconds in series.trials() if seconds}

    both, winner = working(), gt.load(tmp_path / "r.h5", runner).lookup(template).config["body"]
    assert working(winner) == both - {winner} and working() == both and "compile" not in builds
    assert not working(*both) and working() == both
    assert gt.load(tmp_path / "r.h5", runner).lookup(template).found == "exact"


def test_a_kernel_that_always_times_out_does_not_cost_every_night(builds, tmp_path):
    builds.down, tried = ["timeout"], []
    for _ in range(6):
        assert gt.tune(Scale("timeout"), tmp_path / "r.h5", runner="offline").tasks[0].dropped
        tried.append(len(builds))
    assert tried == [1, 2, 3, 3, 3, 4]


@pytest.mark.long
def test_a_kernel_that_never_worked_is_not_tuned_afresh_but_recovers_with_its_data(tmp_path):
    def tuned_to(answer):
        result = gt.tune(saxpy(tmp_path, reference=lambda v: {"y": answer}), tmp_path / "r.h5", runner="offline")
        return result.new_trials, bool(result.tasks[0].config)

    assert [tuned_to(answer) for answer in (Y, Y, Y + 2 * X)] == [(2, False), (0, False), (0, True)]
