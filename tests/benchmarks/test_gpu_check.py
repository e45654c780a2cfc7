"""benchmarks/gpu_check.py, which gets few chances to run on a GPU and must not waste one."""

import importlib.util
import json
import re
import sys

import pytest
from draws import VARIANTS
from support import ROOT, column

import gputune as gt
from benchmarks import gpu_check
from benchmarks.gpu import against_vendor, gpu_summary
from benchmarks.gpu_check import Step

CALL = 8 * 60 - gpu_check.CLOSING_SECONDS


def every_step(folder, source="resnet50"):
    return gpu_check.short_steps(folder, source) | gpu_check.long_steps(folder, source)


def test_the_short_part_takes_20_minutes_in_three_calls(tmp_path):
    steps, calls = gpu_check.short_steps(tmp_path, "resnet50"), [0]
    for step in steps.values():
        calls += [0] * (calls[-1] + step.seconds > CALL)
        calls[-1] += step.seconds
    assert len(calls) == 3 and sum(calls) + 3 * gpu_check.CLOSING_SECONDS <= 20 * 60
    first, *rest = steps
    assert first == "doctor-kernels" and all("--rows" in steps[name].arguments for name in rest[:8])
    assert rest[8:13] == ["tune", "bench", "export", "patch", "first-use"]


def test_each_step_fits_a_call_and_its_files_exist(tmp_path):
    steps = every_step(tmp_path)
    assert all(step.tunes or step.seconds < CALL for step in steps.values())
    assert all(not step.after or list(steps).index(step.after) < at for at, step in enumerate(steps.values()))
    given = {str(each) for step in (steps | gpu_check.standin_steps(tmp_path)).values() for each in step.arguments}
    assert [name for name in given if name.endswith(".py") and not (ROOT / name).exists()] == []
    modules = [name for name in given if name.startswith("benchmarks.")]
    assert modules and [name for name in modules if not importlib.util.find_spec(name)] == []


def test_each_row_has_a_step_and_a_line_in_the_table(tmp_path):
    rows = against_vendor.rows()
    names = [step.arguments[-1] for step in every_step(tmp_path).values() if "--rows" in step.arguments]
    assert set(rows) - set(names) == {"resnet50-1-float32", "resnet50-32-float32"} and set(names) < set(rows)
    for name in ("dense-bfloat16", "dense-tf32", "resnet50-1-bfloat16", "mobilenet_v2-32-tf32", "dearest-32-float16"):
        multiplying = [task.workload for task in rows[name] if task.workload.op != "pool2d"]
        assert {workload.operand_type.name for workload in multiplying} == {name.rpartition("-")[2]}
    assert [task.workload.window for task in rows["dearest-1-float32"]] == [(3, 3)] * 3 + [(1, 1)] * 2
    results = {name: {"verdict": "passed", "values": [{"absent": name}]} for name in names}
    assert {line[-1] for line in gpu_summary.rows(results, "resnet50")} == {*names, gpu_summary.UNMEASURED}


@pytest.mark.long
def test_the_steps_draw_every_variant_and_repeat_no_test(tmp_path):
    def selected(name, *files):
        arguments = [*every_step(tmp_path)[name].arguments, *files, "--collect-only"]
        return [line for line in gpu_check.run(arguments, 200)[1].splitlines() if "::" in line]

    drawn = selected("variants")
    assert all(any(f"-{op}-{variant}-" in test for test in drawn) for op, variant in VARIANTS)
    other = "tests/library/test_precisions.py"
    rest = selected("tests", "tests/templates/test_templates.py", "tests/templates/test_same_bits.py", other)
    assert selected("split-k") and {test.partition("::")[0] for test in rest} == {other}


