"""A patched decoder's steps: their launches, their cache, and `generate()`."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest
from support import built_in

import gputune as gt
from gputune.backend.gpu import Gpu
from gputune.core.trial import TrialError
from gputune.library.checks.on_gpu import run_probe
from gputune.library.checks.probe import operator_probes
from gputune.runner.check import check_kernel

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch_models import Function  # noqa: E402

from benchmarks.gpu.llama import Sizes, pack_randomly, random_llama  # noqa: E402
from gputune.frontend.torch.calls import Caller  # noqa: E402
from gputune.integrations import kv_cache  # noqa: E402
from gputune.runtime.execution import Execution  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore::gputune.UntunedWarning"), pytest.mark.usefixtures("fresh_torch")]
SIZES = Sizes(64, 96, 2, 4, 2, 96)
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture
def runs(monkeypatch):
    """For each call of a region: its Execution, its sizes, and the operator of each launch."""
    seen, run = [], Execution.run

    def noting(self, sizes, addresses):
        seen.append((self, sizes, [call.kernel.partition("_")[0] for call, _ in self.plan.launches(sizes)]))
        return run(self, sizes, addresses)

    monkeypatch.setattr(Execution, "run", noting)
    return seen


def model_of(family, **changes):
    settings = SIZES._asdict() | {"head_dim": 16, "initializer_range": 0.2} | changes
    config = transformers.AutoConfig.for_model(family, **settings, pad_token_id=0, bos_token_id=1, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def patched(model, **options):
    return gt.load(None, "offline").patch(model, **options)


def same_answer(fast, model, ids, count=5, **settings):
    got, expected = (each.generate(ids, max_new_tokens=count, **GREEDY, **settings) for each in (fast, model))
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-3)
    return got, expected


def layers_in(launches):
    return [op for op in launches if op != "generated"]


@pytest.mark.long
@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("qwen2", {}), ("mistral", {"sliding_window": 4})])
def test_a_block_is_five_launches_and_every_token_runs_the_same_ones(family, changes, runs):
    model = model_of(family, **changes)
    got, expected = same_answer(patched(model), model, torch.randint(2, 96, (1, 7)))
    prompt, *steps = runs
    assert len(steps) == 4 and all(step == steps[0] for step in steps) and prompt[2].count("attention") == 2
    block = ["projection", "attention", *["projection"] * 3]
    assert layers_in(steps[0][2]) == [*block, *block, "projection"] and steps[0][2][-6:-1] == block
    assert type(got.past_key_values) is transformers.DynamicCache
    for ours, theirs in zip(got.past_key_values.layers, expected.past_key_values.layers, strict=True):
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=1e-3, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("window", [None, 5])
def test_a_cache_outgrows_its_buffers(window, monkeypatch, runs):
    monkeypatch.setattr(kv_cache, "ROOM", 4)
    model = model_of("mistral", sliding_window=window, num_hidden_layers=1)
    got, _ = same_answer(patched(model), model, torch.randint(2, 96, (1, 3)), 16)
    assert all("projection" in launches for _, _, launches in runs[1:])
    rows = got.past_key_values.layers[0].keys.untyped_storage().nbytes() // (2 * 16 * 4)
    assert rows == (8 if window else 20)


@pytest.mark.long
def test_buffers_are_freed_when_the_cache_outgrows_or_drops_them(monkeypatch):
    monkeypatch.setattr(kv_cache, "ROOM", 4)
    made, alive, make = [], [], kv_cache._Layer.__init__

    def noting(self, *args):
        gc.collect()
        alive.append(sum(each() is not None for each in made))
        make(self, *args)
        made.append(weakref.ref(self))

    monkeypatch.setattr(kv_cache._Layer, "__init__", noting)
    fast, cache = patched(model_of("llama", num_hidden_layers=1)), transformers.DynamicCache()
    fast.generate(torch.randint(2, 96, (1, 5)), max_new_tokens=6, past_key_values=cache)
    cache.reset()
    gc.collect()
    assert alive == [0, 0] and not any(each() for each in made)


@pytest.mark.long
def test_batches_with_left_padding_sampling_and_a_streamer(runs):
    fast = patched(model := model_of("llama", num_hidden_layers=1))
    for batch in (3, 16):
        ids = torch.randint(2, 96, (batch, 6))
        mask = (torch.arange(6) >= torch.arange(batch)[:, None] % 5).long()
        same_answer(fast, model, ids, attention_mask=mask)
        assert layers_in(runs[-1][2]) == ["projection", "attention", *["projection"] * 4]

    class Streamer(list):
        put, end = list.append, lambda self: None

    def sampled(each):
        torch.manual_seed(1)
        tokens = each.generate(
            ids, attention_mask=mask, max_new_tokens=6, do_sample=True, streamer=(seen := Streamer())
        )
        assert torch.equal(torch.column_stack(seen), tokens)
        return tokens

    assert torch.equal(sampled(fast), sampled(model))


@pytest.mark.long
def test_a_second_turn_goes_on_from_the_same_cache_and_old_views_keep_their_values(runs):
    fast, ids = patched(model := model_of("llama", num_hidden_layers=1)), torch.randint(2, 96, (1, 5))

    def two_turns(each):
        cache = transformers.DynamicCache()
        first = each.generate(ids, max_new_tokens=4, past_key_values=cache)
        kept = cache.layers[0].keys
        before = kept.clone()
        cache.crop(-2)
        each(ids[:, :1], past_key_values=cache)  # another token, in the place of one that was cut
        assert torch.equal(kept, before)
        cache.crop(-1)
        second = torch.cat([first, ids], 1)
        return [each.generate(second, max_new_tokens=4, past_key_values=own) for own in (copy.deepcopy(cache), cache)]

    torch.testing.assert_close(two_turns(fast), two_turns(model))
    assert "projection" in runs[-1][2]


@pytest.mark.long
def test_tokens_skip_dynamo_only_while_no_code_of_the_users_can_change_the_model(monkeypatch):
    fast, ids = patched(model := model_of("llama", num_hidden_layers=1)), torch.randint(2, 96, (1, 5))
    traced, call = [], Caller.__call__
    monkeypatch.setattr(Caller, "__call__", lambda *args, **named: traced.append(1) or call(*args, **named))
    for _ in range(2):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
        same_answer(fast, model, ids, 6)
    assert len(traced) == 4

    def flipping(ids, scores):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
        return scores

    same_answer(fast, model, ids, 6, logits_processor=[flipping])
    assert len(traced) == 10


@pytest.mark.long
def test_a_call_that_is_not_one_graph_leaves_later_steps_as_they_were(runs):
    fast, ids = patched(model := model_of("llama", num_hidden_layers=1)), torch.randint(2, 96, (1, 5))
    fast.generate(ids, max_new_tokens=2, output_hidden_states=True, **GREEDY)
    same_answer(fast, model, ids, 2)
    assert "projection" in runs[-1][2]


@pytest.mark.long
def test_on_a_gpu_generate_runs_a_token_ahead_and_takes_it_back_at_the_end(monkeypatch, runs):
    model, ids = model_of("llama", num_hidden_layers=1), torch.randint(2, 96, (1, 5))
    end = {"eos_token_id": model.generate(ids, max_new_tokens=3)[0, -1].item()}
    deferred = transformers.generation.utils.DeferredStopCheck
    supported = deferred.is_supported
    monkeypatch.setattr(
        deferred, "is_supported", lambda _, *rest, **named: supported(torch.device("cuda"), *rest, **named)
    )
    event = {"__init__": lambda self, **_: None, "record": lambda self: None, "synchronize": lambda self: None}
    monkeypatch.setattr(torch, "Event", type("Event", (), event))
    got, expected = same_answer(patched(model), model, ids, 8, **end)
    assert len(runs) == len(expected.logits) + 1 and len({execution for execution, _, _ in runs[1:]}) == 1
    torch.testing.assert_close(*(each.past_key_values.layers[0].values for each in (got, expected)), rtol=0, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("settings", [{"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_a_static_cache_and_a_beam_search_run_the_same_step(settings, runs):
    model = model_of("llama", num_hidden_layers=1)
    same_answer(patched(model), model, torch.randint(2, 96, (1, 5)), **settings)
    assert layers_in(runs[-1][2]) == ["projection", "attention", *["projection"] * 4]


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "phi3", "bloom"])
def test_other_forms_of_block_give_the_same_tokens(family):
    model = model_of(family, num_hidden_layers=1)
    same_answer(patched(model), model, torch.randint(2, 96, (1, 5)))


@pytest.mark.long
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_step_is_found_in_plain_pytorch_and_is_one_graph_launch(is_packed, torch_device, runs):
    model = random_llama(SIZES, torch_device, from_transformers=False)
    if is_packed:
        pack_randomly(model)
    fast, ids = gt.load(None, "cuda").patch(model), torch.randint(96, (2, 5), device=torch_device)
    caches = [[torch.zeros(2, 2, 8, 16, dtype=torch.half, device=torch_device) for _ in "kv"] for _ in range(2)]
    model(ids, ids.new_zeros(()), caches)
    for start in (5, 6):
        ours, step = copy.deepcopy(caches), (ids[:, start - 5, None].clone(), ids.new_tensor(start))
        torch.testing.assert_close((fast(*step, ours), ours), (model(*step, caches), caches), rtol=0, atol=0.02)
    assert len(runs) == 2 and runs[0] == runs[1] and len(layers_in(runs[0][2])) == 11


@pytest.mark.long
def test_what_a_step_ran_can_be_tuned_saved_and_exported(tmp_path):
    model, ids = model_of("llama", num_hidden_layers=1), torch.randint(2, 96, (1, 5))
    (probe := patched(model)).generate(ids, max_new_tokens=3)
    gt.save_tasks(tasks := gt.load_tasks(probe), tmp_path / "tasks.csv")
    assert [task.workload for task in gt.load_tasks(tmp_path / "tasks.csv")] == [task.workload for task in tasks]
    gt.tune(tasks, tmp_path / "r.h5", trials=len(tasks), scheduler="round-robin", runner="offline")
    gt.export(tmp_path / "r.h5", tmp_path / "kernels")
    same_answer(fast := gt.load(tmp_path / "kernels", "offline", strict=True).patch(model), model, ids)
    assert {layer.reason for layer in fast.gputune_layers} == {"exact"}


@pytest.mark.long
def test_a_projection_is_timed_on_a_gpu_and_a_wrong_write_to_its_cache_is_caught(standin, tmp_path):
    step = gt.Projection((1, 16), (24, 16), weight_parts=(8, 8, 8), cache_shape=(2, 5, 4), rotates=True)
    assert gt.tune(step, trials=1, runner="cuda").tasks[0].evidence == "measured"
    operator, gpu = built_in(step), Gpu()
    kernel = operator.render(config := operator.default())
    kernel = replace(kernel, source=kernel.source.replace("keys + addends.position)", "keys)"))
    with pytest.raises(TrialError, match="k_cache"):
        check_kernel(gpu, kernel, gpu.load(kernel), operator.cases()[0], step.tolerance(False, 1))
    queries, *caches = operator_probes(operator, config)
    run_probe(gpu, kernel, gpu.load(kernel), queries)
    for probe in caches:
        with pytest.raises(TrialError, match="outputs are wrong"):
            run_probe(gpu, kernel, gpu.load(kernel), probe)


def written(cache, rows, start):
    return cache.index_copy_(1, torch.arange(rows.shape[1]) + start, rows.sin()).sum(1)


def test_a_write_goes_into_the_callers_tensor_however_it_lies():
    fast, rows = patched(Function(written)), torch.randn(2, 3, 4)
    for make in (lambda: torch.ones(2, 8, 4), lambda: torch.ones(4, 8, 3).permute(2, 1, 0)[1:]):
        ours, theirs = make(), make()
        got, expected = fast(ours, rows, torch.tensor(5)), written(theirs, rows, torch.tensor(5))
        torch.testing.assert_close((got, ours), (expected, theirs))


@pytest.mark.parametrize("start", [-1, 6, 2**32])
def test_a_write_outside_the_cache_is_an_error_and_changes_nothing(start):
    cache = torch.ones(2, 8, 4)
    with pytest.raises(IndexError, match="the cache is full"):
        patched(Function(written))(cache, torch.randn(2, 3, 4), torch.tensor(start))
    assert cache.eq(1).all()


def test_other_indices_are_written_as_pytorch_writes_them():
    def scattered(cache, rows, places):
        cache[:, places] = rows
        return cache * 2

    for places in (torch.tensor([-2]), torch.tensor([6, 1])):
        ours, theirs, rows = torch.ones(2, 8), torch.ones(2, 8), torch.randn(2, len(places))
        got, expected = patched(Function(scattered))(ours, rows, places), scattered(theirs, rows, places)
        torch.testing.assert_close((got, ours), (expected, theirs))
