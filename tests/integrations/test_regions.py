"""A patched module's regions: their weights, their CUDA graphs, and what lies at their edges."""

import copy
import gc
import threading

import pytest

import gputune as gt
from gputune.core.space import config_key

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch_models import Function, LlamaBlock, conv_norm, left_to_pytorch  # noqa: E402

from gputune.runtime.execution import Execution  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore::gputune.UntunedWarning"), pytest.mark.usefixtures("fresh_torch")]


@pytest.fixture
def runs(monkeypatch):
    """The plan of each call of a region."""
    seen, run = [], Execution.run
    monkeypatch.setattr(Execution, "run", lambda self, *rest: seen.append(self.plan) or run(self, *rest))
    return seen


def patched(module, runner="offline", **options):
    return gt.load(None, runner).patch(module, compare=False, **options)


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)


def held_bytes():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter) and not each.is_meta)
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


class Turned(nn.Module):
    """Its weight lies as depth × features, as GPT-2's do."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(16, 8)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight).relu()


NETS = {
    "folded": lambda: (conv_norm(3, 8, 3), torch.randn(2, 3, 4, 4)),
    "channels last": lambda: (conv_norm(3, 8, 3).to(memory_format=torch.channels_last), torch.randn(2, 3, 4, 4)),
    "joined and gated": lambda: (LlamaBlock("silu"), torch.randn(2, 5, 16)),
    "turned": lambda: (Turned(), torch.randn(3, 16)),
}


@pytest.mark.long
@pytest.mark.parametrize("name", NETS)
def test_one_region_reads_live_weights_and_asks_for_the_frozen_ones_workloads(name, runs):
    net, x = NETS[name]()
    live, frozen = patched(net.eval()), patched(copy.deepcopy(net), freeze=True)
    before = held_bytes()
    live(x)
    assert held_bytes() - before <= runs[0].arena_bytes + 256 and len(runs) == 1
    close(frozen(x), net(x))
    assert live.layers == frozen.layers and len(list(runs[1].launches())) < len(list(runs[0].launches()))
    for tensor in (each for each in (*net.parameters(), *net.buffers()) if each.ndim):
        tensor.data[-1] += 0.5
        close(live(x), net(x))
    close(patched(net, freeze=True)(x), net(x))
    assert left_to_pytorch(lambda: live(x)) == []


def test_frozen_plans_share_their_copies_and_a_new_patch_makes_new_ones():
    net, lib = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)).eval(), gt.load(None, "offline")
    frozen, x = lib.patch(net, freeze=True), torch.randn(3, 64)
    frozen(x)
    before = held_bytes()
    frozen(x[:2])
    assert held_bytes() - before < net[0].weight.nbytes / 2
    net[0].weight.data.mul_(2)
    close(lib.patch(net, freeze=True)(x), net(x))


@pytest.mark.long
def test_the_parts_of_a_layer_run_on_its_tuned_config(tmp_path):
    net, x = conv_norm(3, 8, 3).eval(), torch.randn(2, 3, 4, 4)
    [task] = gt.tune(gt.load_tasks(net, example_inputs=x), tmp_path / "r.h5", 4, runner="offline").tasks
    lib = gt.load(tmp_path / "r.h5", "offline", strict=True)
    close(lib.patch(net)(x), net(x))
    assert [(part.bias, key) for part, key in lib._loader._configured] == [(False, config_key(task.config))]


def test_a_module_in_training_runs_in_evaluation_mode_and_stays_in_training():
    net, x = nn.Sequential(conv_norm(3, 8, 3), nn.Dropout()), torch.randn(2, 3, 4, 4)
    expected = copy.deepcopy(net).eval()
    close(patched(net)(x), expected(x))
    assert all(part.training for part in net.modules())
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_hooks_and_the_methods_of_parts_are_the_modules_own():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts, self.seen = nn.ModuleDict({"a": nn.Linear(8, 8)}), {}
            self.parts["a"].register_forward_hook(lambda module, args, y: self.seen.update(y=y))

        def encode(self, x):
            self.parts["a"](x)
            return self.seen["y"]

    net, x = Outer(), torch.randn(2, 8)
    fast = patched(net)
    close([fast.encode(-x), fast.encode(x)], [net.encode(-x), net.encode(x)])
    assert left_to_pytorch(lambda: fast.encode(x)) == [] and left_to_pytorch(lambda: net.encode(x)) == ["linear"]
    fast.parts["a"] = fast.parts.pop("a")
    assert type(net.parts["a"]) is nn.Linear


@pytest.mark.long
def test_unrelated_records_change_nothing_and_strict_means_every_layer(tmp_path):
    net, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), torch.randn(3, 16)
    gt.tune(gt.load_tasks(net, example_inputs=x)[:1], tmp_path / "r.h5", 1, runner="offline")
    assert [layer.taken for layer in gt.load(tmp_path / "r.h5", "offline").patch(net, x).layers] == [True, True]
    with pytest.raises(gt.Error, match=r"strict=True.*Norm"):
        gt.load(tmp_path / "r.h5", "offline", strict=True).patch(net)(x)


def test_a_region_ends_only_where_it_needs_pytorchs_result(runs):
    def function(x):
        y = x.exp()
        beside, after = x.sort().values, y.sort().values
        return (y * beside).sin(), after.cos()

    close(patched(Function(function))(x := torch.randn(3, 8)), function(x))
    assert len(runs) == 2


def test_results_have_pytorchs_strides_and_aliases():
    def function(x):
        y = x.permute(2, 0, 1).exp()
        return y, y[1], y.clone(), x[0], x.sort().values.tanh()

    x = torch.randn(2, 3, 5)
    for given in (x, x.mT.contiguous().mT, torch.randn(31)[1:].view(2, 3, 5), torch.randn(2, 3, 10)[..., ::2]):
        got, expected = patched(Function(function))(given), function(given)
        torch.testing.assert_close(got, expected, check_stride=True)
        assert (
            got[1].data_ptr() == got[0][1].data_ptr() != got[2][1].data_ptr() and got[3].data_ptr() == given.data_ptr()
        )


def test_a_static_cache_is_written_in_place():
    def function(cache, at, x):
        return (cache.index_copy_(0, at, x * 2) + 1).sum(0)

    fast, caches = patched(Function(function)), [torch.zeros(6, 4) for _ in range(2)]
    for at in torch.arange(3)[:, None]:
        close(fast(caches[0], at, x := torch.randn(1, 4)), function(caches[1], at, x))
    close(*caches)
    assert left_to_pytorch(lambda: fast(caches[0], at, x)) == []


@pytest.mark.parametrize("index", [4, -1])
def test_a_bad_index_is_an_error_as_in_pytorch(index):
    fast = patched(net := nn.Embedding(4, 8))
    with pytest.raises(IndexError, match="index outside"):
        fast(torch.tensor([1, index]))
    close(fast(ids := torch.tensor([1, 3])), net(ids))


def test_a_call_is_one_graph_launch_at_any_size_and_address(standin_torch):
    net, counts = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), pytest.importorskip("cupy").counts
    fast, inputs = patched(net, "cuda"), [torch.randn(rows, 8) for rows in (3, 4, 9, 5, 5)]
    fast(inputs[0]), fast(inputs[1])
    before = counts.copy()
    close([fast(x) for x in inputs[2:]], [net(x) for x in inputs[2:]])
    assert (counts - before)["graph launches"] == 3 and not (counts - before)["transferred"]


def test_captured_graphs_follow_the_weights_and_share_no_scratch(torch_device, monkeypatch):
    net, other = (conv_norm(3, 8, 3).eval().to(torch_device) for _ in range(2))
    fast, inputs = patched(net, "cuda"), torch.randn(2, 1, 3, 4, 4, device=torch_device).unbind()
    fast(inputs[0]), fast(inputs[1])
    graphs, outputs, arenas, launch = [torch.cuda.CUDAGraph() for _ in inputs], [], [], Execution._launch_each
    monkeypatch.setattr(Execution, "_launch_each", lambda *args: arenas.append(args[3][-3]) or launch(*args))
    for graph, x in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            outputs.append(fast(x))
    fast.load_state_dict(other.state_dict())
    for graph in reversed(graphs):
        graph.replay()
    torch.testing.assert_close(outputs, [other(x) for x in inputs], rtol=1e-2, atol=1e-2)
    assert len(set(arenas) - {0}) == 2


def test_threads_get_their_own_results(torch_device):
    net = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 4)).to(torch_device)
    fast, inputs, results = patched(net, "cuda"), torch.randn(3, 10, 4, 8, device=torch_device), {}
    fast(inputs[0, 0])
    threads = [threading.Thread(target=lambda at=at: results.update({at: [*map(fast, inputs[at])]})) for at in range(3)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert net.training
    close(torch.stack([torch.stack(results[at]) for at in range(3)]), net.eval()(inputs))


@pytest.mark.long
def test_with_no_compiler_the_exported_layers_run_and_the_rest_stays(standin_torch, tmp_path):
    net, x = nn.Sequential(conv_norm(3, 8, 3), nn.Tanh(), nn.Linear(4, 4)).eval(), torch.randn(2, 3, 4, 4)
    gt.tune(gt.load_tasks(net, example_inputs=x), tmp_path / "r.h5", 2, runner="offline")
    gt.export(tmp_path / "r.h5", tmp_path / "out")
    standin_torch(exports=[str(tmp_path / "out")])
    lib = gt.load(tmp_path / "out", "cuda", compile=False)
    close((frozen := lib.patch(net, compare=False, freeze=True))(x), net(x))
    assert left_to_pytorch(lambda: frozen(x)) == ["tanh"]
    with pytest.warns(UserWarning, match="pass freeze=True"):
        close(lib.patch(net, compare=False)(x), net(x))


def test_frozen_copies_never_serve_other_weights():
    lib, x = gt.load(None, "offline"), torch.randn(2, 3, 4, 4)
    net, kept = conv_norm(3, 8, 3).eval(), []
    for _ in range(2):
        kept.append(torch.compile(net, backend=lib.backend, options={"freeze": True, "compare": False}))
        close(kept[-1](x), net(x))
        kept.append(list(lib.backend.copies.values()))
        net.load_state_dict(conv_norm(3, 8, 3).state_dict())
        torch.compiler.reset()


def test_a_views_own_methods_run_in_evaluation_mode():
    class Encoder(nn.Linear):
        def encode(self, x):
            return nn.functional.dropout(self(x), 0.5, self.training)

    net, x = Encoder(8, 8), torch.randn(4, 8)
    close(patched(net).encode(x), net(x))
    assert net.training


def test_a_global_hook_that_comes_later_is_called_and_finds_its_module_among_the_views():
    fast, x = patched(nn.Sequential(nn.Linear(8, 8))), torch.randn(4, 8)
    before = fast(x)
    assert {part: name for name, part in fast.named_modules()}[fast._gputune_plain[0]] == "0"
    with nn.modules.module.register_module_forward_hook(lambda part, args, y: y * 2):
        close(fast(x), before * 4)
    close(fast(x), before)


def test_whole_numbers_keep_64_bits():
    fast, x = patched(Function(lambda x, n: x + n * 3)), torch.arange(3)
    for number in (3, 4, 2**30, 1_700_000_000_000):
        assert torch.equal(fast(x, number), x + number * 3)


def test_a_frozen_weight_is_read_at_any_position_by_one_plan(runs):
    class Positions(nn.Embedding):
        def forward(self, x, at):
            return x + self.weight[at : at + 1].unsqueeze(0)

    net, x = Positions(32, 16), torch.randn(1, 2, 16)
    fast = patched(net, freeze=True)
    for at in range(2, 8):
        close(fast(x, at), net(x, at))
    assert len(set(map(id, runs[1:]))) == 1


@pytest.mark.parametrize("shape", [(4, 16), (2, 4, 16)])
def test_attention_needs_no_axis_of_heads(shape):
    net, x = Function(lambda x: nn.functional.scaled_dot_product_attention(x, -x, x)), torch.randn(shape)
    fast = patched(net)
    close(fast(x), net(x))
    assert [layer.taken for layer in fast.layers] == [True]


def test_the_edges_of_types_and_ranks():
    half = Turned().half()
    half.weight.fill_(50), half.bias.fill_(-60000)
    for net, x in (
        (half, torch.full((2, 16), 100.0).half()),
        (Function(lambda x: torch.stack([x // 3, x // -3])), torch.tensor([-128, -127, 127, 6], dtype=torch.int8)),
        (Function(lambda x: x.sum(-1).sum(-1).flip(0).mean(0) + x.sum().argmax(-1)), torch.randn(3)),
    ):
        close(patched(net)(x), net(x))
