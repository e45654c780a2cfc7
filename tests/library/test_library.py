"""Calling kernels through `gt.load`."""

import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import DENSE, assert_close, built_in, random_inputs, to_device, to_host

import gputune as gt
from gputune.backend import gpu
from gputune.core.kernel import ARRIVALS
from gputune.templates.built_in import BuiltInKernel

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
DEEP = gt.Dense((8, 1024), (8, 1024))  # its default splits K, and so has scratch


def prepared(workload, runner, seed=0):
    inputs = random_inputs(workload, seed)
    expected = workload.reference({name: array.astype(float) for name, array in inputs.items()})
    return {name: to_device(runner, array) for name, array in inputs.items()}, expected


def test_untuned_layers_are_right_and_warn_once(runner):
    lib = gt.load(None, runner)
    conv, conv_expected = prepared(gt.Conv2d((1, 7, 7, 960), (1, 1, 960, 320), layout="NHWC"), runner)
    dense, dense_expected = prepared(gt.Dense((1, 1280), (1000, 1280), bias=True), runner)
    add, add_expected = prepared(gt.BroadcastAdd((1, 7, 7, 144), (144,), "float16", "relu"), runner)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gt.UntunedWarning)
        for _ in range(2):
            assert_close(lib.conv2d(**conv, layout="NHWC"), conv_expected)
            assert_close(lib.dense(**dense), dense_expected)
            assert_close(result := lib.broadcast_add(add["x"], add["w"], "relu"), add_expected)
    assert [warning.filename for warning in caught if warning.category is gt.UntunedWarning] == [__file__] * 3
    assert type(result) is type(add["x"]) and result.dtype == np.float16


def test_shapes_that_cannot_broadcast_are_an_error_unless_truncation_is_chosen(runner):
    lib, a, b = (
        gt.load(None, runner),
        np.random.default_rng(0).random((1, 7, 7, 144), "f"),
        np.ones((1, 1, 1, 128), "f"),
    )
    with pytest.raises(ValueError, match=r"\[1, 7, 7, 144\].*\[1, 1, 1, 128\].*axis 3"):
        lib.broadcast_add(to_device(runner, a), to_device(runner, b))
    with pytest.warns(UserWarning, match="144 and 128"):
        assert_close(
            lib.broadcast_add(to_device(runner, a), to_device(runner, b), on_mismatch="truncate"), a[..., :128] + b
        )


def test_strided_misaligned_and_aliased_arrays_give_the_right_answer(runner):
    lib, square = gt.load(None, runner), gt.Dense((64, 64), (64, 64))
    inputs, expected = prepared(square, runner)
    x, w = to_host(inputs["x"]), inputs["w"]
    shifted = to_device(runner, np.append(np.float32(0), x))[1:].reshape(64, 64)
    for odd in (to_device(runner, x.T.copy()).T, shifted):
        assert_close(lib.dense(odd, w), expected)
    for out in (to_device(runner, np.zeros((64, 128), "f"))[:, ::2], shifted, inputs["x"]):
        assert lib.dense(inputs["x"], w, out=out) is out
        assert_close(out, expected)


def test_empty_tensors_give_empty_results(runner):
    def zeros(*shape):
        return to_device(runner, np.zeros(shape, "f"))

    lib = gt.load(None, runner)
    assert lib.dense(zeros(2, 0, 8), zeros(3, 8)).shape == (2, 0, 3)
    assert lib.conv2d(zeros(0, 3, 8, 8), zeros(5, 3, 3, 3)).shape == (0, 5, 6, 6)
    assert lib.broadcast_add(zeros(0, 1), zeros(4)).shape == (0, 4)
    with pytest.raises(gt.Error, match="at least 1"):
        lib.dense(zeros(2, 0), zeros(3, 0))


def test_wrong_arrays_are_named(runner):
    lib, (inputs, _) = gt.load(None, runner), prepared(DENSE, runner)
    x, w, bias = inputs.values()
    calls = {
        "dtype must be one of": lambda: lib.dense(x.astype("float64"), w.astype("float64")),
        "one dtype": lambda: lib.dense(x.astype("float16"), w),
        "bias must be float32 of shape": lambda: lib.dense(x, w, bias[:5], activation="relu"),
        "x must be a": lambda: lib.dense([[1.0]], w),
        "y must be float32 of shape": lambda: lib.dense(x, w, bias, activation="relu", out=x),
        "is called with x": lambda: lib.bind(DENSE, w=w, bias=bias)(x, x),
        "no input residual": lambda: lib.bind(DENSE, residual=x),
    }
    for message, call in calls.items():
        with pytest.raises(gt.Error, match=message):
            call()


def test_nan_passes_through_activations(runner):
    lib, a = gt.load(None, runner), to_device(runner, np.array([np.nan, -1, 9], "f"))
    assert np.array_equal(to_host(lib.broadcast_add(a, a, "relu6")), [np.nan, 0, 6], equal_nan=True)


