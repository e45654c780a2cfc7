"""A split depth gives the same bits on every call: from several threads, and whatever the scratch held."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from draws import target_for
from support import built_in, random_inputs

import gputune as gt
from gputune.backend.device import run_launches
from gputune.backend.gpu import Gpu
from gputune.core.kernel import ARRIVALS
from gputune.library.arrays import ArrayLibraries
from gputune.library.call import BoundKernel, Program

THREADS = 4


@pytest.mark.long
@pytest.mark.parametrize(
    ("variant", "dtype"), [("simt", "float32"), ("wmma", "float16"), ("volta", "float16"), ("mma", "bfloat16")]
)
def test_split_k(variant, dtype, cuda, request, monkeypatch):
    if cuda == "stand-in":
        request.getfixturevalue("standin")(gpus=[["NVIDIA A100-SXM4-40GB", 80]])
    gpu, (size, depth, calls) = Gpu(), (256, 4096, 1000) if cuda == "gpu" else (32, 1024, 2)
    workload = gt.Dense((size, depth), (size, depth), dtype, bias=True)
    operator = built_in(workload, target_for(variant, gpu.info.target))
    if variant not in operator.variants:
        pytest.skip(f"this GPU lacks {variant}")
    split = [config for config in operator.variants[variant].configs() if config.get("split_k", 1) > 2]
    kernel = operator.render(random.Random(0).choice(split))
    assert ARRIVALS in [buffer.name for buffer in kernel.buffers]
    launcher, empty = gpu.load(kernel), gpu.empty

    def dirty(shape, dtype):
        array = empty(shape, dtype)
        gpu.arrays.fill(array, 2**64 - 1)
        return array

    monkeypatch.setattr(gpu, "empty", dirty)
    layer = BoundKernel(Program(kernel, launcher, ArrayLibraries(gpu, True)), {})
    # Two sets take turns, or a share that is left over from the last call would pass for a fresh one.
    sets = [random_inputs(workload, seed) for seed in range(2)]
    inputs = [{name: gpu.put(array) for name, array in each.items()} for each in sets]
    first = [layer(**each) for each in inputs]
    for y, each in zip(first, sets, strict=True):
        expected = workload.reference({name: array.astype(np.float64) for name, array in each.items()})
        np.testing.assert_allclose(gpu.download(y).astype(np.float64), expected, *workload.tolerance(False, 1))
    streams = [gpu.cupy.cuda.Stream(non_blocking=True) for _ in range(THREADS - 1)]

    def differences(thread):
        """The first and last threads share a stream, and so their scratch. The second calls as the C launcher does."""
        with gpu.on_stream(streams[thread % len(streams)]):
            tally = gpu.put(np.zeros(1, np.uint64))
            for call in range(calls):
                turn = (call + thread) % 2
                if thread == 1:
                    own = {b.name: dirty(b.shape, b.dtype) for b in kernel.buffers if b.role != "input"}
                    run_launches(kernel.launches, launcher, inputs[turn] | own)
                y = own["y"] if thread == 1 else layer(**inputs[turn])
                gpu.arrays.count_differences(y, first[turn], tally)
            return int(gpu.download(tally)[0])

    with ThreadPoolExecutor(THREADS) as threads:
        assert list(threads.map(differences, range(THREADS))) == [0] * THREADS
