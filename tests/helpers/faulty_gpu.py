"""Faults that only a stand-in GPU has, in each kind of multiply."""

import uuid

import numpy as np
from onnx_models import Builder

import gputune as gt
from gputune.backend.array_kernels import ENTRIES
from gputune.backend.gpu import describe_gpu, import_cupy
from gputune.core.target import TARGETS

# For each: a GPU and a dtype that have it by default, and the source that this GPU gets wrong, with what it runs.
MULTIPLIES = {
    "simt": ("v100", "float32", "sums[i][j] += f.a[", "if (threadIdx.x % 32 != 3) sums[i][j] += f.a["),
    "volta": ("v100", "float16", "(sums[i][j], f.a[i] + half,", "(sums[i][j], f.a[i],"),
    "wmma": ("t4", "float16", "if constexpr (SWAPS) wmma_mul", "sums[i][j][5] += 1;\nif constexpr (SWAPS) wmma_mul"),
    "mma": ("a100", "float16", "[j % 2], b[j / 2][j % 2 + 2]);", "[j % 2 + 2], b[j / 2][j % 2]);"),
}
REPLACED = ("volta", "mma")  # the others are the plainest themselves


def new_model(standin, target="v100", *faults):
    """A model of GPU that no verdict is known for."""
    standin(gpus=[[name := f"{target} {uuid.uuid4().hex}", TARGETS[target].capability]], faults=faults)
    describe_gpu.cache_clear()
    return name


def faulty(standin, multiply):
    """A layer that is wrong by default on the GPU from now on."""
    target, dtype, *fault = MULTIPLIES[multiply]
    new_model(standin, target, fault)
    return gt.Dense((48, 64), (40, 64), dtype)


def launches():
    counts = import_cupy().counts
    return sum(count for name, count in counts.items() if name not in ("allocated", "transferred", *ENTRIES))


def one_layer(path, layer, inputs):
    net = Builder(x=list(layer.input))
    return net.save(path, net.Gemm("x", inputs["w"], transB=1), x=np.dtype(layer.dtype))