@pytest.mark.long
@pytest.mark.parametrize("variant", ["winograd2", "simt_repacked"])
def test_bind_repacks_once_and_plain_calls_never_serve_a_stale_repack(runner, variant, monkeypatch):
    conv = gt.Conv2d((1, 16, 6, 6), (16, 16, 3, 3), padding=1, residual=True)
    config = built_in(conv).plainest() | {"variant": variant}
    monkeypatch.setattr(BuiltInKernel, "default", lambda self: config)
    lib, (inputs, expected) = gt.load(None, runner), prepared(conv, runner)
    kernel = lib.bind(conv, w=inputs["w"])
    assert_close(lib.conv2d(**inputs, padding=1), expected)
    inputs["w"][...] = 0
    assert_close(lib.conv2d(**inputs, padding=1), to_host(inputs["residual"]))
    assert_close(kernel(inputs["x"], residual=inputs["residual"]), expected)


def test_threads_share_a_library(runner):
    lib = gt.load(None, runner)

    def call(seed):
        inputs, expected = prepared(DEEP, runner, seed)
        assert_close(lib.dense(**inputs), expected)

    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(call, range(64)))) == 64
    assert len(lib.lookup(DEEP)._kernel.launches) == 2


def test_calls_use_the_callers_stream_and_can_be_captured(cuda):
    cupy, (inputs, expected) = gpu.import_cupy(), prepared(DEEP, "cuda")
    kernel, x, y = (
        gt.load(None, "cuda").bind(DEEP, w=inputs["w"]),
        *(to_device("cuda", np.zeros(s, "f")) for s in ((8, 1024), (8, 8))),
    )
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel(x, out=y)
        graph = stream.end_capture()
        x[...] = inputs["x"]
        assert not y.get().any()
        graph.launch()
        assert_close(y, expected)


def test_pytorch_tensors_come_back_as_tensors(runner, request):
    torch = pytest.importorskip("torch")
    if "standin" in request.fixturenames:
        request.getfixturevalue("standin_torch")
    device = "cuda" if request.node.get_closest_marker("gpu") else "cpu"
    lib, (inputs, expected) = gt.load(None, runner), prepared(DENSE, "offline")
    x, w, bias = (torch.from_numpy(array).to(device) for array in inputs.values())
    kernel, out = lib.bind(DENSE, w=torch.nn.Parameter(w), bias=bias), torch.zeros(24, 36, device=device)
    assert_close(kernel(x.t().contiguous().t()).cpu().numpy(), expected)
    if runner == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            kernel(x, out=out)
        assert not out.any()
        graph.replay()
    else:
        assert kernel(x, out=out) is out
    assert_close(out.cpu().numpy(), expected)
    with pytest.raises(gt.Error, match="PyTorch"):
        kernel(inputs["x"])


def test_a_kernel_loads_on_the_librarys_gpu_from_any_thread(standin):
    standin(gpus=[["Tesla V100-SXM2-32GB", 70]] * 2, loads_on=1)
    with gpu.import_cupy().cuda.Device(1):
        lib = gt.load(None, "cuda")
        with ThreadPoolExecutor(1) as thread:
            thread.submit(lib.prepare, [DENSE]).result()
        inputs = random_inputs(DENSE)
        got = lib.bind(DENSE)(*(to_device("cuda", array) for array in inputs.values()))
    assert_close(got, DENSE.reference(inputs))


def test_per_thread_streams_have_scratch_of_their_own_and_so_has_a_graph(cuda):
    cupy, (inputs, expected) = gpu.import_cupy(), prepared(DEEP, "cuda")
    kernel, y = gt.load(None, "cuda").bind(DEEP, w=inputs["w"]), to_device("cuda", np.zeros((8, 8), "f"))
    program, scratch, both = kernel.program, set(), threading.Barrier(2)
    launcher = program.launcher
    program.launcher = lambda launch, arrays: (
        scratch.add(arrays[launch.args.index(ARRIVALS)].data.ptr),
        launcher(launch, arrays),
    )

    def call(capture):
        with cupy.cuda.Stream.ptds as stream:
            assert_close(kernel(inputs["x"]), expected)
            both.wait(60)
            if capture:
                stream.begin_capture()
                kernel(inputs["x"], out=y)
                return stream.end_capture()
        return None

    with ThreadPoolExecutor(2) as threads:
        graph, _ = threads.map(call, (True, False))
    gc.collect()
    graph.launch()
    assert_close(y, expected)
    assert len(scratch) == 3


def test_a_call_on_pytorch_tensors_leaves_cupys_stream_as_it_was(torch_device):
    import torch

    cupy, (inputs, expected) = gpu.import_cupy(), prepared(DEEP, "offline")
    with cupy.cuda.Stream.null:  # so that the test's own `use` ends with it
        mine = cupy.cuda.Stream().use()
        got = gt.load(None, "cuda").dense(*(torch.from_numpy(array).to(torch_device) for array in inputs.values()))
        assert cupy.cuda.get_current_stream() is mine
    assert_close(got.cpu().numpy(), expected)


def test_recording_a_graph_leaves_cupys_stream_as_it_was(cuda):
    device = gpu.Gpu()
    with device.cupy.cuda.Stream.null:
        mine = device.cupy.cuda.Stream().use()
        device.record(lambda: device.arrays.fill(device.empty((4,), "float32"), 0))
        assert device.stream is mine
