import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import gputune as gt
from gputune.core.trial import Outcome
from gputune.store.file import read_records
from gputune.store.log import RunLog
from gputune.store.series import all_series

torch = pytest.importorskip("torch")
from torch.nn.utils import prune  # noqa: E402
from torch_models import resnet  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


@pytest.fixture
def device(runner, request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if "standin" in request.fixturenames:
        request.getfixturevalue("standin_torch")(torch=False, replay_once=True)  # the workers need no PyTorch
    return "cuda" if request.node.get_closest_marker("gpu") else "cpu"


def patched_after_tuning(module, x, path, runner):
    tasks = gt.load_tasks(module, example_inputs=(x,))
    gt.tune(tasks, path, len(tasks), runner=runner)
    return gt.load(path, runner, strict=True).patch(module, compare=False)


def assert_same(got, module, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(got, copy.deepcopy(module).eval()(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_patched_residual_cnn_matches_and_leaves_the_original_alone(runner, device, layout, tmp_path):
    memory_format = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    module, x = (
        item.to(device, memory_format=memory_format) for item in (resnet((2,), 4, 5), torch.randn(2, 3, 18, 18))
    )
    before = copy.deepcopy(module.state_dict())
    patched = patched_after_tuning(module, x, tmp_path / "r.h5", runner)
    assert_same(patched(x), module, x)
    assert [(layer.taken, layer.reason) for layer in patched.layers] == [(True, "exact")] * 11
    assert {getattr(layer.workload, "layout", layout) for layer in patched.layers} == {layout}
    assert module.training and all(parameter.requires_grad for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.long
def test_a_patched_transformer_layer_matches(runner, device, tmp_path):
    torch.manual_seed(0)
    module, x = (
        nn.TransformerEncoderLayer(16, 2, 40, activation="gelu", batch_first=True).to(device),
        torch.randn(2, 5, 16, device=device),
    )
    patched = patched_after_tuning(module, x, tmp_path / "r.h5", runner)
    assert_same(patched(x), module, x)
    dense = [layer for layer in patched.layers if isinstance(layer.workload, gt.Dense)]
    assert [(layer.workload.weight, layer.reason) for layer in dense] == [
        (shape, "exact") for shape in ((48, 16), (16, 16), (40, 16), (16, 40))
    ]
    assert dense[2].workload.activation == "gelu" and dense[3].workload.residual


def test_both_routes_give_the_same_workloads(tmp_path):
    pytest.importorskip("onnx")
    module, x = (
        nn.Sequential(resnet((2, 1), 4, 12), nn.GELU(), nn.Linear(12, 7), nn.SiLU()).eval(),
        torch.randn(1, 3, 32, 32),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x,), tmp_path / "m.onnx", dynamo=False, opset_version=13, do_constant_folding=False)
    routes = (gt.load_tasks(module, example_inputs=(x,)), gt.load_tasks(tmp_path / "m.onnx"))
    by_torch, by_onnx = ({task.workload: task.count for task in tasks} for tasks in routes)
    assert by_torch == by_onnx and sum(by_torch.values()) == 16


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.ConvTranspose2d(2, 4, (4, 3), 2, 1, (0, 1), 2), nn.BatchNorm2d(4), nn.ReLU())
        self.line, self.shift = nn.Conv1d(4, 4, 2, padding="same", bias=False), nn.Parameter(torch.randn(4, 1))
        self.longer, self.linear = nn.ConvTranspose1d(4, 3, 3, 2, dilation=2), nn.Linear(291, 5)
        nn.init.uniform_(self.up[1].running_var, 0.5, 2)

    def forward(self, x):
        x = self.up(x).flatten(2)
        return self.linear(self.longer(x + (self.line(x) + self.shift)))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("freeze", [False, True])
def test_1d_and_transposed_convolutions_are_layers(freeze):
    module, x = Decoder(), torch.randn(2, 2, 6, 6)
    patched = gt.load(None, "offline").patch(module, freeze=freeze)
    assert_same(patched(x), module, x)
    tasks = [task.workload for task in gt.load_tasks(module, example_inputs=x)]
    assert [layer.workload for layer in patched.layers if layer.taken] == tasks
    assert [workload.op for workload in tasks] == ["conv2d"] * 3 + ["dense"]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.same, self.line = nn.Conv2d(4, 4, 2, padding="same"), nn.Conv1d(4, 4, 3)
        self.linear, self.wide = nn.Linear(6, 6), nn.Linear(6, 6).double()
        self.matrix = nn.Parameter(torch.randn(6, 6))

    def forward(self, x, other):
        y = nn.functional.relu6(self.same(x))
        y[:, 0] += 1
        z = other.transpose(2, 3) + self.linear(y) @ self.matrix
        return z.transpose(2, 3).view(-1), self.line(y.flatten(2)), self.wide(y.double())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Using padding")
def test_what_is_left_to_pytorch_is_listed_with_the_reason():
    module = Awkward()
    patched = gt.load(None, "offline").patch(module)
    with pytest.raises(gt.Error, match="example_inputs"):
        patched.layers  # noqa: B018
    x, other = torch.randn(2, 1, 4, 6, 6)
    for inputs in ((x, x), (x, other), (torch.cat([x, other]), other)):
        assert_same(patched(*inputs), module, *inputs)
    left = {layer.name: layer.reason for layer in patched.layers if not layer.taken}
    assert left.keys() == {"wide"} and "float64" in left["wide"]


def test_a_layer_stays_with_the_vendor_where_the_records_show_it_faster(tmp_path):
    module, x, path = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(3, 8), tmp_path / "r.h5"
    gt.tune(gt.load_tasks(module, example_inputs=x), path, 2, runner="offline")
    log = RunLog(path)
    for series, factor in zip(all_series(read_records(path)), (0.5, 2), strict=True):
        log.add(series.latest, "vendor", None, Outcome(series.winner.seconds * factor))
    log.close()
    patched = gt.load(path, "offline").patch(module, x)
    assert [layer.taken for layer in patched.layers] == [False, True] and "vendor" in patched.layers[0].reason
    assert_same(patched(x), module, x)


class Around(nn.Module):
    def __init__(self, function, inputs=8):
        super().__init__()
        self.function, self.linear = function, nn.Linear(inputs, 8)
        self.register_buffer("state", torch.zeros(2, 8))

    def forward(self, *args):
        return self.function(self, *args)


def remembers(self, x):
    old = self.state.clone()
    self.state.copy_(self.linear(x))
    return old.flatten()


def overwrites(self, x):
    old = x.clone()
    return self.linear(x.relu_()), old[0]


def broadcasts(self, x):
    return nn.functional.linear(x, self.linear.weight, self.linear.bias[:1])


@pytest.mark.parametrize("function", [remembers, overwrites, broadcasts])
def test_clones_that_matter_and_odd_biases_are_kept(function):
    module = Around(function)
    patched = gt.load(None, "offline").patch(copy.deepcopy(module))
    for x in torch.randn(2, 2, 8):
        with torch.no_grad():
            torch.testing.assert_close(patched(x.clone()), module(x.clone()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_tiny_scale_is_not_folded_into_float16_weights(freeze):
    module = Around(lambda self, x: self.linear(x) * self.state[0], 512).half()
    module.state.fill_(1e-6)
    x = 1000 * torch.randn(2, 512).half()
    with torch.no_grad():
        torch.testing.assert_close(
            gt.load(None, "offline").patch(module, freeze=freeze)(x), module(x), rtol=1e-2, atol=1e-6
        )


def test_calls_follow_autocast_and_take_any_argument():
    module, x = Around(lambda self, x, t: self.linear(x) * t), torch.randn(2, 8)
    patched = gt.load(None, "offline").patch(Around(lambda self, x: self.linear(x)))
    with torch.autocast("cpu", torch.bfloat16):
        assert patched(x).dtype == torch.bfloat16
    assert patched(x).dtype == torch.float32
    patched = gt.load(None, "offline").patch(module)
    for rows in (1, 2):
        assert_same(patched(x[:rows], 2.0), module, x[:rows], 2.0)
    assert_same(patched(x, x.numpy()[0, 0]), module, x, x.numpy()[0, 0])


def test_pruned_modules_are_traced_from_several_threads():
    modules, x = [prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5) for _ in range(3)], torch.randn(2, 8)
    lib = gt.load(None, "offline")
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda module: lib.patch(module)(x), modules))
    for got, module in zip(results, modules, strict=True):
        torch.testing.assert_close(got, module(x).detach())
