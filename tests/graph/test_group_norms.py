"""Group norms in the forms that exporters and PyTorch give them."""

import numpy as np
import pytest

import gputune as gt

pytest.importorskip("onnxruntime")
from onnx_models import Builder, onnx_runtime

pytestmark = [pytest.mark.filterwarnings("ignore::gputune.UntunedWarning"), pytest.mark.long]


def exported(net, x, scale=1):
    groups = net.InstanceNormalization(net.Reshape(x, [0, 4, -1]), np.float32([scale] * 4), np.zeros(4, np.float32))
    y = net.Add(net.Mul(net.Reshape(groups, net.Shape(x)), net.random(24, 1, 1)), net.random(24, 1, 1))
    return net.Mul(y, net.Sigmoid(y))


def between_convolutions(net):
    x = net.Conv(net.Transpose("x", perm=[0, 3, 1, 2]), net.random(24, 6, 1, 1))
    return exported(net, x)


def assert_matches(model, path, x):
    np.testing.assert_allclose(model.run({"x": x})[0], onnx_runtime(path, {"x": x})[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "chain", "expected"),
    [
        ((2, 24, 5, 6), lambda net: exported(net, "x"), gt.GroupNorm((2, 24, 5, 6), 4, activation="silu")),
        ((2, 24, 5, 6), lambda net: exported(net, "x", 2), gt.GroupNorm((2, 4, 180), 4)),
        (
            (2, 3, 7),
            lambda net: net.Relu(net.Mul(net.InstanceNormalization("x", *np.float32([[1] * 3, [0] * 3])), 1.0)),
            gt.GroupNorm((2, 3, 7), 3, activation="relu"),
        ),
        ((2, 5, 7, 6), between_convolutions, gt.GroupNorm((2, 5, 7, 24), 4, activation="silu", layout="NHWC")),
        (
            (1, 6, 50),
            lambda net: net.Gelu(net.InstanceNormalization("x", *net.random(2, 6), epsilon=1e-3)),
            gt.GroupNorm((1, 6, 50), 6, eps=1e-3, activation="gelu"),
        ),
    ],
)
def test_onnx_forms(shape, chain, expected, runner, tmp_path):
    net = Builder(20, x=shape)
    path = net.save(tmp_path / "m.onnx", chain(net))
    assert expected in [task.workload for task in gt.load_tasks(path)]
    assert_matches(gt.load(None, runner).model(path), path, 5 + net.random(*shape))


def test_it_is_at_most_two_launches_at_any_size(tmp_path, plans):
    net = Builder(x=["batch", 24, "height", "width"])
    path = net.save(tmp_path / "m.onnx", exported(net, "x"))
    shapes = {"x": (gt.Range(2, 3), 24, gt.Range(3, 8), gt.Range(3, 7))}
    model = gt.load(None, "offline").model(path, shapes=shapes)
    for batch, height, width in ((2, 3, 3), (3, 8, 7)):
        assert_matches(model, path, net.random(batch, 24, height, width))
        assert len(list(plans[0].launches((batch, height, width)))) <= 2


def test_pytorch_forms(tmp_path):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.Sequential(torch.nn.GroupNorm(4, 24), torch.nn.SiLU()).eval(), torch.randn(2, 24, 5, 6)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    expected = [gt.GroupNorm((2, 24, 5, 6), 4, activation="silu")]
    assert [task.workload for task in gt.load_tasks(module, example_inputs=x)] == expected
    with torch.no_grad():
        torch.testing.assert_close(gt.load(None, "offline").patch(module)(x), module(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input": (1, 30, 4)}, "32 groups do not divide 30 channels"),
        ({"input": (1, gt.Range(32, 64), 4)}, "takes a Range only for its batch and its pixels"),
        ({"input": (1, 4, 1024), "groups": 1, "layout": "NHWC"}, "at most 512 channels"),
    ],
)
def test_what_it_refuses(arguments, message):
    with pytest.raises(gt.Error, match=message):
        gt.GroupNorm(**arguments)
