"""What CuPy does not offer of the CUDA driver. Nothing here starts CUDA."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

from gputune.core.errors import Error
from gputune.core.kernel import Launch

RELAXED_CAPTURE = 2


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


def _destroy(driver: Any, function: str, handle: ctypes.c_void_p) -> None:
    """Python may collect a graph during a user's capture, which this call would spoil in any other mode."""
    mode = ctypes.pointer(ctypes.c_int(RELAXED_CAPTURE))
    driver.cuThreadExchangeStreamCaptureMode(mode)
    getattr(driver, function)(handle)
    driver.cuThreadExchangeStreamCaptureMode(mode)


class KernelNodeParams(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1, which the functions with no suffix take."""

    _fields_ = (
        ("func", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("kernel_params", ctypes.POINTER(ctypes.c_void_p)),
        ("extra", ctypes.c_void_p),
    )


class KernelGraph:
    """A CUDA graph of launches in a row. Unlike a captured one, it can take other sizes and addresses.

    Each launch comes with its CUfunction and its buffers' addresses.
    """

    def __init__(self, launches: Sequence[tuple[int, Launch, Sequence[int]]]) -> None:
        self._driver = _library()
        self._nodes: list[tuple[Any, Any, Any, Any]] = []
        self._call("cuGraphCreate", ctypes.pointer(graph := ctypes.c_void_p()), 0)
        weakref.finalize(self, _destroy, self._driver, "cuGraphDestroy", graph).atexit = False
        for function, launch, addresses in launches:
            values = (ctypes.c_uint64 * (count := len(addresses) + len(launch.scalars)))()
            pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(values) + 8 * at for at in range(count)))
            params = KernelNodeParams(
                function, block=launch.block, shared_bytes=launch.shared_bytes, kernel_params=pointers
            )
            before = ctypes.pointer(self._nodes[-1][0]) if self._nodes else None
            self._nodes.append((node := ctypes.c_void_p(), ctypes.pointer(params), params.grid, values))
            described = self._described(-1, launch, addresses)
            self._call(
                "cuGraphAddKernelNode", ctypes.pointer(node), graph, before, ctypes.c_size_t(bool(before)), described
            )
        self._executable = ctypes.c_void_p()
        self._call("cuGraphInstantiateWithFlags", ctypes.pointer(self._executable), graph, ctypes.c_ulonglong(0))
        weakref.finalize(self, _destroy, self._driver, "cuGraphExecDestroy", self._executable).atexit = False

    def update(self, index: int, launch: Launch, addresses: Sequence[int]) -> None:
        """Replays that are already queued stay as they were."""
        described = self._described(index, launch, addresses)
        self._call("cuGraphExecKernelNodeSetParams", self._executable, self._nodes[index][0], described)

    def launch(self, stream: int) -> None:
        self._call("cuGraphLaunch", self._executable, ctypes.c_void_p(stream))

    def _described(self, index: int, launch: Launch, addresses: Sequence[int]) -> Any:
        _, params, grid, values = self._nodes[index]
        grid[:], values[:] = launch.grid, [*addresses, *[value for _, value in launch.scalars]]
        return params

    def _call(self, function: str, *arguments: Any) -> None:
        if result := getattr(self._driver, function)(*arguments):
            self._driver.cuGetErrorName(result, ctypes.pointer(name := ctypes.c_char_p()))
            raise Error(f"the CUDA driver's {function} failed: {(name.value or b'').decode() or result}")
