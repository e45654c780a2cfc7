"""The record file, under kills, full disks, damage and company."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import h5py
import pytest
from support import ROOT, bowl_task, column, python, run_python, wait_for

import gputune as gt
from gputune.store import journal
from gputune.store.file import RecordFile, read_records
from gputune.store.hdf5 import encode
from gputune.store.record import COLUMNS, Record
from gputune.store.series import all_series

RUN = """
import sys, time, gputune as gt, gputune.store.file as store
store.PUBLISH_SECONDS, store.PUBLISH_SHARE = 0.03, 1
path, calls, trials, name = sys.argv[1:]
def measure(config):
    with open(calls, "a") as file:
        print(config["a"], file=file)
    time.sleep(0.002)
    return 1.0 + config["a"]
task = gt.FunctionTask(name, gt.Space({"a": range(5000)}), measure, retime=False)
gt.tune(task, path, int(trials), strategy="replay-func")
"""


def tune(path, trials=10, **keywords):
    return gt.tune(bowl_task(retime=False, **keywords), path, trials, strategy="replay-func")


def saved(path):
    return [config["a"] for series in all_series(read_records(path)) for config, _ in series.trials()]


def test_every_column_is_documented_and_readable_with_plain_h5py(tmp_path):
    name = "naïve <b>\n名前"
    result = tune(tmp_path / "r.h5", name=name)
    assert min(column(tmp_path / "r.h5", "seconds")) == result.tasks[0].seconds
    assert json.loads(column(tmp_path / "r.h5", "layers")[0]) == [name]
    with h5py.File(tmp_path / "r.h5") as file:
        assert file.attrs["format"] == 2 and set(file["records"]) == set(COLUMNS)
    assert all(f"`{name}`" in (ROOT / "docs/records.md").read_text() for name in COLUMNS)
    assert {path.name for path in tmp_path.iterdir()} <= {"r.h5", "r.h5.lock"}


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_opens_whole_and_takes_more(tmp_path, cli, version):
    shutil.copytree(ROOT / f"tests/data/format{version}", tmp_path, dirs_exist_ok=True)
    (tmp_path / "journal.txt").rename(tmp_path / "records.h5.journal")
    shown = json.loads(cli("show", tmp_path / "records.h5", "--json")[1])["tasks"]
    expected = json.loads((tmp_path / "expected.json").read_text())["tasks"]
    assert [{key: task[key] for key in wanted} for task, wanted in zip(shown, expected, strict=True)] == expected
    before = read_records(tmp_path / "records.h5")
    tune(tmp_path / "records.h5", name="more")
    after = read_records(tmp_path / "records.h5")
    assert all(repr(before.record(row)) == repr(after.record(row)) for row in range(len(before)))
    assert cli("report", tmp_path / "records.h5", "-o", tmp_path / "r.html")[0] == 0


@pytest.mark.long
def test_kills_lose_nothing_that_was_saved(tmp_path):
    path, calls, rng = tmp_path / "r.h5", tmp_path / "calls", random.Random(0)
    kept = []
    for last in [False] * 6 + [True]:
        calls.write_text("")
        process = python(RUN, path, calls, 900, "t")
        if not last:
            wait_for(calls.read_text)
            time.sleep(rng.uniform(0, 0.15))
            process.kill()
        process.communicate()
        tried, now = [int(line) for line in calls.read_text().split()], saved(path)
        assert now[: len(kept)] == kept and not set(tried) & set(kept)
        assert len(set(tried) - set(now)) <= 32
        assert len(column(path, "id")) <= len(now)
        kept = now
    assert len(kept) == len(set(column(path, "config"))) == 900


@pytest.mark.long
def test_two_runs_and_an_open_reader_share_a_file(tmp_path):
    path = tmp_path / "r.h5"
    tune(path)
    with h5py.File(path) as notebook:
        runs = [python(RUN, path, tmp_path / "calls", 300, name) for name in "xy"]
        while any(run.poll() is None for run in runs):
            assert len(read_records(path)) >= 10
            time.sleep(0.05)
        assert [run.communicate()[1] for run in runs] == ["", ""] and len(notebook["records/id"]) == 10
    assert len(set(column(path, "id"))) == 610


def test_a_torn_journal_line_is_dropped_and_earlier_damage_is_reported(tmp_path):
    path, log = tmp_path / "r.h5", tmp_path / "r.h5.journal"
    file = RecordFile(path)
    file.open()
    file.append([Record("{}", "d", "measured")])
    log.write_bytes(log.read_bytes() + log.read_bytes()[:40])
    assert len(read_records(path)) == 1
    file.append([Record("{}", "d", "measured")])
    assert len(journal.read(log)) == 2
    log.write_bytes(log.read_bytes().replace(b"measured", b"measurex", 1))
    with pytest.raises(gt.Error, match="damaged in line 1"):
        read_records(path)


def foreign(path):
    with h5py.File(path, "w") as file:
        file["weights"] = [1, 2]


def newer(path):
    with h5py.File(path, "r+") as file:
        file.attrs["format"] = 99


def flipped(path):
    with h5py.File(path) as file:
        at = file["records/seconds"].id.get_chunk_info(0).byte_offset + 20
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def rewritten(path):
    with h5py.File(path, "r+") as file:
        file["records/seconds"][3] = 1e-9  # with valid checksums of HDF5's own


def test_no_flipped_bit_is_misread(tmp_path):
    path, rng = tmp_path / "r.h5", random.Random(0)
    tune(path)
    data, good, refused = path.read_bytes(), encode(read_records(path)), 0
    for _ in range(60):
        spoilt = bytearray(data)
        spoilt[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.write_bytes(spoilt)
        try:
            assert encode(read_records(path)) == good
        except gt.Error:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (rewritten, "do not match its checksum"),
        (foreign, "another program"),
        (newer, "newer"),
        (flipped, "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "damaged"),
        (lambda path: path.write_text("notes"), "not HDF5"),
        (lambda path: path.write_text(""), "empty"),
    ],
)
def test_a_bad_file_is_named_and_left_as_it_was(tmp_path, spoil, message):
    path = tmp_path / "r.h5"
    tune(path), tune(tmp_path / "good.h5")
    spoil(path)
    before = path.read_bytes()
    for use in (
        lambda: tune(path, 20),
        lambda: gt.merge([tmp_path / "good.h5"], path),
        lambda: gt.load(path, "offline"),
    ):
        with pytest.raises(gt.Error, match=message):
            use()
    assert path.read_bytes() == before


@pytest.mark.long
@pytest.mark.parametrize("limit", [3000, 12000])
def test_a_full_disk_is_named_and_loses_nothing_saved(tmp_path, limit):
    path = tmp_path / "r.h5"
    tune(path)
    before = path.read_bytes()
    code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n{RUN}"
    errors = python(code, path, "/dev/null", 2000, "t").communicate()[1]
    assert "cannot write records" in errors and "File too large" in errors and path.read_bytes() == before
    count = len(read_records(path))
    assert tune(path, 20).new_trials == 10 and len(column(path, "id")) == count + 10


def test_a_read_only_folder_is_named_and_can_be_read(tmp_path):
    tune(tmp_path / "r.h5")
    tmp_path.chmod(0o555)
    code = """
