"""Small CUDA files for the tests of users' kernels."""

import numpy as np

import gputune as gt
from gputune.backend import nvrtc
from gputune.core.target import TARGETS
from gputune.runner import jobs
from gputune.tuner.task import tunable_of

SAXPY = """\
__global__ void saxpy(float* y, const float* x, float a, int n) {
    const int i = blockIdx.x * BLOCK + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
"""
X, Y = np.random.default_rng(0).standard_normal((2, 300), np.float32)


def written(folder, source, name="saxpy.cu"):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(source if isinstance(source, bytes) else source.encode())
    return path


def saxpy(folder, source=SAXPY, blocks=(32, 64), entry="saxpy", arguments=None, **options):
    settings = {
        "grid": lambda c: -(-300 // c["BLOCK"]),
        "block": lambda c: c["BLOCK"],
        "reference": lambda v: {"y": v["a"] * v["x"] + v["y"]},
    }
    given = {"y": Y, "x": X, "a": np.float32(2), "n": np.int32(300)} | (arguments or {})
    return gt.SourceKernel(written(folder, source), entry, {"BLOCK": blocks}, given, **settings | options)


def tuned(kernel, records=None, runner="offline", **options):
    [task] = gt.tune([gt.Task(kernel)], records, runner=runner, **options).tasks
    return task


def checked(kernel, target="v100"):
    """Its default config is built, and run on the CPU."""
    tunable = tunable_of(kernel, TARGETS[target])
    nvrtc.build(tunable.render(kernel.default), tunable.target)
    return jobs.check_on_host(tunable, kernel.default, 60)
