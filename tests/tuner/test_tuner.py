"""Budgets, scheduling and drops, on tasks that need no compiler."""

import itertools
import math
import time

import pytest
from support import GRID, bowl, bowl_task, column

import gputune as gt
from gputune.scheduler.policies import Gradient
from gputune.scheduler.progress import Progress
from gputune.tuner import start

SCHEDULERS = ["gradient", "round-robin"]


def tune(*args, **keywords):
    return gt.tune(*args, strategy="replay-func", **keywords)


def failing(name="bad", first=math.inf, **keywords):
    calls = itertools.count()
    return gt.FunctionTask(name, gt.Space(GRID), lambda c: 1 / 0 if next(calls) < first else bowl(c), **keywords)


def flat(name="flat"):
    return gt.FunctionTask(name, gt.Space(GRID), lambda c: 1.0)


@pytest.mark.parametrize("batch_size", [8, 50])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_tasks_with_no_valid_schedule_are_dropped(scheduler, batch_size):
    empty = gt.FunctionTask("empty", gt.Space(GRID, [lambda c: False]), bowl)
    events = []
    tasks = [failing(count=100), empty, bowl_task(count=3), failing("unlucky", first=16)]
    result = tune(tasks, trials=400, scheduler=scheduler, batch_size=batch_size, callback=events.append)
    bad, empty, good, unlucky = result.tasks
    assert bad.trials == 64 and "ZeroDivisionError" in bad.dropped and bad.seconds is bad.config is bad.evidence is None
    assert empty.trials == 0 and "empty" in empty.dropped
    assert unlucky.dropped is None and good.trials + unlucky.trials == 400 - 64
    assert result.left_out == ["bad", "empty"] and result.total_seconds == 3 * good.seconds + unlucky.seconds
    assert {event.task for event in events if event.kind == "drop"} == {"bad", "empty"}
    assert all(event.reason for event in events if event.kind == "round")


@pytest.mark.parametrize("value", [None, math.nan, math.inf, -1, "1", True])
def test_a_result_that_is_no_time_is_a_failure(value):
    result = tune(gt.FunctionTask("t", gt.Space({"a": [1]}), lambda c: value))
    assert "not a time" in result.tasks[0].dropped and result.stop_reason == "exhausted"


@pytest.mark.parametrize("trials", [0, 1, 2, 5, 9, 31])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_small_budgets_are_exact_and_spread(scheduler, trials, caplog):
    result = gt.tune([bowl_task(name) for name in "xyz"], trials=trials, scheduler=scheduler)
    assert result.new_trials == trials == sum(task.trials for task in result.tasks)
    assert sum(task.trials > 0 for task in result.tasks) == min(3, trials)
    assert ("untried" in caplog.text) == (trials < 3)


def test_the_same_call_resumes_and_nothing_that_works_is_tried_twice(tmp_path, caplog):
    path, calls = tmp_path / "r.h5", []
    tasks = [bowl_task(calls=calls, retime=False), failing()]
    counts = [tune(tasks, path, trials).new_trials for trials in (30, 200, 200, 150)]
    assert counts == [30, 170, 0, 0] and "Nothing to do" in caplog.text
    assert len(set(calls)) == len(calls) == 136
    assert column(path, "kind").count("trial") == 200 + 4 + 4 + 1  # the failing task's further tries
    assert tune(bowl_task(device="other"), path, 5).new_trials == 5


def test_a_narrowed_space_does_not_report_a_config_outside_it(tmp_path):
    tune(bowl_task(), tmp_path / "r.h5", 100)
    narrow = gt.FunctionTask("bowl", gt.Space({"a": [1], "b": [1, 2]}), bowl)
    assert tune(narrow, tmp_path / "r.h5", 100).tasks[0].config == {"a": 1, "b": 2}


def test_the_default_budget_and_a_time_limit_alone():
    assert tune(bowl_task()).new_trials == 128
    assert tune(bowl_task(), time_limit=600).new_trials == 400
    endless = gt.FunctionTask("t", gt.Space(dict.fromkeys("abcdefghijkl", range(10))), lambda c: 1.0)
    assert tune(endless, time_limit=0.2).stop_reason == "time_limit"


def test_the_budget_follows_the_weight_and_the_objective():
    tasks = [bowl_task("light"), bowl_task("heavy", count=20)]
    light, heavy = tune(tasks, trials=160).tasks
    assert heavy.trials > 4 * light.trials
    light, heavy = tune(tasks, trials=160, objective=lambda times: 50 * times["light"] + times["heavy"]).tasks
    assert light.trials > 4 * heavy.trials
    assert [task.trials for task in tune(tasks, trials=160, scheduler="round-robin").tasks] == [80, 80]


