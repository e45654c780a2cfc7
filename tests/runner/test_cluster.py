"""A real Dask scheduler and real worker processes, on 127.0.0.1."""

import contextlib
import json
import threading
import time

import pytest
from support import ADD, DENSE, column, python, wait_for

import gputune as gt
from gputune.runner import cluster

distributed = pytest.importorskip("distributed")


@pytest.fixture
def pool(tmp_path):
    """A client, and a function that starts a worker and returns its process."""
    processes = []

    def start_worker(*options):
        before = set(client.nthreads())
        address = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        arguments = [
            scheduler.scheduler_address,
            *address,
            "--no-nanny",
            "--nthreads",
            "1",
            "--local-directory",
            tmp_path,
        ]
        with (tmp_path / "workers.log").open("a") as log:
            processes.append(
                python(
                    "from distributed.cli.dask_worker import main; main()", *arguments, *options, stdout=log, stderr=log
                )
            )
        wait_for(lambda: set(client.nthreads()) - before)
        return processes[-1]

    with contextlib.ExitStack() as cleanup:
        local = distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
        )
        scheduler = cleanup.enter_context(local)
        client = cleanup.enter_context(distributed.Client(scheduler, set_as_default=False))
        yield client, start_worker
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.long
def test_workers_may_die_and_join_in_mid_run(pool, tmp_path):
    client, start_worker = pool
    first = start_worker()

    def replace_worker(event):
        if event.kind == "trial" and event.trials == 1:
            start_worker()
            first.kill()

    path = tmp_path / "r.h5"
    result = gt.tune(
        [ADD, DENSE], path, 20, runner="offline", cluster=client.scheduler.address, callback=replace_worker
    )
    assert result.new_trials == 20 == len(set(zip(column(path, "workload"), column(path, "config"), strict=True)))
    assert column(path, "failure") == [""] * 20 and all(task.check for task in result.tasks)


@pytest.mark.long
def test_measurements_go_to_workers_with_a_matching_gpu(standin, pool, monkeypatch, tmp_path):
    client, start_worker = pool
    start_worker()
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "WAIT_SECONDS", 1)
        with pytest.raises(gt.Error, match="no worker with the resource GPU=1"):
            gt.tune(ADD, cluster=client)
    first = start_worker("--resources", "GPU=1")
    with monkeypatch.context() as patch:
        (tmp_path / "h100.json").write_text(json.dumps({"gpus": [["NVIDIA H100 PCIe", 90]]}))
        patch.setenv("STANDIN", str(tmp_path / "h100.json"))
        start_worker("--resources", "GPU=1")

    def replace_worker(event):
        if event.kind == "trial" and event.trials == 1:
            first.kill()
            start_worker("--resources", "GPU=1")

    result = gt.tune(ADD, tmp_path / "r.h5", 8, cluster=client, target="v100", callback=replace_worker)
    assert (result.new_trials, result.tasks[0].evidence) == (8, "measured")
    assert set(column(tmp_path / "r.h5", "device")) == {"Tesla V100-SXM2-32GB"} and set(
        column(tmp_path / "r.h5", "failure")
    ) == {""}


def test_a_higher_priority_overtakes_and_equal_ones_keep_their_order(pool, tmp_path):
    client, start_worker = pool
    start_worker()
    nightly, interactive = (
        cluster.ClusterPool(cluster.Members(client, None, "worker"), priority) for priority in (0, 1)
    )

    def job(name, folder=tmp_path):
        with (folder / "order").open("a") as file:
            file.write(f"{name} ")
        while not (folder / "go").exists():
            time.sleep(0.01)

    futures = [nightly.submit(job, "busy")]
    wait_for((tmp_path / "order").exists)
    futures += [nightly.submit(job, f"night{index}") for index in range(6)] + [interactive.submit(job, "urgent")]
    wait_for(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) == 8)
    (tmp_path / "go").touch()
    [future.result(60) for future in futures]
    nightly.close(), interactive.close()
    order = (tmp_path / "order").read_text().split()
    assert order.index("urgent") <= 2  # Dask hands a worker one job ahead
    assert [name for name in order if name != "urgent"] == ["busy", *(f"night{index}" for index in range(6))]


def test_a_result_that_never_arrives_holds_up_no_other_run(pool, monkeypatch):
    client, start_worker = pool
    start_worker()
    stuck, other = (cluster.ClusterPool(cluster.Members(client, None, "worker"), 0) for _ in range(2))
    waiting, released = threading.Event(), threading.Event()
    monkeypatch.setattr(stuck, "_finish", lambda future, sent: (waiting.set(), released.wait()))
    try:
        stuck.submit(abs, -1)
        assert waiting.wait(60) and other.submit(abs, -2).result(60) == 2
    finally:
        released.set(), stuck.close(), other.close()


@pytest.mark.long
def test_of_two_workers_on_one_gpu_only_one_measures(standin, pool, monkeypatch, tmp_path, caplog):
    client, start_worker = pool
    first = start_worker("--resources", "GPU=1")
    members = cluster.Members(client, lambda gpu: True, "GPU")
    [oldest] = members.wait()
    start_worker("--resources", "GPU=1")
    (tmp_path / "other.json").write_text(json.dumps({"gpus": [["Tesla V100-SXM2-32GB", 70]], "uuid": "ab" * 16}))
    monkeypatch.setenv("STANDIN", str(tmp_path / "other.json"))
    start_worker("--resources", "GPU=1")
    for run in (members, cluster.Members(client, lambda gpu: True, "GPU")):
        wait_for(lambda run=run: run.wait() and len(run.gpus) == 3)
        assert len(chosen := run.refresh()) == 2 and oldest in chosen
    assert "same GPU" in caplog.text
    first.kill()
    wait_for(lambda: oldest not in members.refresh())
    assert len(members.refresh()) == 2


def test_a_worker_with_another_version_is_refused(pool, monkeypatch):
    client, start_worker = pool
    start_worker()
    monkeypatch.setattr(gt, "__version__", "0.0.1")
    with pytest.raises(gt.Error, match=r"has gputune .*, and this run 0\.0\.1"):
        gt.tune(ADD, trials=1, runner="offline", cluster=client)
