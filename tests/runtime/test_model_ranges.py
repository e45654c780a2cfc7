"""Whole models whose input sizes vary."""

import numpy as np
import pytest

import gputune as gt

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx_models import Builder, onnx_runtime

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def assert_matches(model, path, *shapes):
    for shape in shapes:
        inputs = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        for got, expected in zip(model.run(inputs), onnx_runtime(path, inputs), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_positions_and_shapes_are_computed_at_each_run(runner, tmp_path):
    net = Builder(x=["batch", "length", 4])
    length = net.Gather(net.Shape("x"), np.int64(1))
    x = net.Add("x", net.Gather(net.random(40, 4), net.Range(np.int64(0), length, np.int64(1))))
    x = net.Concat(x, net.Slice(x, [-1], [99], [1]), axis=1)
    path = net.save(tmp_path / "m.onnx", net.ReduceMean(x, axes=[1]), net.Reshape(x, [-1]), net.Shape(x))
    lib = gt.load(None, runner)
    model = lib.model(path, {"x": (gt.Range(1, 3), gt.Range(2, 40), 4)})
    lib._loader._gate._load = None  # all is loaded by now
    assert_matches(model, path, (3, 40, 4), (1, 2, 4), (2, 17, 4), (1, 33, 4), (3, 40, 4))


def test_a_quotient_of_a_size_is_a_size(tmp_path, plans):
    net = Builder(x=["length"])
    path = net.save(tmp_path / "m.onnx", net.Neg(net.Slice("x", [0], [999], [0], [3])))
    assert_matches(gt.load(None, "offline").model(path, {"x": (gt.Range(4, 60),)}), path, (60,), (7,), (4,), (59,))
    assert [len(plan.routes) for plan in plans] == [1]


def test_a_size_that_kernels_cannot_read_is_compiled_for_each_value(tmp_path, caplog):
    net = Builder(x=[1, 2, "height", 3])
    path = net.save(tmp_path / "m.onnx", net.Resize("x", "", np.float32([1, 1, 2, 1]), mode="cubic", exclude_outside=1))
    model = gt.load(None, "offline").model(path, {"x": (1, 2, gt.Range(2, 60), 3)})
    assert_matches(model, path, (1, 2, 60, 3), (1, 2, 7, 3))
    assert "compiled when it first runs" in caplog.text and "one value of height" in caplog.text


@pytest.mark.parametrize(("window", "is_causal"), [(40, True), (39, False)])
def test_a_mask_is_causal_only_if_it_is_at_every_size(window, is_causal, tmp_path):
    net = Builder(x=["length", 8])
    at = net.Range(np.int64(0), length_of(net), np.int64(1))
    behind = net.Sub(net.Unsqueeze(at, [1]), at)
    seen = net.And(net.GreaterOrEqual(behind, np.int64(0)), net.Less(behind, np.int64(window)))
    scores = net.Where(seen, net.MatMul("x", net.Transpose("x")), -np.inf)
    path, shapes = net.save(tmp_path / "m.onnx", net.MatMul(net.Softmax(scores), "x")), {"x": (gt.Range(33, 40), 8)}
    [task] = gt.load_tasks(path, shapes=shapes)
    assert (task.workload.causal, task.workload.mask is None) == (is_causal, is_causal)
    assert_matches(gt.load(None, "offline").model(path, shapes), path, (40, 8), (33, 8))


def test_a_limit_inside_a_range_is_not_missed(tmp_path):
    net = Builder(x=["length"])
    path = net.save(tmp_path / "m.onnx", net.Neg(net.Slice("x", [0], [499], [0])))
    assert_matches(gt.load(None, "offline").model(path, {"x": (gt.Range(2, 500),)}), path, (500,), (499,), (3,))


@pytest.mark.long
def test_all_shapes_share_one_copy_of_the_weights(standin, tmp_path):
    net = Builder(x=["n", 64])
    rows = net.Gather(net.random(4096, 64), net.ArgMax("x", axis=1, keepdims=0))
    path = net.save(tmp_path / "m.onnx", net.MatMul(rows, net.random(64, 1024)))
    model, counts, allocated = gt.load(None, "cuda").model(path), pytest.importorskip("cupy").counts, []
    for rows in (1, 2, 3):
        assert_matches(model, path, (rows, 64))
        allocated.append(counts["allocated"])
    assert allocated[0] > 2**20 and allocated[-1] - allocated[0] < 2**16


def length_of(net):
    return net.Gather(net.Shape("x"), np.int64(0))


def test_a_value_that_follows_a_size_is_never_taken_for_fixed(tmp_path):
    net, table = Builder(x=["length"]), np.ones(78, np.float32)
    table[37] = 2
    rare = net.Cast(net.Equal(net.Mod(length_of(net), np.int64(16)), np.int64(0)), to=1)
    path = net.save(tmp_path / "m.onnx", net.Mul("x", rare), net.Mul("x", net.Gather(table, length_of(net))))
    assert_matches(gt.load(None, "offline").model(path, {"x": gt.Range(2, 77)}), path, (16,), (37,), (77,))


def test_nor_is_a_setting(tmp_path):
    net = Builder(x=["length"])
    start = net.Unsqueeze(net.Cast(net.Equal(length_of(net), np.int64(37)), to=7), [0])
    path = net.save(tmp_path / "m.onnx", net.Neg(net.Slice("x", start, [999])))
    assert_matches(gt.load(None, "offline").model(path, {"x": gt.Range(2, 77)}), path, (36,), (37,))


def test_equal_ranges_in_one_input_vary_apart(tmp_path, plans):
    net = Builder(x=[None, None])
    path = net.save(tmp_path / "m.onnx", net.Neg("x"))
    assert_matches(gt.load(None, "offline").model(path, {"x": (gt.Range(2, 9), gt.Range(2, 9))}), path, (3, 7))
    assert [[name for name, _, _ in plan.sizes] for plan in plans] == [["x_0", "x_1"]]


def test_sizes_that_were_tuned_one_by_one_serve_a_short_range(tmp_path):
    net, records = Builder(x=["rows", 4]), tmp_path / "r.h5"
    path = net.save(tmp_path / "m.onnx", net.MatMul("x", net.random(4, 3)))
    gt.tune([gt.Dense((rows, 4), (3, 4)) for rows in (3, 4)], records, 2, runner="offline")
    model = gt.load(records, "offline", strict=True).model(path, {"x": (gt.Range(3, 4), 4)})
    assert_matches(model, path, (3, 4), (4, 4))


@pytest.mark.parametrize(
    "start",
    [
        lambda net, n: net.Cast(net.Less(net.Abs(net.Sub(n, [37])), [2]), to=7),
        lambda net, n: net.Min(net.Abs(net.Sub(n, [37])), [1]),
        lambda net, n: net.Sub(net.Div(n, [64]), net.Div(net.Sub(n, [1]), [64])),
    ],
)
def test_a_shape_that_changes_at_a_few_sizes_is_right(start, tmp_path):
    net = Builder(x=["n", 2])
    path = net.save(tmp_path / "net.onnx", net.Slice("x", start(net, net.Shape("x", end=1)), [100], [0]))
    model = gt.load(None, "offline").model(path, {"x": (gt.Range(2, 77), 2)})
    for n in (37, 64):
        inputs = {"x": net.random(n, 2)}
        np.testing.assert_array_equal(model.run(inputs)[0], onnx_runtime(path, inputs)[0], strict=True)