def test_the_gradient_is_ansors():
    def change(speed=None, **keywords):
        task = Progress("t", 1, **keywords)
        for seconds in (10, 9, 8, 7, 5):
            task.add(seconds)
        return Gradient(round_size=1).change(task, speed)

    assert change() == pytest.approx(0.2 * (5 - 9) / 3 + 0.8 * (-5 / 5))
    assert change(speed=100, flops=100) == pytest.approx(0.2 * (5 - 9) / 3 + 0.8 * (2 - 5))
    assert change(floor=4.9) == pytest.approx(-0.1) and change(floor=5.5) == 0


def test_a_resumed_run_schedules_from_the_recorded_history(tmp_path):
    def rounds(path, *budgets):
        events, tasks = [], [flat("x"), gt.FunctionTask("y", gt.Space(GRID), lambda c: 2.5)]
        for trials in budgets:
            tune(tasks, path, trials, callback=events.append)
        return [(event.task, event.reason) for event in events if event.kind == "round"]

    assert rounds(tmp_path / "whole.h5", 120) == rounds(tmp_path / "parts.h5", 48, 120)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_early_stopping_is_not_blocked_by_a_dropped_task(scheduler):
    overall = tune([flat(), failing()], trials=450, early_stopping=16, scheduler=scheduler)
    assert overall.stop_reason == "early_stopping" and overall.new_trials < 150
    each = tune([flat(), failing()], trials=450, task_early_stopping=16, scheduler=scheduler)
    assert each.stop_reason == "early_stopping" and [task.trials for task in each.tasks] == [24, 64]


def test_an_interrupt_saves_and_reports(tmp_path):
    calls, events = itertools.count(), []

    def measure(config):
        if next(calls) == 11:
            raise KeyboardInterrupt
        return 1.0

    with pytest.raises(KeyboardInterrupt):
        tune(gt.FunctionTask("t", gt.Space(GRID), measure), tmp_path / "r.h5", callback=events.append)
    assert events[-1].result.stop_reason == "interrupted" and len(column(tmp_path / "r.h5", "id")) == 11


@pytest.mark.parametrize(
    "keywords",
    [
        {"trials": -1},
        {"trials": 1.5},
        {"time_limit": 0},
        {"strategy": "best"},
        {"scheduler": "fair"},
        {"runner": "cpu"},
        {"target": "k80"},
        {"batch_size": 0},
        {"objective": 3},
        {"devices": []},
        {"cache": "hot"},
        {"records": 5},
    ],
    ids=str,
)
def test_bad_arguments_are_named(keywords):
    with pytest.raises(gt.Error, match=next(iter(keywords))):
        gt.tune(bowl_task(), **keywords)


def test_tasks_whose_records_would_mix_are_refused():
    with pytest.raises(gt.Error, match="records would mix"):
        gt.tune([bowl_task(), bowl_task()])


def test_an_objective_may_name_tasks_that_have_no_time():
    hopeless = gt.FunctionTask("c", gt.Space({"a": [1, 2]}), lambda config: 1 / 0)
    tasks = [bowl_task("a"), bowl_task("b"), hopeless]
    result = gt.tune(tasks, objective=lambda times: times["a"] + 2 * times["b"] + times["c"], early_stopping=16)
    assert result.stop_reason == "early_stopping" and result.tasks[2].dropped
    with pytest.raises(gt.Error, match="KeyError: 'd'"):
        gt.tune(tasks, objective=lambda times: times["d"])


def test_a_time_limit_cuts_the_start_short_and_reports_the_records(tmp_path, monkeypatch):
    tasks, prepared = [bowl_task(str(index)) for index in range(5)], []
    before = gt.tune(tasks[:2], tmp_path / "r.h5", 16)
    monkeypatch.setattr(start, "TaskState", lambda *given: prepared.append(given))
    monkeypatch.setattr(time, "monotonic", lambda: 10.0 * len(prepared))
    result = gt.tune(tasks, tmp_path / "r.h5", time_limit=15)
    assert len(prepared) == 2 and (result.stop_reason, result.new_trials) == ("time_limit", 0)
    assert result.tasks[:2] == before.tasks and result.left_out == ["2", "3", "4"]
