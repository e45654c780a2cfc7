"""What worker processes do with a candidate: check it on the CPU, or check and time it on a GPU."""

import functools
import itertools
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from gputune.backend import nvrtc
from gputune.backend.device import run_launches
from gputune.backend.gpu import Gpu, GpuInfo, count_gpus, describe_gpu, trial_failures
from gputune.backend.host.causes import CannotTell
from gputune.backend.host.device import HostDevice
from gputune.core.errors import Error
from gputune.core.kernel import INOUT, DeviceArray, Kernel
from gputune.core.space import Config
from gputune.core.trial import UNCHECKED, Failure, Outcome, TrialError
from gputune.runner import nvml, timing
from gputune.runner.cases import DEVICE_SHARE, CaseStore
from gputune.runner.check import SLOWEST_HOST_FLOPS, check_kernel, check_within, compare
from gputune.runner.timing import Stopwatch, Timing
from gputune.runner.user_checks import Outputs, answered_by, cases_on, described, why_not_on_host
from gputune.runner.worker import SETUP_SECONDS, allow, call_in_worker
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops.broadcast_add import BroadcastAdd
from gputune.templates.tunable import Case, Tunable
from gputune.templates.user import UserKernel

WHOLE_FLOPS = 0.5e9  # the most that the CPU checks without shrinking the workload
WHOLE_BYTES = 32 * 2**20
# Rates that stretch the timeout for large workloads, each for one second.
SLOWEST_GPU_FLOPS = 5e10
SLOWEST_CHECK_BYTES = 5e7
CAPTURE_SECONDS = 10
TIMING_ATTEMPTS = 3


@dataclass(frozen=True)
class Candidate:
    config: Config
    kernel: Kernel
    binary: nvrtc.Binary


@dataclass(frozen=True)
class Policy:
    timeout: float  # for one run of a candidate
    cold: bool = True  # rotate buffers past L2


@dataclass
class Claim:
    """What a GPU worker keeps between jobs."""

    gpu: Gpu
    store: CaseStore
    last_busy: float = -float("inf")


_claim: Claim | None = None


def claimed() -> Claim:
    if _claim is None:
        raise Error("this worker has no GPU")
    return _claim


def check_on_host(tunable: Tunable, config: Config, timeout: float) -> str:
    """Returns what was checked."""
    subject, extent = tunable, "whole"
    if tunable.flops > WHOLE_FLOPS or tunable.render(tunable.default()).nbytes > WHOLE_BYTES:
        subject, extent = tunable.smaller()
    kernel = subject.render(config)
    # Warps, lanes and blocks run in one order for one case, and in reverse for the next.
    devices = [HostDevice(backwards, tunable.target.capability) for backwards in (False, True)]
    if isinstance(tunable, UserKernel):
        for needed in [config] if tunable.has_reference else [config, tunable.witness]:
            if reason := why_not_on_host(tunable, needed, devices[0]):
                return f"{UNCHECKED}: {reason}"
    try:
        cases = [case.at(config) for case in cases_on(devices[0], subject)]
        for device, case in zip(itertools.cycle(devices), cases * 2 if len(cases) == 1 else cases):
            allow(SETUP_SECONDS)
            launcher = device.load(kernel)
            limit = timeout + (subject.flops + kernel.nbytes) / SLOWEST_HOST_FLOPS
            check_within(limit, device, kernel, launcher, case, subject.tolerance(config, case))
    except CannotTell as error:
        return f"{UNCHECKED}: {error.message}"
    if doubt := devices[0].doubt or devices[1].doubt:
        return f"{UNCHECKED}: {doubt}"
    return described(f"cpu, {extent}", tunable, config)


def outputs_on_host(tunable: UserKernel, config: Config, timeout: float) -> Outputs | None:
    """None if the CPU cannot run it."""
    device = HostDevice(capability=tunable.target.capability)
    if why_not_on_host(tunable, config, device):
        return None
    try:
        return [case.expected for case in answered_by(config, device, tunable, tunable.cases(), timeout)]
    except CannotTell:
        return None


def outputs_on_gpu(tunable: UserKernel, config: Config, timeout: float) -> Outputs | None:
    with trial_failures():
        return [case.expected for case in answered_by(config, claimed().gpu, tunable, tunable.cases(), timeout)]


def _list_gpus() -> list[GpuInfo]:
    return [describe_gpu(index) for index in range(count_gpus())]


def find_gpus() -> list[GpuInfo]:
    """Asked in a worker, so that the caller's process never starts CUDA."""
    try:
        return call_in_worker(_list_gpus)
    except TrialError as error:
        raise Error(f"CUDA did not answer when asked for its GPUs: {error.message}") from error


def claim_gpu(index: int) -> None:
    """A GPU worker's first job. It runs a kernel known to be right, to tell a bad GPU from a bad candidate."""
    global _claim
    with trial_failures():
        gpu = Gpu.claim(index)
        _claim = Claim(
            gpu, CaseStore(gpu, DEVICE_SHARE * gpu.info.target.memory_bytes, functools.partial(cases_on, gpu))
        )
        nvml.driver_version(gpu.info.bus_id)  # starting NVML can take seconds
        add = BuiltInKernel(BroadcastAdd((64, 1024), (1024,)), gpu.info.target)
        kernel, case = add.render(add.default()), add.cases()[0]
        launcher = gpu.load(kernel)
        allow(120)
        output = check_kernel(gpu, kernel, launcher, case, (0, 0)).arrays[kernel.output.name]
        # The checker is a kernel too, and one that did nothing would pass every candidate.
        spoilt = case.expected.copy()
        spoilt.flat[-1] += 1
        try:
            compare(gpu, output, replace(case, expected=spoilt), (0, 0))
        except TrialError:
            return
        raise TrialError(Failure.FAULT, "the comparison on the GPU missed a wrong element")


