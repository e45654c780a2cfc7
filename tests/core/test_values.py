"""Workloads, spaces, the launch validator and the analytic model."""

import random
from dataclasses import replace

import numpy as np
import pytest

import gputune as gt
from gputune.core.analytic import Work, estimate
from gputune.core.kernel import Usage, launch_problem, resident_blocks
from gputune.core.target import TARGETS
from gputune.templates.ops import workload_from_dict

V100 = TARGETS["v100"]


def test_equal_workloads_are_spelt_one_way():
    conv = gt.Conv2d([1, 4, 9, np.int64(9)], (8, 4, 3, 3), stride=2, padding=(1, 2), dtype=np.float16)
    assert conv == gt.Conv2d((1, 4, 9, 9), (8, 4, 3, 3), (2, 2), (1, 2, 1, 2), dtype="float16")
    assert conv.output == (1, 8, 5, 6) and conv.to_dict()["padding"] == [1, 2, 1, 2]
    assert workload_from_dict(conv.to_dict()).name == conv.name != replace(conv, bias=True).name


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gt.BroadcastAdd((1, 7, 7, 144), (1, 1, 1, 128)), r"\[1, 7, 7, 144\] and \[1, 1, 1, 128\].*axis 3"),
        (lambda: gt.Dense((1, 5), (3, 4)), r"\[1, 5\] and \[3, 4\]"),
        (lambda: gt.Dense((0, 4), (3, 4)), "at least 1"),
        (lambda: gt.Dense("14", (3, 4)), "sequence"),
        (lambda: gt.Dense((1, 4), (3, 4), dtype="int8"), "dtype"),
        (lambda: gt.Dense((1, 4), (3, 4), activation="tanh"), "activation"),
        (lambda: gt.Dense((1, 4), (3, 4), bias="no"), "bias"),
        (lambda: gt.Dense((1, 4), (3, 4), bias=np.ones(3)), "bias"),
        (lambda: gt.Dense((2**30, 2**30), (3, 2**30)), "limits"),
        (lambda: gt.Conv2d((1, 4, 8, 8), (8, 3, 3, 3)), "4 channels"),
        (lambda: gt.Conv2d((1, 4, 8, 8), (3, 2, 3, 3), groups=2), "do not divide"),
        (lambda: gt.Conv2d((1, 4, 2, 2), (8, 4, 3, 3)), "window is larger"),
        (lambda: gt.Conv2d((1, 4, 8, 8), (8, 4, 3, 3), padding=(1, 1, 1)), "padding takes"),
        (lambda: gt.Conv2d((1, 4, 8, 8), (8, 4, 3, 3), stride=0), "stride"),
        (lambda: gt.Task(gt.Dense((1, 4), (3, 4)), count=0), "count"),
        (lambda: gt.Space({"a": 3}), "list of values"),
        (lambda: gt.Space({"a": [object()]}), "records can hold"),
        (lambda: gt.Space({"a": [1]}, [lambda c: c["b"]]).configs(), "constraint raised KeyError"),
        (lambda: gt.Buffer("a; b", "float32", (1,)), "C identifier"),
    ],
)
def test_bad_values_are_named(make, message):
    with pytest.raises(gt.Error, match=message) as caught:
        make()
    assert isinstance(caught.value, ValueError)


def test_a_space_lists_what_passes():
    space = gt.Space({"tile": np.array([32, 16]), "unroll": [1, 32]}, constraints=[lambda c: c["tile"] >= c["unroll"]])
    assert space.configs() == [{"tile": 16, "unroll": 1}, {"tile": 32, "unroll": 1}, {"tile": 32, "unroll": 32}]
    assert all(c not in space for c in ({"tile": 16, "unroll": 32}, {"tile": 16}, {"tile": 16, "unroll": 1, "x": 0}))


def test_listed_configs_may_differ_in_their_knobs():
    space = gt.Space.from_configs([{"a": 1}, {"a": 2, "b": [4, 4]}, {"a": 1}])
    assert space.configs() == [{"a": 1}, {"a": 2, "b": (4, 4)}]
    assert {"a": 2} not in space and space.sample(random.Random(0)) in space


@pytest.mark.parametrize(
    ("changes", "registers", "message"),
    [
        ({"grid": (1, 65536)}, 32, "grid"),
        ({"grid": (0,)}, 32, "grid"),
        ({"block": (64, 32)}, 32, "thread count"),
        ({"shared_bytes": 96 * 1024}, 32, "shared memory"),
        ({"block": (1024,)}, 65, "registers"),
    ],
)
def test_the_validator_refuses_what_a_gpu_would(changes, registers, message):
    launch = gt.Launch("k", (1, 65535), (1024,), ("y",), 96 * 1024 - 16)
    kernel = gt.Kernel("", [gt.Buffer("y", "float32", (1,), "output")], [launch])
    assert launch_problem(kernel, V100, {"k": Usage(64, 0, 16)}) is None
    assert message in launch_problem(
        replace(kernel, launches=[replace(launch, **changes)]), V100, {"k": Usage(registers, 0, 16)}
    )


def test_occupancy_follows_the_scarcest_resource():
    cases = {(256, 128, 0): 2, (256, 129, 0): 1, (128, 32, 0): 16, (32, 32, 0): 32, (128, 32, 40000): 2}
    assert {case: resident_blocks(V100, *case) for case in cases} == cases


def test_the_model_punishes_spills_idle_sms_and_missing_prefetch():
    work = Work(
        blocks=80, threads=128, registers=128, memory_bytes=1e6, cache_bytes=1e5, fmas=32768, trips=64, prefetch=1
    )
    for worse in ({"spill_bytes": 400}, {"blocks": 81}, {"prefetch": 0}, {"memory_bytes": 1e8}):
        assert estimate(replace(work, **worse), V100) > 1.05 * estimate(work, V100)
