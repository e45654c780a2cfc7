"""Attention, norms and gates, as the readers find them and as whole networks run them."""

import collections
import math
import warnings

import numpy as np
import pytest
from support import ROOT

import gputune as gt
from gputune.graph import constants
from gputune.graph.ir import Graph, Node, Value
from gputune.graph.views import View, origins

onnx = pytest.importorskip("onnx")
torch = pytest.importorskip("torch")
pytest.importorskip("onnxruntime")
from onnx_models import Builder, bert_layer, onnx_runtime  # noqa: E402
from torch_models import Function, Gpt2Block, LlamaBlock  # noqa: E402

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
LOWEST = float(np.finfo(np.float32).min)


def workloads(source, **options):
    return collections.Counter({task.workload: task.count for task in gt.load_tasks(source, **options)})


def attentions(found):
    return [workload for workload in found if isinstance(workload, gt.Attention)]


def assert_runs(model, path, **inputs):
    for got, expected in zip(model.run(inputs), onnx_runtime(path, inputs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def patched_matches(module, *inputs, lib=None, tolerance=1e-4, **options):
    patched = (lib or gt.load(None, "offline")).patch(module.eval(), **options)
    with torch.no_grad():
        torch.testing.assert_close(patched(*inputs), module(*inputs), rtol=tolerance, atol=tolerance)
    return patched


def taken(patched):
    return [layer.workload for layer in patched.layers if layer.taken]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def padding(batch, length):
    """The last sequence is all padding."""
    return (np.arange(length) < np.linspace(length, 0, batch)[:, None]).astype(np.float32)


@pytest.fixture
def bert(tmp_path):
    net = Builder(x=["batch", "length", 16], mask=["batch", "length"])
    mask = net.Mul(net.Sub(1.0, net.Unsqueeze("mask", [1, 2])), LOWEST)
    return net.save(tmp_path / "bert.onnx", bert_layer(net, "x", mask, 16, 2, 24))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_views_place_every_element_where_numpy_does():
    rng, followed = np.random.default_rng(0), 0
    for _ in range(300):
        x = np.arange(72).reshape(2, 6, 6)
        graph = Graph(values={"0": Value(x.shape, "int64")})
        for step in range(4):
            at, order = int(rng.integers(x.ndim)), rng.permutation(x.ndim).tolist()
            start = int(rng.integers(x.shape[at]))
            op, attributes, shape = [
                ("Transpose", {"perm": order}, x.transpose(order).shape),
                ("Reshape", {}, tuple(x.shape[axis] for axis in order)),
                ("Reshape", {}, (x.shape[0] * x.shape[-1], x.size // x.shape[0] // x.shape[-1], 1)),
                ("Expand", {}, (2, *(size if size > 1 else 3 for size in x.shape))),
                ("Slice", {"starts": [start], "ends": [99], "axes": [at]}, x.take(range(start, x.shape[at]), at).shape),
            ][rng.integers(5)]
            graph.nodes.append(node := Node(op, "", [str(step)], [str(step + 1)], attributes))
            graph.values[str(step + 1)] = Value(shape, "int64")
            x = constants.computed(node, Value(shape, "int64"), [x])
        if (last := origins(graph, "4", ())[-1]).root == "0":
            places = np.array(last.view.offset)
            for size, stride in (factor for axis in last.view.axes for factor in axis):
                places = places[..., None] + np.arange(size) * stride
            np.testing.assert_array_equal(places.reshape(last.view.shape), x)
            followed += 1
    assert followed > 200 and View.whole((2, 3)).transposed((1, 0)).reshaped((2, 3)) is None


def test_a_bert_layer_is_seven_launches_of_ours(bert, runner, plans):
    shapes = {"x": (2, 5, 16)}
    assert workloads(bert, shapes=shapes) == {
        gt.Dense((2, 5, 16), (48, 16), bias=True): 1,
        gt.Attention((2, 2, 5, 8), (2, 2, 5, 8), mask=(2, 1, 1, 5), mask_kind="added", layout="joined", merged=True): 1,
        gt.Dense((2, 5, 16), (16, 16), bias=True, residual=True): 1,
        gt.Dense((2, 5, 16), (24, 16), bias=True, activation="gelu"): 1,
        gt.Dense((2, 5, 24), (16, 24), bias=True, residual=True): 1,
        gt.Norm((2, 5, 16), eps=1e-12): 2,
    }
    assert_runs(gt.load(None, runner).model(bert), bert, x=normal(2, 5, 16), mask=padding(2, 5))
    kinds = [call.kernel.split("_")[0] for call, _ in plans[0].launches()]
    assert kinds == ["dense", "generated", "attention", "dense", "norm", "dense", "dense", "norm"]  # one makes the mask


@pytest.mark.long
def test_one_tuning_run_serves_every_size_of_a_range(bert, tmp_path):
    shapes = {"x": (gt.Range(1, 2), gt.Range(1, 3), 16)}
    tasks = gt.load_tasks(bert, shapes=shapes)
    assert tasks[0].workload == gt.Dense((gt.Range(1, 6), 16), (48, 16), bias=True)
    assert len(tasks) == 6 and all(task.workload.ranges for task in tasks)
    gt.tune(tasks, tmp_path / "r.h5", sum(len(task.workload.pieces()) for task in tasks), runner="offline")
    lib = gt.load(tmp_path / "r.h5", "offline", strict=True)
    model = lib.model(bert, shapes)
    lib._loader._gate._load = None  # all is loaded by now
    for batch, length in ((2, 3), (1, 1), (2, 1), (1, 3), (2, 2)):
        assert_runs(model, bert, x=normal(batch, length, 16), mask=padding(batch, length))
    with pytest.raises(gt.Error, match="strict=True"):
        model.run({"x": normal(2, 4, 16), "mask": padding(2, 4)})


def test_a_size_that_cannot_be_a_range_is_listed_as_untuned(tmp_path):
    net = Builder(x=["rows", "length"])
    path = net.save(tmp_path / "m.onnx", net.Softmax("x"))
    tasks = gt.load_tasks(path, shapes={"x": (3, gt.Range(2, 9))})
    assert not tasks and tasks.untuned == [
        "1 × Softmax (its sizes vary, and norm takes a Range only for its leading axes)"
    ]
    assert list(workloads(path, shapes={"x": (gt.Range(2, 9), 3)})) == [gt.Norm((gt.Range(2, 9), 3), "softmax")]


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_llama_block(dtype):
    module, x = (item.to(getattr(torch, dtype)) for item in (LlamaBlock("silu"), torch.randn(2, 5, 16)))
    found = taken(patched_matches(module, x, tolerance=1e-4 if dtype == "float32" else 1e-2))
    assert [workload for workload in found if workload.op != "broadcast_add"] == [
        gt.Norm((2, 5, 16), "rms", dtype),
        gt.Dense((2, 5, 16), (32, 16), dtype),
        gt.Attention((2, 4, 5, 4), (2, 2, 5, 4), True, dtype=dtype, layout="rows", merged=True),
        gt.Dense((2, 5, 16), (16, 16), dtype, residual=True),
        gt.Norm((2, 5, 16), "rms", dtype),
        gt.Dense((2, 5, 16), (48, 16), dtype, activation="silu", gated=True),
        gt.Dense((2, 5, 24), (16, 24), dtype, residual=True),
    ]


@pytest.mark.long
@pytest.mark.parametrize("make", [lambda: LlamaBlock("gelu_tanh"), Gpt2Block])
def test_both_readers_find_the_same_and_run_it(make, tmp_path):
    module, x, path = make().eval(), torch.randn(2, 5, 16), tmp_path / "m.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x,), path, dynamo=False, opset_version=17, input_names=["x"])
    found = workloads(module, example_inputs=x)
    assert workloads(path) == found and [w.causal and w.merged for w in attentions(found)] == [True]
    assert "gelu_tanh" in {getattr(workload, "activation", None) for workload in found}
    assert_runs(gt.load(None, "offline").model(path), path, x=x.numpy())
    patched_matches(module, x)


@pytest.mark.long
@pytest.mark.parametrize("batch", [1, 2])
def test_multihead_attention_needs_no_transposes(batch):
    module, x = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True), torch.randn(batch, 5, 16)
    found = taken(patched_matches(module, x))
    assert [workload.op for workload in found] == ["dense", "attention", "dense", "norm", "dense", "dense", "norm"]
    assert (found[1].layout, found[1].merged, found[2].residual) == ("joined", True, True)
    assert gt.load_tasks(module, example_inputs=x).untuned == []
    assert attentions(taken(patched_matches(nn.TransformerEncoderLayer(16, 2, 24), x)))


def scores(q, k):
    return q @ k.transpose(-1, -2)


SPELLINGS = {
    "scaled q": (lambda q, k, v, m: scores(q * 0.5, k).softmax(-1) @ v, {}),
    "both scaled": (lambda q, k, v, m: scores(q * 0.5**0.5, k * 0.5**0.5).softmax(-1) @ v, {}),
    "no scale": (lambda q, k, v, m: scores(q, k).softmax(3) @ v, {"scale": 1.0}),
    "boolean": (
        lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m.expand(2, 2, 5, 5)),
        {"mask": (2, 1, 1, 5)},
    ),
    "-inf": (
        lambda q, k, v, m: (scores(q, k).masked_fill(m[:1].flip(-1) ^ m[:1], -math.inf) / 2).softmax(-1) @ v,
        {"mask": (1, 1, 1, 5)},
    ),
    "lowest": (
        lambda q, k, v, m: torch.where(m, scores(q, k) / 2, LOWEST).softmax(-1) @ v,
        {"mask": (2, 1, 1, 5), "mask_kind": "added"},
    ),
    "a fill that a score may outweigh": (lambda q, k, v, m: scores(q, k).masked_fill(~m, -9).softmax(-1) @ v, None),
    "a scaled mask": (lambda q, k, v, m: ((scores(q, k) + m.float()) / 2).softmax(-1) @ v, None),
    "another axis": (lambda q, k, v, m: scores(q, k).softmax(-2) @ v, None),
    "weights that are returned": (lambda q, k, v, m: ((p := scores(q, k).softmax(-1)) @ v, p), None),
}


@pytest.mark.long
@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_is_matched_only_where_it_is_the_same(name):
    function, settings = SPELLINGS[name]
    mask = torch.tensor([[True, True, True, False, False], [False] * 5]).view(2, 1, 1, 5)
    found = taken(patched_matches(Function(function), *torch.randn(3, 2, 2, 5, 4), mask))
    if settings is None:
        assert not attentions(found) and [workload.op for workload in found].count("matmul") == 2
    else:
        assert found == [gt.Attention((2, 2, 5, 4), (2, 2, 5, 4), **settings)]


def test_keys_that_are_used_elsewhere_survive_the_join(tmp_path):
    net = Builder(x=[2, 5, 16])
    q, k, v = (net.Reshape(net.MatMul("x", net.random(16, 16)), [2, 5, 2, 8]) for _ in "qkv")
    q, k, v = (net.Transpose(each, perm=[0, 2, 1, 3]) for each in (q, k, v))
    mask = net.Where(net.Greater(net.Slice("x", [0, 0], [1, 5], [0, 2]), 0.8), 0.0, -math.inf)
    weights = net.Softmax(net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), mask))
    path = net.save(tmp_path / "m.onnx", net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), v), k)
    assert list(workloads(path)) == [
        gt.Dense((2, 5, 16), (48, 16)),
        gt.Attention((2, 2, 5, 8), (2, 2, 5, 8), mask=(1, 1, 5, 5), scale=1.0, layout="joined"),
    ]
    x = normal(2, 5, 16)
    x[0, 0] = 0  # a row that is wholly masked
    assert_runs(gt.load(None, "offline").model(path), path, x=x)


