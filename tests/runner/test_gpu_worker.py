"""What a GPU worker does around a candidate: its references, its time limits and what it asks of the driver."""

import gc
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support import ADD, DENSE, Scale, assert_close, built_in, column, random_inputs, to_device

import gputune as gt
from gputune.backend import driver, gpu, nvrtc
from gputune.core.target import TARGETS
from gputune.runner import jobs, nvml, timing
from gputune.runner.cases import CaseStore
from gputune.runner.check import check_kernel
from gputune.runner.worker import call_in_worker
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.user import UserKernel


@pytest.fixture
def trial(standin, monkeypatch):
    """Runs a workload's default config as a worker would, in this process."""
    monkeypatch.setattr(jobs, "_claim", None)
    jobs.claim_gpu(0)
    gc.collect()

    def run(workload):
        operator = built_in(workload)
        kernel = operator.render(operator.default())
        candidate = jobs.Candidate(operator.default(), kernel, nvrtc.build(kernel, jobs.claimed().gpu.info.target))
        [outcome] = jobs.measure(operator, [candidate], jobs.Policy(10), 1, None)
        assert outcome.check == "gpu, whole"

    return run


def test_after_a_tasks_first_trial_only_verdicts_cross_the_bus(trial, monkeypatch):
    counts, add = gpu.import_cupy().counts, gt.BroadcastAdd((100, 1000), (1000,))
    trial(add), trial(DENSE)
    monkeypatch.setattr(BuiltInKernel, "cases", None)
    before = counts["transferred"]
    trial(add)
    assert 0 < counts["transferred"] - before < 1000


def test_references_give_way_when_they_fill_the_gpu(trial, standin):
    first, second = gt.BroadcastAdd((100, 1000), (1000,)), gt.BroadcastAdd((100, 1000), (1,))
    trial(first)
    standin(memory=3_000_000)  # a task's cases take 2.4 MB, and its buffers with a piece of reference 1.7 MB
    trial(second), trial(first)


def test_the_device_keeps_its_share_and_no_more(standin):
    device = gpu.Gpu()
    small, other, large = (built_in(gt.BroadcastAdd((size,), (1,))) for size in (1000, 1001, 3000))
    store, counts = CaseStore(device, 40_000), device.cupy.counts
    assert [device.holds(store.cases(one)[0].expected) for one in (small, other, large)] == [True, True, False]
    assert 24_000 < counts["allocated"] < 25_000


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
def test_tuning_and_calls_need_no_compiler_of_cupys(standin, tmp_path):
    standin(nvrtc=13)
    with pytest.raises(Exception, match="gpu-architecture"):
        gpu.import_cupy().zeros((4,), "f")
    gt.tune([DENSE, ADD], tmp_path / "r.h5", 2, runner="cuda")
    assert set(column(tmp_path / "r.h5", "failure")) == {""}
    inputs = random_inputs(DENSE)
    x, out = to_device("cuda", inputs["x"].T.copy()).T, to_device("cuda", np.zeros((36, 24), "f"))
    w, bias = to_device("cuda", inputs["w"]), to_device("cuda", inputs["bias"])
    gt.load(tmp_path / "r.h5", "cuda").dense(x, w, bias, activation="relu", out=out.T)
    assert_close(out.get().T, DENSE.reference(inputs))


@pytest.mark.long
def test_slow_set_up_does_not_count_against_a_candidate(standin):
    standin(first_launch_seconds={"copy": 2})
    [task] = gt.tune(gt.Task(Scale("right")), trials=1, runner="cuda", timeout=1).tasks
    assert task.config == {"body": "right"}


def test_a_stopwatch_keeps_the_buffers_that_its_graph_uses(standin):
    device = gpu.Gpu.claim(0)
    watch = timing.Stopwatch(device, [lambda array=device.empty((8,), "float32"): device.arrays.fill(array, 0)])  # noqa: B008
    gc.collect()
    assert watch.sample() > 0


def test_a_shared_functions_memory_limit_is_never_lowered(cuda):
    device, template = gpu.Gpu(), UserKernel(Scale("right"), TARGETS["v100"])
    kernel = template.render(template.default())
    large, small = (replace(kernel, launches=[replace(kernel.launches[0], shared_bytes=n)]) for n in (60_000, 64))
    launcher = device.load(large)
    device.load(small)
    check_kernel(device, large, launcher, template.cases()[0], (0, 0))


def test_a_uuid_with_a_zero_byte_is_whole(standin):
    standin(uuid="0102000405060708090a0b0c0d0e0f10")
    assert jobs.find_gpus()[0].uuid == "GPU-01020004-0506-0708-090a-0b0c0d0e0f10"


def test_the_driver_agrees_with_cupy(cuda):
    device = gpu.Gpu()
    device.empty((4,), "float32")
    assert driver.device_uuid(device.info.bus_id).hex() == device.info.uuid[4:].replace("-", "")
    assert driver.has_context(device.info.bus_id)


@pytest.mark.long
@pytest.mark.parametrize(
    ("listed", "parent_uses_gpu", "disturbed"), [(1, False, False), (2, False, True), (2, True, False), (3, True, True)]
)
def test_in_a_container_the_parent_is_no_stranger(standin, listed, parent_uses_gpu, disturbed):
    def job():
        # NVML gives the host's process ids, which match neither the worker's nor its parent's.
        processes = [SimpleNamespace(pid=os.getppid() + 10**6 + index) for index in range(listed)]
        fake = SimpleNamespace(
            NVMLError=OSError,
            nvmlDeviceGetCurrentClocksThrottleReasons=lambda handle: 0,
            nvmlDeviceGetComputeRunningProcesses=lambda handle: processes,
        )
        nvml._open = lambda bus_id: (fake, None)
        return nvml.disturbance("0000:00:00.0")

    cupy = gpu.import_cupy()
    if parent_uses_gpu:
        cupy.empty((4,), "float32")
    assert bool(call_in_worker(job)) == disturbed
