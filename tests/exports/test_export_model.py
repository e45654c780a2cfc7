"""Whole ONNX models, exported, and run from C and from Python against ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from c_model import CModel, run_in_c, serve
from onnx_models import Builder, bert_layer, onnx_runtime
from support import ADD, ROOT, assert_close, run_python

import gputune as gt


def small_cnn(path):
    net = Builder(image=[1, 3, 8, 8])
    x = net.Relu(net.norm(net.Conv("image", net.random(8, 3, 3, 3), pads=[1] * 4), 8))
    x = net.Concat(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), net.Slice(x, [0, 0], [4, 4], [2, 3]), axis=1)
    return net.save(path, net.Gemm(net.Flatten(net.Sigmoid(x)), net.random(10, 256), net.random(10), transB=1))


def small_transformer(path):
    net = Builder(opset=13, ids=[1, "length"])
    mask = net.Mul(net.Cast(net.Unsqueeze(net.Equal("ids", 0), [1, 2]), to=onnx.TensorProto.FLOAT), -1e4)
    return net.save(path, bert_layer(net, net.Gather(net.random(20, 16), "ids"), mask, 16, 2, 32), ids="int64")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "v100.h5"
    gt.tune(ADD, path, 1, runner="offline")
    return path


@pytest.fixture(scope="module")
def cnn(records, tmp_path_factory):
    """The export, some inputs, and ONNX Runtime's output."""
    path = small_cnn(tmp_path_factory.mktemp("cnn") / "net.onnx")
    gt.export(records, path.with_name("export"), model=path)
    inputs = {"image": np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)}
    return path.with_name("export"), inputs, onnx_runtime(path, inputs)[0]


def test_a_cnn_runs_from_c(cnn):
    folder, inputs, expected = cnn
    [got] = run_in_c(folder, inputs, sanitize=True)
    assert_close(got, expected)


def test_the_same_model_gives_the_same_bytes(cnn, records, tmp_path):
    """In another process, where sets and safetensors have other orders."""
    code = "import sys, gputune as gt; gt.export(sys.argv[1], sys.argv[2], model=sys.argv[3])"
    run_python(code, records, tmp_path / "again", cnn[0].with_name("net.onnx"))
    assert contents(tmp_path / "again") == contents(cnn[0])


def test_python_runs_an_export_without_onnx_or_a_compiler(cnn, standin, tmp_path):
    folder, inputs, expected = cnn
    standin(exports=[str(folder)])
    np.save(tmp_path / "x.npy", inputs["image"])
    code = """
import sys, numpy as np, gputune as gt
from gputune.backend import nvrtc
sys.modules["onnx"] = sys.modules["safetensors"] = nvrtc._library = None
np.save(sys.argv[2], gt.load(sys.argv[1], "cuda", compile=False).model().run({"image": np.load(sys.argv[2])})[0])
"""
    run_python(code, folder, tmp_path / "x.npy")
    assert_close(np.load(tmp_path / "x.npy"), expected)


@pytest.mark.long
def test_two_threads_run_a_transformer_at_three_lengths(records, tmp_path, cli):
    path, folder = small_transformer(tmp_path / "net.onnx"), tmp_path / "export"
    status, said, errors = cli("export", records, "-o", folder, "--model", path, "--shape", "ids=1x3..20")
    assert status == 0 and "net.onnx and" in said, errors
    assert len(json.loads((folder / "model.json").read_text())["routes"]) == 1
    requests = [
        {"ids": np.array([ids])} for ids in ([5, 1, -2], [3, 20, 1, 1], [9, 8, 7, 19, 2, 0, 0], [4, 4, 6, 1, 0])
    ]
    figures, answers = serve(folder, tmp_path, requests)
    del requests[1]
    assert all(message.startswith("6 ") and "Gather" in message for message in answers.pop(1))
    for inputs, both in zip(requests, answers, strict=True):
        for [got] in both:
            assert_close(got, onnx_runtime(path, inputs)[0])
    assert figures["allocations_in_requests"] == figures["updates_for_the_same_sizes"] == 0


