"""A depth that is split over blocks: its counters, and the order of its sums."""

from dataclasses import replace

import numpy as np
import pytest
from support import assert_close, built_in, random_inputs, to_device

import gputune as gt
from gputune.backend import gpu
from gputune.backend.host.device import HostModule
from gputune.core.kernel import ARRIVALS
from gputune.core.target import TARGETS
from gputune.runner import jobs

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
DEEP = gt.Dense((40, 1024), (40, 1024), bias=True, activation="relu")


@pytest.mark.parametrize(("dtype", "variant"), [("float32", "simt"), ("float16", "wmma"), ("float16", "volta")])
def test_any_scratch_and_any_order_of_blocks_give_the_same_bits(dtype, variant):
    operator = built_in(dense := replace(DEEP, dtype=dtype))
    kernel = operator.render(operator.default() | {"variant": variant, "split_k": 4, "split_warps": 2, "block_k": 32})
    module, results = HostModule(kernel.source, [launch.entry for launch in kernel.launches]), set()
    for dirt, backwards in ((0, False), (3, True), (-1, True)):
        arrays = {b.name: np.full(b.shape, dirt, b.dtype) for b in kernel.buffers} | random_inputs(dense)
        for launch in [*kernel.launches, *kernel.computing]:
            module.launch(launch, [arrays[name] for name in launch.args], backwards)
            assert not arrays[ARRIVALS].any()
        results.add(arrays["y"].tobytes())
    assert len(results) == len(kernel.computing) == 1
    assert_close(arrays["y"], dense.reference({name: array.astype(float) for name, array in arrays.items()}))


def test_a_bound_kernel_clears_its_counters_once(runner):
    inputs = {name: to_device(runner, array) for name, array in random_inputs(DEEP).items()}
    kernel, clears = gt.load(None, runner).bind(DEEP), []
    launcher = kernel.program.launcher
    kernel.program.launcher = lambda launch, arrays: (clears.append(launch.clears), launcher(launch, arrays))
    assert_close(kernel(*inputs.values()), DEEP.reference(random_inputs(DEEP)))
    assert_close(kernel(*inputs.values()), DEEP.reference(random_inputs(DEEP)))
    assert clears == [True, False, False]


@pytest.mark.long
def test_a_plans_layers_share_their_counters_and_never_clear_them(runner, tmp_path, plans):
    pytest.importorskip("onnxruntime")
    from onnx_models import Builder, onnx_runtime

    net, y = Builder(x=[20, 512]), "x"
    for features, depth in ((512, 512), (640, 512), (24, 640)):
        y = net.Gemm(y, net.random(features, depth) / 16, transB=1)
    path, inputs = net.save(tmp_path / "m.onnx", y), {"x": net.random(20, 512)}
    network = gt.load(None, runner).model(path)
    for _ in range(2):
        assert_close(network.run(inputs)[0], onnx_runtime(path, inputs)[0])
    layers = [launch for _, launch in plans[0].launches()]
    assert [launch.grid[1] > 1 and "gputune_arrivals" in launch.args for launch in layers] == [True] * 3
    assert plans[0].zeroed_bytes == 4 * max(launch.grid[0] for launch in layers)


def test_an_interrupted_first_call_clears_again(runner):
    inputs = {name: to_device(runner, array) for name, array in random_inputs(DEEP).items()}
    kernel, clears = gt.load(None, runner).bind(DEEP), []
    launcher = kernel.program.launcher

    def interrupted(launch, arrays):
        clears.append(launch.clears)
        if len(clears) == 1:
            raise KeyboardInterrupt
        launcher(launch, arrays)

    kernel.program.launcher = interrupted
    with pytest.raises(KeyboardInterrupt):
        kernel(*inputs.values())
    assert_close(kernel(*inputs.values()), DEEP.reference(random_inputs(DEEP)))
    assert clears == [True, True, False]


def test_each_captured_call_has_scratch_of_its_own_and_clears_it(cuda):
    inputs = [to_device("cuda", array) for array in random_inputs(DEEP).values()]
    kernel, clears, y = gt.load(None, "cuda").bind(DEEP), [], to_device("cuda", np.zeros(DEEP.output, "f"))
    launcher = kernel.program.launcher
    kernel.program.launcher = lambda launch, arrays: (
        clears.extend([arrays[0].data.ptr] * launch.clears),
        launcher(launch, arrays),
    )
    with gpu.import_cupy().cuda.Stream() as stream:
        graphs = []
        for _ in range(2):
            assert_close(kernel(*inputs, out=y), DEEP.reference(random_inputs(DEEP)))
            stream.begin_capture()
            graphs.append((kernel(*inputs), stream.end_capture()))
        for result, graph in graphs:
            graph.launch()
            assert_close(result, DEEP.reference(random_inputs(DEEP)))
    assert len(set(clears)) == len(clears) == 3


@pytest.mark.parametrize(("dtype", "variant"), [("float32", "simt"), ("bfloat16", "volta")])
def test_only_the_last_waves_tiles_are_split(dtype, variant):
    """On a GPU of 4 SMs, with shares of 3, 2 and 2 tiles of the depth."""
    operator = built_in(gt.Dense((96, 100), (64, 100), dtype, bias=True), replace(TARGETS["v100"], sms=4))
    config = {"variant": variant} | operator.variants[variant].probes()[0] | {"stages": 2, "split_k": 3, "tail": 1}
    assert operator.problem(config) is None and operator.render(config).launches[-1].grid == (4 + 2 * 3, 1, 1)
    assert jobs.check_on_host(operator, config, 60) == "cpu, whole"
