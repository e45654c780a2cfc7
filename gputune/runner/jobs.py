"""What worker processes do with a candidate: check it on the CPU, or check and time it on a GPU."""

import functools
import socket
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from gputune.errors import Error
from gputune.kernel import Kernel
from gputune.runner import nvml, nvrtc, timing
from gputune.runner.check import GuardedBuffers, check_kernel, compare
from gputune.runner.device import run_launches
from gputune.runner.gpu import Gpu, trial_failures
from gputune.runner.host.device import HostDevice
from gputune.runner.timing import Stopwatch, Timing
from gputune.runner.worker import SETUP_SECONDS, allow
from gputune.space import Config
from gputune.templates.operators import Operator
from gputune.templates.tunable import Case, Tunable
from gputune.trial import Outcome
from gputune.workload import BroadcastAdd

CASE_CACHE_BYTES = 2 * 2**30
WHOLE_FLOPS = 0.5e9  # the most that the CPU checks without shrinking the workload
WHOLE_BYTES = 32 * 2**20
# Rates that stretch the timeout for large workloads, each for one second.
SLOWEST_HOST_FLOPS = 2e7
SLOWEST_GPU_FLOPS = 5e10
SLOWEST_CHECK_BYTES = 5e7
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


class _Process:
    """What a worker keeps between jobs."""

    def __init__(self) -> None:
        self.cases: OrderedDict[tuple[str, str], list[Case]] = OrderedDict()
        self.gpu: Gpu | None = None
        self.last_busy = -float("inf")


@functools.cache
def _process() -> _Process:
    return _Process()


def cases_of(tunable: Tunable) -> list[Case]:
    cases, key = _process().cases, (tunable.name, tunable.fingerprint)
    if key not in cases:
        cases[key] = tunable.cases()
    cases.move_to_end(key)
    while len(cases) > 1 and sum(case.nbytes for kept in cases.values() for case in kept) > CASE_CACHE_BYTES:
        cases.popitem(last=False)
    return cases[key]


def check_on_host(tunable: Tunable, config: Config, timeout: float) -> str:
    """Returns what was checked."""
    subject = tunable
    if tunable.flops > WHOLE_FLOPS or tunable.render(tunable.default()).nbytes > WHOLE_BYTES:
        subject = tunable.smaller()
    kernel = subject.render(config)
    # Warps, lanes and blocks run in one order for the first case, and in reverse for the second.
    for backwards, case in zip((False, True), subject.cases(), strict=True):
        device = HostDevice(backwards)
        allow(SETUP_SECONDS)
        launcher = device.load(kernel)
        allow(timeout + (subject.flops + kernel.nbytes) / SLOWEST_HOST_FLOPS)
        check_kernel(device, kernel, launcher, case, subject.tolerance(config, case))
    if subject.identity == tunable.identity:
        return "cpu, whole"
    return f"cpu, smaller shape {subject.identity['input']} and {subject.identity['weight']}"


def claim_gpu(index: int) -> None:
    """A GPU worker's first job. It runs a kernel known to be right, to tell a bad GPU from a bad candidate."""
    with trial_failures():
        gpu = _process().gpu = Gpu.claim(index)
        add = Operator(BroadcastAdd((64, 1024), (1024,)))
        kernel, case = add.render(add.default()), add.cases()[0]
        launcher = gpu.load(kernel, nvrtc.build(kernel, gpu.info.target).file(kernel))
        allow(120)
        check_kernel(gpu, kernel, launcher, case, (0, 0))


def claimed_gpu() -> Gpu:
    gpu = _process().gpu
    if gpu is None:
        raise Error("this worker has no GPU")
    return gpu


class Contender:
    """A candidate that has passed its checks on the GPU, ready to be timed."""

    def __init__(self, tunable: Tunable, candidate: Candidate, policy: Policy) -> None:
        gpu, kernel = claimed_gpu(), candidate.kernel
        self.kernel = kernel
        allow(SETUP_SECONDS)
        cases = cases_of(tunable)
        launcher = gpu.load(kernel, candidate.binary.file(kernel))
        for case in cases:
            allow(policy.timeout + kernel.nbytes / SLOWEST_CHECK_BYTES + tunable.flops / SLOWEST_GPU_FLOPS)
            self._tolerance = tunable.tolerance(candidate.config, case)
            self.buffers: GuardedBuffers = check_kernel(gpu, kernel, launcher, case, self._tolerance)
        arrays = self.buffers.arrays

        self.repack_seconds = None
        if any(launch.once for launch in kernel.launches):
            repack = functools.partial(run_launches, kernel, launcher, arrays, True)
            self.repack_seconds = gpu.elapsed(repack, lead_in=repack)

        self.buffers.clear_output()
        used = {name for launch in kernel.launches if not launch.once for name in launch.args}
        rotated = {b.name: arrays[b.name] for b in kernel.buffers if b.name in used and b.role != "scratch"}
        self._sets = [arrays | copies for copies in timing.rotation(gpu, rotated, policy.cold)]
        self.watch = Stopwatch(
            gpu, [functools.partial(run_launches, kernel, launcher, each, False) for each in self._sets]
        )

    def outcome(self, taken: Timing, note: str) -> Outcome:
        """Checks the output again: the replays wrote it many times over, on used scratch buffers."""
        gpu = claimed_gpu()
        self.buffers.verify(self._tolerance)
        if len(self._sets) > 1:
            compare(gpu.download(self._sets[-1][self.kernel.output.name]), self.buffers.case, self._tolerance)
        driver = ", ".join(filter(None, (nvml.driver_version(gpu.info.bus_id), gpu.info.driver)))
        return Outcome(
            taken.seconds,
            message=note,
            spread=taken.spread,
            repack_seconds=self.repack_seconds,
            check="gpu, whole",
            kernel=self.kernel,
            gpu=(socket.gethostname(), gpu.info.uuid, driver),
        )


def time_undisturbed(
    watches: Sequence[Stopwatch], policy: Policy, samples: int, best: float | None
) -> tuple[list[Timing], str]:
    """The timings, and a note if even the last attempt was disturbed."""
    process, bus_id = _process(), claimed_gpu().info.bus_id
    for _ in range(TIMING_ATTEMPTS):
        allow(policy.timeout + sum(4 * (samples + 1) * watch.replay_seconds for watch in watches))
        idle = time.monotonic() - process.last_busy > 2
        before = nvml.disturbance(bus_id)
        timings = timing.time_together(
            watches, timing.WAKE_UP_SECONDS if idle else timing.WARM_UP_SECONDS, samples, best
        )
        process.last_busy = time.monotonic()
        if not (cause := before or nvml.disturbance(bus_id)):
            return timings, ""
        time.sleep(0.05)
    return timings, f"timed {TIMING_ATTEMPTS} times, and {cause}"


def measure(
    tunable: Tunable, candidates: Sequence[Candidate], policy: Policy, samples: int, best: float | None
) -> list[Outcome]:
    """Check the candidates, and time them interleaved."""
    with trial_failures():
        contenders = [Contender(tunable, candidate, policy) for candidate in candidates]
        timings, note = time_undisturbed([contender.watch for contender in contenders], policy, samples, best)
        return [contender.outcome(taken, note) for contender, taken in zip(contenders, timings, strict=True)]
