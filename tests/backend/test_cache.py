"""A damaged file in the compile cache is built again."""

import shutil
import sys

import pytest
from support import ADD, built_in, run_python

import gputune as gt
from gputune.backend import cache, nvrtc
from gputune.backend.host.device import HostModule, host_runtime
from gputune.core.target import TARGETS
from gputune.core.trial import TrialError

DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "a bit near the start": lambda data: data[:30] + bytes([data[30] ^ 1]) + data[31:],
    "a bit near the end": lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("how", DAMAGE)
def test_each_of_a_cubins_files_is_restored(folder, how):
    kernel = built_in(ADD).render(built_in(ADD).default())
    binary = nvrtc.build(kernel, TARGETS["v100"])
    binary.file(kernel)
    whole = contents(folder)
    assert {path.suffix for path in whole} == {".compiled", ".cubin", ".cu"}
    for path, data in whole.items():
        path.write_bytes(DAMAGE[how](data))
        again = nvrtc.build(kernel, TARGETS["v100"])
        again.file(kernel)
        assert again == binary and contents(folder) == whole


def test_a_library_is_rebuilt_only_if_it_is_damaged(folder):
    code = """
from gputune.backend.cache import find_compiler, load_library
print(load_library(find_compiler("CC", ["cc"]), "int answer(void) { return 42; }", ".c").answer())
"""
    run_python(code)
    [(path, whole)] = contents(folder).items()
    first = path.stat().st_ino
    assert run_python(code) == "42\n" and path.stat().st_ino == first
    for damage in DAMAGE.values():
        path.write_bytes(damage(whole))
        assert run_python(code) == "42\n" and path.read_bytes() == whole


def test_a_whole_file_under_another_name_is_damaged(folder):
    cache.write_sealed(one := cache.cache_path(".so", 1), b"one")
    other = shutil.copy(one, cache.cache_path(".so", 2))
    assert (cache.read_sealed(one), cache.read_sealed(other)) == (b"one", None)


@pytest.mark.long
def test_a_damaged_cache_fails_no_trial_and_no_plan(folder):
    code = """
import gputune as gt
[task] = gt.tune(gt.BroadcastAdd((8,), (8,)), None, 1, runner="offline").tasks
print(task.seconds is not None, gt.plan_checkpoints([gt.Stage(1, 2, 4, 8)], 0, 100, "c").seconds)
"""
    run_python(code)
    for path, data in contents(folder).items():
        path.write_bytes(DAMAGE["cut short"](data))
    assert run_python(code) == "True 3.0\n"


def test_only_the_sources_own_fault_fails_a_trial(tmp_path, monkeypatch):
    host_runtime()
    with pytest.raises(TrialError, match="undefined symbol"):
        HostModule('extern "C" void absent(); extern "C" __global__ void k(float* y) { absent(); }', ["k"])
    (tmp_path / "full.py").write_text("raise SystemExit('ld: final link failed: No space left on device')")
    monkeypatch.setenv("CXX", f"{sys.executable} {tmp_path / 'full.py'}")
    with pytest.raises(gt.Error, match=r"cannot write to the compile cache .* No space left"):
        HostModule('extern "C" __global__ void k(float* y) {}', ["k"])
