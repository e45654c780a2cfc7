"""Two questions for the CUDA driver that CuPy cannot answer. Neither starts CUDA."""

import ctypes
from typing import Any

from gputune.core.errors import Error


def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _device(bus_id: str) -> ctypes.c_int | None:
    """None in a process that has not started CUDA."""
    device = ctypes.c_int()
    return None if _library().cuDeviceGetByPCIBusId(ctypes.pointer(device), bus_id.encode()) else device


def device_uuid(bus_id: str) -> bytes:
    found, device = ctypes.create_string_buffer(16), _device(bus_id)
    if device is None or _library().cuDeviceGetUuid_v2(found, device):
        raise Error(f"the driver gives no UUID for the GPU at {bus_id}")
    return found.raw


def has_context(bus_id: str) -> bool:
    """Whether this process is one of those that NVML lists on the GPU."""
    flags, active = ctypes.c_uint(), ctypes.c_int()
    try:
        if (device := _device(bus_id)) is not None:
            _library().cuDevicePrimaryCtxGetState(device, ctypes.pointer(flags), ctypes.pointer(active))
    except OSError:  # no driver has been loaded here, by any path
        return False
    return bool(active.value)