def test_the_command_passes_on_the_models_options(records, tmp_path, cli):
    net = Builder(x=[2, 64])
    path = net.save(tmp_path / "net.onnx", net.MatMul("x", net.random(64, 8)))
    command = ("export", records, "-o", tmp_path / "export")
    status, said, _ = cli(*command, "--model", path, "--weight-bits", 8, "--group", 32, "--json")
    [dense] = [kernel["workload"] for kernel in json.loads(said)["kernels"] if kernel["workload"]["op"] == "dense"]
    assert (status, json.loads(said)["format"], dense["weight_bits"], dense["group"]) == (0, 3, 8, 32)
    for options, flag in ((["--model", path, "--batch", 2], "--batch"), (["--shape", "x=2x64"], "--shape")):
        status, _, errors = cli(*command, *options)
        assert status == 2 and f"{flag} does not apply" in errors


@pytest.mark.parametrize("version", [2, 3])
def test_the_frozen_sample_opens_and_runs(tmp_path, version):
    sample = ROOT / f"tests/data/format{version}/model"
    example, model = CModel(sample / "export", tmp_path), gt.load(sample / "export", "offline").model()
    for case in json.loads((sample / "expected.json").read_text()):
        inputs = {"ids": np.array(case["ids"])}
        for [got] in (example.run(inputs), model.run(inputs)):
            assert_close(got, np.array(case["output"], np.float32))


@pytest.mark.long
def test_a_module_is_exported_with_a_range(records, tmp_path):
    torch = pytest.importorskip("torch")
    from torch_models import UNet

    torch.manual_seed(0)
    module, x = UNet((4, 6)).eval(), torch.randn(3, 3, 8, 8)
    shapes = {"x": (gt.Range(2, 3), 3, 8, 8)}
    gt.export(records, tmp_path / "export", model=module, example_inputs=x, shapes=shapes)
    [got] = run_in_c(tmp_path / "export", {"x": x[:2].numpy()})
    assert_close(got, module(x[:2]).detach().numpy())


def test_a_models_layers_get_their_winners(tmp_path):
    path, records = small_cnn(tmp_path / "net.onnx"), tmp_path / "r.h5"
    tasks = gt.load_tasks(path)
    result = gt.tune(tasks, records, 2 * len(tasks), runner="offline")
    gt.export(records, tmp_path / "export", model=path)
    kernels = {
        kernel["name"]: kernel for kernel in json.loads((tmp_path / "export/manifest.json").read_text())["kernels"]
    }
    used = [kernels[name] for name in json.loads((tmp_path / "export/model.json").read_text())["kernels"]]
    tuned = {kernel["name"]: kernel["config"] for kernel in used if kernel["workload"]["op"] != "generated"}
    assert tuned == {task.workload.name: found.config for task, found in zip(tasks, result.tasks, strict=True)}


def test_what_cannot_be_exported_is_named_and_nothing_is_written(records, cnn, tmp_path):
    net = Builder(x=[1, 2, "side", 8])
    path = net.save(
        tmp_path / "net.onnx", net.Resize("x", "", np.float32([1, 1, 2, 1]), mode="cubic", exclude_outside=1)
    )
    net = Builder(opset=19, x=[2])
    text = net.save(tmp_path / "text.onnx", net.Equal("x", "x"), elements=onnx.TensorProto.STRING)
    for options, message in (
        ({"model": path}, "symbolic shape"),
        ({"model": path, "shapes": {"x": (1, 2, gt.Range(8, 64), 8)}}, "ranges cannot be exported.*Resize"),
        ({"model": path, "example_inputs": 1}, "for a PyTorch module"),
        ({"model": text}, "'x' is text"),
        ({"model": tmp_path / "absent.onnx"}, "absent.onnx"),
        ({"shapes": {}}, "give model="),
    ):
        with pytest.raises(gt.Error, match=message):
            gt.export(records, tmp_path / "export", **options)
    assert not (tmp_path / "export").exists()
    with pytest.raises(gt.Error, match=r"exported for 'image' of shape \[1, 3, 8, 8\]"):
        gt.load(cnn[0], "offline").model().run({"image": np.zeros((2, 3, 8, 8), np.float32)})
