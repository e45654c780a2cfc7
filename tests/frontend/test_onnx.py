import collections
import pickle

import numpy as np
import pytest
from support import assert_close, built_in, to_device

import gputune as gt
from gputune.backend.gpu import Gpu
from gputune.library.choice import Chooser
from gputune.library.planning import OnnxNetwork, Options
from gputune.plan.generated import OPERATORS
from gputune.runtime.execution import Execution
from gputune.runtime.model import Model

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from node_cases import node_cases, verdict  # noqa: E402
from onnx_models import LIGHT, Builder, onnx_runtime, with_random_weights  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def counted(tasks):
    return collections.Counter({task.workload: task.count for task in tasks})


def assert_matches(lib, path, **shapes):
    inputs = {name: np.random.default_rng(1).standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for got, expected in zip(lib.model(path).run(inputs), onnx_runtime(path, inputs), strict=True):
        assert type(got) is np.ndarray and got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


@pytest.fixture
def cnn(tmp_path):
    net = Builder(x=["batch", 3, 13, 13])
    x = net.Relu(net.norm(net.Conv("x", net.random(8, 3, 3, 3), auto_pad="SAME_LOWER", strides=[2, 2]), 8))
    y = net.Conv(x, net.random(8, 1, 2, 3), net.random(8), group=8, pads=[0, 1, 2, 1], dilations=[2, 1])
    y = net.Clip(net.Add(net.Mul(y, net.random(8, 1, 1)), net.random(1, 8, 1, 1)), 0.0, 6.0)
    x = net.Relu(
        net.Sum(net.Conv(x, net.random(6, 8, 1, 1)), net.norm(net.Conv(net.Identity(y), net.random(6, 8, 1, 1)), 6))
    )
    x = net.Concat(
        net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        net.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        axis=1,
    )
    shape = net.Concat(net.Slice(net.Shape(x), [0], [1]), [-1], axis=0)
    x = net.Gemm(net.Reshape(net.LRN(x, size=3), shape), net.random(192, 10), net.random(10), alpha=0.5, beta=2.0)
    return net.save(tmp_path / "cnn.onnx", net.Softmax(x), x)


def test_folding_and_fusion(cnn):
    tasks = gt.load_tasks(cnn, shapes={"x": (2, 3, 13, 13)})
    assert [task.workload for task in tasks if task.workload.op != "pool2d"] == [
        gt.Conv2d((2, 3, 13, 13), (8, 3, 3, 3), 2, 1, bias=True, activation="relu"),
        gt.Conv2d((2, 8, 7, 7), (8, 1, 2, 3), 1, (0, 1, 2, 1), (2, 1), 8, bias=True, activation="relu6"),
        gt.Conv2d((2, 8, 7, 7), (6, 8, 1, 1)),
        gt.Conv2d((2, 8, 7, 7), (6, 8, 1, 1), bias=True, residual=True, activation="relu"),
        gt.Dense((2, 192), (10, 192), bias=True),
        gt.Norm((2, 10), "softmax"),
    ]
    assert sorted(tasks.untuned) == [f"1 × {op}" for op in ("Concat", "LRN")]


@pytest.mark.long
def test_a_network_matches_onnx_runtime_untuned_half_tuned_and_tuned(cnn, runner, tmp_path):
    tasks, records = gt.load_tasks(cnn, shapes={"x": (2, 3, 13, 13)}), tmp_path / "r.h5"
    assert_matches(gt.load(None, runner), cnn, x=(2, 3, 13, 13))
    for part in (tasks[:2], tasks[2:]):
        gt.tune(part, records, 2 * len(part), runner=runner)
        assert_matches(gt.load(records, runner, strict=part[-1] is tasks[-1]), cnn, x=(2, 3, 13, 13))


@pytest.mark.long
def test_on_a_gpu_each_run_replays_one_graph(cnn, cuda, monkeypatch):
    model = gt.load(None, "cuda").model(cnn, {"x": (2, 3, 13, 13)})
    inputs = [np.random.default_rng(seed).standard_normal((2, 3, 13, 13), np.float32) for seed in (0, 1)]
    model.run({"x": inputs[1]})
    monkeypatch.setattr(Execution, "_launch_each", None)
    monkeypatch.setattr(Gpu, "graph", None)
    outputs = [model.run({"x": to_device("cuda", x)})[1] for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        assert type(y) is not np.ndarray
        assert_close(y, onnx_runtime(cnn, {"x": x})[1])


def test_attention_and_spelt_out_activations(runner, tmp_path):
    net = Builder(x=[2, 5, 8])
    q, k, v = net.Split(net.Add(net.random(24), net.MatMul("x", net.random(8, 24))), [8, 8, 8], axis=-1, outputs=3)
    x = net.MatMul(net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]))), v)
    x = net.MatMul(net.LayerNormalization(net.Add(x, "x"), net.random(8), net.random(8)), net.random(8, 6))
    x = net.MatMul(net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5), net.random(6, 4))
    path = net.save(tmp_path / "m.onnx", net.Mul(net.Sigmoid(x), x))
    assert [task.workload for task in gt.load_tasks(path)] == [
        gt.Dense((2, 5, 8), (24, 8), bias=True),
        gt.Attention((2, 1, 5, 8), (2, 1, 5, 8), scale=1.0, layout="joined"),
        gt.Norm((2, 5, 8), residual=True),
        gt.Dense((2, 5, 8), (6, 8), activation="gelu"),
        gt.Dense((2, 5, 6), (4, 6), activation="silu"),
    ]
    assert_matches(gt.load(None, runner), path, x=(2, 5, 8))


