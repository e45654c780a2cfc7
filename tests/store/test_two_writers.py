"""Two runs on a network folder, whose locks do not reach from one machine to the other."""

import errno
import fcntl
import os
import threading

import pytest
from support import column

import gputune as gt
from gputune.store import hdf5, lock
from gputune.store.file import RecordFile
from gputune.store.record import Record


@pytest.fixture(params=["grants all", "refuses all"])
def file(request, tmp_path, monkeypatch):
    def flock(*args):
        if request.param == "refuses all":
            raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    file = RecordFile(tmp_path / "r.h5")
    file.open()
    return file


def test_the_second_writer_waits(file):
    def write(name):
        own = RecordFile(file.path)
        for number in range(10):
            own.append([Record(f"{name}{number}", "", "")])
            own.publish()

    threads = [threading.Thread(target=write, args=name) for name in "abc"]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert sorted(column(file.path, "workload")) == [f"{name}{number}" for name in "abc" for number in range(10)]


def test_the_marker_of_a_run_that_was_killed_elsewhere_expires(file, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LOCK_SECONDS", 0.2)
    (tmp_path / "r.h5.writer").write_text(f"{os.getpid()}\nanother-machine\n")
    file.append([Record("a", "", "")])
    file.publish()
    assert column(file.path, "workload") == ["a"] and not (tmp_path / "r.h5.writer").exists()


def test_a_writer_that_stood_still_undoes_nothing(file, monkeypatch):
    def overtake():
        other = RecordFile(file.path)
        other.append([Record("b", "", "")])
        other.publish()

    def paused(table, encode=hdf5.encode):
        monkeypatch.setattr(hdf5, "encode", encode)
        (thread := threading.Thread(target=overtake)).start()
        thread.join()
        return encode(table)

    file.append([Record("a", "", "")])
    monkeypatch.setattr(lock, "LOCK_SECONDS", 0.2)
    monkeypatch.setattr(hdf5, "encode", paused)
    with pytest.raises(gt.Error, match="another run took over"):
        file.publish()
    assert column(file.path, "workload") == ["a", "b"]
