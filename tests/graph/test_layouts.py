"""The ONNX route has PyTorch's layouts, and neither route takes a tiny addition."""

import warnings

import numpy as np
import pytest

import gputune as gt

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx_models import Builder, onnx_runtime

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def counted(tasks):
    return {task.workload: task.count for task in tasks}


def layouts(tasks):
    return [task.workload.layout for task in tasks if task.workload.op in ("conv2d", "pool2d")]


def assert_runs(model, path, **shapes):
    inputs = {name: np.random.default_rng(1).standard_normal(shape, np.float32) for name, shape in shapes.items()}
    outputs = model.run(inputs)
    for got, expected in zip(outputs, onnx_runtime(path, inputs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4)
    return outputs


@pytest.fixture
def convnext(tmp_path):
    net = Builder(x=["batch", 3, 12, 10])

    def across_channels(x, layer):
        return net.Transpose(layer(net.Transpose(x, perm=[0, 2, 3, 1])), perm=[0, 3, 1, 2])

    x = across_channels(net.Conv("x", net.random(8, 3, 1, 1)), lambda x: net.LayerNormalization(x, net.random(8)))
    y = net.Conv(x, net.random(8, 1, 3, 2), net.random(8), group=8, pads=[1, 0, 1, 1])
    y = net.Mul(net.random(8, 1, 1), across_channels(y, lambda x: net.MatMul(x, net.random(8, 8))))
    x = net.Add(y, x)
    return net.save(tmp_path / "m.onnx", net.MaxPool(x, kernel_shape=[3, 2], strides=[2, 1]), x)


def test_layers_after_a_transpose_run_in_nhwc(convnext, runner):
    tasks = gt.load_tasks(convnext, shapes={"x": (2, 3, 12, 10)})
    assert layouts(tasks) == ["NCHW", "NHWC", "NHWC"]
    assert_runs(gt.load(None, runner).model(convnext), convnext, x=(2, 3, 12, 10))


def test_between_layers_only_the_first_change_of_layout_is_a_copy(convnext, plans):
    assert_runs(gt.load(None, "offline").model(convnext), convnext, x=(2, 3, 12, 10))
    kinds = [call.kernel.split("_")[0] for call, _ in plans[0].launches()]
    assert kinds[:5] == ["conv2d", "generated", "norm", "conv2d", "dense"]


def test_nhwc_layers_take_weights_and_residuals_in_any_layout(tmp_path):
    net = Builder(x=[2, 5, 6, 4], w=[3, 4, 2, 1], r=[2, 3, 4, 6])
    x = net.Relu(net.Add(net.Conv(net.Transpose("x", perm=[0, 3, 1, 2]), "w"), "r"))
    x = net.Relu(net.Add(net.Clip(net.Sub(x, net.random(6)), -0.1, 0.9), net.random(1, 3, 4, 1)))
    path = net.save(tmp_path / "m.onnx", x, net.GlobalAveragePool(x))
    assert layouts(gt.load_tasks(path)) == ["NHWC", "NHWC"]
    assert_runs(gt.load(None, "offline").model(path), path, x=(2, 5, 6, 4), w=(3, 4, 2, 1), r=(2, 3, 4, 6))


@pytest.mark.parametrize("batch", [1, 2])
def test_pytorch_and_onnx_give_the_same_workloads(batch, tmp_path):
    torch = pytest.importorskip("torch")
    nn, functional = torch.nn, torch.nn.functional

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(8, filters, 1) for filters in range(1, 11))
            self.scale = nn.Parameter(torch.rand(8, 1, 1))

        def forward(self, x):
            last = functional.layer_norm(x.permute(0, 2, 3, 1), (8,)).permute(0, 3, 1, 2)
            pooled = functional.adaptive_avg_pool2d(last, 1)
            tokens = functional.layer_norm(x.flatten(2).transpose(1, 2), (8,))
            images = [
                last,
                x + last,
                self.scale * last + x,
                pooled.sigmoid() * last,
                pooled,
                torch.cat([last[:, 4:], last[:, :4]], 1),
                torch.cat([last, x], 2),
                functional.max_pool2d(last, 2),
                tokens.transpose(1, 2).reshape(x.shape),
                last.reshape(batch, 2, 4, 12, 12).transpose(1, 2).reshape(x.shape),
            ]
            return [conv(image) for conv, image in zip(self.convs, images, strict=True)]

    net, x = Net().eval(), torch.randn(batch, 8, 12, 12)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net, (x,), tmp_path / "m.onnx", dynamo=False)
    tasks = gt.load_tasks(tmp_path / "m.onnx")
    assert counted(tasks) == counted(gt.load_tasks(net, example_inputs=(x,)))
    assert set(layouts(tasks)) == {"NCHW", "NHWC"}


@pytest.fixture
def additions(tmp_path):
    net = Builder(x=["rows", 32])
    beside_another = net.Add(net.Tanh("x"), net.random(32))
    return net.save(tmp_path / "m.onnx", net.Add("x", net.random(32)), beside_another, net.Relu(net.Add("x", "x")))


def test_an_addition_on_its_own_is_a_task_from_1024_outputs(additions):
    below, at = (gt.load_tasks(additions, shapes={"x": (rows, 32)}) for rows in (31, 32))
    assert list(counted(below)) == [gt.BroadcastAdd((31, 32), (31, 32), activation="relu")]
    assert below.untuned == ["2 × Add", "1 × Tanh"]
    assert counted(at)[gt.BroadcastAdd((32, 32), (32,))] == 1 and len(at) == 2
    assert_runs(gt.load(None, "offline").model(additions), additions, x=(31, 32))


def test_an_addition_whose_size_varies_is_a_task(additions):
    tasks = gt.load_tasks(additions, shapes={"x": (gt.Range(2, 9), 32)})
    assert [task.workload.output for task in tasks] == [(gt.Range(2, 9), 32)] * 2
