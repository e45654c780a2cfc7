"""bfloat16, TF32 and split outside the kernels: readers, calls, whole networks, exports and older files."""

import json
from dataclasses import replace

import numpy as np
import pytest
from c_model import run_in_c
from support import ROOT, assert_close, random_inputs, to_device, to_host

import gputune as gt
from gputune.core.target import TARGETS
from gputune.runner.torch_cuda import STOCK, Precision, tf32_ops

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")

A100 = ["NVIDIA A100-SXM4-40GB", 80]
RELEASED = ROOT / "tests/data/format1"
FULL = gt.Dense((24, 40), (36, 40), bias=True, activation="relu")  # it is in the released files
TF32 = replace(FULL, precision="tf32")
BFLOAT = replace(FULL, dtype="bfloat16")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    yield module
    STOCK.apply(module)


@pytest.fixture
def onnx_models():
    pytest.importorskip("onnxruntime")
    return pytest.importorskip("onnx_models")


def expected_of(workload, inputs):
    return workload.reference({name: array.astype(np.float64) for name, array in inputs.items()})


def small_network(nn):
    layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Linear(2, 8)]
    return nn.Sequential(*layers).eval()


def precisions(layers):
    return [getattr(layer.workload, "precision", None) for layer in layers]


@pytest.mark.parametrize("full", [FULL, gt.Conv2d((1, 8, 5, 5), (4, 8, 3, 3), bias=True, activation="relu")])
def test_calls_take_bfloat16_with_its_whole_range(full, runner):
    workload, library = replace(full, dtype="bfloat16"), gt.load(None, runner)
    inputs = random_inputs(workload)
    large = {name: array if name == "w" else np.asarray(array * 2.0**60, "bfloat16") for name, array in inputs.items()}
    y = getattr(library, full.op)(**{name: to_device(runner, a) for name, a in large.items()}, activation="relu")
    assert y.dtype == "bfloat16"
    assert_close(np.asarray(to_host(y) * 2.0**-60, "bfloat16"), expected_of(workload, inputs))


def test_calls_take_bfloat16_tensors(torch, torch_device):
    x, w = (torch.randn(shape, device=torch_device).bfloat16() for shape in ((16, 3), (5, 16)))
    y = gt.load(None, "cuda").dense(x.t(), w)
    torch.testing.assert_close(y, (x.t().float() @ w.float().t()).bfloat16())


def test_calls_take_a_precision():
    library, inputs = gt.load(None, "offline", "a100"), random_inputs(FULL)
    with pytest.warns(gt.UntunedWarning, match="precision='tf32'"):
        y = library.dense(**inputs, activation="relu", precision="tf32")
    np.testing.assert_allclose(y, expected_of(FULL, inputs), atol=1e-2)
    x, w = np.ones((1, 8, 4, 4), np.float32), np.ones((8, 8, 1, 1), np.float32)
    with pytest.warns(gt.UntunedWarning, match="precision='tf32'"):
        assert (library.conv2d(x, w, precision="tf32") == 8).all()
    with pytest.raises(gt.Error, match="is for float32, not float16"):
        library.conv2d(x.astype("float16"), w.astype("float16"), precision="tf32")
    with pytest.raises(gt.Error, match="precision must be one of"):
        library.dense(**inputs, precision="high")


def test_the_vendors_equal_and_stock_settings():
    a100, v100 = TARGETS["a100"], TARGETS["v100"]
    assert Precision.equal_to(TF32, a100) == Precision(matmul_tf32=True)
    assert Precision.equal_to(TF32, v100) == Precision.equal_to(BFLOAT, a100) == STOCK.bearing_on(TF32, a100)
    assert STOCK.bearing_on(BFLOAT, a100) == Precision(bfloat_reductions=True)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_patched_bfloat16_module_matches(torch, autocast):
    module, x = small_network(torch.nn), torch.randn(2, 4, 6, 6)
    if not autocast:
        module, x = module.bfloat16(), x.bfloat16()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        patched = gt.load(None, "offline").patch(module)
        torch.testing.assert_close(patched(x), module(x), rtol=2e-2, atol=2e-2)
        tasks = gt.load_tasks(module, example_inputs=x)
    assert [(layer.taken, layer.workload.dtype) for layer in patched.layers] == [(True, "bfloat16")] * 3
    assert [task.workload for task in tasks] == [layer.workload for layer in patched.layers]


