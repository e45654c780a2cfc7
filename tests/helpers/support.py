"""Small tasks and tools that several test files use."""

import os
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np

import gputune as gt
from gputune.backend import gpu, nvrtc
from gputune.core.target import TARGETS
from gputune.templates.built_in import BuiltInKernel
from gputune.templates.ops import workload_from_dict

ROOT = Path(__file__).parents[2]
GRID = {"a": list(range(1, 21)), "b": list(range(1, 21))}
DENSE = gt.Dense((24, 40), (36, 40), bias=True, activation="relu")
ADD = gt.BroadcastAdd((3, 5, 8), (8,))

SCALE_SOURCE = """
extern "C" __global__ void scale(const float* x, float* y) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    BODY
}
"""
BODIES = {
    "right": "if (i < 100) y[i] = 2 * x[i];",
    "also right": "if (i < 100) y[i] = x[i] + x[i];",
    "wrong": "if (i < 100) y[i] = i == 99 ? 0 : 2 * x[i];",
    "unwritten": "",
    "fault": "if (i < 100) y[i + (1ll << 44)] = x[i];",
    "timeout": "for (volatile float* p = y;;) *p = 0;",
    "compile": "this is not CUDA",
    "launch": "if (i < 100) y[i] = 2 * x[i];",
}


class Scale(gt.Template):
    """y = 2x, where each config but the right ones fails in the way that it is named."""

    def __init__(self, *bodies, name="scale"):
        self.name = name
        self.space = gt.Space({"body": bodies})
        self.default = {"body": bodies[0]}

    def render(self, config):
        buffers = [gt.Buffer("x", "float32", (100,)), gt.Buffer("y", "float32", (100,), "output")]
        launch = gt.Launch("scale", (2,), (2048 if config["body"] == "launch" else 64,), ("x", "y"))
        return gt.Kernel(SCALE_SOURCE.replace("BODY", BODIES[config["body"]]), buffers, [launch])

    def reference(self, inputs):
        return 2 * inputs["x"]


def bowl(config):
    return 1 + (config["a"] - 13) ** 2 / 50 + (config["b"] - 6) ** 2 / 50


def bowl_task(name="bowl", calls=None, scale=1.0, **keywords):
    def measure(config):
        if calls is not None:
            calls.append((config["a"], config["b"]))
        return scale * bowl(config)

    return gt.FunctionTask(name, gt.Space(GRID), measure, **keywords)


def column(path, name):
    """Read with plain h5py, as docs/records.md describes."""
    with h5py.File(path) as file:
        values = file["records"][name][:]
        return list(file["labels"][name].asstr()[:][values] if name in file["labels"] else values)


def random_inputs(workload, seed=0):
    rng = np.random.default_rng(seed)
    scales = {"w": getattr(workload, "depth", 1) ** -0.5}
    return {
        name: np.asarray(rng.standard_normal(shape) * scales.get(name, 1), workload.dtype)
        for name, shape in workload.input_shapes.items()
    }


def built_in(workload, target="v100"):
    return BuiltInKernel(workload, TARGETS.get(target, target))


def compiled(workload, config, target):
    """The name, kernel, compiler and cubin for a workload's dict."""
    operator = built_in(workload_from_dict(workload), target)
    kernel = operator.render(config or operator.default())
    return operator.name, kernel, nvrtc.compiler_name(), nvrtc.build(kernel, TARGETS[target]).cubin


def to_device(runner, array):
    return array if runner == "offline" else gpu.import_cupy().asarray(array)


def to_host(array):
    return array.get() if hasattr(array, "get") else array


def assert_close(got, expected):
    got = to_host(got)
    tolerance = {"float16": 4e-3, "bfloat16": 3e-2}.get(got.dtype.name, 1e-4)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol=tolerance, atol=tolerance)


def python(code, *arguments, **keywords):
    """Start a fresh Python process that can import what this one can."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment} | keywords
    return subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], **keywords)


def run_python(code, *arguments, **keywords):
    process = python(code, *arguments, **keywords)
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value
