"""Kernel runs: offline, over the stand-in for CuPy, and on a GPU where there is one."""

import json
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
from support import ADD, DENSE, Scale, built_in, column

import gputune as gt
from gputune.backend import gpu, nvrtc
from gputune.backend.cache import trim_cache, write_cached
from gputune.core.space import config_key
from gputune.core.target import TARGETS
from gputune.core.trial import Outcome, TrialError
from gputune.runner import jobs, nvml, timing
from gputune.runner.base import Origin
from gputune.runner.check import check_kernel
from gputune.runner.pool import LocalPool, Slot
from gputune.runner.requests import RequestQueue
from gputune.runner.worker import allow
from gputune.tuner.state import TaskState

V100, H100 = ["Tesla V100-SXM2-32GB", 70], ["NVIDIA H100 80GB HBM3", 90]


@pytest.mark.long
def test_tuning_starts_from_the_default_and_names_a_checked_winner(runner, tmp_path):
    result = gt.tune(
        [gt.Task(DENSE, 2, "first"), ADD, gt.Task(DENSE, name="second")], tmp_path / "r.h5", 10, runner=runner
    )
    first, add, second = result.tasks
    assert result.new_trials == 10 and (first.name, second.name, first.config) == ("first", "second", second.config)
    for task in (first, add):
        assert task.evidence == ("estimated" if runner == "offline" else "measured")
        assert 0 < task.seconds <= task.default_seconds and task.check.endswith("whole")
    assert ("retime" in column(tmp_path / "r.h5", "kind")) == (runner == "cuda")
    assert gt.tune([DENSE, ADD], tmp_path / "r.h5", 10, runner=runner).new_trials == 0


@pytest.mark.long
def test_each_failure_is_typed_and_the_run_goes_on(runner, tmp_path):
    failures = ["wrong", "unwritten", "fault", "timeout", "compile", "launch"]
    tasks = [gt.Task(Scale(*failures, name="broken")), gt.Task(Scale("fault", "right"))]
    broken, mixed = gt.tune(tasks, tmp_path / "r.h5", 20, runner=runner, timeout=1).tasks
    assert "all 6 trials failed" in broken.dropped and mixed.config == {"body": "right"}
    rows = zip(*(column(tmp_path / "r.h5", name) for name in ("config", "failure")), strict=True)
    assert {json.loads(config)["body"]: failure for config, failure in rows if failure} == {
        name: name for name in failures
    }


def test_an_unchecked_estimate_never_wins_even_in_a_tie():
    runner = SimpleNamespace(origin=Origin("v100", "estimated"), target=TARGETS["v100"])
    state = TaskState([gt.Task(ADD)], "{}", runner, gt.ReplayFunc(), seed=0)
    unchecked, checked = state.propose(2)
    state.note(unchecked, Outcome(1.0))
    stored = state.note(checked, Outcome(1.0, check="cpu, whole", kernel=state.tunable.render(checked)))
    assert stored.kernel and state.result(gt.Task(ADD)).config == checked


@pytest.mark.long
def test_tensors_too_large_for_the_device_drop_the_task(runner):
    huge, small = gt.tune([gt.Dense((2**19, 2**19), (8, 2**19)), ADD], trials=2, runner=runner).tasks
    assert "too large" in huge.dropped and (huge.trials, small.trials) == (0, 2)


def test_a_large_workload_is_checked_on_a_smaller_shape_and_says_so():
    [task] = gt.tune(gt.Dense((2051, 2048), (2048, 2048)), trials=1, runner="offline").tasks
    assert task.check == "cpu, smaller shape [259, 256] and [256, 256]"


def test_auto_goes_offline_only_without_a_device(standin, monkeypatch, caplog):
    standin(gpus=[])
    monkeypatch.setattr(gpu, "has_nvidia_device", lambda: True)
    for start in (lambda: gt.tune(ADD), gt.load):
        with pytest.raises(gt.Error, match="InsufficientDriver"):
            start()
    monkeypatch.setattr(gpu, "has_nvidia_device", lambda: False)
    [task] = gt.tune(ADD, trials=0).tasks
    assert "no NVIDIA GPU" in caplog.text and (task.device, task.evidence) == ("v100", "default")


def test_a_compiler_without_the_target_is_one_error(monkeypatch):
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 80, 90])
    with pytest.raises(gt.Error, match=r"cannot compile for v100.*nvidia-cuda-nvrtc-cu12"):
        gt.tune(ADD, runner="offline")


@pytest.mark.long
def test_like_gpus_share_the_work_and_unlike_ones_stay_apart(standin, tmp_path, caplog):
    standin(gpus=[V100, H100, V100])
    path = tmp_path / "r.h5"
    gt.tune(ADD, path, 12, runner="cuda")
    assert "GPUs differ" in caplog.text and {uuid[:6] for uuid in column(path, "gpu_uuid")} == {"GPU-01", "GPU-03"}
    assert gt.tune(ADD, path, 2, runner="cuda", devices=[1]).new_trials == 2
    assert set(zip(column(path, "device"), column(path, "target"), strict=True)) == {
        (V100[0], "v100"),
        (H100[0], "h100"),
    }
    with pytest.raises(gt.Error, match="one model"):
        gt.tune(ADD, runner="cuda", devices=[0, 1])
    with pytest.raises(gt.Error, match="no a100 GPU"):
        gt.tune(ADD, runner="cuda", target="a100")