def test_onnxs_own_attention_and_rms_norm_run_whatever_the_files_hold(tmp_path):
    net = Builder(23, x=[2, 5, 16], y=[2, 7, 8])
    x = net.Attention(
        net.RMSNormalization("x", net.random(16)), "y", net.Neg("y"), q_num_heads=4, kv_num_heads=2, is_causal=1
    )
    path = net.save(tmp_path / "m.onnx", x)
    assert list(workloads(path)) == [
        gt.Norm((2, 5, 16), "rms", eps=1e-5),
        gt.Attention((2, 4, 5, 4), (2, 2, 7, 4), True, layout="rows", merged=True),
    ]
    for lib in (gt.load(None, "offline"), gt.load(ROOT / "tests/data/format1/export", "offline")):
        assert_runs(lib.model(path), path, x=normal(2, 5, 16), y=normal(2, 7, 8))
    path = net.save(path, net.Attention("x", "x", "x", q_num_heads=4, kv_num_heads=4, softcap=2.0))
    assert [workload.op for workload in workloads(path)].count("matmul") == 2  # ONNX's function computes it


def centred(x):
    return x - x.mean(-1, keepdim=True)


NORMS = {
    "a residual": (lambda x, y: F.layer_norm(x + y, (16,)), [gt.Norm((3, 16), residual=True)]),
    "a sum that is kept": (
        lambda x, y: (s := x + y, F.rms_norm(s, (16,), y[0], 1e-6)),
        [gt.Norm((3, 16), "rms")],
    ),
    "spelt out": (lambda x, y: (c := centred(x)) / ((c * c).mean(-1, True) + 1e-5).sqrt() * y[0], [gt.Norm((3, 16))]),
    "a gain for each row": (lambda x, y: x * (1e-6 + x.square().mean(1, True)) ** -0.5 * y, [gt.Norm((3, 16), "rms")]),
    "another value divided": (lambda x, y: y * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(), None),
    "another axis": (lambda x, y: x * (x.pow(2).mean(0, True) + 1e-6).rsqrt(), None),
    "no root": (lambda x, y: x / (x.pow(2).mean(-1, True) + 1e-6), None),
}