def test_a_bfloat16_onnx_model_matches_its_float32_twin(onnx_models, runner, tmp_path):
    def save(dtype, elements):
        net = onnx_models.Builder(22, x=(1, 4, 6, 6))

        def weight(*shape, **limits):
            return net.random(*shape, **limits).astype("bfloat16").astype(dtype)

        y = net.Conv("x", weight(4, 4, 3, 3), weight(4))
        y = net.BatchNormalization(y, weight(4), weight(4), weight(4), weight(4, low=0.5, high=1.5))
        y = net.Clip(y, np.array(0, dtype), np.array(6, dtype))
        y = net.Reshape(net.AveragePool(y, kernel_shape=[2, 2]), np.array([1, 4, 9]))
        y = net.MaxPool(net.Div(y, weight(9, low=-0.9, high=-0.3)), kernel_shape=[2], pads=[1, 0])
        y = net.Gemm(net.Flatten(y), weight(36, 5), weight(5), alpha=0.5)
        return net.save(tmp_path / f"{dtype}.onnx", y, net.Softmax(y), elements=elements)

    types = onnx_models.onnx.TensorProto
    path, x = (
        save("bfloat16", types.BFLOAT16),
        np.random.default_rng(0).standard_normal((1, 4, 6, 6)).astype("bfloat16"),
    )
    workloads = [task.workload for task in gt.load_tasks(path)]
    assert [(w.op, w.dtype) for w in workloads] == [(op, "bfloat16") for op in ("conv2d", "pool2d", "dense", "norm")]
    assert workloads[0].activation == "relu6"
    expected = onnx_models.onnx_runtime(save("float32", types.FLOAT), {"x": x.astype("float32")})
    for files in (None, RELEASED / "records.h5"):
        for got, wanted in zip(gt.load(files, runner).model(path).run({"x": x}), expected, strict=True):
            assert got.dtype == "bfloat16"
            assert_close(got, wanted)


@pytest.mark.long
def test_an_onnx_model_has_tf32_on_request(onnx_models, tmp_path):
    net = onnx_models.Builder(x=(1, 8, 6, 6))
    # Two branches of one length, whose sum either could take in.
    y = net.Add(net.Conv("x", net.random(8, 8, 1, 1)), net.Conv("x", net.random(8, 8, 3, 3), pads=[1] * 4))
    path, inputs = net.save(tmp_path / "m.onnx", y), {"x": net.random(1, 8, 6, 6)}
    tasks = gt.load_tasks(path, precision="tf32")
    assert [t.workload for t in tasks] == [replace(t.workload, precision="tf32") for t in gt.load_tasks(path)]
    gt.tune(tasks, tmp_path / "r.h5", 2, runner="offline", target="a100")
    library = gt.load(tmp_path / "r.h5", "offline", strict=True)
    [y], [expected] = library.model(path, precision="tf32").run(inputs), onnx_models.onnx_runtime(path, inputs)
    np.testing.assert_allclose(y, expected, atol=1e-2)
    with pytest.raises(gt.Error, match="strict=True"):
        library.model(path)
    with pytest.raises(gt.Error, match="precision must be one of"):
        library.model(path, precision="bfloat16")


def test_tf32_follows_pytorchs_settings(torch, monkeypatch):
    assert (tf32_ops(torch, 75), tf32_ops(torch, 80)) == ({}, {"Conv2d": "tf32"})
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert tf32_ops(torch, 80) == {}
    torch.set_float32_matmul_precision("high")
    assert list(tf32_ops(torch, 90)) == ["Conv2d", "Dense", "MatMul"]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert tf32_ops(torch, 90) == {}


def test_a_modules_tasks_have_tf32_where_pytorch_would(torch, monkeypatch):
    module, x = small_network(torch.nn), torch.randn(2, 4, 6, 6)
    assert precisions(gt.load_tasks(module, example_inputs=x)) == [None] * 3
    assert precisions(gt.load_tasks(module, example_inputs=x, precision="tf32")) == ["tf32", None, "tf32"]
    monkeypatch.setattr("gputune.frontend.torch.tasks._capability", lambda traced: 80)
    assert precisions(gt.load_tasks(module, example_inputs=x)) == ["tf32", None, None]
    assert precisions(gt.load_tasks(module.half(), example_inputs=x.half())) == [None] * 3


