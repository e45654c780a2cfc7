"""Nothing beside the records is more open than they are, and an export says nothing of where it was made."""

import getpass
import os
import socket
import stat
import sys
from pathlib import Path

import pytest
from own_kernels import SAXPY, saxpy
from support import ADD, column

import gputune as gt
from gputune.backend.cache import cache_folder
from gputune.store.file import RecordFile
from gputune.store.record import Record
from gputune.tools.report.privacy import write_page


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """The mode and group that each file has when its contents are synced."""
    found, fsync, umask = {}, os.fsync, os.umask(0o022)

    def watching(descriptor):
        found.update({p.name: (stat.S_IMODE(p.stat().st_mode), p.stat().st_gid) for p in tmp_path.iterdir()})
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watching)
    yield found
    os.umask(umask)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_the_files_beside_the_records_have_their_readers(mode, seen, tmp_path):
    file, group = RecordFile(tmp_path / "r.h5"), 54321 if os.geteuid() == 0 else os.getgroups()[-1]
    file.open()
    file.append([Record("a", "", "")])  # so that the journal and the lock are there already
    (tmp_path / "r.h5.tmp").write_text("left by a kill")
    os.chown(file.path, -1, group)
    file.path.chmod(mode)
    file.append([Record("b", "", "")])
    file.publish()
    assert {name: each for name, (each, _) in seen.items()} == dict.fromkeys(
        ("r.h5", "r.h5.journal", "r.h5.lock", "r.h5.writer", "r.h5.tmp"), mode
    )
    assert {seen[name][1] for name in ("r.h5", "r.h5.journal", "r.h5.tmp")} == {group}


def test_a_group_that_cannot_be_kept_gains_nothing(tmp_path, monkeypatch):
    if os.geteuid():
        pytest.skip("only root can give a file to a group that it is not in")
    file = RecordFile(tmp_path / "r.h5")
    file.open()
    os.chown(file.path, -1, 54321)
    file.path.chmod(0o660)
    monkeypatch.setattr(os, "chown", lambda *args: (_ for _ in ()).throw(PermissionError()))
    file.append([])
    assert stat.S_IMODE((tmp_path / "r.h5.journal").stat().st_mode) == 0o600


def test_a_merged_file_has_its_most_private_sources_readers(seen, tmp_path):
    for name, mode in (("a.h5", 0o644), ("b.h5", 0o400)):
        RecordFile(tmp_path / name).open()
        (tmp_path / name).chmod(mode)
    gt.merge([tmp_path / "a.h5", tmp_path / "b.h5"], tmp_path / "all.h5")
    assert stat.S_IMODE((tmp_path / "all.h5").stat().st_mode) == 0o600


@pytest.mark.parametrize("modes", [(0o604, 0o640), (0o640, 0o604)])
def test_what_only_a_group_may_read_is_not_opened_to_everybody(modes, tmp_path):
    sources = [tmp_path / "a.h5", tmp_path / "b.h5"]
    for source, mode in zip(sources, modes, strict=True):
        RecordFile(source).open()
        source.chmod(mode)
    gt.merge(sources, tmp_path / "all.h5")
    write_page(tmp_path / "all.html", "<!doctype html>", sources)
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("all.h5", "all.html")] == [0o640, 0o640]


def test_a_private_export_and_a_new_cache_are_never_open(seen, tmp_path, monkeypatch):
    gt.tune(ADD, tmp_path / "r.h5", 1, runner="offline")
    (tmp_path / "k").mkdir(0o700)
    gt.export(tmp_path / "r.h5", tmp_path / "k")
    assert [mode for name, (mode, _) in seen.items() if name.lstrip(".")[0] == "k"] == [0o700, 0o700]
    monkeypatch.setenv("GPUTUNE_CACHE", str(tmp_path / "cache"))
    assert stat.S_IMODE(cache_folder().stat().st_mode) == 0o700


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["-lineinfo"], ["-G"]])
def test_an_export_names_no_host_user_gpu_or_folder(flags, standin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.cuh").write_text("__device__ int own() { return 1; }\n")
    source = f'#include <cuda_fp16.h>\n#include "{tmp_path}/own.cuh"\n#include <cuda/atomic>\n' + SAXPY
    source += "__global__ void asserts(int* x) { *x = cuda::atomic_ref<int>(*x).load(cuda::memory_order(x[1])); }\n"
    records, kernel = tmp_path / "r.h5", saxpy(tmp_path, source, blocks=[64], flags=flags)
    standin(replay_once=True)
    gt.tune(ADD, records, 1, runner="cuda")
    gt.tune(kernel, records, 1, runner="offline")
    if flags == ["-G"]:
        with pytest.raises(gt.Error, match="tuned with -G"):
            gt.export(records, tmp_path / "k")
        return
    gt.export(records, folder := tmp_path / "k")
    assert {*column(folder / "records.h5", "host"), *column(folder / "records.h5", "gpu_uuid")} == {""}
    texts = {path.name: path.read_bytes().decode("latin-1") for path in folder.iterdir() if path.suffix != ".h5"}
    texts["records.h5"] = "".join(column(folder / "records.h5", "kernel"))
    private = (socket.gethostname(), f"/{getpass.getuser()}/", "GPU-0", str(tmp_path), str(Path(sys.prefix)))
    assert [(name, word) for name, text in texts.items() for word in private if word in text] == []
