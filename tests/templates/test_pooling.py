"""Pool2d, and each way to reach it. test_templates.py checks its kernel."""

import numpy as np
import pytest
from support import to_device, to_host

import gputune as gt

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")
X = (2, 4, 9, 10)


def test_equal_poolings_are_spelt_one_way():
    assert gt.Pool2d(X) == gt.Pool2d(X, (9, 10), 5, count_include_pad=False) and gt.Pool2d(X).output == (2, 4, 1, 1)
    assert gt.Pool2d(X, 2) == gt.Pool2d(X, (2, 2), 2) and gt.Pool2d(X, 2).output == (2, 4, 4, 5)
    assert gt.Pool2d(X, 3, 2, 1, "average", layout="NHWC").describe() == "pool2d 2x4x9x10 average 3x3 s2 p1 NHWC"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"input": (4, 9, 9)}, "4 axes"),
        ({"window": 11}, "window is larger"),
        ({"window": 2, "padding": 2}, "hold nothing else"),
        ({"kind": "sum"}, "kind must be"),
        ({"window": 2, "kind": "average", "dilation": 2}, "only max"),
    ],
)
def test_bad_values_are_named(keywords, message):
    with pytest.raises(gt.Error, match=message):
        gt.Pool2d(**{"input": X} | keywords)


def test_a_nan_wins_a_maximum_and_padding_never_does(runner):
    x = np.float32([[[[-3, -1, np.nan, -5, -np.inf]]]])
    y = gt.load(None, runner).bind(gt.Pool2d(x.shape, (1, 2), 2, (0, 1)))(to_device(runner, x))
    assert np.array_equal(to_host(y).ravel(), [-3, np.nan, -5], equal_nan=True)


@pytest.mark.long
@pytest.mark.parametrize(("layout", "batch"), [("NCHW", 2), ("NHWC", 1)])
def test_the_built_in_resnet50_is_all_that_the_module_runs(layout, batch):
    torch = pytest.importorskip("torch")
    from torch_models import resnet

    order = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    module, x = resnet().to(memory_format=order), torch.zeros(batch, 3, 224, 224).to(memory_format=order)
    traced, built = gt.load_tasks(module, example_inputs=(x,)), gt.load_tasks("resnet50", batch=batch, layout=layout)
    assert {task.workload: task.count for task in built} == {task.workload: task.count for task in traced}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("network", "count"), [("resnet18", 2), ("resnet50", 2), ("mobilenet_v2", 1)])
def test_a_built_in_networks_poolings_follow_its_batch(network, count, layout):
    ranged, fixed = (gt.load_tasks(network, batch=batch, layout=layout) for batch in (gt.Range(1, 8), 3))
    assert sum(task.workload.op == "pool2d" for task in fixed) == count
    assert all(wider.workload.serves(task.workload) for wider, task in zip(ranged, fixed, strict=True))


def test_layer_lists(tmp_path):
    def load(text):
        (tmp_path / "net.csv").write_text(text)
        return [task.workload for task in gt.load_tasks(tmp_path / "net.csv")]

    header = "op,input,weight,window,stride,padding,kind\n"
    assert load(header + "pool2d,2x4x9x10,,3,2,1,max\ndense,1x4,3x4\nPool,2x4x9x10,,Global,,,avg") == [
        gt.Pool2d(X, 3, 2, 1),
        gt.Dense((1, 4), (3, 4)),
        gt.Pool2d(X, kind="average"),
    ]
    assert load("op,input,window\npool2d,2x4x9x10,2x3") == [gt.Pool2d(X, (2, 3))]
    assert load("op,input,weight,windows\ndense,1x4,3x4,11") == [gt.Dense((1, 4), (3, 4))]
    for text, message in {
        "op,input,weight,kind\ndense,1x4,3x4,head": "row 2, column kind: dense takes no kind",
        "op,input,kernel\npool2d,2x4x9x10,3": "column window: the header lacks",
        "op,input,window,knd\npool2d,2x4x9x10,3,avg": "misspelling of 'kind'",
        header + "pool2d,2x4x9x10,3x3,3": "pool2d takes no weight",
        header + "pool2d,2x4x9x10,,12": "row 2: pool2d of .* window is larger",
    }.items():
        with pytest.raises(gt.Error, match=message):
            load(text)


@pytest.mark.parametrize(
    ("op", "attributes", "taken"),
    [
        ("MaxPool", {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1], "dilations": [2, 1]}, True),
        ("MaxPool", {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}, True),
        ("AveragePool", {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}, True),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}, True),
        ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}, True),
        ("GlobalMaxPool", {}, True),
        ("ReduceMean", {"axes": [-1, 2]}, True),
        ("ReduceMean", {"axes": [2, 3], "keepdims": 0}, False),
        ("ReduceMean", {"axes": [1, 3]}, False),
    ],
)
def test_onnx(op, attributes, taken, tmp_path):
    pytest.importorskip("onnxruntime")
    from onnx_models import Builder, onnx_runtime

    net = Builder(x=X)
    path, inputs = net.save(tmp_path / "m.onnx", getattr(net, op)("x", **attributes)), {"x": net.random(*X)}
    assert [type(task.workload) for task in gt.load_tasks(path)] == [gt.Pool2d] * taken
    np.testing.assert_allclose(
        gt.load(None, "offline").model(path).run(inputs)[0], onnx_runtime(path, inputs)[0], atol=1e-6
    )


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_pytorch(layout):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Poolings(nn.Module):
        def __init__(self):
            super().__init__()
            taken = [nn.MaxPool2d(3, 2, 1, 2, ceil_mode=True), nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(4, ceil_mode=True)]
            taken += [
                nn.AvgPool2d(3, 1, 1, count_include_pad=False),
                nn.AdaptiveAvgPool2d((3, 5)),
                nn.MaxPool2d((9, 2), (4, 2)),
            ]
            left = [nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, divisor_override=3), nn.AdaptiveAvgPool2d(4)]
            self.taken, self.left = nn.ModuleList(taken), nn.ModuleList(left)

        def forward(self, x):
            return [*(pool(x) for pool in (*self.taken, *self.left)), x.mean((2, 3), True), x.mean(1, True), x.mean()]

    x = torch.randn(X).to(memory_format=torch.channels_last if layout == "NHWC" else torch.contiguous_format)
    patched = gt.load(None, "offline").patch(Poolings())
    torch.testing.assert_close(patched(x), Poolings()(x))
    assert [layer.name for layer in patched.layers] == [*(f"taken.{index}" for index in range(6)), "mean"]
    assert {(layer.taken, layer.workload.layout) for layer in patched.layers} == {(True, layout)}