@pytest.mark.gpu
def test_on_a_gpu_the_reader_and_patch_agree(torch):
    module, x = small_network(torch.nn).cuda(), torch.randn(2, 4, 6, 6).cuda()
    tasks, patched = gt.load_tasks(module, example_inputs=x), gt.load(None, "cuda").patch(module, x, compare=False)
    assert {task.workload for task in tasks} == {layer.workload for layer in patched.layers}
    assert (tasks[0].workload.precision == "tf32") == (torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.long
@pytest.mark.parametrize("gpu", [A100, ["Tesla V100-SXM2-32GB", 70]])
def test_patch_has_tf32_where_pytorch_would(torch, standin_torch, gpu):
    standin_torch(gpus=[gpu])
    module, x = small_network(torch.nn), torch.randn(2, 4, 6, 6)
    patched, tf32 = gt.load(None, "cuda").patch(module, compare=False), "tf32" if gpu is A100 else None
    for conv, dense in ((True, False), (False, True)):
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = conv, dense
        torch.testing.assert_close(patched(x), module(x).detach(), rtol=1e-2, atol=1e-2)
        assert precisions(patched.layers) == [tf32 if conv else None, None, tf32 if dense else None]


def test_a_layer_list_may_have_a_precision_column(tmp_path):
    def workloads(header, *rows):
        (tmp_path / "net.csv").write_text("\n".join([f"op,input,weight,dtype,{header}", *rows]))
        return [task.workload for task in gt.load_tasks(tmp_path / "net.csv")]

    dense = gt.Dense((2, 8), (4, 8))
    rows = ["dense,2x8,4x8,,TF32", "dense,2x8,4x8,,full", "dense,2x8,4x8,,bf16", "add,2x8,8,,tf32"]
    expected = [
        replace(dense, precision="tf32"),
        dense,
        replace(dense, dtype="bfloat16"),
        gt.BroadcastAdd((2, 8), (8,)),
    ]
    assert workloads("Precision", *rows) == expected
    for header in ("prec,recall", "top1_precision,x", "precision,precision"):
        with pytest.raises(gt.Error, match=r"row 1, column .*precision"):
            workloads(header, "dense,2x8,4x8,,0.9,0.8")


def test_the_command_line_takes_both(cli, tmp_path):
    def listed(*arguments):
        status, output, errors = cli("tasks", *arguments, "--json")
        assert status == 0, errors
        return json.loads(output)["tasks"]

    assert {task["workload"]["dtype"] for task in listed("resnet18", "--dtype", "bf16")} == {"bfloat16"}
    layers = [task["workload"] for task in listed("resnet18", "--precision", "TF32")]
    assert {(layer["op"] == "pool2d", layer.get("precision")) for layer in layers} == {(False, "tf32"), (True, None)}
    (tmp_path / "net.csv").write_text("op,input,weight,bias,activation\ndense,24x40,36x40,yes,relu\nadd,2x8,8")
    dense, add = listed(tmp_path / "net.csv", "--precision", "tf32")
    assert (dense["name"], dense["workload"]) == (TF32.name, TF32.to_dict()) and "precision" not in add["workload"]
    status, _, errors = cli("tasks", "resnet18", "--precision", "tf32", "--dtype", "float16")
    assert status and "is for float32, not float16" in errors
    with pytest.raises(gt.Error, match="precision must be one of"):
        gt.load_tasks("resnet18", precision="float16")


def test_an_export_holds_both_and_lookups_keep_them_apart(tmp_path):
    gt.tune([TF32, BFLOAT], tmp_path / "r.h5", 2, runner="offline", target="a100")
    gt.export(tmp_path / "r.h5", tmp_path / "kernels")
    kernels = json.loads((tmp_path / "kernels/manifest.json").read_text())["kernels"]
    assert {k["name"]: k["workload"] for k in kernels} == {w.name: w.to_dict() for w in (TF32, BFLOAT)}
    assert '{"x", "bfloat16", GPUTUNE_INPUT, 1920u, 16}' in (tmp_path / "kernels/gputune.c").read_text()
    library = gt.load(tmp_path / "kernels", "offline")
    found = [library.lookup(replace(w, bias=bias)).found for w in (TF32, BFLOAT, FULL) for bias in (True, False)]
    assert found == ["exact", "nearest", "exact", "nearest", "default", "default"]
    inputs = random_inputs(BFLOAT)
    assert_close(library.bind(BFLOAT)(**inputs), expected_of(BFLOAT, inputs))
    with pytest.raises(gt.Error, match="strict=True"):
        gt.load(tmp_path / "kernels", "offline", strict=True).prepare([replace(BFLOAT, bias=False)])


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"compile": False}])
def test_released_files_serve_tf32(standin, options):
    standin(exports=[str(RELEASED / "export")])
    library, inputs = gt.load(RELEASED / "export", "cuda", **options), random_inputs(FULL)
    assert library.lookup(TF32) == library.lookup(FULL) and library.lookup(TF32).found == "exact"
    library.prepare([TF32])
    y = library.bind(TF32)(**{name: to_device("cuda", array) for name, array in inputs.items()})
    assert_close(y, expected_of(FULL, inputs))


