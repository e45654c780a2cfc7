"""Chooses and starts the runner for a run."""

import functools
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gputune.cache import trim_cache
from gputune.errors import Error, InputError, one_of, positive_number, whole_number
from gputune.runner import nvrtc
from gputune.runner.base import Origin, Runner
from gputune.runner.cuda import CudaRunner
from gputune.runner.gpu import RUNNERS, GpuInfo, find_gpus, uses_gpu
from gputune.runner.host.device import host_compiler
from gputune.runner.jobs import Policy, claim_gpu
from gputune.runner.offline import OfflineRunner
from gputune.runner.pool import LocalPool, Slot, cpu_pool
from gputune.target import find_target
from gputune.trial import ESTIMATED, MEASURED

CACHE_STATES = ("cold", "warm")

log = logging.getLogger("gputune")


@dataclass(frozen=True)
class RunnerOptions:
    runner: str = "auto"
    target: str | None = None
    devices: Iterable[int] | None = None
    cache: str = "cold"
    timeout: float = 10.0
    cluster: Any = None
    priority: int = 0

    def __post_init__(self) -> None:
        one_of("runner", self.runner, RUNNERS)
        one_of("cache", self.cache, CACHE_STATES)
        positive_number("timeout", self.timeout)
        whole_number("priority", self.priority, -(10**6))
        find_target(self.target)
        if self.devices is None:
            return
        if not isinstance(self.devices, Iterable) or not (listed := list(self.devices)):
            raise InputError(f"devices must be a list of GPU numbers, not {self.devices!r}")
        object.__setattr__(self, "devices", sorted({whole_number("each of devices", index, 0) for index in listed}))
        if self.runner == "offline" or self.cluster is not None:
            raise InputError("devices chooses among this machine's GPUs, so it goes with neither offline nor cluster")

    @property
    def policy(self) -> Policy:
        return Policy(self.timeout, self.cache == "cold")


def start_runner(options: RunnerOptions) -> Runner:
    trim_cache()
    if options.cluster is not None:
        from gputune.runner.cluster import start_cluster_runner

        return start_cluster_runner(options)
    if options.devices is None and not uses_gpu(options.runner):
        target = find_target(options.target)
        origin = Origin(target.name, ESTIMATED, target, nvrtc.supporting_compiler(target))
        host_compiler()
        return OfflineRunner(origin, cpu_pool(), options.policy)
    gpus = choose_gpus(find_gpus(), options)
    origin = Origin(gpus[0].name, MEASURED, gpus[0].target, nvrtc.supporting_compiler(gpus[0].target), options.cache)
    slots = [Slot(f"GPU {info.index} ({info.name})", functools.partial(claim_gpu, info.index)) for info in gpus]
    return CudaRunner(origin, cpu_pool(), LocalPool(slots), options.policy)


def choose_gpus(gpus: Sequence[GpuInfo], options: RunnerOptions) -> list[GpuInfo]:
    """GPUs of one model, as times from unlike ones do not compare."""
    present = ", ".join(f"{info.index}: {info.name}" for info in gpus) or "none"
    chosen = list(gpus)
    if options.devices is not None:
        chosen = [info for info in gpus if info.index in options.devices]
        if len(chosen) < len(list(options.devices)) or len({info.name for info in chosen}) > 1:
            raise InputError(f"devices {options.devices} must be GPUs of one model; the visible ones are {present}")
    if options.target is not None:
        chosen = [info for info in chosen if info.target.name == find_target(options.target).name]
    if not chosen:
        raise Error(
            f'there is no {options.target or "NVIDIA"} GPU to use (visible: {present}); runner "offline" needs none'
        )
    alike = [info for info in chosen if info.name == chosen[0].name]
    if len(alike) < len(chosen):
        log.warning(
            "The GPUs differ (%s), so this run uses only each %s. Choose others with devices.", present, alike[0].name
        )
    return alike