def test_a_value_with_another_reader_is_not_fused_away(tmp_path):
    net = Builder(x=[4, 4])
    first = net.MatMul("x", net.random(4, 4))
    second = net.MatMul(net.Relu(first), net.random(4, 4))
    path = net.save(tmp_path / "m.onnx", net.Relu(net.Add(second, second)), first)
    assert counted(gt.load_tasks(path)) == {
        gt.Dense((4, 4), (4, 4)): 2,
        gt.BroadcastAdd((4, 4), (4, 4), activation="relu"): 1,
    }
    assert_matches(gt.load(None, "offline"), path, x=(4, 4))


def test_the_packages_resnet50_is_the_built_in_one_and_a_softmax():
    tasks = gt.load_tasks(LIGHT / "light_resnet50.onnx")
    assert counted(tasks[:-1]) == counted(gt.load_tasks("resnet50"))
    assert tasks[-1].workload == gt.Norm((1, 1000), "softmax")


@pytest.mark.long
def test_squeezenet_with_random_weights_matches(tmp_path):
    path = with_random_weights("squeezenet", tmp_path / "m.onnx")
    assert_matches(gt.load(None, "offline"), path, data_0=(1, 3, 224, 224))


def cases_of(op):
    return [case for case in node_cases() if [node.op_type for node in case.model.graph.node] == [op]]


@pytest.mark.long
@pytest.mark.parametrize("op", ["Conv", "Gemm", "MatMul", "Add", "Sum"])
def test_the_packages_own_cases_of_tuned_operators(op, tmp_path):
    assert len(cases_of(op)) >= 3
    for case in cases_of(op):
        kind, reason = verdict(case, tmp_path / "m.onnx")
        empty = any(not array.size for array in case.data_sets[0][0])
        assert kind == "right" or (empty and "at least 1, not 0" in reason), (case.name, reason)


@pytest.mark.long
@pytest.mark.parametrize("half", [0, 1])
def test_a_case_of_the_package_for_each_generated_operator(half, tmp_path):
    """benchmarks/models/onnx_node_cases.py runs them all."""
    without_one = {
        "Activation",
        "CastLike",
        "ConstantOfShape",
        "Range",
        "Require",
        "Expm1",
        "Log1p",
        "Rsqrt",
        "Sizes",
    }  # that can run by itself
    for op in sorted(OPERATORS.keys() - without_one)[half::2]:
        verdicts = (verdict(case, tmp_path / "m.onnx") for case in reversed(cases_of(op)))
        assert next((pair for pair in verdicts if pair[0] != "refused"), None) == ("right", ""), op