@pytest.mark.long
def test_full_precision_records_serve_a_module_that_may_use_tf32(torch, standin_torch, tmp_path):
    standin_torch(gpus=[A100], torch=False, exports=[str(tmp_path / "kernels")])
    module, x = torch.nn.Conv2d(4, 4, 3), torch.randn(1, 4, 6, 6)
    gt.tune(gt.load_tasks(module, example_inputs=x), tmp_path / "r.h5", 1, runner="offline", target="a100")
    tasks = gt.load_tasks(module, example_inputs=x, precision="tf32")
    gt.export(tmp_path / "r.h5", tmp_path / "kernels", for_tasks=tasks)
    assert (
        len(list((tmp_path / "kernels").glob("*.cubin"))) == 1
    )  # so the C launcher still finds it by the layer's name
    patched = gt.load(tmp_path / "kernels", "cuda", strict=True, compile=False).patch(module, compare=False)
    torch.testing.assert_close(patched(x), module(x).detach(), rtol=1e-5, atol=1e-5)
    assert [(layer.reason, layer.workload.precision) for layer in patched.layers] == [("exact", None)]

    gt.tune(tasks, tmp_path / "r.h5", 1, runner="offline", target="a100")
    patched = gt.load(tmp_path / "r.h5", "cuda", strict=True).patch(module, x, compare=False)
    assert [(layer.reason, layer.workload.precision) for layer in patched.layers] == [("exact", "tf32")]


@pytest.mark.long
def test_split_comes_from_every_reader_and_reaches_the_kernels(torch, onnx_models, tmp_path, cli):
    split, library = replace(FULL, precision="split"), gt.load(None, "offline")
    inputs = random_inputs(split)
    assert_close(library.dense(**inputs, activation="relu", precision="split"), expected_of(split, inputs))
    assert library.lookup(split).config["variant"] == "volta"

    net = onnx_models.Builder(x=[24, 40])
    path = net.save(tmp_path / "m.onnx", net.Relu(net.Gemm("x", inputs["w"], inputs["bias"], transB=1)))
    module, x = torch.nn.Sequential(torch.nn.Linear(40, 36), torch.nn.ReLU()), torch.from_numpy(inputs["x"])
    (tmp_path / "m.csv").write_text("op,input,weight,bias,activation,precision\ndense,24x40,36x40,yes,relu,Split")
    for tasks in (
        gt.load_tasks(path, precision="split"),
        gt.load_tasks(module, example_inputs=x, precision="split"),
        gt.load_tasks(tmp_path / "m.csv"),
    ):
        assert [task.workload for task in tasks] == [split]
    assert "split" in cli("tasks", "resnet18", "--precision", "split")[1]

    patched = library.patch(module, precision="split")
    torch.testing.assert_close(patched(x), module(x))
    assert precisions(patched.layers) == ["split"]
    assert_close(library.model(path, precision="split").run({"x": inputs["x"]})[0], expected_of(split, inputs))
    gt.tune(split, tmp_path / "r.h5", 2, runner="offline")
    gt.export(tmp_path / "r.h5", tmp_path / "out", model=path, precision="split")
    assert_close(run_in_c(tmp_path / "out", {"x": inputs["x"]})[0], expected_of(split, inputs))
