"""Pools on a Dask cluster. Builds go to any worker, and measurements to workers with the resource GPU."""

import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import gputune
from gputune.backend import nvrtc
from gputune.backend.gpu import GpuInfo
from gputune.core.errors import Error, InputError
from gputune.core.target import find_target
from gputune.core.trial import ESTIMATED, MEASURED, TrialError
from gputune.runner.base import Origin, Runner
from gputune.runner.cuda import CudaRunner
from gputune.runner.jobs import claim_gpu, find_gpus
from gputune.runner.offline import OfflineRunner
from gputune.runner.options import RunnerOptions
from gputune.runner.pool import DeviceLost, Slot
from gputune.runner.worker import pack

T = TypeVar("T")

WAIT_SECONDS = 30.0  # for a matching worker, at the start or after the last one has gone
POLL_SECONDS = 0.5
RESOURCE = "GPU"

log = logging.getLogger("gputune")


# These run on Dask's workers. Candidates still get a process of their own there.


@functools.cache
def _idle_slots() -> "queue.LifoQueue[Slot]":
    return queue.LifoQueue()


@functools.cache
def _gpu_slot() -> tuple[Slot, threading.Lock]:
    return Slot("the GPU", functools.partial(claim_gpu, 0)), threading.Lock()


def _run(packed: bytes, on_gpu: bool, version: str) -> tuple[Any, Exception | None, str]:
    """Failures are returned, as Dask would log each one that is raised."""
    from distributed import get_worker

    if version != gputune.__version__:  # its checks and timings would be recorded as ours
        address = get_worker().address
        return None, Error(f"the worker {address} has gputune {gputune.__version__}, and this run {version}"), address
    with contextlib.ExitStack() as cleanup:
        if on_gpu:
            slot, one_at_a_time = _gpu_slot()
            cleanup.enter_context(one_at_a_time)
        else:
            try:
                slot = _idle_slots().get_nowait()
            except queue.Empty:
                slot = Slot("a CPU worker")
            cleanup.callback(_idle_slots().put, slot)
        try:
            return slot.run(packed), None, get_worker().address
        except (Error, TrialError) as error:
            return None, error, get_worker().address


@functools.cache
def _first_gpu() -> tuple[GpuInfo | str, float]:
    """The GPU that a worker measures on, or why it has none; and since when it has been asked."""
    try:
        return find_gpus()[0], time.time()
    except Error as error:
        return str(error), time.time()


def _describe() -> tuple[GpuInfo | str, float]:
    return _first_gpu()


class Members:
    """Which of the cluster's workers can take a pool's jobs. `accepts` is None where any will do."""

    def __init__(self, client: Any, accepts: Callable[[GpuInfo], bool] | None, wanted: str) -> None:
        self.client = client
        self.accepts = accepts
        self.wanted = wanted
        self.gpus: dict[str, GpuInfo | str] = {}  # by address; text says why a worker is of no use
        self.threads: dict[str, int] = {}
        self._since: dict[str, float] = {}
        self._spare: set[str] = set()
        self._probes: dict[str, Any] = {}
        self._last_seen = time.monotonic()

    def refresh(self) -> list[str]:
        """The addresses. Raises when there has been none for too long."""
        if self.client.status not in ("running", "connecting"):
            raise Error("the connection to the Dask scheduler was lost")
        self.threads = self.client.nthreads()
        found = list(self.threads)
        if self.accepts:
            self._probe()
            gpus = {at: gpu for at in found if isinstance(gpu := self.gpus.get(at), GpuInfo) and self.accepts(gpu)}
            found = self._one_for_each_gpu(gpus)
        if found:
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen > WAIT_SECONDS * (4 if self._probes else 1):
            seen = "".join(f"; {at}: {gpu.name if isinstance(gpu, GpuInfo) else gpu}" for at, gpu in self.gpus.items())
            raise Error(f"the cluster has had no {self.wanted} for {WAIT_SECONDS:g} s{seen}")
        return found

    def wait(self) -> list[str]:
        while not (found := self.refresh()):
            time.sleep(POLL_SECONDS)
        return found

    def _one_for_each_gpu(self, gpus: dict[str, GpuInfo]) -> list[str]:
        """Two workers on one GPU would time at once. Every run takes the one that has served longer."""
        chosen: dict[str, str] = {}
        for at in sorted(gpus, key=self._since.__getitem__):
            if (first := chosen.setdefault(gpus[at].uuid, at)) != at and at not in self._spare:
                self._spare.add(at)
                log.warning("%s has the same GPU as %s, and only stands by; check CUDA_VISIBLE_DEVICES.", at, first)
        return list(chosen.values())

    def _probe(self) -> None:
        for at, worker in self.client.scheduler_info(n_workers=-1)["workers"].items():
            if worker["resources"].get(RESOURCE, 0) >= 1 and at not in self.gpus and at not in self._probes:
                self._probes[at] = self.client.submit(_describe, workers=[at], pure=False, priority=10**9)
        for at, probe in list(self._probes.items()):
            if probe.done():
                self.gpus[at], self._since[at] = (
                    probe.result() if probe.status == "finished" else (f"gputune fails there: {probe.exception()}", 0)
                )
            if probe.done() or at not in self.threads:
                del self._probes[at]