@pytest.mark.long
def test_a_failing_gpu_is_retired_and_no_candidate_is_blamed(standin, tmp_path, caplog):
    standin(gpus=[V100, V100])

    def break_one(event):
        if event.kind == "trial" and event.trials == 2:
            standin(broken=[0])

    result = gt.tune(DENSE, tmp_path / "r.h5", 16, runner="cuda", callback=break_one)
    assert result.new_trials == 16 and set(column(tmp_path / "r.h5", "failure")) == {""} and "retired" in caplog.text
    standin(broken=[0, 1])
    with pytest.raises(gt.Error, match="no working device"):
        gt.tune(ADD, runner="cuda")


@pytest.mark.long
def test_a_run_starts_by_timing_the_winners_again(standin, tmp_path, caplog, cli):
    path = tmp_path / "r.h5"
    before = gt.tune(ADD, path, 8, runner="cuda").tasks[0]
    standin(slowdown=2)
    after = gt.tune(ADD, path, 8, runner="cuda")
    assert (
        after.new_trials == 0
        and after.tasks[0].seconds == pytest.approx(2 * before.seconds)
        and "now takes" in caplog.text
    )
    assert cli("report", path, "-o", tmp_path / "r.html", "--fail-on-regression", 50)[0] == 3


@pytest.mark.long
def test_a_night_with_no_free_memory_loses_nothing(standin, tmp_path, caplog):
    path = tmp_path / "r.h5"
    layer = gt.Dense((1, 512), (260, 512))
    before = gt.tune(layer, path, 2, runner="cuda").tasks[0]
    standin(free=530_000)  # enough for the self-test, and not for the weight
    night = gt.tune(layer, path, 200, runner="cuda", strategy="replay-func")
    assert night.tasks[0].seconds == before.seconds and 16 <= night.new_trials < 50 and "free memory" in caplog.text
    standin(free=10**9)
    after = gt.tune(layer, path, 4, runner="cuda")
    assert after.new_trials == 2 and after.tasks[0].seconds <= before.seconds * 1.001
    assert set(column(path, "failure")) == {"", "busy"}


@pytest.mark.long
def test_a_winner_comes_back_after_it_was_timed_at_a_bad_moment(standin, tmp_path):
    path = tmp_path / "r.h5"
    first = gt.tune(ADD, path, 6, runner="cuda", strategy="replay-func").tasks[0]
    standin(slowdown=10)

    def later_trials_are_less_disturbed(event):
        if event.kind == "round":
            standin(slowdown=3)

    gt.tune(ADD, path, 12, runner="cuda", strategy="replay-func", callback=later_trials_are_less_disturbed)
    assert list(column(path, "seconds")).count(pytest.approx(10 * first.seconds)) >= 1
    standin(slowdown=1)
    gt.tune(ADD, path, 12, runner="cuda")
    assert dict(zip(column(path, "config"), column(path, "seconds"), strict=True))[
        config_key(first.config)
    ] == pytest.approx(first.seconds)


@pytest.mark.long
def test_warm_and_cold_timings_do_not_mix_and_repacking_is_timed_apart(standin, tmp_path):
    class Repacked:
        def ask(self, task, count):
            return [config for config in task.space.configs() if "repacked" in config["variant"]][:1]

        def tell(self, task, config, seconds):
            pass

    conv, path = gt.Conv2d((1, 8, 6, 6), (8, 8, 3, 3)), tmp_path / "r.h5"
    assert [
        gt.tune(conv, path, 2, runner="cuda", cache=cache, strategy=Repacked()).new_trials for cache in ("cold", "warm")
    ] == [2, 2]
    assert set(column(path, "cache")) == {"cold", "warm"}
    assert [seconds > 0 for seconds in column(path, "repack_seconds")] == [
        "repacked" in c for c in column(path, "config")
    ]


@pytest.mark.parametrize("way", ["cubin", "ptx"])
def test_both_ways_of_loading_a_module(cuda, way, monkeypatch):
    device, operator = gpu.Gpu(), built_in(gt.Dense((128, 64), (128, 64)))
    tiles = {"block_m": 256, "block_n": 64, "warp_m": 64, "thread_m": 8, "thread_n": 8, "block_k": 32}
    kernel, case = operator.render(operator.plainest() | tiles | {"stages": 2}), operator.cases()[0]
    if kernel.launches[0].shared_bytes > device.info.target.shared_per_block:
        kernel = operator.render(operator.plainest() | tiles)
    if way == "ptx":  # as on a GPU that is newer than NVRTC
        older = [arch for arch in nvrtc.architectures() if arch < device.info.target.capability]
        if not older:
            pytest.skip("this NVRTC knows no older GPU")
        monkeypatch.setattr(nvrtc, "architectures", lambda: older)
    assert check_kernel(device, kernel, device.load(kernel), case, (0, 0)).arrays["y"].shape == (128, 128)


