"""The commands, the report, and the example of a user's kernel."""

import csv
import importlib
import io
import json
import re
import sys
from html.parser import HTMLParser

import pytest
from support import ADD, DENSE, GRID, ROOT, bowl_task, column, run_python

import gputune as gt
from gputune.backend import gpu, sass
from gputune.store.file import read_records
from gputune.store.series import all_series
from gputune.tools.report.charts import latency_curve

HOSTILE = '=1+1<script>alert("x")</script>[bold]\x1b[2J'


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.csv").write_text(
        "name,op,input,weight,count\nfc,dense,64x128,64x128,2\nsum,broadcast_add,3x5x8,8,1\n"
    )
    return "net.csv"


@pytest.mark.long
def test_tune_show_and_export(cli, net):
    status, output, errors = cli("tune", net, "--trials", 4, "--runner", "offline", "--target", "a100")
    assert (
        status == 0
        and "estimates" in output
        and re.search(r"^fc +dense 64x128 64x128 +2 +2 .* estimated", output, re.M)
    )
    assert all(re.match(r"\d{4}-\d\d-\d\dT[\d:+-]+ \S", line) for line in errors.splitlines())
    status, output, errors = cli("tune", net, "--trials", 4, "--runner", "offline", "--target", "a100", "--json")
    tuned = json.loads(output)
    assert (status, tuned["new_trials"], tuned["stop_reason"]) == (0, 0, "budget") and "Nothing to do" in errors
    shown, listed = (
        json.loads(cli(*command, "--json")[1])["tasks"] for command in (("show", "records/mine.h5"), ("tasks", net))
    )
    assert [task | {"vendor_seconds": None} for task in tuned["tasks"]] == shown
    assert [task["workload"] for task in listed] == [task["workload"] for task in shown]
    assert json.loads(cli("export", "records/mine.h5", "-o", "kernels/", "--json")[1])["arch"] == "sm_80"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("tune resnet19", 2, "resnet18"),
        ("tune missing.csv", 2, "cannot read missing.csv"),
        ("tune net.csv --time soon", 2, "not a duration"),
        ("tune net.csv --trials -1", 2, "trials"),
        ("tune net.csv --batch 2", 2, "--batch does not apply"),
        ("tune net.csv --runner offline --records net.csv", 2, "not a gputune record file"),
        ("tune huge.csv --runner offline", 1, "no task has a working kernel"),
        ("show missing.h5", 2, "No such file"),
        ("inspect net.csv --layer nope", 2, "no layer"),
        ('inspect net.csv --layer fc --config {"block_k":7}', 2, "block_k must be one of"),
    ],
)
def test_errors_have_a_status_and_a_cause(cli, net, tmp_path, arguments, status, message):
    (tmp_path / "huge.csv").write_text("op,input,weight\ndense,500000x500000,8x500000\n")
    got, _, errors = cli(*arguments.split())
    assert got == status and message in errors


def test_tasks_says_what_is_not_tuned(cli):
    assert (
        "attention products"
        in cli("tasks", "bert_base", "resnet18", "--sequence", 64, "--layout", "nhwc", "--dtype", "fp16")[1]
    )


@pytest.mark.long
def test_doctor_says_how_to_mend(cli, monkeypatch):
    monkeypatch.setattr("gputune.backend.gpu.has_nvidia_device", lambda: False)
    status, output, _ = cli("doctor")
    assert status == 0 and all(part in output for part in ("driver", "GPU", "CuPy", "NVRTC", "host compiler"))
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, output, _ = cli("doctor", "--json")
    assert status == 1 and "install g++" in output and not json.loads(output)["ok"]


def findings(cli):
    status, output, _ = cli("doctor", "--json")
    return status, {check["name"]: (check["ok"], check["detail"]) for check in json.loads(output)["checks"]}