@pytest.mark.long
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_matched_only_where_it_is_the_same(name):
    function, expected = NORMS[name]
    found = taken(patched_matches(Function(function), *torch.randn(2, 3, 16)))
    assert found == expected if expected else not any(isinstance(workload, gt.Norm) for workload in found)


@pytest.mark.parametrize(("cubic", "activation"), [(0.044715, "gelu_tanh"), (0.05, None)])
def test_the_tanh_gelu_needs_its_own_constants(cubic, activation):
    gelu = Function(lambda x: x * 0.5 * (1 + torch.tanh(x * 0.7978845608 * (1 + cubic * x * x))))
    assert taken(patched_matches(nn.Sequential(nn.Linear(16, 8), gelu), torch.randn(3, 16)))[0].activation == activation


def test_layers_that_lose_to_pytorch_leave_the_others_their_inputs(standin_torch, monkeypatch):
    from gputune.integrations import comparison

    module, x = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True), torch.randn(2, 5, 16)
    for loser in range(3):
        calls = []

        def judge(gpu, ours, theirs, calls=calls, loser=loser):
            calls.append(sum(result.numel() for result in ours()) == sum(result.numel() for result in theirs()))
            return "slower" if len(calls) == loser + 1 else None

        monkeypatch.setattr(comparison, "faster_in_pytorch", judge)
        patched_matches(module, x, lib=gt.load(None, "cuda"))
        assert all(calls) and len(calls) > 5


