"""Chooses and starts the runner for a run."""

import functools
import logging
from collections.abc import Sequence

from gputune.backend import nvrtc
from gputune.backend.cache import trim_cache
from gputune.backend.gpu import GpuInfo, uses_gpu
from gputune.backend.host.device import host_compiler
from gputune.core.errors import Error, InputError
from gputune.core.target import find_target
from gputune.core.trial import ESTIMATED, MEASURED
from gputune.runner.base import Origin, Runner
from gputune.runner.cluster import start_cluster_runner
from gputune.runner.cuda import CudaRunner
from gputune.runner.jobs import claim_gpu, find_gpus
from gputune.runner.offline import OfflineRunner
from gputune.runner.options import RunnerOptions
from gputune.runner.pool import LocalPool, Slot, cpu_pool

log = logging.getLogger("gputune")


def start_runner(options: RunnerOptions) -> Runner:
    trim_cache()
    if options.cluster is not None:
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
