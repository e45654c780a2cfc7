"""ONNX decoders with past keys and values, against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from decoders import FAMILIES, POSITIONS, Reference, optimum, summing
from onnx_models import Builder
from support import assert_close, to_device

import gputune as gt
from gputune.frontend.onnx import decoder
from gputune.library.planning import OnnxNetwork

pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def follow(model, reference, counts, runner="offline"):
    """Steps with so many new tokens. The model gets the past if it takes one."""
    for count in counts:
        ids = np.random.default_rng(reference.length).integers(8, size=(reference.batch, count))
        inputs, past, expected = reference.step(ids)
        outputs = model.run({name: to_device(runner, (inputs | past)[name]) for name in model.input_names})
        assert len(outputs) == (len(expected) if past.keys() <= set(model.input_names) else 1)
        for got, wanted in zip(outputs, expected, strict=False):
            assert_close(got, wanted)


def ones(batch, new, total):
    return {"input_ids": np.ones((batch, new), "int64"), "attention_mask": np.ones((batch, total), "int64")}


@pytest.fixture
def path(tmp_path):
    return summing(tmp_path / "summing.onnx")


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    path = summing(tmp_path_factory.mktemp("cached") / "summing.onnx")
    shapes = {"input_ids": (gt.Range(2, 3), gt.Range(1, 4))}
    return path, gt.load(None, "offline").model(path, shapes, cache_length=POSITIONS)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("cache_length", "counts"), [(None, (6, 1, 1)), (12, (6, 1, 3, 1, 1))], ids=["given", "kept"])
def test_optimums_decoders_run_from_an_empty_past(family, cache_length, counts, tmp_path):
    model = gt.load(None, "offline").model(path := optimum(family, tmp_path), cache_length=cache_length)
    follow(model, Reference(path), counts)


@pytest.mark.long
def test_a_padded_batch_and_then_another_sequence_use_the_same_cache(tmp_path):
    shapes = {"input_ids": (gt.Range(1, 3), gt.Range(1, 4))}
    model = gt.load(None, "offline").model(path := optimum("mistral", tmp_path), shapes, cache_length=8)
    follow(model, Reference(path, batch=3), (4, 1, 2, 1))
    for cache in model._thread.runs.caches._arrays:
        cache.view("float32")[:] = np.nan
    follow(model, Reference(path), (1, 1, 2))
    follow(model, Reference(path, batch=2), (2, 1))
    assert len(model._first.plan.routes) == 6


@pytest.mark.long
@pytest.mark.parametrize("cache_length", [None, POSITIONS])
def test_the_past_may_be_a_shape_of_its_own(runner, path, cache_length):
    follow(gt.load(None, runner).model(path, cache_length=cache_length), Reference(path), (1, 1, 1, 12, 1), runner)


@pytest.mark.long
def test_a_growing_past_is_planned_once_for_each_doubling(path, monkeypatch):
    planned, plan = [], OnnxNetwork.plan
    monkeypatch.setattr(decoder, "FIRST_TOTAL", 8)
    monkeypatch.setattr(OnnxNetwork, "plan", lambda *given: planned.append(given[1]["past"][2]) or plan(*given))
    follow(gt.load(None, "offline").model(path), Reference(path), [1] * POSITIONS)
    assert planned == [0, gt.Range(1, 7), gt.Range(8, 15)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("batch", "new", "total", "cause"),
    [
        (2, 1, 6, "spans 5 past tokens, but the cache holds 4"),
        (3, 1, 5, "holds a batch of 2, which a batch of 3 cannot continue"),
        (2, 4, 17, "13 past and 4 new tokens do not fit in a cache of 16"),
        (2, 3, 2, "spans 2 tokens, which is fewer than the 3 new ones"),
        (2, 5, 9, r"loaded for 'input_ids' of shape \[batch=2..3, sequence_length=1..4\] and 'attention_mask'"),
    ],
)
def test_a_refused_step_leaves_the_cache_as_it_was(cached, batch, new, total, cause):
    follow(cached[1], reference := Reference(cached[0], 2), [4])
    with pytest.raises(ValueError, match=cause):
        cached[1].run(ones(batch, new, total))
    follow(cached[1], reference, [1])


@pytest.mark.long
def test_going_back_or_failing_drops_the_later_tokens(cached):
    model = cached[1]
    for inputs in (ones(2, 4, 4), ones(2, 4, 8), ones(2, 1, 4)):
        model.run(inputs)
    with pytest.raises(ValueError, match="cache holds 4"):
        model.run(ones(2, 1, 6))
    with pytest.raises(ValueError, match="index outside"):
        model.run(ones(2, 2, 5) | {"input_ids": np.full((2, 2), 8)})
    with pytest.raises(ValueError, match="cache holds 3"):
        model.run(ones(2, 1, 5))


@pytest.mark.long
def test_each_thread_has_a_cache_of_its_own(cached):
    path, model = cached
    follow(model, reference := Reference(path, 2), [3])
    with ThreadPoolExecutor(1) as other:
        with pytest.raises(ValueError, match="the cache holds 0"):
            other.submit(model.run, ones(2, 1, 4)).result()
        other.submit(follow, model, Reference(path, 2), (1, 4)).result()
    follow(model, reference, [1])


@pytest.mark.long
def test_the_tasks_are_those_that_the_model_runs(tmp_path):
    tasks = gt.load_tasks(path := optimum("qwen2", tmp_path), shapes={"input_ids": (1, 1)}, cache_length=4)
    gt.tune(tasks, tmp_path / "records.h5", trials=4 * len(tasks), runner="offline")
    model = gt.load(tmp_path / "records.h5", "offline", strict=True).model(path, {"input_ids": (1, 1)}, cache_length=4)
    follow(model, Reference(path), [1] * 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_length": 0}, "cache_length must be"),
        ({"cache_length": 4, "shapes": {"input_ids": (1, 5)}}, "up to 5 tokens, but cache_length is 4"),
        ({"cache_length": 4, "shapes": {"past": (1, 1, 2, 8)}}, "'past' follows from cache_length"),
        ({"shapes": {"input_ids": (1, 5)}}, "decoder with past keys and values.*--cache-length"),
    ],
)
def test_options_that_do_not_fit_are_refused(path, options, cause):
    for load in (gt.load_tasks, gt.load(None, "offline").model):
        with pytest.raises(ValueError, match=cause):
            load(path, **options)


def test_a_mask_must_span_a_given_past(path):
    with pytest.raises(ValueError, match="must span the 2 past and 1 new tokens, not 1"):
        gt.load(None, "offline").model(path).run(ones(1, 1, 1) | {"past": np.ones((1, 1, 2, 8), "float32")})


@pytest.mark.parametrize(("change", "cause"), [({"total": "other"}, "no attention mask"), ({"axis": 1}, "no input")])
def test_cache_length_needs_a_cache_and_a_mask(change, cause, tmp_path):
    with pytest.raises(ValueError, match=f"cache_length is for a decoder.* has {cause}"):
        gt.load_tasks(summing(tmp_path / "odd.onnx", **change), cache_length=4)


@pytest.mark.parametrize("cache_length", [None, 4])
@pytest.mark.parametrize("is_merged", [True, False], ids=["merged", "optimized"])
def test_other_kinds_of_decoder_are_refused(is_merged, cache_length, tmp_path):
    net = Builder(**{(past := "past_key_values.0.key"): [1, 1, "past", 8]}, use_cache_branch=[1])
    branch = onnx.helper.make_graph([], "branch", [], [onnx.helper.make_empty_tensor_value_info(past)])
    if is_merged:
        present = net.If("use_cache_branch", then_branch=branch, else_branch=branch)
    else:
        present = net.GroupQueryAttention(past, domain="com.microsoft")
    path = net.save(tmp_path / "other.onnx", present, use_cache_branch="bool")
    with pytest.raises(ValueError, match="Export the decoder again with a recent Optimum"):
        gt.load(None, "offline").model(path, cache_length=cache_length)
