"""The Python that a bound kernel adds to a launch.

On a GPU it is set against a bare RawKernel call. Without one, the launch is left out and CuPy's arrays are imitated.
"""

import timeit
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

import gputune as gt
from gputune.backend import nvrtc
from gputune.backend.gpu import Gpu, has_nvidia_device
from gputune.core.target import TARGETS
from gputune.library.arrays import ArrayLibraries
from gputune.library.call import BoundKernel, Program
from gputune.templates.built_in import BuiltInKernel

WORKLOAD = gt.Dense((8, 64), (64, 64), bias=True)


class Imitation:
    """The attributes of a CuPy array that a call reads."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype, self._memory = shape, np.dtype(dtype), np.empty((2, *shape), dtype)
        self.data = SimpleNamespace(ptr=-(-self._memory.ctypes.data // 16) * 16, device_id=0)
        self.flags = SimpleNamespace(c_contiguous=True)


def imitated_gpu() -> Any:
    stream = SimpleNamespace(ptr=0, is_capturing=lambda: False)
    cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=lambda: 0), get_current_stream=lambda: stream)
    return SimpleNamespace(
        cupy=SimpleNamespace(ndarray=Imitation, cuda=cuda),
        info=SimpleNamespace(index=0),
        empty=Imitation,
        stream=stream,
        synchronize=lambda: None,
    )


def microseconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=500, repeat=40)) / 500 * 1e6


def main() -> None:
    operator = BuiltInKernel(WORKLOAD, TARGETS["v100"])
    kernel = operator.render(operator.default())
    [launch] = kernel.launches
    if on_gpu := has_nvidia_device():
        gpu = Gpu()
        cubin = nvrtc.build(kernel, gpu.info.target).file(kernel)
        launcher, raw = gpu.load(kernel, cubin), gpu.cupy.RawModule(path=str(cubin)).get_function(launch.entry)
    else:
        gpu, launcher, raw = imitated_gpu(), lambda launch, arrays: None, lambda *args, shared_mem: None
    x, w, bias, y = (gpu.empty(buffer.shape, buffer.dtype) for buffer in kernel.buffers)
    bound = BoundKernel(Program(kernel, launcher, ArrayLibraries(gpu, True)), {"w": w, "bias": bias})
    bare = microseconds(lambda: raw(launch.grid, launch.block, (x, w, bias, y), shared_mem=launch.shared_bytes))
    where = f"on {gpu.info.name}" if on_gpu else "with no GPU, on imitated arrays"
    print(f"kernel(x, out=y) adds {microseconds(lambda: bound(x, out=y)) - bare:.1f} µs {where}")


if __name__ == "__main__":
    main()
