"""A model on the caller's arrays and streams, and several contexts over its weights."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from c_model import run_in_c
from decoders import POSITIONS, Reference, summing
from onnx_models import Builder
from support import assert_close, to_device

import gputune as gt
from gputune.backend.driver import KernelGraph
from gputune.library.planning import OnnxNetwork
from gputune.runtime.execution import Execution

pytestmark = pytest.mark.long

TABLE = np.random.default_rng(0).standard_normal((1000, 6), np.float32)
X, IDS = np.arange(24, dtype="float32").reshape(4, 6), np.array([3, 0, 999, 3])
EXPECTED = [X[::-1] + TABLE[IDS], -X]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Its first output would spoil x if it were written over it."""
    net = Builder(x=[4, 6], ids=[4])
    net.Add(net.Slice("x", [-1], [-9], [0], [-1]), net.Gather(TABLE, "ids"))
    net.nodes[-1].output[0] = "sum"
    return net.save(tmp_path_factory.mktemp("contexts") / "net.onnx", "sum", net.Neg("x"), ids="int64")


@pytest.fixture
def addresses(monkeypatch):
    """Those that the kernels get, for each run."""
    seen, run = [], Execution.run
    monkeypatch.setattr(Execution, "run", lambda *args: seen.append(args[2]) or run(*args))
    return seen


def placed(runner, array):
    return gt.load(None, runner)._loader.arrays.native.put(array)


def given(runner, ids=IDS):
    return {"x": placed(runner, X), "ids": placed(runner, ids)}


def assert_right(outputs):
    for got, wanted in zip(outputs, EXPECTED, strict=True):
        assert_close(got, wanted)


def test_the_kernels_write_into_out(runner, path, addresses):
    model = gt.load(None, runner).model(path)
    for _ in range(2):
        out = [placed(runner, 0 * X) for _ in EXPECTED]
        assert all(a is b for a, b in zip(model.run(given(runner), out=out), out, strict=True))
        assert addresses[-1][2:] == list(map(model._loader.arrays.native.address, out))
        assert_right(out)
    assert_right(outputs := model.run({"x": X, "ids": IDS}, out={"sum": (y := placed(runner, 0 * X))}))
    assert outputs[0] is y and type(outputs[1]) is type(y)


def test_an_out_that_is_an_input_or_misaligned_gets_a_copy(runner, path):
    inputs, rows = given(runner), placed(runner, np.zeros((6, 6), "float32"))
    gt.load(None, runner).model(path).run(inputs, out=[inputs["x"], rows[1:5]])
    assert_right([inputs["x"], rows[1:5]])
    assert_close(rows[:1], 0 * X[:1])
    assert_close(rows[5:], 0 * X[:1])


