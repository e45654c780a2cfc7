"""Tasks saved as a layer list."""

import csv
import os
import random

import draws
import pytest

import gputune as gt
from gputune.templates.ops import OPERATORS
from gputune.tuner.task import TaskList

ADD = gt.BroadcastAdd((3, 4), ())
NAMES = [
    *("=1+1", "+a", "-a", "@SUM(A1)", " =1", "\t=1", "a;=1+1", "a\n=1+1", "\N{FULLWIDTH EQUALS SIGN}1"),
    *("n/a", "NULL", "-", "#N/A", "Err:502", "# note", "total", "Total:", "name", "0.10", "TRUE", "Mar-1", "(1"),
    *("'", "'a", "'=1", "%41", "50%", "%ff", "a ", " ", 'a,"b"', "a\0", "a\u200b", "\ufeffa", "\ud800", "größe €"),
    "a;op;input;weight;count;name;dtype;layout;stride;bias",
]


class Own(gt.Template):
    name, space, default = "own", gt.Space({"a": [1]}), {"a": 1}

    def render(self, config):
        buffers = [gt.Buffer("y", "float32", (1,), "output")]
        return gt.Kernel("", buffers, [gt.Launch("own", (1,), (1,), ("y",))])

    def reference(self, inputs):
        return 0


def read_back(tasks, path):
    gt.save_tasks(tasks, path)
    return [(task.workload, task.count, task.name) for task in gt.load_tasks(path)]


def drawn(rng, op, variant):
    workload = draws.draw_workload(rng, op, variant)
    if op == "dense" and rng.random() < 0.5:
        workload = draws.draw_forms(rng, workload)
    workload = draws.draw_ranges(rng, workload) if rng.random() < 0.4 else workload
    return gt.Task(workload, rng.choice((1, 3, 1000, 10**9)), rng.choice(("", "/block.0/Conv", *NAMES)))


@pytest.mark.parametrize("ops", [*([op] for op in OPERATORS), list(OPERATORS)], ids="+".join)
def test_drawn_tasks_read_back_equal(ops, tmp_path):
    rng, variants = random.Random(0), [pair for pair in draws.VARIANTS if pair[0] in ops]
    # Short lists too, as the columns depend on the rows.
    for rows in (1, 1, 1, 1, 2, 2, 3, 3, 150):
        tasks = TaskList(drawn(rng, *rng.choice(variants)) for _ in range(rows))
        assert read_back(tasks, tmp_path / "t.csv") == [(task.workload, task.count, task.name) for task in tasks]


def test_bare_workloads_scalars_and_extreme_numbers_read_back(tmp_path):
    heads = (1, 2, 3, 8)
    workloads = [
        gt.BroadcastAdd((), ()),
        *(gt.Attention(heads, heads, scale=scale) for scale in (1e-45, -3e38, 1 / 3, 0.0, 1000.0)),
        *(gt.Norm((4,), eps=eps) for eps in (0, 1e-37, 1e37, 1.234567e-4)),
    ]
    assert read_back(workloads, tmp_path / "t.CSV") == [(workload, 1, workload.name) for workload in workloads]
    assert read_back([ADD, gt.Task(ADD, 2, "second")], tmp_path / "t.csv") == [(ADD, 3, ADD.name)]


def test_names_stay_text(tmp_path):
    names, path = [*NAMES, "layer1.0.conv", "/stem/Conv"], tmp_path / "t.csv"
    tasks = [gt.Task(gt.Norm((size,)), name=name) for size, name in enumerate(names, 1)]
    assert [name for _, _, name in read_back(tasks, path)] == names
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [row["name"] for row in csv.DictReader(file)]
    plain = ["total", "Total:", "name", 'a,"b"', "größe €", "layer1.0.conv", "/stem/Conv"]
    assert [cell for cell in cells if not cell.startswith("'")] == plain
    assert not any(set(cell) & set(";\t\n") for cell in cells)
    path.write_text("op,input,name\nnorm,4,'tis\nnorm,5,'%ff\n")
    assert [task.name for task in gt.load_tasks(path)] == ["'tis", "'%ff"]


def test_what_cannot_be_saved_is_named_and_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    gt.save_tasks(ADD, path := tmp_path / "t.csv")
    before, space = path.read_bytes(), gt.Space({"a": [1]})
    for tasks, where, cause in [
        ([ADD, gt.FunctionTask("mine", space, lambda config: 1.0)], path, "not 'mine' \\(FunctionTask"),
        ([Own()], path, "not 'own'"),
        ([], path, "0 tasks"),
        ("resnet18", path, "load_tasks"),
        (gt.Task(ADD, name="a" * 40_000), path, "longer than the limit"),
        (ADD, tmp_path / "t.xlsx", r"must end in \.csv"),
        (ADD, tmp_path / "missing/t.csv", "cannot write"),
        (ADD, None, "must be a path"),
    ]:
        with pytest.raises(gt.Error, match=cause):
            gt.save_tasks(tasks, where)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gt.Error, match="No space left"):
        gt.save_tasks(gt.Norm((4,)), path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
