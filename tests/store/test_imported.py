"""Kernel Tuner's caches and T4 results."""

import gzip
import json

import pytest

import gputune as gt

KNOBS = {"x": range(1, 21), "y": range(1, 21)}


def milliseconds(config):
    return 1 + (config["x"] - 13) ** 2 + (config["y"] - 6) ** 2 + config["x"] / 100


def entries():
    configs = [{"x": x, "y": y, "width": 15} for x in KNOBS["x"] for y in KNOBS["y"]]
    return [config | {"time": milliseconds(config)} for config in configs]


def open_cache(listed):
    """As a run leaves it that is still going."""
    head = {"device_name": "local", "kernel_name": "bowl", "tune_params_keys": ["x", "y", "width"], "cache": {}}
    lines = (f'\n"{index}": {json.dumps(entry)},' for index, entry in enumerate(listed))
    return json.dumps(head, indent="")[:-3] + "".join(lines)


def closed_cache(listed):
    return open_cache(listed).removesuffix(",") + "}\n}"


def t4(metadata=None, **result):
    result = {"configuration": {"x": 1}, "times": {}, "invalidity": "correct", "correctness": 1} | result
    return json.dumps({"metadata": metadata, "results": [result]})


def timed(value, unit=""):
    return [{"name": "GFLOP/s", "value": 7, "unit": ""}, {"name": "time", "value": value, "unit": unit}]


@pytest.fixture
def imported(tmp_path):
    def load(text, name="theirs.json"):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        gt.merge([tmp_path / name], tmp_path / "r.h5")
        return gt.load_trials(tmp_path / "r.h5")

    return load


def test_a_cache_is_imported_once_however_its_run_ended(imported, caplog):
    listed = entries()[:5]
    assert imported(open_cache([])) == []
    assert len(imported(open_cache(listed[:3])[:-9])) == 2 and "last line" in caplog.text
    assert len(imported(open_cache(listed[:3]))) == 3
    assert len(imported(open_cache(listed[:4])[:-1])) == 4
    assert len(imported(closed_cache(listed))) == 5
    rows = imported(closed_cache(listed), "renamed.json.gz")
    assert [row["seconds"] for row in rows] == [entry["time"] / 1000 for entry in listed]
    assert {(row["task"], row["evidence"], row["is_winner"]) for row in rows} == {("bowl", "imported", False)}


def test_failures_stay_failures(imported):
    errors = [{"time": "CompilationFailedConfig"}, {"time": 1e20}, {"time": 1, "energy": "RuntimeFailedConfig"}]
    errors += [{"__error__": "InvalidConfig"}]
    rows = imported(closed_cache([{"x": x, "y": 1, "width": 1} | error for x, error in enumerate(errors)]))
    assert [row["failure"] for row in rows] == ["compile", "fault", "fault", "launch"]
    assert {row["seconds"] for row in rows} == {None}


@pytest.mark.parametrize(
    ("text", "seconds", "failure"),
    [
        (t4(measurements=timed(2, "ms")), 2e-3, None),
        (t4({"timeunit": "microseconds"}, measurements=timed(2)), 2e-6, None),
        (t4({"timeunit": "miliseconds"}, measurements=timed(2, "s")), 2, None),
        (t4({"timeunit": "Nanoseconds"}, times={"runtimes": [1, 3]}), 2e-9, None),
        (t4(measurements=timed(2, "ms"), invalidity="timeout"), None, "timeout"),
        (t4(measurements=timed(2, "ms"), correctness=0), None, "wrong"),
        (t4(measurements=timed("CompilationFailedConfig")), None, "compile"),
    ],
    ids=range(7),
)
def test_t4_results(imported, text, seconds, failure):
    [row] = imported(text)
    assert (row["seconds"], row["failure"]) == (seconds, failure)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (t4(measurements=timed(2)), "value has no unit"),
        (t4(measurements=timed(2, "cycles")), "unknown unit 'cycles'"),
        (t4(measurements=timed(-2, "ms")), "above 0"),
        (t4(invalidity="odd"), "invalidity must be one of"),
        (t4(configuration={"x": {}}, invalidity="compile"), "knob 'x'"),
        (t4()[:-9], "not valid JSON"),
        (open_cache(entries()[:3]).replace('"1":', "1"), "not valid JSON"),
        (closed_cache([{"x": 1, "time": 1}]), "cache.0.y is missing"),
        ('{"KernelSpecification": {}}', "a problem to tune"),
        ("[]", "must be an object"),
    ],
    ids=range(10),
)
def test_bad_results_are_named_and_change_nothing(imported, tmp_path, text, message):
    with pytest.raises(gt.Error, match=rf"theirs\.json.*{message}"):
        imported(text)
    assert not (tmp_path / "r.h5").exists()


