"""Users' kernels in records, on the command line, in reports and in exports."""

import csv
import io
import json
import subprocess

import numpy as np
import pytest
from c_model import cuda_include
from own_kernels import SAXPY, X, Y, saxpy, tuned, written
from support import ROOT, assert_close, to_device

import gputune as gt

FROZEN = ROOT / "tests/data/format2/own"
TASK_FILE = """
import numpy as np
import gputune as gt
from sizes import N

print("loading")
x = np.random.rand(N).astype("f")
kernel = gt.SourceKernel(
    "saxpy.cu", "saxpy", {"BLOCK": [32, 64, 128], "task": [1]},
    {"y": x.copy(), "x": x, "a": np.float32(2), "n": np.int32(N)},
    grid=lambda c: -(-N // c["BLOCK"]), block=lambda c: c["BLOCK"], reference=lambda v: {"y": 3 * v["x"]}, flops=2 * N,
)
counted = gt.Task(kernel, 3)
other = gt.FunctionTask("=sleep", gt.Space({"a": [1, 2]}), lambda c: c["a"] / 1e3)
if __name__ == "__main__":
    raise SystemExit("not as a script")
"""


def shown(cli, records):
    return json.loads(cli("show", records, "--json")[1])["tasks"]


@pytest.mark.long
def test_an_edit_to_the_source_a_header_or_the_grid_starts_afresh(tmp_path, cli):
    records, source = tmp_path / "r.h5", '#include "factor.h"\n' + SAXPY.replace("a * x", "FACTOR * a * x")

    def new_trials(header, **options):
        written(tmp_path, header, "factor.h")
        return gt.tune([saxpy(tmp_path, **{"source": source} | options)], records, runner="offline").new_trials

    assert new_trials("#define FACTOR 1") == 2
    assert new_trials("#define FACTOR 1", arguments={"x": -X}, blocks=(32, 64, 96)) == 1
    assert new_trials("#define FACTOR 2") == 2
    [task] = shown(cli, records)
    assert task["config"] is None and "2 wrong" in task["failure"]
    with pytest.raises(gt.Error, match="no layer with a working kernel"):
        gt.export(records, tmp_path / "out")
    assert new_trials("#define FACTOR 1") == 0 and shown(cli, records)[0]["config"]
    assert [new_trials("#define FACTOR 1", grid=20) for _ in range(2)] == [2, 0]
    assert new_trials("#define FACTOR 1", source=source + "// changed\n") == 2


@pytest.mark.long
def test_a_kernel_that_never_worked_is_tried_again(tmp_path):
    assert tuned(saxpy(tmp_path, grid=1), tmp_path / "r.h5").dropped
    assert tuned(saxpy(tmp_path), tmp_path / "r.h5").config


def test_a_call_never_gets_the_kernel_from_before_an_edit(tmp_path):
    tuned(saxpy(tmp_path), tmp_path / "r.h5")
    edited = saxpy(tmp_path, SAXPY.replace("+=", "-="))
    with pytest.warns(gt.UntunedWarning):
        assert_close(gt.load(tmp_path / "r.h5", "offline").bind(edited)(Y.copy(), X), Y - 2 * X)
    gt.export(tmp_path / "r.h5", tmp_path / "out", for_tasks=[edited])
    assert "-=" in (tmp_path / f"out/{edited.name}.cu").read_text()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::gputune.CheckWarning")
def test_nor_does_a_call_by_name_when_a_gpu_timed_the_earlier_one(standin, tmp_path, caplog):
    records, minus = tmp_path / "r.h5", {"reference": lambda v: {"y": v["y"] - 2 * v["x"]}}
    tuned(saxpy(tmp_path), records, "cuda")
    tuned(saxpy(tmp_path), records, target="a100")
    tuned(saxpy(tmp_path, SAXPY.replace("+=", "-="), **minus), records)
    assert_close(gt.load(records, "cuda").bind("saxpy")(*(to_device("cuda", each) for each in (Y, X))), Y - 2 * X)
    gt.export(records, tmp_path / "out", target="a100")
    assert "Tuned for another target since" in caplog.text


@pytest.mark.long
def test_an_edit_to_the_arguments_retires_the_kernel_at_every_size(tmp_path, cli):
    records, shorter = tmp_path / "r.h5", {"x": X[:200], "y": Y[:200], "n": np.int32(200)}

    def current(*kernels):
        gt.tune(kernels, records, runner="offline")
        return {task["workload"]["name"] for task in shown(cli, records)}

    first, second = saxpy(tmp_path), saxpy(tmp_path, arguments=shorter)
    edited = saxpy(tmp_path, SAXPY.replace("int n", "int n, int unused"), arguments={"unused": np.int32(0)})
    assert current(first) == {first.name} and current(second) == {first.name, second.name}
    assert current(edited) == {edited.name}
    assert current(first) == {first.name, second.name}
    assert current(first, edited) == {first.name, second.name, edited.name}


