"""The little that checking and timing need from a device."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from gputune.kernel import Kernel, Launch
from gputune.templates.reference import Array

DeviceArray = Any  # CuPy's, or NumPy's on the CPU
Launcher = Callable[[Launch, Sequence[DeviceArray]], object]


class Device(Protocol):
    def empty(self, shape: tuple[int, ...], dtype: str) -> DeviceArray: ...

    def upload(self, array: DeviceArray, values: Array) -> None: ...

    def download(self, array: DeviceArray) -> Array: ...

    def load(self, kernel: Kernel, cubin: Path | None = None) -> Launcher: ...


def run_launches(kernel: Kernel, launcher: Launcher, arrays: Mapping[str, DeviceArray], once: bool) -> None:
    """Run the launches that repack the weights, or else those of every call."""
    for launch in kernel.launches:
        if launch.once == once:
            launcher(launch, [arrays[name] for name in launch.args])
