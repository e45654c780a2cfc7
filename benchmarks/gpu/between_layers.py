"""The generated kernels of typical chains on a GPU, against a device copy's bandwidth. Prints a line of JSON for each.

Bytes are those of a kernel's buffers, so a chain that reads part of one is flattered. Those under 6 MB may stay in L2.
"""

import json
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.chains import CHAINS, generated_kernels, planned
from benchmarks.gpu.against_vendor import copy_bandwidth
from gputune.backend.gpu import Gpu
from gputune.core.kernel import Kernel

REPEATS = 20


def seconds_of(gpu: Gpu, kernel: Kernel) -> float:
    """On zeros, which are valid indices too."""
    launcher = gpu.load(kernel)
    arrays = [gpu.put(np.zeros(buffer.shape, "uint8")) for buffer in kernel.buffers]

    def run() -> None:
        launcher(kernel.launches[0], arrays)

    return min(gpu.elapsed(run, lead_in=run) for _ in range(REPEATS))


def main() -> None:
    gpu, copying, shares = Gpu(), copy_bandwidth(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, dtype in ((name, dtype) for name in CHAINS for dtype in ("float32", "float16")):
            for kernel in generated_kernels(planned(name, dtype, Path(folder), gpu.info.target)):
                if kernel.nbytes > 1e6:
                    shares.append(round(kernel.nbytes / seconds_of(gpu, kernel) / copying, 2))
                    print(json.dumps({"chain": name, "dtype": dtype, "bytes": kernel.nbytes, "of_a_copy": shares[-1]}))
    print(json.dumps({"lowest_of_a_copy": min(shares), "median_of_a_copy": statistics.median(shares)}))


if __name__ == "__main__":
    main()