class Contender:
    """A candidate that has passed its checks on the GPU, ready to be timed."""

    def __init__(self, tunable: Tunable, candidate: Candidate, cases: Sequence[Case], policy: Policy) -> None:
        gpu, kernel = claimed().gpu, candidate.kernel
        self.kernel = kernel
        self._check = described("gpu, whole", tunable, candidate.config)
        allow(SETUP_SECONDS)
        launcher = gpu.load(kernel, candidate.binary.file(kernel))
        limit = policy.timeout + kernel.nbytes / SLOWEST_CHECK_BYTES + tunable.flops / SLOWEST_GPU_FLOPS
        for case in (shared.at(candidate.config) for shared in cases):
            self._tolerance = tunable.tolerance(candidate.config, case)
            self.buffers = check_within(limit, gpu, kernel, launcher, case, self._tolerance)
        arrays, kernel = self.buffers.arrays, self.buffers.kernel  # at the last case's sizes

        self.buffers.clear_output()
        used = {name for launch in kernel.computing for name in launch.args}
        allow(limit + CAPTURE_SECONDS)
        self.repack_seconds = None
        if kernel.repacking:
            repack = functools.partial(run_launches, kernel.repacking, launcher, arrays)
            self.repack_seconds = gpu.elapsed(repack, lead_in=repack)

        def call_on(copies: Mapping[str, DeviceArray]) -> Callable[[], None]:
            return functools.partial(run_launches, kernel.computing, launcher, arrays | dict(copies))

        # What is changed in place would drift, so each call of a replay has its own copy, which is put back in between.
        used -= case.changed.keys()  # a cache does not, and is hardly touched
        given = {b.name: case.inputs[b.name] for b in kernel.with_role(INOUT) if b.name not in case.changed}
        originals = {name: values if gpu.holds(values) else gpu.put(values) for name, values in given.items()}
        roles = ("input", "output", "packed", INOUT) if policy.cold or not originals else (INOUT,)
        rotated = {b.name: arrays[b.name] for b in kernel.with_role(*roles) if b.name in used}
        timing.Rotation(gpu, rotated, False).restore(originals)
        calls = timing.calls_in_a_replay(gpu, call_on({}))[0] if originals else 1
        rotation = timing.Rotation(gpu, rotated, policy.cold, calls)
        rotation.restore(originals)
        self._sets = [arrays | copies for copies in rotation.sets]
        restore = functools.partial(rotation.restore, originals) if originals else None
        self.watch = Stopwatch(gpu, list(map(call_on, rotation.sets)), restore=restore)

    def outcome(self, taken: Timing, note: str) -> Outcome:
        """Checks the output again: the replays wrote it many times over, on used scratch buffers."""
        gpu = claimed().gpu
        allow(SETUP_SECONDS)
        self.buffers.verify(self._tolerance)
        if len(self._sets) > 1:
            self.buffers.compare(self._sets[-1], self._tolerance)
        driver = ", ".join(filter(None, (nvml.driver_version(gpu.info.bus_id), gpu.info.driver)))
        return Outcome(
            taken.seconds,
            message=note,
            spread=taken.spread,
            samples=taken.samples,
            repack_seconds=self.repack_seconds,
            check=self._check,
            kernel=self.kernel,
            gpu=(socket.gethostname(), gpu.info.uuid, driver),
        )


def time_undisturbed(
    watches: Sequence[Stopwatch], policy: Policy, samples: int, best: float | None
) -> tuple[list[Timing], str]:
    """The timings, and a note if even the last attempt was disturbed."""
    claim, bus_id = claimed(), claimed().gpu.info.bus_id
    for _ in range(TIMING_ATTEMPTS):
        allow(policy.timeout + sum(4 * (samples + 1) * watch.replay_seconds for watch in watches))
        idle = time.monotonic() - claim.last_busy > 2
        before = nvml.disturbance(bus_id)
        timings = timing.time_together(
            watches, timing.WAKE_UP_SECONDS if idle else timing.WARM_UP_SECONDS, samples, best
        )
        claim.last_busy = time.monotonic()
        if not (cause := before or nvml.disturbance(bus_id)):
            return timings, ""
        time.sleep(0.05)
    return timings, f"timed {TIMING_ATTEMPTS} times, and {cause}"


def measure(
    tunable: Tunable, candidates: Sequence[Candidate], policy: Policy, samples: int, best: float | None
) -> list[Outcome]:
    """Check the candidates, and time them interleaved."""
    store = claimed().store

    def attempt(cases_of: Callable[[Tunable], list[Case]]) -> list[Outcome]:
        with trial_failures():
            cases = cases_of(tunable)
            contenders = [Contender(tunable, candidate, cases, policy) for candidate in candidates]
            timings, note = time_undisturbed([contender.watch for contender in contenders], policy, samples, best)
            return [contender.outcome(taken, note) for contender, taken in zip(contenders, timings, strict=True)]

    try:
        return attempt(store.cases)
    except TrialError as error:
        if error.failure != Failure.BUSY:
            raise
    # The references may be what fills the GPU.
    allow(SETUP_SECONDS)
    store.give_way()
    claimed().gpu.free_cached_memory()
    return attempt(store.host_cases)