@pytest.mark.long
def test_an_edit_to_what_a_reference_captures_is_noticed(tmp_path):
    def tuned_with(factor, answer=None):
        def product(v):
            return factor * v["x"]

        kernel = saxpy(tmp_path, reference=lambda v: {"y": v["y"] + product(v) if answer is None else answer})
        result = gt.tune([kernel], tmp_path / "r.h5", runner="offline")
        return result.new_trials, result.tasks[0].config is not None

    assert [tuned_with(factor) for factor in (2, 2, 3)] == [(2, True), (0, True), (2, False)]
    assert [tuned_with(2, answer) for answer in (Y + 2 * X, Y, Y + 2 * X)] == [(2, True), (0, False), (0, True)]


@pytest.mark.long
def test_configs_that_failed_are_tried_again_when_the_grid_is_mended(tmp_path):
    tuned(saxpy(tmp_path, grid=lambda c: 320 // c["BLOCK"], blocks=(32, 128)), tmp_path / "r.h5")
    assert gt.tune([saxpy(tmp_path, blocks=(32, 128))], tmp_path / "r.h5", runner="offline").new_trials == 2


@pytest.mark.long
def test_a_config_that_has_left_the_space_is_no_winner_until_it_comes_back(tmp_path, cli):
    records, blocks = tmp_path / "r.h5", (1, 2, 64)
    assert tuned(saxpy(tmp_path, blocks=blocks), records).config == {"BLOCK": 64}
    narrow = saxpy(tmp_path, blocks=(1, 2))
    assert gt.load(records, "offline").lookup(narrow).config["BLOCK"] != 64
    task = tuned(narrow, records)
    assert task.config in narrow.space and task.trials == 2 and task.check == "cpu, whole"
    assert shown(cli, records)[0]["config"] == task.config == gt.load(records, "offline").lookup(narrow).config
    result = gt.tune([saxpy(tmp_path, blocks=blocks)], records, runner="offline")
    assert result.new_trials == 0 and result.tasks[0].config == shown(cli, records)[0]["config"] == {"BLOCK": 64}


def test_so_it_is_for_a_function(tmp_path, cli):
    for values in ([1, 2, 3], [2, 3], [1, 3]):
        gt.tune(gt.FunctionTask("f", gt.Space({"a": values}), lambda c: c["a"]), tmp_path / "r.h5")
        assert shown(cli, tmp_path / "r.h5")[0]["config"] == {"a": values[0]}
    assert len(gt.load_trials(tmp_path / "r.h5")) == 3


def test_the_commonest_failure_is_in_the_result_the_log_and_show(tmp_path, cli, caplog):
    source = SAXPY.replace("x[i]", "x[typo]")
    task = tuned(
        saxpy(tmp_path, "#if BLOCK == 32\n#error rare\n#endif\n" + source, blocks=range(32, 1025, 32)),
        tmp_path / "r.h5",
    )
    cause = 'all 8 trials failed (8 compile); most often: saxpy.cu(6): error: identifier "typo" is undefined'
    assert task.failure == cause and not task.dropped
    assert cause in caplog.text and cause in cli("show", tmp_path / "r.h5")[1]
    with pytest.raises(gt.Error, match=r"no winner.*typo"):
        task.header()


@pytest.fixture
def from_file(tmp_path, cli, monkeypatch):
    """The records of a task file that lies in another folder."""
    monkeypatch.syspath_prepend(tmp_path)  # so that sys.path is put back
    for name, text in (("saxpy.cu", SAXPY), ("sizes.py", "N = 3000"), ("kernels.py", TASK_FILE)):
        path = written(tmp_path / "a folder", text, name)
    status, said, errors = cli("tune", path, "--records", tmp_path / "r.h5", "--runner", "offline")
    assert status == 0 and "loading" in errors and "GFLOP/s" in said and "GB/s" in said
    return path, tmp_path / "r.h5"


@pytest.mark.long
def test_a_file_of_tasks_is_tuned_shown_inspected_and_reported(from_file, cli, tmp_path):
    path, records = from_file
    again = json.loads(cli("tune", path, "--records", records, "--runner", "offline", "--json")[1])
    function, kernel = sorted(again["tasks"], key=lambda task: task["name"])
    assert (again["new_trials"], function["name"], kernel["name"], kernel["count"]) == (0, "=sleep", "saxpy", 3)
    assert kernel["gflops"] == pytest.approx(6e-6 / kernel["seconds"]) == pytest.approx(kernel["gbps"] / 4)
    assert [task["gflops"] for task in shown(cli, records) if task["name"] == "saxpy"] == [kernel["gflops"]]
    assert "2 tasks" in cli("tasks", path)[1]
    assert "registers" in cli("inspect", path, "--records", records, "--config", '{"BLOCK": 128}')[1]
    status, _, errors = cli("bench", path, "--runner", "offline")
    assert status == 0 and "`tune` times your own" in errors

    assert "choose with --task" in cli("show", records, "--header")[2]
    header = cli("show", records, "--header", "--task", "saxpy")[1]
    assert header.splitlines()[1:] == [f"#define BLOCK {kernel['config']['BLOCK']}", "#define task 1"]

    rows = list(csv.DictReader(io.StringIO(cli("show", records, "--trials", "--csv")[1])))
    assert sorted(row["BLOCK"] for row in rows) == ["", "", "128", "32", "64"] and rows[0]["task"] in (
        "'=sleep",
        "saxpy",
    )
    trials = [row for row in gt.load_trials(records) if row["task"] == "saxpy"]
    assert [(row["BLOCK"], row["knob_task"]) for row in trials if row["is_winner"]] == [(kernel["config"]["BLOCK"], 1)]
    assert cli("show", records, "--trials")[1].count("BLOCK=") == 3

    assert cli("report", records, "-o", tmp_path / "r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert 'aria-label="Time against BLOCK"' in page and "Time against task" not in page and "GB/s" in page


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "must define a SourceKernel"),
        ("tasks = [1]", "must define a SourceKernel"),
        ("\n1 / 0", "line 2: ZeroDivisionError"),
        ("def f(:", "SyntaxError"),
        ("import gputune as gt\ngt.SourceKernel('no.cu', 'k', {}, {}, grid=1, block=1)", "line 2: cannot read no.cu"),
    ],
)
def test_a_bad_file_of_tasks_is_named(text, message, tmp_path, cli, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that sys.path is put back
    status, _, errors = cli("tune", written(tmp_path, text, "kernels.py"), "--runner", "offline")
    assert status == 2 and message in errors and "kernels.py" in errors


def test_the_frozen_export_runs_by_name_with_no_source(standin):
    standin(exports=[str(FROZEN)])
    for runner, compile in (("offline", True), ("cuda", False)):
        call = gt.load(FROZEN, runner, strict=True, compile=compile).bind("saxpy")
        y, x, shift = (to_device(runner, each) for each in (Y.copy(), X, np.float32([7])))
        assert_close(call(y, x, a=3, shift=shift), Y + 3 * X + 7)
    with pytest.raises(gt.Error, match=r"'other' names 0 kernels.*saxpy_"):
        gt.load(FROZEN, "offline").bind("other")


MAIN = """
#include <stdio.h>
#include "gputune.h"
int main(int argc, char** argv) {
    gputune_library* library;
    CUdeviceptr buffers[3];
    const float a = -2, shift = 7;
    const void* scalars[] = {&a, NULL};
    int count, kernel = gputune_find("saxpy");
    const gputune_scalar* listed = gputune_scalars(kernel, &count);
    printf("%d %s %s\\n", count, listed[1].name, listed[1].dtype);
    for (int i = 0; i < 3; ++i) cuMemAlloc(&buffers[i], gputune_buffers(kernel, NULL)[i].bytes);
    cuMemcpyHtoD(buffers[2], &shift, 4);
    return gputune_load(argv[1], &library) || gputune_launch(library, kernel, buffers, NULL) ||
           gputune_launch_with(library, kernel, buffers, scalars, NULL);
}
"""


def test_c_launches_an_export_with_its_scalars_and_constants(tmp_path):
    source = "__constant__ float shift;\n" + SAXPY.replace("a * x[i]", "a * x[i] + shift")
    tuned(saxpy(tmp_path, source, blocks=[64], constants={"shift": np.float32(0)}), tmp_path / "r.h5")
    gt.export(tmp_path / "r.h5", folder := tmp_path / "out")
    assert json.loads((folder / "manifest.json").read_text())["format"] == 3
    gcc = ["gcc", "-std=c99", f"-isystem{cuda_include()}", f"-I{folder}"]
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-c", folder / "gputune.c", "-o", tmp_path / "g.o"]
    subprocess.run([*gcc, *strict], check=True)
    sources = [written(tmp_path, MAIN, "main.c"), tmp_path / "g.o", ROOT / "tests/data/mock_driver.c"]
    subprocess.run([*gcc, *sources, "-o", tmp_path / "main"], check=True)
    symbol = "_Z5saxpyPfPKffi"
    done = subprocess.run(
        [tmp_path / "main", folder], env={symbol: "2 0 2"}, capture_output=True, text=True, check=True
    )
    launch = f"launch {symbol} 5 1 1 64 1 1 0 0 0 1"
    lines = [line for line in done.stdout.splitlines() if not line.startswith(("alloc", "load"))]
    assert lines == [
        "2 n int32",
        "constant shift 4 7",
        f"{launch} #40000000 #12c",
        "constant shift 4 7",
        f"{launch} #c0000000 #12c",
    ]