@pytest.mark.long
def test_what_a_failed_or_stopped_step_had_found_is_in_the_tables(tmp_path):
    layer = {"workload": gt.Dense((4, 8), (2, 8)).to_dict(), "default": 4e-3, "tuned": 1e-3, "vendor": 2e-3, "note": ""}
    wrong = {"op": "dense", "variant": "volta", "dtype": "float16", "failure": "wrong"}
    survey = json.dumps({"right": 8, "planned": 9, "kernels": [wrong]}, indent=1)
    used = json.dumps({"slowest_seconds": 0.5, "total_seconds": 4, "later_launches": 0})
    steps = {
        "doctor-kernels": Step(30, ["-c", f"print({survey!r}); exit(1)"]),
        "dense-float32": Step(1.5, ["-c", f"import time; print({json.dumps(layer)!r} + '\\n{{'); time.sleep(60)"]),
        "first-use": Step(30, ["-c", f"print({used!r})"]),
    }
    gpu_check.work_through(steps, tmp_path, 100, None)
    gpu_summary.main(tmp_path, "resnet50")
    table = (tmp_path / "table.md").read_text()
    assert "| 8 of 9; not dense volta float16, failed |" in table and "| 0.95× on a V100 | timed out |" in table
    assert "| dense 4x8 2x8 | 4.000 ms | 1.000 ms | 2.000 ms | 2.00× |" in table
    assert "| 0.50 s at most, 4.0 s in all, 0 launches later |" in table


@pytest.mark.long
def test_the_stand_in_says_that_its_times_are_made_up_and_leaves_no_records_to_commit(tmp_path):
    step = gpu_check.standin_steps(tmp_path)["tune"]
    (source := tmp_path / "net.csv").write_text("op,input,weight\nadd,4x8,8")
    arguments = [source if each == gpu_check.SMALL_SOURCE else each for each in step.arguments]
    assert gpu_check.run([*arguments, "--trials", 1], 200)[0] == "passed"
    gpu_summary.main(tmp_path, "net.csv")
    assert "times are made up" in (tmp_path / "table.md").read_text().splitlines()[0]
    assert not (tmp_path / "records").exists()


def test_a_second_call_goes_on_where_the_first_stopped(tmp_path, capsys):
    def step(name, seconds, status=0, after=""):
        return Step(seconds, ["-c", f"open({str(tmp_path / 'ran')!r}, 'a').write('{name} '); exit({status})"], after)

    steps = {"a": step("a", 30), "bad": step("bad", 30, 1), "long": step("long", 200), "b": step("b", 30, after="long")}
    steps["c"] = step("c", 30, after="bad")
    gpu_check.work_through(steps, tmp_path, 100, None)
    assert "again for: long, b" in capsys.readouterr().out
    results = gpu_check.work_through(steps, tmp_path, 300, None)
    assert (tmp_path / "ran").read_text().split() == ["a", "bad", "c", "long", "b", "bad", "c"]
    assert [result["verdict"] for result in results.values()] == ["passed", "failed", *["passed"] * 3]


@pytest.mark.long
def test_tuning_adds_up_over_calls_and_the_summary_is_ready_to_commit(standin, tmp_path, monkeypatch):
    standin(replay_once=True)
    monkeypatch.setenv("PYTHONPATH", next(folder for folder in sys.path if folder.endswith("standin")))
    (source := tmp_path / "net.csv").write_text("op,input,weight\nadd,4x8,8")
    steps = {"tuning-1": every_step(tmp_path, str(source))["tuning-1"]}
    bench = {"total": {"tuned": 2e-3, "vendor": 3e-3, "stock": 1e-3}}
    earlier = {"tuning-1": {"verdict": "unfinished", "seconds": 600, "trials": 1000, "values": []}}
    earlier["bench-1"] = {"verdict": "passed", "values": [bench]}
    (tmp_path / "results.json").write_text(json.dumps(earlier))
    assert gpu_check.work_through(steps, tmp_path, 300, None)["tuning-1"]["verdict"] == "passed"
    gpu_summary.main(tmp_path, "net.csv")
    table = (tmp_path / "table.md").read_text()
    assert "| on Tesla V100" in table and re.search(r"\| 1,0\d\d trials in 10\.", table)
    assert "| broadcast_add | float32 | elementwise |" in table
    assert "| 1.50× (2.000 ms); 0.50× with PyTorch's defaults |" in table
    assert set(column(tmp_path / "records/v100.h5", "host")) == {""}
    assert gt.load(tmp_path / "records/v100.h5", "cuda").lookup(gt.BroadcastAdd((4, 8), (8,))).found == "exact"
