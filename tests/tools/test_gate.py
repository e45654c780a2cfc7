"""The regression gate over many nights, and timing a function's leaders again."""

import json
import random
import socket

import pytest
from support import ADD, DENSE, column

import gputune as gt
from gputune.core.trial import Failure, Outcome
from gputune.runner.cuda import CudaRunner
from gputune.runner.options import RunnerOptions
from gputune.templates.built_in import BuiltInKernel
from gputune.tools.bench import bench

V100 = ["Tesla V100-SXM2-32GB", 70]
ONE = gt.Space({"a": [1]})


class Box:
    """Runs nights of function tasks whose times the test sets."""

    def __init__(self, cli, path, layers=4):
        self.cli, self.path, self.names = cli, path, [f"l{index}" for index in range(layers)]

    def night(self, everything=1.0, **slowdowns):
        times = {name: everything * slowdowns.get(name, 1) for name in self.names}
        gt.tune([gt.FunctionTask(name, ONE, lambda c, t=t: t, retime=True) for name, t in times.items()], self.path)

    def slower(self, *options):
        page = self.path.with_suffix(".html")
        status, output, _ = self.cli("report", self.path, "-o", page, "--fail-on-regression", 5, "--json", *options)
        names = json.loads(output)["regressions"]
        assert status == (3 if names else 0)
        return sorted(names)


@pytest.fixture
def box(cli, tmp_path):
    return Box(cli, tmp_path / "r.h5")


NETWORK = "l0 and 3 more"


def test_a_regression_fails_until_it_goes_away(box):
    box.night()
    for _ in range(6):
        box.night(l1=1.5)
        gt.tune(gt.FunctionTask("another network", ONE, lambda c: 1, retime=True), box.path)
        assert box.slower() == [NETWORK, "l1"]
    box.night()
    assert box.slower() == []


def test_accepting_moves_the_baseline_of_what_is_named(box, cli):
    for slowdown in (1, 1, 2):
        box.night(l0=slowdown, l2=slowdown)
    status, _, errors = cli("accept", box.path, "l3")
    assert status == 2 and "no regression of 'l3'" in errors and "l2 on local" in errors
    assert cli("accept", box.path, "--gpu", "elsewhere")[0] == 2
    assert "Accepted: l0" in cli("accept", box.path, "l0")[1] and box.slower() == [NETWORK, "l2"]
    assert cli("accept", box.path)[0] == 0 and box.slower() == []
    box.night(l0=2, l2=2)
    assert box.slower() == [] and "no regression" in cli("accept", box.path)[1]
    box.night(l0=2.2, l2=2)
    assert box.slower() == ["l0"]


@pytest.mark.long
def test_noisy_nights_pass_and_a_slower_network_does_not(cli, tmp_path):
    box, rng = Box(cli, tmp_path / "r.h5", 12), random.Random(0)

    def night(everything):
        box.night(everything, **{name: rng.gauss(1, 0.03) for name in box.names})
        return box.slower()

    assert [night(1) for _ in range(12)] == [[]] * 12
    assert "l0 and 11 more" in night(1.1)
    cli("accept", box.path, "l0 and 11 more")
    assert [night(1.1) for _ in range(5)] == [[]] * 5  # nor do its layers fail one by one later


def test_a_drift_is_caught(box):
    for night in range(7):
        box.night(1.02**night)
    assert NETWORK in box.slower()


def test_a_lasting_gain_becomes_the_baseline_and_a_lucky_night_does_not(box):
    for time in (1, 1, 1, 0.7, 1):
        box.night(time)
    assert box.slower() == []
    for time in (0.7, 0.7, 0.7, 0.85):
        box.night(time)
    assert box.slower() == sorted([NETWORK, *box.names])


@pytest.mark.parametrize("slowdown", [1.5, float("nan")])  # which is no time, so the layer fails
def test_a_healthy_box_does_not_hide_another(box, cli, monkeypatch, tmp_path, slowdown):
    boxes = {name: Box(cli, tmp_path / f"{name}.h5") for name in ("sick", "healthy")}
    for times in ({"sick": 1, "healthy": 1}, {"sick": slowdown, "healthy": 1}):
        for name, time in times.items():
            monkeypatch.setattr(socket, "gethostname", lambda name=name: name)
            boxes[name].night(l2=time)
    gt.merge([each.path for each in boxes.values()], box.path)
    assert "l2" in box.slower() and "l2 on local (sick)" in cli("report", box.path, "-o", tmp_path / "r.html")[1]
    assert all("l2" in each.slower("--against", boxes["healthy"].path) for each in (box, boxes["sick"]))
    assert cli("accept", box.path, "--gpu", "sick")[0] == 0 and box.slower() == []