def test_quantized_weights_are_the_rounded_ones_by_every_route(tmp_path):
    net = Builder(x=[3, 32], w=[32, 32])
    weight, x = net.random(32, 8), normal(3, 32)
    path = net.save(tmp_path / "m.onnx", net.MatMul("x", weight), net.Gemm("x", "w"))
    expected = x @ gt.quantize(np.ascontiguousarray(weight.T), bits=4, group=16).dequantize().T
    lib, options, module = gt.load(None, "offline"), {"weight_bits": 4, "group": 16}, nn.Linear(32, 8, bias=False)
    module.weight.data = torch.from_numpy(weight.T.copy())
    assert list(workloads(path, **options)) == [gt.Dense((3, 32), (8, 32), **options), gt.Dense((3, 32), (32, 32))]
    np.testing.assert_allclose(lib.model(path, **options).run({"x": x, "w": normal(32, 32)})[0], expected, atol=1e-5)
    np.testing.assert_allclose(lib.patch(module, **options)(torch.from_numpy(x)), expected, atol=1e-5)
    assert np.abs(expected - x @ weight).max() > 1e-2
    for bad, message in (({"group": 16}, "give weight_bits"), ({"weight_bits": 3}, "bits of a weight")):
        with pytest.raises(gt.Error, match=message):
            gt.load_tasks("resnet18", **bad)


def test_the_built_in_transformers():
    bert, ranged = workloads("bert_base", fused=True), {"batch": gt.Range(1, 8), "sequence": gt.Range(1, 512)}
    assert sum(count for count in bert.values() if count >= 12) == 7 * 12
    assert not attentions(workloads("bert_base"))
    llama = workloads("llama", dtype="float16", weight_bits=4, **ranged)
    weights = sum(
        math.prod(w.weight) * count for w, count in llama.items() if isinstance(w, gt.Dense) and w.weight_bits
    )
    assert weights + 32000 * 2048 + 45 * 2048 == 1_100_048_384  # TinyLlama's parameters, with its embeddings and norms
    assert all(workload.ranges for workload in (*llama, *workloads("bert_base", fused=True, **ranged)))
    for source, fused, message in (("llama", False, "always fused"), ("resnet18", True, "does not apply")):
        with pytest.raises(gt.Error, match=message):
            gt.load_tasks(source, fused=fused)
