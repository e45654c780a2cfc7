"""A module has one copy of its __constant__ variables, so each stream launches from a module of its own."""

import threading
from collections.abc import Sequence

from gputune.backend.gpu import PER_THREAD_STREAM, Gpu
from gputune.core.kernel import DeviceArray, Kernel, Launch, Launcher


def for_each_stream(gpu: Gpu, kernel: Kernel, cubin: bytes | None, for_graphs: Launcher) -> Launcher:
    """No module can be loaded during a capture, so graphs get one that is loaded already."""
    if cubin is None:
        binary = gpu.build(kernel)
        kernel, cubin = binary.linked(kernel), binary.cubin
    launchers: dict[tuple[int, int], Launcher] = {}

    def launcher(launch: Launch, arrays: Sequence[DeviceArray]) -> object:
        if gpu.stream.is_capturing():
            return for_graphs(launch, arrays)
        key = gpu.stream.ptr, threading.get_ident() * (gpu.stream.ptr == PER_THREAD_STREAM)
        if key not in launchers:
            launchers[key] = gpu.load_image(kernel, cubin)
        return launchers[key](launch, arrays)

    return launcher
