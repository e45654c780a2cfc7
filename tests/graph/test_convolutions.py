"""1-D and transposed convolutions, which run as Conv2d."""

import numpy as np
import pytest

import gputune as gt
from gputune.core.errors import InputError
from gputune.graph.passes.fusion import fuse

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx_models import Builder, onnx_runtime, read_graph

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def by_reference(path, x):
    """A model of one layer, by its workload's arithmetic and with no kernel."""
    graph = read_graph(path)
    (layer,) = fuse(graph)
    workload, parameters = layer.workload(graph), layer.parameters(graph)
    y = workload.operate(x.reshape(workload.input), parameters["w"]) + parameters["bias"][:, None, None]
    for op, (shape, _), setting in layer.results(graph)[graph.outputs[0]].changes:
        if op == "Slice":
            y = y[..., setting : setting + shape[-1]]
        else:
            y = y.transpose(setting) if op == "Transpose" else y.reshape(shape)
    return y


def assert_matches(model, path, inputs):
    for got, expected in zip(model.run(inputs), onnx_runtime(path, inputs), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("padding", ["pads", "output_shape", "VALID", "SAME_UPPER", "SAME_LOWER"])
def test_any_transposed_convolution_with_a_batch_norm_is_one_layer(padding, tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rank, groups = rng.integers(1, 3, 2).tolist()
        size, window, stride, dilation = (rng.integers(1, most + 1, rank) for most in (6, 5, 4, 3))
        window = np.maximum(window, stride) if padding.startswith("SAME") else window
        extra = rng.integers(0, stride)
        whole = (size - 1) * stride + (window - 1) * dilation + 1 + extra
        before = rng.integers(0, whole)
        after = rng.integers(0, whole - before)
        settings = {
            "pads": {"pads": [*before.tolist(), *after.tolist()]},
            "output_shape": {"output_shape": np.maximum(whole - before, (size - 1) * stride + 1).tolist()},
        }.get(padding, {"auto_pad": padding})
        settings |= {"strides": stride.tolist(), "dilations": dilation.tolist(), "output_padding": extra.tolist()}
        net = Builder(x=[2, 2 * groups, *size.tolist()])
        y = net.ConvTranspose("x", net.random(2 * groups, 3, *window), net.random(3 * groups), group=groups, **settings)
        path, x = net.save(tmp_path / "m.onnx", net.norm(y, 3 * groups)), net.random(*net.inputs["x"])
        expected = onnx_runtime(path, {"x": x})[0]
        np.testing.assert_allclose(by_reference(path, x), expected, atol=1e-5, err_msg=str(settings), strict=True)


@pytest.fixture
def codec(tmp_path):
    net = Builder(20, x=["batch", 3, 11])
    x = net.Conv("x", net.random(4, 3, 3), strides=[2], pads=[2, 1])
    x = net.Gelu(net.Add(net.norm(x, 4), net.random(4, 1)))
    x = net.Relu(net.norm(net.ConvTranspose(x, net.random(4, 2, 4), strides=[2], pads=[1, 1]), 2))
    return net.save(tmp_path / "codec.onnx", x)


def test_what_follows_is_fused_and_no_product_is_with_an_inserted_zero(codec):
    batch = gt.Range(1, 4)
    tasks = gt.load_tasks(codec, shapes={"x": (batch, 3, 11)})
    assert not tasks.untuned and [task.workload for task in tasks] == [
        gt.Conv2d((batch, 3, 1, 11), (4, 3, 1, 3), (1, 2), (0, 2, 0, 1), bias=True, activation="gelu"),
        gt.Conv2d((batch, 4, 1, 6), (4, 4, 1, 2), 1, (0, 1), bias=True, activation="relu"),
    ]


def test_a_model_runs_them_over_a_range_of_batches(codec):
    model = gt.load(None, "offline").model(codec, {"x": (gt.Range(1, 2), 3, 11)})
    for batch in (1, 2):
        assert_matches(model, codec, {"x": Builder().random(batch, 3, 11)})


def test_weights_may_be_inputs(tmp_path):
    net = Builder(x=[1, 4, 3, 4], w=[4, 3, 4, 3], b=[6], line=[2, 3, 7], taps=[2, 3, 2])
    y = net.ConvTranspose("x", "w", "b", group=2, strides=[2, 3], pads=[1, 2, 1, 0], output_padding=[0, 1])
    path = net.save(tmp_path / "m.onnx", y, net.Conv("line", "taps", auto_pad="SAME_LOWER", dilations=[1]))
    inputs = {name: net.random(*shape) for name, shape in net.inputs.items()}
    assert_matches(gt.load(None, "offline").model(path), path, inputs)


@pytest.mark.parametrize(
    ("op", "rank", "settings", "cause"),
    [
        ("Conv", 3, {}, "only 1-D and 2-D"),
        ("ConvTranspose", 3, {}, "only 1-D and 2-D"),
        ("ConvTranspose", 1, {"strides": [2**24]}, "too large"),
        ("ConvTranspose", 1, {"strides": [3], "auto_pad": "SAME_UPPER"}, "smaller than the stride"),
    ],
)
def test_the_rest_is_refused_by_name(op, rank, settings, cause, tmp_path):
    net = Builder(x=[1, 2, *[3] * rank])
    path = net.save(tmp_path / "m.onnx", getattr(net, op)("x", net.random(2, 2, *[2] * rank), **settings))
    with pytest.raises(InputError, match=f"{op}.*{cause}"):
        gt.load(None, "offline").model(path)