def test_buffers_rotate_past_l2(standin):
    device = gpu.Gpu()
    array = device.cupy.full((100,), 7, "float32")
    sets = timing.Rotation(device, {"x": array}, cold=True).sets
    assert (len(sets) - 1) * array.nbytes >= 2 * device.info.target.l2_bytes
    assert len({each["x"].data.ptr for each in sets}) == len(sets) and all(
        (each["x"].get() == 7).all() for each in sets
    )
    assert len(timing.Rotation(device, {"x": array}, cold=False).sets) == 1


def test_samples_are_interleaved_and_a_hopeless_candidate_stops_early():
    order = []

    def watch(seconds):
        return SimpleNamespace(
            warm_up=lambda seconds: None, sample=lambda: order.append(seconds) or seconds + len(order) / 100
        )

    fast, slow = timing.time_together([watch(1), watch(2)], 0, samples=3)
    assert order == [1, 2] * 3 and (fast.seconds, slow.seconds, fast.spread) == pytest.approx((1.03, 2.04, 0.02))
    assert timing.time_together([watch(4)], 0, best=1)[0].spread is None and len(order) == 7


def test_a_disturbed_timing_is_taken_again(standin, monkeypatch):
    real = pytest.importorskip("pynvml")
    reasons, processes = iter([0x40, 0, 0] + [0] * 20), [SimpleNamespace(pid=os.getpid())]
    fake = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByPciBusId": lambda bus_id: bus_id,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda handle: next(reasons),
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: processes,
    }
    for name, function in fake.items():
        monkeypatch.setattr(real, name, function)
    monkeypatch.setattr(nvml, "_open", nvml._open.__wrapped__)
    monkeypatch.setattr(jobs, "_claim", jobs.Claim(gpu.Gpu(), None))
    samples = iter([9.0, 1.0, 2.0, 2.0, 2.0])
    watch = SimpleNamespace(warm_up=lambda seconds: None, sample=lambda: next(samples), replay_seconds=1)
    assert jobs.time_undisturbed([watch], jobs.Policy(1), 1, None) == ([timing.Timing(1.0, None, 1)], "")
    processes += [SimpleNamespace(pid=0)] * 2
    assert "another process" in jobs.time_undisturbed([watch], jobs.Policy(1), 1, None)[1]


def test_the_queue_orders_by_priority_and_arrival_with_a_frozen_clock(monkeypatch):
    for name in ("time", "monotonic", "perf_counter", "time_ns", "monotonic_ns"):
        monkeypatch.setattr(time, name, lambda: 0)
    queue = RequestQueue()

    def put_many(thread):
        for number in range(200):
            queue.put({"thread": thread, "number": number}, priority=number % 3)  # dicts cannot be ordered

    threads = [threading.Thread(target=put_many, args=(thread,)) for thread in range(16)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    tickets = [queue.get() for _ in range(3200)]
    assert len({ticket.arrival for ticket in tickets}) == 3200
    for thread in range(16):
        served = [ticket.payload["number"] for ticket in tickets if ticket.payload["thread"] == thread]
        assert served == sorted(range(200), key=lambda number: -(number % 3))


def test_queued_time_is_free_and_a_killed_worker_is_replaced():
    def job(limit, seconds):
        allow(limit)
        time.sleep(seconds)
        return os.getpid()

    pool = LocalPool([Slot("only")])
    try:
        slow, queued, hung, after = (
            pool.submit(job, *arguments) for arguments in ((60, 1.5), (1, 0), (0.1, 60), (60, 0))
        )
        assert slow.result() == queued.result() != after.result()
        with pytest.raises(TrialError, match="timeout"):
            hung.result()
    finally:
        pool.close()


def test_a_job_whose_worker_is_killed_from_outside_runs_again(tmp_path):
    def job(marker):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return "done"

    pool = LocalPool([Slot("only")])
    try:
        assert pool.submit(job, tmp_path / "marker").result() == "done"
    finally:
        pool.close()


def test_the_cache_is_trimmed_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTUNE_CACHE", str(tmp_path))
    kernel = Scale("right").render({"body": "right"})
    cubin = nvrtc.build(kernel, TARGETS["a100"]).cubin
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert nvrtc.build(kernel, TARGETS["a100"]).cubin == cubin

    files = [tmp_path / name for name in ("mine.txt", "a" * 32 + ".so", "b" * 32 + ".so")]
    for age, path in enumerate(files):
        path.write_bytes(bytes(700_000))
        os.utime(path, (age, age))
    monkeypatch.setenv("GPUTUNE_CACHE_MB", "1")
    trim_cache()
    assert [path.exists() for path in files] == [True, False, True]


def test_writing_to_the_cache_trims_it_now_and_then(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUTUNE_CACHE", str(tmp_path))
    monkeypatch.setenv("GPUTUNE_CACHE_MB", "0")
    (old := tmp_path / ("a" * 32 + ".so")).write_bytes(b"old")
    os.utime(old, (0, 0))
    write_cached(new := tmp_path / ("0" * 32 + ".so"), b"new")
    assert list(tmp_path.iterdir()) == [new]