@pytest.mark.long
def test_doctor_runs_a_kernel_and_reports_any_failure(cli, standin, monkeypatch, tmp_path):
    monkeypatch.setattr("gputune.backend.gpu.has_nvidia_device", lambda: True)
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace as N\n"
        "__version__, version, _C = '2.14.1', N(cuda='13.0'), N(_cuda_getArchFlags=lambda: 'sm_75 sm_80 sm_90')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    standin(nvrtc=13)
    status, found = findings(cli)
    assert status == 0 and found["test kernel"][0] and not found["torch"][0]
    assert "no sm_70 code" in found["torch"][1] and "CUDA 12.6" in found["torch"][1]
    standin(gpus=[["NVIDIA L4", 89]], idle_kernels=["compare"])
    status, found = findings(cli)
    assert status == 1 and "missed a wrong element" in found["test kernel"][1] and found["torch"] == (True, "2.14.1")

    (tmp_path / "cupy.py").write_text("raise TypeError('cudaMemAdvise has wrong signature')")
    importlib.invalidate_caches()
    monkeypatch.delitem(sys.modules, "cupy")
    gpu.import_cupy.cache_clear()
    status, found = findings(cli)
    assert status == 1 and "wrong signature" in found["CuPy"][1] and "<14.3" in found["GPU"][1]


def test_inspect(cli, net):
    changes = '{"block_k": 16, "split_warps": 1}'
    [task] = json.loads(cli("inspect", net, "--layer", "fc", "--config", changes, "--json")[1])["tasks"]
    [launch] = task["launches"]
    assert "BLOCK_K = 16" in task["source"] and task["seconds"] > task["roofline"] and task["evidence"] == "estimated"
    assert (
        launch["registers"] > 16 and launch["spill_bytes"] == 0 and 0 < launch["occupancy"] <= 1 and launch["waves"] > 0
    )
    assert launch["traffic"]["bank_conflicts"] == 0 < launch["traffic"]["shared_requests"]
    sums = task["config"]["thread_m"] * task["config"]["thread_n"]
    products = 16 * sums * task["config"].get("ahead", 1)  # the loop is unrolled over the tiles in flight
    assert launch["notes"] if launch["main_loop"] is None else launch["main_loop"]["mix"]["FFMA"] == products
    output = cli("inspect", net, "--source")[1]
    assert all(word in output for word in ("roofline", "occupancy", "bank conflicts", "__global__"))


def test_the_main_loop_is_found_in_a_listing():
    code = [
        "FFMA R0",
        ".L_x_0:",
        "LDG.E R1",
        "FFMA R0",
        "@!P0 LDG.E R2",
        "FFMA R0",
        "FFMA R0",
        "STS [R3]",
        "@P0 BRA `(.L_x_0)",
        "EXIT",
    ]
    listing = "\n.text.k:\n" + "\n".join(line if line[0] == "." else f"  /*0010*/  {line} ;" for line in code)
    assert sass.main_loop(listing, "k") == sass.MainLoop({"FFMA": 3, "LDG": 2, "STS": 1, "BRA": 1}, 2.5)


@pytest.mark.long
def test_bench_compares_on_a_gpu_and_only_estimates_offline(cli, net, runner, request):
    cli("tune", net, "--trials", 4, "--runner", runner)
    result = json.loads(cli("bench", net, "--runner", runner, "--json")[1])
    assert all(task["tuned"] > 0 and task["default"] > task["roofline"] for task in result["tasks"])
    assert result["total"]["tuned"] == pytest.approx(sum(task["count"] * task["tuned"] for task in result["tasks"]))
    if request.node.get_closest_marker("gpu"):
        assert result["total"]["vendor"] > 0 and column("records/mine.h5", "kind").count("vendor") == 2
    else:
        assert result["total"]["vendor"] is None
        output = cli("bench", net, "--runner", runner)[1]
        assert "×" not in output and ("estimates" if runner == "offline" else "PyTorch") in output


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *(name for name, _ in attributes)}

    def handle_data(self, data):
        self.text += data + " "