def bowl(calls, knobs=KNOBS):
    return gt.FunctionTask("bowl", gt.Space(knobs), lambda c: calls.append(c) or milliseconds(c), retime=False)


def test_their_best_in_our_space_is_tried_first_and_only_our_times_count(imported, tmp_path):
    imported(closed_cache(entries()))
    calls = []
    [task] = gt.tune(bowl(calls, KNOBS | {"x": range(1, 11), "z": [0]}), tmp_path / "r.h5", trials=3).tasks
    assert calls[0] == {"x": 10, "y": 6, "z": 0} and {config["x"] for config in calls} == {10}
    assert (task.trials, task.seconds) == (3, milliseconds(calls[0]))


def test_values_that_ktt_wrote_as_text_are_ours(imported, tmp_path):
    imported(t4(configuration={"x": "13", "y": "6.000000", "z": "1", "w": "2"}, measurements=timed(2, "ms")))
    calls = []
    gt.tune(bowl(calls, KNOBS | {"z": [False, True], "w": ["1", "2"]}), tmp_path / "r.h5", trials=1)
    assert json.dumps(calls[0], sort_keys=True) == '{"w": "2", "x": 13, "y": 6, "z": true}'


@pytest.mark.long
def test_the_search_learns_from_the_rest(tmp_path):
    (tmp_path / "c.json").write_text(closed_cache(entries()))
    calls = []
    gt.tune(bowl(calls), trials=8, warm_start=[tmp_path / "c.json"])
    assert calls[0] == {"x": 13, "y": 6} and sum(milliseconds(config) < 20 for config in calls[3:]) >= 4


def test_results_for_other_knobs_get_a_warning(tmp_path, caplog):
    (tmp_path / "c.json").write_text(closed_cache(entries()))
    gt.tune(bowl([], KNOBS | {"z": [0, 1]}), trials=1, strategy="replay-func", warm_start=[tmp_path / "c.json"])
    assert "No task has the knobs of the results for bowl" in caplog.text


@pytest.mark.long
def test_imported_rows_reach_no_winner_export_or_report(imported, tmp_path, cli):
    records, page = tmp_path / "r.h5", tmp_path / "r.html"
    imported(closed_cache(entries()))
    assert "only imported results" in cli("show", records)[1]
    assert cli("export", records, "-o", tmp_path / "out")[0] == 2
    assert cli("report", records, "-o", page)[0] == 0 and "bowl" not in page.read_text()
    gt.tune(bowl([]), records, trials=3)  # a thousand times slower, on a device of the same name
    status, printed, _ = cli("report", records, "-o", page, "--fail-on-regression", 1, "--json")
    assert status == 0 and json.loads(printed)["changes"] == []


def test_records_are_written_as_t4_and_read_back(imported, tmp_path, cli):
    task = gt.FunctionTask("inverse", gt.Space({"x": [0, 2, 4]}), lambda config: 1 / config["x"], retime=False)
    gt.tune(task, tmp_path / "ours.h5", strategy="replay-func")
    printed = cli("show", tmp_path / "ours.h5", "--t4")[1]
    for result in json.loads(printed)["results"]:
        assert result.keys() >= {"configuration", "times", "invalidity", "correctness"}
        assert result["invalidity"] == ("correct" if result["configuration"]["x"] else "runtime")
    assert {row["x"]: row["seconds"] for row in imported(printed)} == {0: None, 2: 0.5, 4: 0.25}
