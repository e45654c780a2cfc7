"""Huge knobs and layers, and standard streams that cannot be written."""

import itertools
import os
import random

import numpy as np
import pytest
from support import built_in, python

import gputune as gt
from gputune.cli import tuning
from gputune.search.embedding import DIFFERS, Embedding
from gputune.store.file import read_records

MAIN = "import sys; from gputune.cli import main; sys.exit(main())"
NO_SPACE = "gputune: cannot write to standard output: No space left on device\n"


def endless_list():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gt.Space({"a": itertools.count()}), "'a' come from an iterator.*1,000,000"),
        (lambda: gt.Space({"a": range(10**30)}), r"2\^63"),
        (lambda: gt.Space({"a": [10**5000]}), "4,300 digits"),
        (lambda: gt.Space({"a": ["x" * 2**21]}), "in length"),
        (lambda: gt.Space({"a": endless_list()}), "in nesting"),
        (lambda: gt.Space({f"k{i}": [0] for i in range(10_001)}), "10,001 knobs"),
        (lambda: gt.Space({"a": [1]}, itertools.repeat(bool)), "constraints come from an iterator"),
        (lambda: gt.Space.from_configs(itertools.repeat({})), "configs come from an iterator"),
        (lambda: gt.Space.from_configs({f"k{i}": 0} for i in itertools.count()), "configs times"),
        (lambda: gt.BroadcastAdd((1,) * 100_000, (1,)), "64 axes"),
        (lambda: gt.Dense(itertools.count(1), (1, 1)), "64 axes"),
        (lambda: gt.Buffer("a", "float32", range(1, 10**12)), "64 axes"),
        (lambda: gt.Conv2d((1, 1, 2**30, 1), (1, 1, 2**30, 1)), r"window.*2\^20"),
        (lambda: gt.Dense((-(10**5000), 1), (1, 1)), "at least 1"),
        (lambda: gt.load_tasks("resnet18", batch=10**5000), "batch must be at most"),
        (lambda: gt.load_tasks("bert_base", sequence=10**9), r"2\^40 elements"),
        (lambda: gt.tune(gt.Dense((1, 1), (1, 1)), time_limit=10**400), "time_limit"),
    ],
)
def test_what_is_past_a_limit_is_refused_in_a_line(make, message):
    with pytest.raises(gt.Error, match=message) as caught:
        make()
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize("strategy", ["evolutionary", "replay-trace"])
def test_huge_knobs_are_tuned_and_resumed(strategy, tmp_path):
    space = gt.Space({"a": range(10**12, 0, -3), "text": map(str, range(20_000)), "b": range(100)})
    task = gt.FunctionTask("f", space, lambda config: config["a"] / 1e12 + config["b"])
    for trials, new in ((16, 16), (20, 4)):
        result = gt.tune(task, tmp_path / "r.h5", trials, strategy=strategy)
        assert result.new_trials == new and result.tasks[0].config in space


def test_a_long_range_answers_as_its_list_would():
    values = range(9000, -9000, -3)
    lazy, listed = gt.Space({"a": values}), gt.Space({"a": list(values)})
    assert lazy.configs() == listed.configs()
    for value in (3, 3.0, np.int64(3), np.float32(3), 4, 3.5, False, -9000, "3", None, [3], np.nan, np.inf):
        assert ({"a": value} in lazy) == ({"a": value} in listed)
    assert {"a": np.int64(10**12 - 1)} in gt.Space({"a": range(10**12)})
    assert gt.Space({"a": range(10**12), "b": []}).configs() == []


def test_the_embedding_of_a_huge_space_is_small_and_tells_values_apart():
    texts = gt.Space({"a": map(str, range(20_000))})
    points = Embedding(texts)(texts.configs())
    assert points.shape[1] < 64 and len(np.unique(points, axis=0)) == 20_000
    assert ((points[:10_000] - np.roll(points, 777, axis=0)[10_000:]) ** 2).sum(axis=1).mean() == pytest.approx(
        DIFFERS, rel=0.2
    )
    wide = gt.Space({f"k{i}": range(32) for i in range(2000)})
    embedding = Embedding(wide)
    assert embedding([wide.sample(random.Random(0))]).shape == (1, 2000) and max(embedding.groups) < 128


def test_the_reference_never_makes_the_padded_image():
    far = 2**19
    conv = gt.Conv2d((1, 1, 2, 2), (1, 1, 3, 3), padding=far, dilation=far)
    x, w = np.arange(4.0).reshape(conv.input), np.arange(9.0).reshape(conv.weight)
    np.testing.assert_array_equal(conv.reference({"x": x, "w": w}), 4 * x)


@pytest.mark.parametrize(
    ("workload", "refused"),
    [
        (gt.Dense((2**20, 2**20), (2**20, 2**20)), False),
        (gt.Pool2d((1, 1, 2048, 2048)), False),
        (gt.Pool2d((1, 1, 4, 4), 2**19, 2**19, 2**18), True),
        (gt.BroadcastAdd((2, 1) * 15, (1, 2) * 15), True),
    ],
)
def test_a_layer_that_cannot_be_shrunk_for_the_cpu_says_so(workload, refused):
    assert bool(built_in(workload).host_obstacle()) == refused


@pytest.mark.long
@pytest.mark.parametrize("arguments", ["--help", "tasks resnet18", "tasks mobilenet_v2 --json"])
def test_a_full_standard_output_is_one_message(arguments):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = python(MAIN, *arguments.split(), stdout=full)
    assert (process.communicate()[1], process.returncode) == (NO_SPACE, 1)


@pytest.mark.parametrize("status", [0, 3])
def test_a_lost_output_keeps_a_failing_status(status, cli, monkeypatch):
    monkeypatch.setattr(tuning, "list_tasks", lambda arguments: print("slower", flush=True) or status)
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr("sys.stdout", full)
        assert cli("tasks", "resnet18") == (status or 1, "", NO_SPACE)


@pytest.mark.long
@pytest.mark.parametrize("closed", [False, True])
def test_a_run_that_can_print_nothing_still_saves(closed, tmp_path):
    (tmp_path / "net.csv").write_text("name,op,input,weight\nsum,broadcast_add,3x5x8,8\n")
    arguments = ("tune", tmp_path / "net.csv", "--records", tmp_path / "r.h5", "--trials", 2, "--runner", "offline")
    with open("/dev/full", "w") as full:  # noqa: PTH123
        close = (lambda: os.closerange(1, 3)) if closed else None
        assert python(MAIN, *arguments, "-v", stdout=full, stderr=full, preexec_fn=close).wait() == 1
    assert len(read_records(tmp_path / "r.h5")) == 2
