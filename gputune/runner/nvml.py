"""Notices what would spoil a timing, through NVML where it is installed. It only reads."""

import contextlib
import functools
from typing import Any

from gputune.backend import driver
from gputune.runner.worker import ask_parent

# Hardware slowdown, the two thermal ones and the power brake. The ordinary power cap is part of how a GPU runs.
THROTTLING = 0x08 | 0x20 | 0x40 | 0x80


@functools.cache
def _open(bus_id: str) -> tuple[Any, Any] | None:
    try:
        import pynvml
    except ImportError:
        return None
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        # By PCI address: NVML's numbering ignores CUDA_VISIBLE_DEVICES.
        return pynvml, pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
    return None


def driver_version(bus_id: str) -> str | None:
    opened = _open(bus_id)
    return str(opened[0].nvmlSystemGetDriverVersion()) if opened else None


def disturbance(bus_id: str) -> str | None:
    """Why a timing taken now is suspect, or None."""
    if (opened := _open(bus_id)) is None:
        return None
    pynvml, handle = opened
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle) & THROTTLING:
            return "the GPU was throttled"
    with contextlib.suppress(pynvml.NVMLError):
        # In a container NVML lists other ids than ours, so count. The parent waits for us, and is idle.
        others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(handle)) - 1
        if others > 1 or (others == 1 and not ask_parent(driver.has_context, bus_id)):
            return "another process was on the GPU"
    return None