class ClusterPool:
    def __init__(self, members: Members, priority: int, closes_client: bool = False) -> None:
        self._members = members
        self._priority = priority
        self._closes_client = closes_client
        self._addresses = members.wait()
        self._jobs: dict[Future[Any], tuple[Any, bytes, int, list[str]]] = {}
        self._changing = threading.RLock()
        self._closed = threading.Event()
        self._end = Error("the run has ended")
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def size(self) -> int:
        return len(self._addresses) if self._members.accepts else sum(self._members.threads.values())

    @property
    def members(self) -> list[str]:
        return list(self._addresses)

    def submit(self, job: Callable[..., T], *args: Any, priority: int = 0, only: str | None = None) -> Future[T]:
        future: Future[T] = Future()
        self._send(future, pack(job, *args), priority, only)
        return future

    def close(self) -> None:
        self._abandon()
        if self._closes_client:
            self._members.client.close()

    def _send(self, future: Future[Any], packed: bytes, priority: int, only: str | None = None) -> None:
        on_gpu = self._members.accepts is not None
        with self._changing:
            if self._closed.is_set():
                future.set_exception(self._end)
                return
            allowed = [only] if only and only in self._addresses else list(self._addresses) if on_gpu else []
            sent = None
            if allowed or not on_gpu:
                sent = self._members.client.submit(
                    _run,
                    packed,
                    on_gpu,
                    gputune.__version__,
                    pure=False,
                    priority=2 * self._priority + priority,
                    fifo_timeout="0ms",  # or else Dask runs equal priorities newest first
                    **({"workers": allowed, "resources": {RESOURCE: 1}} if on_gpu else {}),
                )
            self._jobs[future] = (sent, packed, priority, allowed)
        if sent is not None:
            # Dask has one callback thread for the whole process, and result() never returns if the client closes.
            sent.add_done_callback(
                lambda sent: threading.Thread(target=self._finish, args=(future, sent), daemon=True).start()
            )

    def _finish(self, future: Future[Any], sent: Any) -> None:
        if self._closed.is_set():
            return
        try:
            value, error, address = sent.result()
        except BaseException as failure:  # Dask's cancellation is no Exception
            value, error, address = None, Error(f"the cluster failed: {type(failure).__name__}: {failure}"), ""
        with self._changing:
            if self._jobs.get(future, (None,))[0] is not sent:
                return
            _, packed, priority, _ = self._jobs.pop(future)
            if isinstance(error, DeviceLost):
                log.warning("On %s, %s. It is retired, and its work goes to the other devices.", address, error)
                self._members.gpus[address] = str(error)
                self._addresses = [at for at in self._addresses if at != address]
                self._send(future, packed, priority)
            elif error:
                future.set_exception(error)
            else:
                future.set_result(value)

    def _watch(self) -> None:
        """Dask runs a dead worker's jobs again by itself, unless none of the workers that they may use is left."""
        try:
            while not self._closed.wait(POLL_SECONDS):
                addresses = self._members.refresh()
                with self._changing:
                    self._addresses = addresses
                    for future, (_, packed, priority, allowed) in list(self._jobs.items()):
                        if self._members.accepts and addresses and not set(allowed) & set(addresses):
                            self._send(future, packed, priority)
        except Exception as error:
            self._end = error if isinstance(error, Error) else Error(f"the cluster failed: {error}")
            self._abandon()

    def _abandon(self) -> None:
        with self._changing:
            self._closed.set()
            jobs, self._jobs = self._jobs, {}
        for future in jobs:
            future.set_exception(self._end)
        with contextlib.suppress(Exception):  # the scheduler may be what was lost
            self._members.client.cancel([sent for sent, *_ in jobs.values() if sent is not None])


def start_cluster_runner(options: RunnerOptions) -> Runner:
    client, owned = _connect(options.cluster)
    builders = None
    try:
        builders = ClusterPool(Members(client, None, "worker"), options.priority, closes_client=owned)
        if options.runner == "offline":
            target = find_target(options.target)
            compiler = builders.submit(nvrtc.supporting_compiler, target).result()
            return OfflineRunner(Origin(target.name, ESTIMATED, target, compiler), builders, options.policy)
        model = options.target and find_target(options.target).name
        wanted = f"worker with the resource {RESOURCE}=1 and a working {model or 'GPU'}"
        members = Members(client, lambda gpu: model in (None, gpu.target.name), wanted)
        gpu = members.gpus[min(members.wait())]
        assert isinstance(gpu, GpuInfo)
        members.accepts = lambda other: other.name == gpu.name  # times from unlike GPUs do not compare
        compiler = builders.submit(nvrtc.supporting_compiler, gpu.target).result()
        origin = Origin(gpu.name, MEASURED, gpu.target, compiler, options.cache)
        return CudaRunner(origin, builders, ClusterPool(members, options.priority), options.policy)
    except BaseException:
        if builders:
            builders.close()
        elif owned:
            client.close()
        raise


def _connect(cluster: Any) -> tuple[Any, bool]:
    """The client, and whether it is ours to close."""
    try:
        from distributed import Client
    except ImportError as error:
        raise Error("a cluster needs Dask; install it with: pip install distributed") from error
    if isinstance(cluster, Client):
        return cluster, False
    if not isinstance(cluster, str) or not cluster:
        raise InputError(f"cluster must be a scheduler's address or a distributed.Client, not {cluster!r}")
    try:
        return Client(cluster, timeout=WAIT_SECONDS, set_as_default=False), True
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise Error(f"cannot reach a Dask scheduler at {cluster}: {error}") from error