def test_names_stay_text_in_the_page_the_table_and_the_csv(cli, tmp_path):
    path, broken = tmp_path / "r.h5", gt.FunctionTask("broken", gt.Space(GRID), lambda config: {}[HOSTILE])
    gt.tune([bowl_task(HOSTILE, device=HOSTILE), broken], path, 140, strategy="replay-func")
    assert cli("report", path, "-o", tmp_path / "r.html")[0] == 0
    page = Page(tmp_path / "r.html")
    assert "svg" in page.tags and not page.tags & {"script", "src", "href"}
    assert all(
        part in page.text for part in (HOSTILE[:-4], "Dropped tasks", "all 64 trials failed", "exception", "measured")
    )
    assert "\x1b" not in cli("show", path)[1]
    rows = list(csv.DictReader(io.StringIO(cli("show", path, "--csv")[1])))
    assert (
        rows[0]["name"] == "'" + HOSTILE
        and set(json.loads(rows[0]["config"])) == {"a", "b"}
        and rows[1]["seconds"] == ""
    )


@pytest.mark.long
def test_the_latency_curve_falls_from_the_defaults_to_the_total(tmp_path):
    result = gt.tune([gt.Task(DENSE, 3), gt.Task(ADD)], tmp_path / "r.h5", 8, runner="offline")
    trials, seconds = zip(*latency_curve(all_series(read_records(tmp_path / "r.h5"))), strict=True)
    assert trials == tuple(range(1, 9)) and list(seconds) == sorted(seconds, reverse=True)
    assert seconds[0] == pytest.approx(sum(task.count * task.default_seconds for task in result.tasks))
    assert seconds[-1] == pytest.approx(result.total_seconds) and seconds[-1] < seconds[0]


def test_the_report_shows_changes_beyond_noise(cli, tmp_path):
    def tune(path, trials=1, **seconds):
        tasks = [gt.FunctionTask(name, gt.Space(GRID), lambda c, time=time: time) for name, time in seconds.items()]
        gt.tune(
            tasks, tmp_path / path, trials * len(tasks), strategy="replay-func", scheduler="round-robin", batch_size=1
        )

    def report(*options):
        status = cli("report", tmp_path / "new.h5", "-o", tmp_path / "r.html", *options)[0]
        return status, Page(tmp_path / "r.html").text

    tune("old.h5", slower=1, faster=1, same=1)
    tune("new.h5", slower=1.2, faster=0.5, same=1.01)
    assert "nothing to compare" in report("--fail-on-regression", 0)[1]
    against = ("--against", tmp_path / "old.h5")
    status, text = report(*against)
    assert status == 0 and "1 slower, 1 faster, and 1 within noise" in text and "+20.0%" in text
    assert [report(*against, "--fail-on-regression", percent)[0] for percent in (10, 25)] == [3, 0]
    tune("new.h5", 2, slower=0.6, faster=0.5, same=1.01)
    assert "0 slower, 1 faster, and 2 within noise" in report()[1]
    assert cli("report", tmp_path / "new.h5", "-o", tmp_path / "new.h5")[0] == 2


@pytest.mark.long
def test_the_example_of_a_users_kernel_tunes_exports_and_loads(tmp_path):
    code = """
import runpy, sys, numpy as np, gputune as gt
template = runpy.run_path(sys.argv[1])["RowNorm"](256, 1000)
y = gt.load("row_norm_kernels", "offline", strict=True).bind(template)(np.full((256, 1000), 3, "float32"))
print(np.allclose(y, 1000**-0.5))
"""
    assert run_python(code, ROOT / "examples/own_kernel.py", cwd=tmp_path).split()[-1] == "True"
    assert set(column(tmp_path / "row_norm.h5", "failure")) == {""}


@pytest.mark.parametrize("command", [["tasks"], ["plan-checkpoints", "--budget", "1GB"]])
def test_a_path_under_an_unknown_user_is_bad_input(cli, command):
    status, _, errors = cli(*command, "~no-such-user/a.csv")
    assert status == 2 and "leads nowhere" in errors