@pytest.mark.long
def test_every_gpu_times_the_winners(standin, box):
    standin(gpus=[V100, V100])
    for slowdown in (1, 2):
        standin(slowdown=slowdown)
        gt.tune(ADD, box.path, 1, runner="cuda")
    rows = zip(column(box.path, "kind"), column(box.path, "gpu_uuid"), column(box.path, "run"), strict=True)
    retimed = [row for row in rows if row[0] == "retime"]
    assert len(retimed) == len(set(retimed)) == 4 and box.slower() == [ADD.name] * 2
    assert set(column(box.path, "samples")) == {7, 21}


@pytest.mark.long
def test_each_network_is_drawn_with_its_own_counts_and_its_changes_marked(standin, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("a", 1), ("b", 5)):
        rows = f"op,input,weight,count\nbroadcast_add,3x5x8,8,{count}\nbroadcast_add,3x8,8,1\n"
        (tmp_path / f"{name}.csv").write_text(rows)
    for driver, slowdown in ((12040, 1), (12080, 2)):
        standin(driver=driver, slowdown=slowdown)
        assert cli("tune", "a.csv", "b.csv", "--records", "r.h5", "--runner", "cuda", "--trials", 2)[0] == 0
    changes = json.loads(cli("report", "r.h5", "-o", "r.html", "--json")[1])["changes"]
    shared, other = (c["after"] for c in sorted(changes, key=lambda c: c["name"]) if c["kind"] == "layer")
    totals = {change["name"]: change["after"] for change in changes if change["kind"] == "network"}
    assert totals == pytest.approx({"a.csv": shared + other, "b.csv": 5 * shared + other})
    page = (tmp_path / "r.html").read_text()
    assert page.count('aria-label="Latency over the nights"') == page.count(">driver</text>") == 2


def test_a_network_with_nothing_left_to_tune_still_leaves_its_names(tmp_path):
    for name in ("first", "second", "second"):
        gt.tune(gt.Task(DENSE, name=name), tmp_path / "r.h5", 1, runner="offline")
    assert column(tmp_path / "r.h5", "layers") == ['["first"]', '["second"]']


@pytest.mark.long
@pytest.mark.parametrize("retime", [False, True])
def test_retiming_takes_the_luck_out_of_a_functions_best(cli, tmp_path, retime):
    rng, path, errors = random.Random(0), tmp_path / "r.h5", []
    for night, slowdown in enumerate([1] * 12 + [2], 1):
        measure = lambda config, slowdown=slowdown: slowdown * rng.gauss(1, 0.05)  # noqa: E731
        task = gt.FunctionTask("f", gt.Space({"a": range(999)}), measure, retime=retime)
        result = gt.tune(task, path, 32 * night, strategy="replay-func")
        [shown] = json.loads(cli("show", path, "--json")[1])["tasks"]
        assert result.new_trials == 32 and shown["seconds"] == result.tasks[0].seconds
        errors.append(abs(shown["seconds"] / slowdown - 1))
    assert max(errors) < 0.05 if retime else min(errors) > 0.05


def test_a_rare_exception_does_not_unseat_a_leader():
    calls = iter(range(10**6))
    task = gt.FunctionTask("f", ONE, lambda config: 1 / (next(calls) % 5 != 4), retime=True)
    assert gt.tune(task).tasks[0].seconds == 1


def test_a_layer_that_failed_for_a_night_comes_back(box):
    for time, failing in ((1, []), (float("nan"), ["l1"]), (float("nan"), ["l1"]), (1, [])):
        box.night(l1=time)
        assert box.slower() == failing


def test_an_acceptance_covers_only_what_was_seen(box, cli, tmp_path):
    merged = Box(cli, tmp_path / "all.h5")
    for time in (1, 1, 1.5):
        box.night(l1=time)
    gt.merge(box.path, merged.path)
    box.night(l1=5, l2=float("nan"))
    cli("accept", merged.path)
    gt.merge(box.path, merged.path)
    assert merged.slower() == [NETWORK, "l1", "l2"]


def test_a_network_that_is_no_longer_tuned_is_no_longer_judged(box, cli):
    for time in (1, 1, 1.15):
        box.night(l3=time)
    assert "l3" in box.slower() and cli("accept", box.path, "l3")[0] == 0
    box.names.pop()
    box.night(1.04)  # with l3's last time, the old network would be 7% slower
    assert box.slower() == []


@pytest.mark.long
@pytest.mark.parametrize("how", ["dropped", "failing"])
def test_bench_does_not_hide_what_a_new_template_broke(standin, box, monkeypatch, how):
    gt.tune(ADD, box.path, 1, runner="cuda")
    with monkeypatch.context() as broken:
        broken.setattr(BuiltInKernel, "fingerprint", "new")
        broken.setattr(BuiltInKernel, "is_unchanged", lambda *_: False)
        broken.setattr(CudaRunner, "obstacle", lambda *_: "too large" if how == "dropped" else None)
        broken.setattr(CudaRunner, "_try", lambda *_: Outcome(failure=Failure.WRONG))
        gt.tune(ADD, box.path, 2, runner="cuda")
        assert next(bench([gt.Task(ADD)], box.path, RunnerOptions("cuda"))).tuned
    assert box.slower() == [ADD.name]