@pytest.mark.long
def test_the_packages_cases_at_the_edges(tmp_path):
    cases = {case.name: case for case in node_cases()}
    for name in ("resize_downsample_scales_linear_align_corners", "cast_FLOAT_to_INT4", "equal_string"):
        assert verdict(cases[f"test_{name}"], tmp_path / "m.onnx") == ("right", ""), name
    disputed = cases["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
    assert "disagree" in verdict(disputed, tmp_path / "m.onnx")[1]


def test_constants_saturate_in_casts_and_follow_their_opset(tmp_path):
    cases = [case for case in cases_of("Cast") if "FLOAT_to_FLOAT8" in case.name and "E8M0" not in case.name]
    assert len(cases) >= 4
    for case in cases + cases_of("HammingWindow"):
        assert verdict(case, tmp_path / "m.onnx", folded=True) == ("right", ""), case.name


def test_what_cannot_run_is_named_at_load_time(tmp_path):
    net = Builder(x=["n", 3, 8])
    path = net.save(tmp_path / "m.onnx", net.Det(net.Conv("x", net.random(4, 3, 3))))
    with pytest.raises(gt.Error, match="cannot run: Det"):
        gt.load(None, "offline").model(path)
    net = Builder(x=[1, 3, 4, 4, 4])
    path = net.save(tmp_path / "m.onnx", net.Conv("x", net.random(4, 3, 3, 3, 3)))
    assert "2-D" in gt.load_tasks(path).untuned[0]
    with pytest.raises(gt.Error, match=r"\(Conv\): only 1-D and 2-D"):
        gt.load(None, "offline").model(path)


def test_shapes_and_bad_files(cnn, tmp_path, cli):
    status, _, errors = cli("tasks", cnn)
    assert status == 2 and "'batch'" in errors and "--shape x=1x3x13x13" in errors
    assert "Not tuned: " in cli("tasks", cnn, "--shape", "x=4x3x13x13")[1]
    assert "does not fit" in cli("tasks", cnn, "--shape", "x=4x3x9x9")[2]
    for data in (b"", b"not a model", cnn.read_bytes()[:500]):
        (tmp_path / "bad.onnx").write_bytes(data)
        with pytest.raises(gt.Error, match="not an ONNX model"):
            gt.load_tasks(tmp_path / "bad.onnx")
    old = Builder(8, x=[1])
    assert gt.load_tasks(old.save(tmp_path / "old.onnx", old.Relu("x"))).untuned == ["1 × Activation"]
    with pytest.raises(gt.Error, match="opset 8"):
        gt.load_tasks(old.save(tmp_path / "old.onnx", old.Relu("x", "x")))
    net = Builder(x=[1])
    with pytest.raises(gt.Error, match="limits"):
        gt.load_tasks(net.save(tmp_path / "huge.onnx", net.Add("x", net.ConstantOfShape([2**20, 2**20]))))


def test_external_data_stays_inside_the_models_folder(cnn, tmp_path):
    path = tmp_path / "inner/m.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load(cnn), path, save_as_external_data=True, location="weights.bin", size_threshold=256)
    assert_matches(gt.load(None, "offline"), path, x=(2, 3, 13, 13))
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        model = onnx.load(path, load_external_data=False)
        for entry in (
            entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "location"
        ):
            entry.value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(gt.Error, match="outside the model's folder"):
            gt.load_tasks(path, shapes={"x": (2, 3, 13, 13)})


def test_older_opsets_fold_as_they_run(tmp_path):
    net = Builder(11, x=[2, 3, 4])
    constant = net.Dropout(net.Softmax(net.random(2, 3, 4, low=-3, high=3)))
    backwards = net.Slice("x", [-100], [-1000], [2], [-1])
    path = net.save(tmp_path / "m.onnx", net.Mul("x", constant), net.Concat(*["x", backwards] * 5, axis=-1))
    assert_matches(gt.load(None, "offline"), path, x=(2, 3, 4))


def test_an_index_out_of_range_is_refused(runner, tmp_path):
    net = Builder(ids=[2])
    model = onnx.load(net.save(tmp_path / "m.onnx", net.Gather(table := net.random(5, 3), "ids")))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    onnx.save(model, tmp_path / "m.onnx")
    run = gt.load(None, runner).model(tmp_path / "m.onnx").run
    assert_close(run({"ids": np.array([-5, 4])})[0], table[[0, 4]])
    with pytest.raises(gt.Error, match="indexes 5 rows"):
        run({"ids": np.array([0, 5])})


def test_a_model_needs_its_export_where_nothing_may_be_compiled(cnn, standin):
    with pytest.raises(gt.Error, match="compile=False, and no loaded export"):
        gt.load(None, "cuda", compile=False).model(cnn, {"x": (1, 3, 13, 13)})


def test_a_model_runs_where_cupy_cannot_compile_for_the_gpu(cnn, standin):
    standin(nvrtc=13)
    x = np.random.default_rng(0).standard_normal((2, 3, 13, 13), np.float32)
    assert_close(gt.load(None, "cuda").model(cnn).run({"x": to_device("cuda", x)})[1], onnx_runtime(cnn, {"x": x})[1])


def test_a_plan_is_plain_data_and_repacks_ahead(tmp_path):
    net = Builder(x=[1, 4, 6, 6], w=[4, 4, 1, 1])
    path = net.save(tmp_path / "m.onnx", net.Conv(net.Tanh(net.Conv("x", net.random(4, 4, 3, 3), pads=[1] * 4)), "w"))

    class Repacking(Chooser):
        def obtain(self, workload, config, is_task):
            operator = built_in(workload)
            return workload.name, operator.render(operator.default() | {"variant": "simt_repacked"})

    loader = gt.load(None, "offline")._loader
    plan = pickle.loads(pickle.dumps(OnnxNetwork(path, Options({}, None)).plan({}, Repacking(loader))))
    # A constant weight is repacked once, and one that is an input on every run.
    assert len(plan.setup) == len(plan.packed) == 1
    assert [launch.once for _, launch in plan.launches()] == [False, False, True, False]
    inputs = {"x": net.random(1, 4, 6, 6), "w": net.random(4, 4, 1, 1)}
    assert_close(Model(loader, plan).run(inputs)[0], onnx_runtime(path, inputs)[0])