def test_a_wrong_out_is_refused(runner, path):
    model, rows = gt.load(None, runner).model(path), placed(runner, np.zeros((8, 6), "float32"))
    frozen = X.copy()
    frozen.flags.writeable = False
    for out, cause in [
        (rows, "a list of arrays for the outputs"),
        ([rows[:4]], "a list of arrays for the outputs"),
        ({"other": rows[:4]}, "a dict with some of them"),
        ({"sum": rows}, r"'sum' must be float32 of shape \[4, 6\], not float32 of shape \[8, 6\]"),
        ({"sum": rows[:4].view("int32")}, "not int32"),
        ({"sum": rows[::2]}, "must be contiguous"),
        ({"sum": X.tolist()}, "not builtins.list"),
        ({"sum": frozen}, "read-only" if runner == "offline" else "must be a CuPy array or a PyTorch tensor"),
        ([rows[:4], rows[2:6]], "'sum' and .* overlap"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.run(given(runner), out=out)
    assert_close(rows, np.zeros((8, 6), "float32"))
    assert_right(model.run(given(runner)))


def test_tensors_run_where_they_lie_on_their_stream(torch_device, path, addresses, monkeypatch):
    import torch

    model, streams, launch = gt.load(None, "cuda").model(path), [], KernelGraph.launch
    monkeypatch.setattr(KernelGraph, "launch", lambda *args: streams.append(args[1]) or launch(*args))
    x, ids = torch.tensor(X, device=torch_device), torch.tensor(IDS, device=torch_device)
    out = [torch.empty_like(x), torch.empty_like(x)]
    model.run({"x": x, "ids": ids})
    stream = sys.modules["cupy"].cuda.Stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        model.run({"x": x, "ids": ids}, out=out)
    assert (streams[-1], addresses[-1]) == (stream.ptr, [each.data_ptr() for each in (x, ids, *out)])
    assert_right([y.cpu().numpy() for y in out])
    assert_right([y.cpu().numpy() for y in model.run({"x": x.T.contiguous().T, "ids": IDS})])
    with pytest.raises(ValueError, match="'x' is from PyTorch and input 'ids' is from CuPy"):
        model.run({"x": x, "ids": to_device("cuda", IDS)})
    with pytest.raises(ValueError, match="a tensor is on meta"):
        model.run({"x": x, "ids": ids}, out={"sum": x.to("meta")})


def test_bad_data_in_a_queued_run_is_reported_by_its_contexts_wait(runner, path):
    model = gt.load(None, runner).model(path)
    first, second = model.context(), model.context()
    first.queue(given(runner, IDS + 1))
    first.queue(given(runner))
    queued = second.queue(given(runner))
    assert_right(model.run(given(runner)))
    assert_right(second.wait())
    assert_right(queued)
    with pytest.raises(ValueError, match="index outside"):
        first.wait()
    assert first.wait() == []
    assert_right(first.run(given(runner)))


def test_queueing_neither_waits_nor_copies_and_contexts_share_the_weights(standin, path, monkeypatch):
    model, inputs = gt.load(None, "cuda").model(path), given("cuda")
    cupy, out = sys.modules["cupy"], [placed("cuda", X) for _ in EXPECTED]
    allocated, contexts = cupy.counts["allocated"], [model.context() for _ in range(3)]
    for context in contexts:
        context.run(inputs, out)
    assert cupy.counts["allocated"] - allocated < TABLE.nbytes
    before = cupy.counts.copy()
    with monkeypatch.context() as patch:
        patch.setattr(type(cupy.cuda.get_current_stream()), "synchronize", None)
        for context in contexts * 2:
            context.queue(inputs, out)
    changed = cupy.counts - before
    assert changed["graph launches"] == 6 and not changed.keys() & {"allocated", "transferred", "graph updates"}


def test_a_padded_output_is_trimmed_once_its_run_has_finished(runner, tmp_path, monkeypatch):
    def plan(*arguments):
        made = usual(*arguments)
        return replace(made, outputs=(made.outputs[0]._replace(counted=(1, 1)), made.outputs[1]))

    net, usual = Builder(x=[4, 6], count=[1]), OnnxNetwork.plan
    path = net.save(tmp_path / "padded.onnx", net.Neg("x"), net.Abs("count"), count="int64")
    monkeypatch.setattr(OnnxNetwork, "plan", plan)
    context = gt.load(None, runner).model(path).context()
    for count in (0, 2):
        [padded] = context.queue({"x": placed(runner, X), "count": np.array([count])})
        assert (padded.shape, context.wait()[0].shape) == ((4, 6), (4, count))
    if runner == "offline":
        gt.tune(gt.Dense((1, 4), (2, 4)), tmp_path / "any.h5", trials=1, runner="offline")
        gt.export(tmp_path / "any.h5", tmp_path / "export", model=path)
        np.testing.assert_array_equal(*run_in_c(tmp_path / "export", {"x": X, "count": [2]}), -X[:, :2])


def test_one_thread_serves_several_sequences(runner, tmp_path):
    model = gt.load(None, runner).model(path := summing(tmp_path / "summing.onnx"), cache_length=POSITIONS)
    requests = [(model.context(), Reference(path), np.random.default_rng(seed)) for seed in range(2)]
    for counts in ((3, 1), (1, 1), (1, 2)):
        expected = []
        for (context, reference, rng), count in zip(requests, counts, strict=True):
            inputs, _, outputs = reference.step(rng.integers(8, size=count))
            context.queue(inputs)
            expected.append(outputs[0])
        with ThreadPoolExecutor(1) as other:
            for (context, _, _), wanted in zip(requests, expected, strict=True):
                assert_close(other.submit(context.wait).result()[0], wanted)

    def step(token, total):
        return {"input_ids": np.array([[token]]), "attention_mask": np.ones((1, total), "int64")}

    for token, total in ((1, 5), (8, 6), (1, 7)):
        context.queue(step(token, total))
    with pytest.raises(ValueError, match="index outside"):
        context.wait()
    with pytest.raises(ValueError, match="the cache holds 4"):
        context.run(step(1, 6))
