"""The little that checking and timing need from a device."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from gputune.backend.array_kernels import ArrayKernels
from gputune.core.kernel import DeviceArray, Kernel, Launch, Launcher
from gputune.core.workload import Array


class Device(ABC):
    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray: ...

    @abstractmethod
    def upload(self, array: DeviceArray, values: Array) -> None: ...

    @abstractmethod
    def download(self, array: DeviceArray) -> Array: ...

    @abstractmethod
    def holds(self, array: DeviceArray | Array) -> bool:
        """Whether a kernel can read the array where it lies."""

    @abstractmethod
    def load(self, kernel: Kernel, cubin: Path | None = None) -> Launcher:
        """From a cubin that was built ahead, or else from source."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @property
    @abstractmethod
    def arrays(self) -> ArrayKernels: ...

    def put(self, values: Array) -> DeviceArray:
        """A copy on the device."""
        array = self.empty(values.shape, values.dtype.name)
        self.upload(array, np.asarray(values, order="C"))
        return array


def run_launches(launches: Iterable[Launch], launcher: Launcher, arrays: Mapping[str, DeviceArray]) -> None:
    for launch in launches:
        launcher(launch, [arrays[name] for name in launch.args])
