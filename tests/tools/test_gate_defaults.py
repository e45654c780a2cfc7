"""The gate under default settings: functions, changing boards, what it cannot judge, and the page's privacy."""

import json
import random
import socket
import stat
import time

import pytest
from support import ADD

import gputune as gt
from gputune.tuner import functions, retiming

ONE = gt.Space({"a": [1]})
MANY = gt.Space({"a": range(500)})
NETWORK = "l0 and 11 more"


class Nights:
    def __init__(self, cli, path, monkeypatch):
        self.cli, self.path, self.page, self.monkeypatch = cli, path, path.with_suffix(".html"), monkeypatch

    def on(self, host, speed=1.0, layers=12, **slowdowns):
        self.monkeypatch.setattr(socket, "gethostname", lambda: host)
        times = {f"l{index}": speed * slowdowns.get(f"l{index}", 1) for index in range(layers)}
        gt.tune([gt.FunctionTask(name, ONE, lambda c, t=t: t) for name, t in times.items()], self.path)
        return self.slower()

    def report(self, *options):
        status, output, _ = self.cli(
            "report", self.path, "-o", self.page, "--fail-on-regression", 5, "--json", *options
        )
        found = json.loads(output)
        assert status == (3 if found["regressions"] else 0)
        return found

    def slower(self, *options):
        return sorted(set(self.report(*options)["regressions"]))

    def unjudged(self, *options):
        return {task["name"]: task["reason"] for task in self.report(*options)["unjudged"]}