import os, gputune as gt
from support import bowl_task
from gputune.store.file import read_records
gt.tune(bowl_task(), trials=1, strategy="replay-func")  # imports, while they are still allowed
if os.geteuid() == 0:  # root may write anywhere
    os.chroot("."); os.setuid(65534)
print(len(read_records("r.h5")))
for name in ("r.h5", "new.h5"):
    try: gt.tune(bowl_task(), name, 20)
    except gt.Error as error: print(error)
"""
    try:
        count, old, new = run_python(code, cwd=tmp_path).splitlines()
    finally:
        tmp_path.chmod(0o755)
    assert count == "10" and "read-only" in old and "Permission denied" in new


def test_links_and_modes_survive(tmp_path):
    tune(tmp_path / "real.h5")
    (tmp_path / "real.h5").chmod(0o640)
    (tmp_path / "link.h5").symlink_to("real.h5")
    tune(tmp_path / "link.h5", 20)
    assert (tmp_path / "link.h5").is_symlink() and len(column(tmp_path / "real.h5", "id")) == 20
    assert (tmp_path / "real.h5").stat().st_mode & 0o777 == 0o640


def test_merge_is_idempotent_and_keeps_devices_apart(tmp_path, cli):
    a, b, merged = (tmp_path / name for name in ("a.h5", "b.h5", "all.h5"))
    best = {"x": tune(a, device="x").tasks[0].seconds, "y": tune(b, 7, device="y", scale=2).tasks[0].seconds}
    gt.merge([a], merged)
    gt.merge([b, b], merged)
    once = merged.read_bytes()
    assert cli("merge", merged, b, a, "-o", merged)[0] == 0 and merged.read_bytes() == once
    assert {task["device"]: task["seconds"] for task in json.loads(cli("show", merged, "--json")[1])["tasks"]} == best
    assert len(column(merged, "id")) == 17


def children(parent):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            found += [int(stat.parent.name)] * (int(stat.read_text().rpartition(")")[2].split()[1]) == parent)
        except OSError:
            continue
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.long
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "time"])
def test_a_stopped_run_saves_prints_and_leaves_no_process(tmp_path, how):
    path = tmp_path / "r.h5"
    (tmp_path / "net.csv").write_text("op,input,weight\ndense,96x256,96x256\n")
    limit = "4s" if how == "time" else "1h"
    run = python(
        "import gputune.__main__",
        "tune",
        tmp_path / "net.csv",
        "--records",
        path,
        "--time",
        limit,
        "--runner",
        "offline",
    )
    workers = wait_for(lambda: children(run.pid))
    if how != "time":
        wait_for(lambda: len(read_records(path)))
        run.send_signal(getattr(signal, how))
    output, errors = run.communicate(timeout=60)
    assert "dense 96x256 96x256" in output and ("time limit" if how == "time" else "interrupted") in errors
    assert "Traceback" not in errors and not (tmp_path / "r.h5.journal").exists()
    assert how == "time" or (run.returncode == 1 and column(path, "id"))
    assert not any(map(is_running, workers))


def test_workers_die_with_their_parent_even_inside_a_kernel():
    code = """
import gputune as gt, gputune.runner.worker as worker, multiprocessing.connection as connection
from support import Scale
poll = connection.Connection.poll
def announce(self, limit):
    if limit > 3000: print("running", flush=True)
    return poll(self, limit)
connection.Connection.poll = announce
gt.tune(gt.Task(Scale("timeout")), runner="offline", timeout=3600)
"""
    run = python(code)
    assert run.stdout.readline() == "running\n"
    workers = children(run.pid)
    os.kill(run.pid, signal.SIGKILL)
    run.communicate(timeout=60)
    assert workers and wait_for(lambda: not any(map(is_running, workers)), 30)
