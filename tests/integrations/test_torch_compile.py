"""The torch.compile back end, and patched modules, which are built on it."""

import copy
import gc
import io
import warnings

import pytest

import gputune as gt
from gputune.library.first_use import Gate

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch_models import left_to_pytorch  # noqa: E402

from gputune.frontend.torch import calls as torch_calls  # noqa: E402
from gputune.frontend.torch.fast_paths import _attention  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore::gputune.UntunedWarning"), pytest.mark.usefixtures("fresh_torch")]


@pytest.fixture
def lib():
    return gt.load(None, "offline")


@pytest.fixture
def loads(monkeypatch):
    """The kernels that have been loaded, by their entries."""
    seen, load = [], Gate._load
    monkeypatch.setattr(Gate, "_load", lambda self, m: seen.append(m._kernel.launches[-1].entry) or load(self, m))
    return seen


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def small_cnn():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 8))
    net[1].running_mean.normal_()
    return net.eval()


class Cache:
    keys = values = None


class Decoder(nn.Module):
    """Its cache is an object that the call changes, as Hugging Face's is."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(8, 16), nn.RMSNorm(16)
        self.q, self.k, self.v, self.head = (nn.Linear(16, size) for size in (16, 8, 8, 8))

    def forward(self, ids, cache):
        x = self.norm(self.embed(ids))
        q, k, v = (part(x).unflatten(-1, (-1, 4)).transpose(1, 2) for part in (self.q, self.k, self.v))
        is_first = cache.keys is None
        if not is_first:
            k, v = torch.cat([cache.keys, k], 2), torch.cat([cache.values, v], 2)
        cache.keys, cache.values = k, v
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=is_first, enable_gqa=True)
        return self.head(y.transpose(1, 2).flatten(2))

    def generate(self, ids, count):
        cache, logits = Cache(), []
        for _ in range(count):
            logits.append(self(ids, cache)[:, -1:])
            ids = logits[-1].argmax(-1)
        return torch.cat(logits, 1)


@pytest.mark.parametrize("way", ["object", "name"])
def test_the_back_end_shares_the_weights_and_follows_their_changes(lib, way):
    net, x = small_cnn(), torch.randn(2, 3, 4, 4)
    named = {"backend": "gputune", "options": {"runner": "offline"}}
    compiled = torch.compile(net, fullgraph=True, **(named if way == "name" else {"backend": lib.backend}))
    changes = [
        lambda: None,
        lambda: net[0].weight.mul_(2),
        lambda: net.load_state_dict(small_cnn().state_dict()),
        lambda: setattr(net[0].weight, "data", torch.randn(4, 3, 3, 3)),
        lambda: setattr(net[0], "bias", nn.Parameter(torch.randn(4))),
        lambda: net[4].weight.data.mul_(3),
        *[lambda: net[1].running_mean.add_(1)] * 4,
    ]
    for change in changes:
        change()
        close(compiled(x), net(x))
    assert not left_to_pytorch(lambda: compiled(x))
    other = small_cnn()
    close(torch.compile(other, backend=lib.backend)(x), other(x))


def test_gradients_and_missing_operators_stay_with_pytorch_with_a_warning(lib):
    net, x = nn.Sequential(nn.Conv3d(2, 2, 1), nn.Conv3d(2, 2, 1), nn.Linear(8, 8)), torch.randn(1, 2, 1, 1, 8)
    compiled = torch.compile(net, backend=lib.backend)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        compiled(x).sum().backward()
    close(net[2].bias.grad, torch.full((8,), 2.0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (1, 2):
            close(compiled(torch.cat([x] * rows)), net(torch.cat([x] * rows)))
    said = [str(each.message) for each in caught if "leaves to PyTorch" in str(each.message)]
    assert said == ["gputune leaves to PyTorch: 0, 1 (this conv3d is not supported)"]


@pytest.mark.long
def test_generating_compiles_no_more_for_more_tokens_and_its_tasks_can_be_tuned(lib, loads, tmp_path):
    net, ids = Decoder().eval(), torch.tensor([[1, 2, 3]])
    patched = lib.patch(net)
    close(patched.generate(ids, 4), net.generate(ids, 4))
    before = len(loads)
    close(patched.generate(ids, 14), net.generate(ids, 14))
    assert len(loads) == before and [layer.taken for layer in patched.layers] == [True] * 4

    tasks = gt.load_tasks(patched)
    assert gt.Dense((gt.Range(1, 3), 16), (32, 16), bias=True) in [task.workload for task in tasks]
    assert [task.workload.key[2] for task in tasks if task.workload.op == "attention"] == [3, gt.Range(4, 16)]
    assert {task.count for task in tasks} == {1} and tasks[1].name == "q"
    gt.tune(tasks, tmp_path / "r.h5", sum(len(task.workload.pieces()) for task in tasks), runner="offline")
    tuned = gt.load(tmp_path / "r.h5", "offline", strict=True).patch(net)
    close(tuned.generate(ids, 14), net.generate(ids, 14))
    assert [layer.reason for layer in tuned.layers] == ["range"] * 4
    assert len(gt.load_tasks(net, example_inputs=(ids, cache := Cache()))) == 4 and cache.keys is None


def test_a_compiled_module_gives_the_tasks_that_it_has_met(lib):
    nets = [nn.Sequential(nn.Linear(8, size)) for size in (8, 4)]
    compiled = [torch.compile(net, backend=lib.backend, dynamic=True) for net in nets]
    with pytest.raises(gt.Error, match="example_inputs"):
        gt.load_tasks(compiled[0])
    for rows in (5, *range(2, 200, 2), 7):
        for each in compiled:
            each(torch.ones(rows, 8))
    assert [task.workload for task in gt.load_tasks(compiled[0])] == [
        gt.Dense((gt.Range(2, 198), 8), (8, 8), bias=True)
    ]


class Sized(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.conv = function, nn.Linear(8, 8), nn.Conv2d(2, 2, 3, 2)
        self.table = nn.Parameter(torch.randn(64, 8))

    def forward(self, x):
        return self.function(self, x)


def windowed(self, x):
    at = torch.arange(x.shape[2])
    return functional.scaled_dot_product_attention(x, x, x, (at[:, None] >= at) & (at[:, None] - at < 50))


SIZED = {
    "a mask that is causal only while it is short": windowed,
    "a size as a number": lambda self, x: self.linear(x) * x.shape[2] + x.shape[2],
    "a slice of a weight": lambda self, x: self.linear(x) + self.table[: x.shape[2]],
    "a slice with an end": lambda self, x: self.linear(x[:, :, :40]).relu(),
    "a strided convolution": lambda self, x: self.conv(x).relu(),
    "a pooling that rounds up": lambda self, x: functional.max_pool2d(x, 2, ceil_mode=True),
    "a size from the data": lambda self, x: self.linear(x[x[..., 0] > 0]),
}


@pytest.mark.long
@pytest.mark.parametrize("name", SIZED)
def test_a_symbolic_graph_is_right_far_from_its_first_size(lib, name):
    net = Sized(SIZED[name])
    compiled = torch.compile(net, backend=lib.backend)
    for length in (4, 6, 61):
        x = torch.randn(1, 2, length, 8)
        if length == 4:
            torch._dynamo.maybe_mark_dynamic(x, 2)
        close(compiled(x), net(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.step = nn.Linear(8, 8), 0

    def forward(self, x, gain=1):
        self.step += 1
        y = self.linear(x) * self.step
        with torch.autocast("cpu", enabled=False):
            return (1000 * y.float()) @ y.float().T, x.byte() * gain


@pytest.mark.long
def test_a_patched_module_keeps_state_hooks_types_and_autocast(lib):
    net, x, seen = Counting(), 100 * torch.rand(2, 8), []
    patched = lib.patch(copy.deepcopy(net), x)
    assert patched.step == 0 and patched.layers[0].name == "linear"
    for gain in (2, 2.0):
        torch.testing.assert_close(patched(x, gain), net(x, gain), rtol=1e-4, atol=0)
    with torch.autocast("cpu", torch.float16):
        torch.testing.assert_close(patched(x), net(x), rtol=1e-2, atol=0)
    steady = lib.patch(nn.Sequential(net.linear, nn.ReLU()))
    steady(x)
    handle = steady[0].register_forward_hook(lambda module, args, y: seen.append(y))
    steady(x), steady(-x), handle.remove(), steady(x)
    close(seen, [net.linear(x), net.linear(-x)])


def test_a_patched_module_behaves_as_the_module_did(lib):
    net, x = small_cnn(), torch.randn(2, 3, 4, 4)
    patched = lib.patch(net, x)
    assert isinstance(patched, nn.Sequential) and list(patched.state_dict()) == list(net.state_dict())
    assert list(map(id, patched.parameters())) == list(map(id, net.parameters())) and patched[0] is patched[0]
    torch.save(patched, saved := io.BytesIO())
    copies = [copy.deepcopy(patched), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)]
    before = net(x)
    patched.load_state_dict((other := small_cnn()).state_dict())
    with torch.enable_grad():
        assert not patched(x.clone().requires_grad_()).requires_grad
    close([patched(x), lib.patch(patched)(x), net(x)], [other(x)] * 3)
    for each in copies:
        close(each(x), before)
        assert [layer.taken for layer in each.layers] == [True, True]
    assert patched.half() is patched
    torch.testing.assert_close(patched(x.half()), other(x).half(), rtol=1e-2, atol=1e-2)
    assert [task.workload.dtype for task in gt.load_tasks(patched)] == ["float16"] * 2


def _through_data(net, x):
    net[0].weight.data.mul_(2)


def _calibrate(net, x):
    net.train()(5 * x + 3)
    net.eval()


def _fused_step(net, x):
    with torch.enable_grad():
        net(x).sum().backward()
    torch.optim.AdamW(net.parameters(), 0.1, fused=True).step()


@pytest.mark.parametrize("change", [_through_data, _calibrate, _fused_step])
def test_writes_that_pytorch_does_not_count_are_seen(lib, change):
    net, x = small_cnn(), torch.randn(2, 3, 4, 4)
    compiled = torch.compile(net, backend=lib.backend)
    before = compiled(x)
    change(net, x)
    assert not torch.allclose(net(x), before, atol=1e-2)
    close(compiled(x), net(x))


@pytest.mark.long
def test_a_slice_of_a_patched_module_and_a_wrapped_forward_compute_their_own(lib):
    net, x = small_cnn(), torch.randn(2, 3, 4, 4)
    patched = lib.patch(net, x)
    close(patched[:3](x), net[:3](x))
    close(copy.deepcopy(patched[:3])(x), net[:3](x))
    forward, before = patched.forward, net(x)
    patched.forward = lambda x: forward(x) + 1
    close(patched(x), before + 1)


class Broken(nn.Module):
    """With a graph break in a loop, a recurrent layer, and an attribute that patch has too."""

    def __init__(self):
        super().__init__()
        self.layers, self.lstm = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 4)]), nn.LSTM(4, 4)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if x.sum() > 1e9:
                break
        return self.lstm(x)[0]


def test_layers_are_found_around_a_graph_break_in_a_loop(lib, monkeypatch):
    monkeypatch.setitem(torch_calls.SETTINGS, "cache_size_limit", 3)
    net, x = Broken(), torch.randn(2, 8)
    for _ in range(4):
        patched = lib.patch(net)
        close(patched(x), net(x))
        assert [layer.taken for layer in patched.gputune_layers] == [True, True]
        assert len(gt.load_tasks(net, example_inputs=(x,))) == 2
    assert patched.get_submodule("layers.1").out_features == 4


def test_a_patched_module_inside_another_is_traced_with_it(lib):
    outer, x = nn.Sequential(lib.patch(nn.Sequential(nn.Linear(8, 8), nn.ReLU())), nn.Linear(8, 4)), torch.randn(2, 8)
    assert [task.workload.activation for task in gt.load_tasks(outer, example_inputs=(x,))] == ["relu", None]
    close(torch.compile(outer, backend=lib.backend, fullgraph=True)(x), outer(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_moving_a_patched_module_frees_its_old_weights(lib, freeze):
    patched = lib.patch(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), freeze=freeze)
    patched(torch.randn(2, 8))
    old = StorageWeakRef(patched[0].weight.untyped_storage())
    patched.double()
    gc.collect()
    assert old.expired()


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fast_encoder_layer_is_spelt_out(lib, norm_first):
    net, x = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True, norm_first=norm_first).eval(), torch.randn(2, 5, 16)
    patched, padding = lib.patch(net), torch.arange(5) >= torch.tensor([[3], [5]])
    close(patched(x, src_key_padding_mask=padding), net(x, src_key_padding_mask=padding))
    assert sum(isinstance(layer.workload, gt.Dense) for layer in patched.layers if layer.taken) == 4


@pytest.mark.parametrize(("shape", "kind"), [((2, 5), 1), ((5, 5), 0), ((2, 2, 5, 5), 2)])
def test_the_spelt_out_attention_is_pytorchs(shape, kind):
    x, other, mask = torch.randn(2, 5, 8), torch.randn(2, 5, 8), torch.rand(shape) < 0.3
    mask[..., 0] = False
    weights = [torch.randn(each) for each in ((24, 8), (24,), (8, 8), (8,))]
    for arguments in (
        (x, x, x, 8, 2, *weights, mask, True, True, kind),
        (x, other, other, 8, 2, *weights, None, True, False),
    ):
        close(_attention(*arguments), torch._native_multi_head_attention(*arguments))


@pytest.mark.parametrize("options", [{"options": {"fast": True}}, {"mode": "reduce-overhead"}])
def test_unknown_settings_are_named(lib, options):
    with pytest.raises(Exception, match=r"an option must be one of|has no mode"):
        torch.compile(nn.Linear(8, 8), backend=lib.backend, **options)(torch.ones(8))


@pytest.mark.gpu
def test_a_compiled_module_replays_in_a_cuda_graph():
    net, x = small_cnn().cuda(), torch.randn(2, 3, 4, 4, device="cuda")
    compiled = torch.compile(net, backend=gt.load(None, "cuda").backend, options={"compare": False})
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, net(x), rtol=1e-2, atol=1e-2)