@pytest.fixture
def nights(cli, tmp_path, monkeypatch):
    return Nights(cli, tmp_path / "r.h5", monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize(("noise", "trials"), [(0, 3), (0.05, 4), (0.05, 128), (0.15, 128)])
def test_a_function_is_judged_by_default(nights, noise, trials):
    rng, seen = random.Random(0), []
    for slowdown in [1] * 10 + [2, 2, 1]:
        measure = lambda c, s=slowdown: s * (1 + c["a"] / 500) * rng.lognormvariate(0, noise)  # noqa: E731
        gt.tune(gt.FunctionTask("f", MANY, measure), nights.path, trials, strategy="replay-func")
        seen.append(nights.slower())
    assert seen == [[]] * 10 + [["f"], ["f"], []]


@pytest.mark.parametrize(("trials", "more"), [(1, 2), (4, 2), (16, 4), (128, 12)])
def test_judging_a_function_takes_few_calls(tmp_path, trials, more):
    rng, calls = random.Random(0), []
    task = gt.FunctionTask("f", MANY, lambda c: calls.append(c) or rng.gauss(1, 0.02))
    for expected in (trials + more, more):
        calls.clear()
        gt.tune(task, tmp_path / "r.h5", trials, strategy="replay-func")
        assert len(calls) == expected


@pytest.mark.long
def test_a_slow_function_is_called_three_times_more(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(time, "monotonic", lambda: 60.0 * len(calls))
    gt.tune(gt.FunctionTask("f", MANY, lambda c: calls.append(c) or 60), tmp_path / "r.h5", strategy="replay-func")
    assert len(calls) == 128 + functions.FEWEST_SAMPLES


@pytest.mark.parametrize("bad", [5, float("nan")])
def test_a_bad_moment_does_not_cost_a_function_its_winner(nights, bad):
    task = gt.FunctionTask("f", MANY, lambda c: 1 + c["a"])
    first = gt.tune(task, nights.path, 30, strategy="replay-func").tasks[0]
    disturbed = gt.FunctionTask("f", MANY, lambda c: (1 + c["a"]) * bad if c == first.config else 2 * first.seconds)
    gt.tune(disturbed, nights.path, 32, strategy="replay-func")
    assert nights.slower() == ["f"]
    assert gt.tune(task, nights.path, 0).tasks[0].config == first.config and nights.slower() == []


SPEEDS = (1, 1.03, 0.97, 1.01, 0.98, 1.03, 0.97, 1.03)


@pytest.mark.long
@pytest.mark.parametrize("boards", [3, 99])
def test_changing_boards_pass_and_a_slowdown_on_them_does_not(nights, boards):
    def night(index, everything=1.0, **slowdowns):
        return nights.on(f"h{index % boards}", SPEEDS[index % boards % 8] * everything, **slowdowns)

    assert [night(index) for index in range(8)] == [[]] * 8 and nights.unjudged() == {}
    assert [night(index, l3=1.2) for index in range(8, 12)] == [["l3"]] * 4
    assert [night(index) for index in range(12, 16)][-1] == []
    assert NETWORK in night(16, 1.15)
    assert nights.cli("accept", nights.path)[0] == 0 and nights.slower() == []
    assert [night(index, 1.15) for index in range(17, 22)] == [[]] * 5
    assert NETWORK in night(22, 1.4)


@pytest.mark.long
def test_a_move_to_one_other_board_is_judged_for_as_long_as_it_lasts(nights):
    assert [nights.on(host, speed, 1) for host, speed in [("a", 0.97)] * 8 + [("b", 1.03)] * 8] == [[]] * 16
    assert [nights.on("c", 1.3, 1) for _ in range(8)] == [["l0"]] * 8


@pytest.mark.long
def test_a_slower_host_is_accepted_once_and_hides_no_other(nights):
    assert [nights.on(*night, 1) for night in (("fast", 1), ("fast", 1), ("slow", 1.5))] == [[], [], ["l0"]]
    assert nights.cli("accept", nights.path, "--gpu", "slow")[0] == 0
    assert [nights.on(*night, 1) for night in [("fast", 1), ("fast", 1), ("fast", 1), ("slow", 1.5)] * 3] == [[]] * 12
    assert nights.on("fast", 1.4, 1) == ["l0"]


@pytest.mark.long
def test_a_new_gpu_is_judged_by_the_others(nights, standin):
    for board, slowdown in enumerate((1, 1.03, 2), 1):
        standin(slowdown=slowdown, uuid=f"{board:02x}" * 16)
        gt.tune(ADD, nights.path, 1, runner="cuda")
        assert nights.slower() == [ADD.name] * (slowdown == 2)
    assert "GPU-" not in nights.page.read_text() and "(GPU 3)" in nights.page.read_text()
    gt.tune(ADD, nights.path, 1, runner="offline")
    assert any("no GPU" in task["reason"] for task in nights.report()["unjudged"])


def test_another_file_may_be_of_another_board(nights, cli, tmp_path, monkeypatch):
    old = Nights(cli, tmp_path / "old.h5", monkeypatch)
    for _ in range(8):
        old.on("a", 0.97, 2)
    nights.on("b", 1.03, 3)
    assert nights.slower("--against", old.path) == [] and list(nights.unjudged("--against", old.path)) == ["l2"]
    nights.on("b", 1.03, 3, l1=1.3)
    assert nights.slower("--against", old.path) == ["l1"]


def test_another_file_may_hold_only_a_functions_luckiest_trial(nights, tmp_path):
    rng, old = random.Random(0), tmp_path / "old.h5"
    gt.tune(gt.FunctionTask("f", MANY, lambda c: rng.gauss(1, 0.08), retime=False), old, strategy="replay-func")
    for slowdown, expected in ((1, []), (1, []), (1, []), (2, ["f"])):
        task = gt.FunctionTask("f", MANY, lambda c, s=slowdown: s * rng.gauss(1, 0.08))
        gt.tune(task, nights.path, strategy="replay-func")
        assert nights.slower("--against", old) == expected


def test_the_gate_names_what_it_could_not_judge(nights, monkeypatch):
    tasks = [
        gt.FunctionTask("fine", ONE, lambda c: 1),
        gt.FunctionTask("once", ONE, lambda c: 1, retime=False),
        gt.FunctionTask("broken", ONE, lambda c: 1 / 0),
    ]
    gt.tune(tasks, nights.path)
    assert nights.slower() == [] and "no earlier time" in nights.unjudged()["fine"]
    gt.tune(tasks, nights.path)
    assert nights.unjudged() == {"once": "its latest run did not time its winner again", "broken": "no config works"}
    assert "Not judged: once" in nights.cli("report", nights.path, "-o", nights.page, "--fail-on-regression", 5)[1]
    assert "did not time its winner again" in nights.page.read_text()
    monkeypatch.setattr("gputune.tuner.loop.Retimer", lambda runner, log, _: retiming.Retimer(runner, log, 0))
    gt.tune(tasks, nights.path)
    assert "did not time" in nights.unjudged()["fine"]


@pytest.mark.long
def test_the_page_names_no_host_or_folder(nights, tmp_path):
    for speed in (1, 2):
        nights.on("secret-box", speed, 2, l1=float("nan") if speed == 2 else 1)
    gt.tune(gt.FunctionTask("f", ONE, lambda c: (tmp_path / "secret-box.log").read_text()), nights.path)
    (tmp_path / "net.csv").write_text("op,input,weight,count\nbroadcast_add,3x5x8,8,1\nbroadcast_add,3x8,8,5\n")
    for trials in (2, 4):
        nights.cli("tune", tmp_path / "net.csv", "--records", nights.path, "--runner", "offline", "--trials", trials)
    assert "secret-box" in json.dumps(nights.report())
    page = nights.page.read_text()
    assert "secret-box" not in page and tmp_path.name not in page
    assert [part for part in ("local (host 1)", "host 1.log", "net.csv") if part not in page] == []


@pytest.mark.parametrize(
    ("records", "before", "after"), [(0o600, None, 0o600), (0o640, 0o644, 0o640), (0o644, 0o600, 0o600)]
)
def test_the_page_is_as_private_as_the_records(nights, records, before, after):
    gt.tune(gt.FunctionTask("f", ONE, lambda c: 1), nights.path)
    nights.path.chmod(records)
    if before:
        nights.page.touch()
        nights.page.chmod(before)
    nights.report()
    assert stat.S_IMODE(nights.page.stat().st_mode) == after


def test_the_page_replaces_only_a_page(nights, tmp_path):
    nights.on("a", layers=1)
    for name, text in (("other.records", "\x89HDF"), ("net.csv", "op,input")):
        (tmp_path / name).write_text(text)
        assert nights.cli("report", nights.path, "-o", tmp_path / name)[0] == 2
        assert (tmp_path / name).read_text() == text


def test_a_winner_that_failed_for_many_nights_is_back_at_once(nights):
    task = gt.FunctionTask("f", MANY, lambda c: 1 + c["a"])
    winner = gt.tune(task, nights.path, 8, strategy="replay-func").tasks[0].config
    for _ in range(6):
        gt.tune(gt.FunctionTask("f", MANY, lambda c: (1 + c["a"]) / (c != winner)), nights.path, 0)
    assert gt.tune(task, nights.path, 0).tasks[0].config == winner and nights.slower() == []


def test_with_no_records_a_function_is_called_for_its_trials_alone():
    calls = []
    gt.tune(gt.FunctionTask("f", gt.Space({"a": [1, 2, 3]}), lambda config: calls.append(config["a"]) or 1.0))
    assert sorted(calls) == [1, 2, 3]


def test_a_functions_winner_gives_way_once_it_is_slow(tmp_path):
    for first in (1, 10):
        task = gt.FunctionTask("f", gt.Space({"a": [1, 2, 3]}), lambda c, first=first: first if c["a"] == 1 else c["a"])
        [result] = gt.tune(task, tmp_path / "r.h5").tasks
    assert (result.config, result.seconds) == ({"a": 2}, 2)
