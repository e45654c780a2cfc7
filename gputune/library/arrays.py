"""The few things that a call needs from NumPy, CuPy and PyTorch arrays, with no copies."""

import contextlib
import sys
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gputune.backend.gpu import Gpu
from gputune.backend.host.device import HostDevice
from gputune.backend.tensors import as_numpy, as_tensor
from gputune.core.errors import InputError
from gputune.core.workload import Array

_NO_CHANGE = contextlib.nullcontext()


class ArrayLibrary(ABC):
    """One library's arrays, on the device where the kernels run."""

    name: str

    def dtype(self, name: str) -> Any:
        return np.dtype(name)

    @abstractmethod
    def address(self, array: Any) -> int:
        """0 if the array is not C-contiguous. Raises if it is on another device."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def put(self, values: Array) -> Any:
        """A copy that any stream may read."""
        array = self.empty(values.shape, values.dtype.name)
        self._upload(array, values)
        self.wait()
        return array

    def _upload(self, array: Any, values: Array) -> None:
        array[...] = values

    def zeros(self, nbytes: int) -> Any:
        """For the caller's stream."""
        return self.put(np.zeros(nbytes, "uint8"))

    def argument(self, array: Any) -> Any:
        """What a launch takes for the array."""
        return array

    def copy(self, to: Any, source: Any) -> None:
        to[...] = source

    def require_writable(self, array: Any) -> None:  # noqa: B027 (only NumPy has read-only arrays)
        pass

    def stream(self) -> tuple[int, AbstractContextManager[Any]]:
        """The caller's stream: a number that identifies it, and a context in which launches go to it."""
        return 0, _NO_CHANGE

    def is_capturing(self) -> bool:
        """Whether the stream that launches go to is recording a graph."""
        return False

    def wait(self) -> None:  # noqa: B027 (on the CPU there is nothing to wait for)
        """Until the caller's stream is idle."""


class NumpyArrays(ArrayLibrary):
    name = "NumPy"

    def address(self, array: Any) -> int:
        return int(array.ctypes.data) if array.flags.c_contiguous else 0

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return HostDevice().empty(shape, dtype)

    def require_writable(self, array: Any) -> None:
        if not array.flags.writeable:
            raise InputError("out is read-only")


class CupyArrays(ArrayLibrary):
    name = "CuPy"

    def __init__(self, gpu: Gpu, may_compile: bool) -> None:
        self._cuda = gpu.cupy.cuda
        self._gpu = gpu
        self._index = gpu.info.index
        self._may_compile = may_compile
        self._in_graphs: list[Any] = []

    def address(self, array: Any) -> int:
        memory = array.data
        if memory.device_id != self._index or self._cuda.runtime.getDevice() != self._index:
            raise InputError(f"the library was loaded on GPU {self._index}, which must be current and hold every array")
        return memory.ptr if array.flags.c_contiguous else 0

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        """CuPy's graphs keep no memory alive, as PyTorch's do, so what a capture allocates is kept here."""
        array = self._gpu.empty(shape, dtype)
        if self.is_capturing():
            self._in_graphs.append(array)
        return array

    def _upload(self, array: Any, values: Array) -> None:
        self._gpu.upload(array, values)

    def copy(self, to: Any, source: Any) -> None:
        if not self._may_compile:
            raise InputError(
                "with compile=False, CuPy arrays must be contiguous, aligned to 16 bytes and apart from `out`, "
                "as the kernel that copies them has to be compiled"
            )
        self._gpu.arrays.copy(to, source)

    def stream(self) -> tuple[int, AbstractContextManager[Any]]:
        return self._cuda.get_current_stream().ptr, _NO_CHANGE

    def is_capturing(self) -> bool:
        return bool(self._gpu.stream.is_capturing())

    def wait(self) -> None:
        self._gpu.synchronize()


class TorchArrays(ArrayLibrary):
    """Tensors on the CPU, or on `gpu`. There a launch gets their bare address: DLPack would synchronise streams."""

    name = "PyTorch"

    def __init__(self, gpu: Gpu | None) -> None:
        self._torch = sys.modules["torch"]
        self._gpu = gpu
        self.device = gpu.torch_device(self._torch) if gpu else self._torch.device("cpu")
        self._streams: dict[int, Any] = {}

    def dtype(self, name: str) -> Any:
        return getattr(self._torch, name)

    def address(self, array: Any) -> int:
        if array.device != self.device or (self._gpu and self._torch.cuda.current_device() != self._gpu.info.index):
            raise InputError(
                f"the library runs on {self.device}, which must be current, but a tensor is on {array.device}"
            )
        return array.data_ptr() if array.is_contiguous() and not array.is_neg() else 0

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._torch.empty(shape, dtype=self.dtype(dtype), device=self.device)

    def _upload(self, array: Any, values: Array) -> None:
        array.copy_(as_tensor(self._torch, values if values.flags.writeable else values.copy()))

    def zeros(self, nbytes: int) -> Any:
        return self._torch.zeros(nbytes, dtype=self._torch.uint8, device=self.device)

    def argument(self, array: Any) -> Any:
        # CuPy passes a Python int as 64 bits, like a pointer.
        return array.data_ptr() if self._gpu else as_numpy(self._torch, array)

    def copy(self, to: Any, source: Any) -> None:
        to.detach().copy_(source.detach())

    def stream(self) -> tuple[int, AbstractContextManager[Any]]:
        if self._gpu is None:
            return 0, _NO_CHANGE
        handle = self._torch.cuda.current_stream(self.device).cuda_stream
        if handle not in self._streams:
            self._streams[handle] = self._gpu.foreign_stream(handle)
        return handle, self._gpu.on_stream(self._streams[handle])

    def is_capturing(self) -> bool:
        return bool(self._gpu and self._gpu.stream.is_capturing())

    def wait(self) -> None:
        if self._gpu:
            self._torch.cuda.current_stream(self.device).synchronize()


class ArrayLibraries:
    """Finds an array's library, quickly from the second time on."""

    def __init__(self, gpu: Gpu | None, may_compile: bool) -> None:
        self._gpu = gpu
        self.native: ArrayLibrary = CupyArrays(gpu, may_compile) if gpu else NumpyArrays()
        self._torch: ArrayLibrary | None = None
        self.by_type: dict[type, ArrayLibrary] = {}

    def of(self, name: str, array: Any) -> ArrayLibrary:
        if library := self.by_type.get(type(array)):
            return library
        if isinstance(array, self._gpu.cupy.ndarray if self._gpu else np.ndarray):
            library = self.native
        elif "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
            library = self._torch = self._torch or TorchArrays(self._gpu)
        else:
            where = "on a GPU" if self._gpu else "offline"
            given = f"{type(array).__module__}.{type(array).__name__}"
            raise InputError(f"{where}, {name} must be a {self.native.name} array or a PyTorch tensor, not {given}")
        return self.by_type.setdefault(type(array), library)
