"""Where a model's arithmetic could drift from ONNX's: rounding inside an operator, sizes from scales, and masks."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import gputune as gt

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx_models import Builder, onnx_runtime, read_graph  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def saved(net, tmp_path, *outputs, **inputs):
    net.inputs = {name: list(array.shape) for name, array in inputs.items()}
    return net.save(tmp_path / "m.onnx", *outputs, **{name: array.dtype for name, array in inputs.items()})


def run(net, tmp_path, *outputs, **inputs):
    return gt.load(None, "offline").model(saved(net, tmp_path, *outputs, **inputs)).run(inputs)


def assert_rounded_once(got, exact):
    np.testing.assert_allclose(got.astype(np.float64), exact, rtol=float(ml_dtypes.finfo(got.dtype).eps))


@pytest.mark.long
@pytest.mark.parametrize("constant_weight", [False, True])
def test_a_gemm_rounds_only_its_result(constant_weight, tmp_path):
    """Each product is 102,400, which float16 cannot hold."""
    net, outputs, wanted = Builder(), [], []
    inputs = {"x": np.full((2, 64), 40, np.float16), "w": np.full((64, 3), 40, np.float16)}
    w = inputs.pop("w") if constant_weight else "w"
    for shape, (alpha, beta), constant in itertools.product(
        [(), (3,), (1, 3), (2, 1), (2, 3)], [(1, 1), (1e-9, 1e-9), (2**-10, 2**-9), (2, 3)], [False, True]
    ):
        c = (-6e4 + 32 * np.arange(np.prod(shape))).reshape(shape).astype(np.float16)
        if not constant:
            inputs[f"c{len(outputs)}"] = c
        outputs.append(net.Gemm("x", w, c if constant else f"c{len(outputs)}", alpha=float(alpha), beta=float(beta)))
        wanted.append(np.full((2, 3), alpha * 102400.0) + beta * c.astype(np.float64))
    [got] = run(net, tmp_path, net.Concat(*outputs, axis=0), **inputs)
    np.testing.assert_allclose(got, np.concatenate(wanted), rtol=2**-10, atol=2**-24)


def test_a_gemm_keeps_its_term_from_a_deeper_layer(tmp_path):
    net, x = Builder(), np.full((2, 2), 300, np.float16)
    deeper = net.MatMul(net.MatMul("x", np.eye(2, dtype=np.float16)), np.full((2, 2), -100, np.float16))
    assert_rounded_once(run(net, tmp_path, net.Gemm("x", np.full((2, 2), 150, np.float16), deeper), x=x)[0], 30000)


def test_ordinary_gemms_keep_their_workloads(tmp_path):
    net, x = Builder(), np.ones((4, 8), np.float16)
    w, bias = np.ones((8, 8), np.float16), np.ones(8, np.float16)
    path = saved(net, tmp_path, net.Gemm(net.Relu(net.Gemm("x", w, bias, alpha=0.3, beta=2.0)), w, "x"), x=x)
    assert [task.workload for task in gt.load_tasks(path)] == [
        gt.Dense((4, 8), (8, 8), dtype="float16", bias=True, activation="relu"),
        gt.Dense((4, 8), (8, 8), dtype="float16", residual=True),
    ]


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 6e4), (ml_dtypes.bfloat16, 512)])
def test_a_sum_rounds_only_its_result(dtype, large, tmp_path):
    net, a, b = Builder(), np.full(2048, large, dtype), np.ones(2048, dtype)
    assert_rounded_once(run(net, tmp_path, net.Sum("a", "b", "a", -a, -a), a=a, b=b)[0], 1)


def test_a_scale_is_not_folded_where_one_channel_would_fade(tmp_path):
    net, x, w = Builder(), np.full((2, 64), 1000, np.float16), np.full((64, 2), 0.01, np.float16)
    scale = np.float16([1, 2e-6])
    [got] = run(net, tmp_path, net.Mul(net.MatMul("x", w), scale), x=x)
    assert_rounded_once(got, x.astype(np.float64) @ w * scale)
    w[:, 1] = 1e-6  # a channel that training has switched off
    net = Builder()
    assert not gt.load_tasks(saved(net, tmp_path, net.Mul(net.MatMul("x", w), scale), x=x)).untuned


MAPPINGS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
MODES = [{"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")]


def differing_from_onnx_runtime(net, outputs, tmp_path):
    """On constants, which take the tables that kernels take, and need no compiler."""
    graph = read_graph(path := net.save(tmp_path / "m.onnx", *outputs))
    pairs = zip(outputs.values(), map(graph.constants.get, graph.outputs), onnx_runtime(path, {}), strict=True)
    return [case for case, got, want in pairs if got.shape != want.shape or not np.allclose(got, want, atol=1e-3)]


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_resize_agrees_with_onnx_runtime_over_scales_and_sizes(mapping, tmp_path):
    net, outputs = Builder(19), {}
    for size in (10, 13, 20, 30, 90, 640):
        x = net.Identity(net.random(1, 1, 2, size))
        for by, mode in itertools.product(
            (0.1, 0.3, 0.35, 0.6, 0.7, 0.9, 1.05, 1.3, 7 / 3), [*MODES, {"mode": "linear"}]
        ):
            settings = {"coordinate_transformation_mode": mapping, **mode}
            outputs[net.Resize(x, "", np.float32([1, 1, 1, by]), **settings)] = size, by, mode
            outputs[net.Resize(x, "", "", [1, 1, 2, int(size * by) + 1], **settings)] = size, "to", by, mode
    assert not differing_from_onnx_runtime(net, outputs, tmp_path)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_keeps_the_aspect_ratio_as_onnx_runtime_does(policy, tmp_path):
    net, outputs = Builder(19), {}
    for height, width, bound in itertools.product((6, 10, 14, 30), (3, 5, 15, 21), (7, 9, 13, 21)):
        x = net.random(1, 1, height, width)
        outputs[net.Resize(x, "", "", [bound, bound], axes=[2, 3], keep_aspect_ratio_policy=policy)] = x.shape, bound
    assert not differing_from_onnx_runtime(net, outputs, tmp_path)


@pytest.mark.parametrize("opset", [10, 19])
def test_layers_after_a_resize_get_its_size(opset, tmp_path):
    net, x = Builder(opset), np.random.default_rng(0).random((1, 1, 10, 640), np.float32)
    resized = net.Resize("x", *[""] * (opset > 10), np.float32([1, 1, 0.9, 0.7]))
    outputs = net.Conv(resized, net.random(2, 1, 3, 3)), net.Shape(resized)
    got, shape = run(net, tmp_path, *outputs, x=x)
    assert shape.tolist() == [1, 1, 9, 448] and gt.load_tasks(tmp_path / "m.onnx")[0].workload.input == (1, 1, 9, 448)
    np.testing.assert_allclose(got, onnx_runtime(tmp_path / "m.onnx", {"x": x})[0], atol=1e-5, strict=True)


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_an_integer_divided_by_zero_is_an_error(op, runner, tmp_path):
    net, a = Builder(), np.int32([7, 9])
    model = gt.load(None, runner).model(saved(net, tmp_path, getattr(net, op)("a", "b"), a=a, b=a))
    with pytest.raises(gt.Error, match=f"{op}0_0.* divides an integer by zero"):
        model.run({"a": a, "b": np.int32([2, 0])})
    assert model.run({"a": a, "b": a})[0].tolist() == [op == "Div"] * 2
    with pytest.raises(gt.Error, match="divides an integer by zero"):
        gt.load_tasks(saved(net, tmp_path, getattr(net, op)(a, 0 * a), a=a, b=a))


def test_the_check_on_first_use_leaves_no_division_by_zero_behind(standin, tmp_path):
    net, a = Builder(), np.arange(1, 301, dtype=np.int32)
    model = gt.load(None, "cuda").model(saved(net, tmp_path, net.Div("a", "b"), a=a, b=a))
    assert model.run({"a": 3 * a, "b": a})[0].tolist() == [3] * 300


@pytest.mark.parametrize(("fill", "causal"), [(-65504, False), (-1e6, False), (-1e9, True)])
def test_a_score_can_outweigh_a_mild_mask(fill, causal, tmp_path):
    net, q = Builder(), np.full((1, 1, 4, 4), 1000, np.float32)
    k, v = q * np.arange(4, dtype=np.float32)[:, None], np.eye(4, dtype=np.float32)[None, None]
    scores = net.Add(net.MatMul("q", net.Transpose("k", perm=[0, 1, 3, 2])), np.triu(np.full((4, 4), fill, "f"), 1))
    [got] = run(net, tmp_path, net.MatMul(net.Softmax(scores), "v"), q=q, k=k, v=v)
    np.testing.assert_allclose(got, onnx_runtime(tmp_path / "m.onnx", {"q": q, "k": k, "v": v})[0], atol=1e-6)
    assert gt.load_tasks(tmp_path / "m.onnx")[0].workload.causal == causal


def test_a_batch_norm_with_its_statistics_as_outputs_is_in_training_mode(tmp_path):
    net = Builder(13)
    y, *_ = net.BatchNormalization("x", *np.ones((4, 3), np.float32), outputs=5)
    with pytest.raises(gt.Error, match="training mode"):
        run(net, tmp_path, y, x=net.random(2, 3))
