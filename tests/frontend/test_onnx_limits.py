"""Malformed and oversized ONNX models."""

import random

import numpy as np
import pytest

import gputune as gt
from gputune.backend.host.device import HostDevice

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
from onnx import helper  # noqa: E402
from onnx_models import Builder  # noqa: E402
from onnx_mutants import mutant, originals  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_damaged_model_gives_a_result_or_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(HostDevice, "load", lambda self, kernel: lambda *arguments: None)  # nothing is compiled
    models, path, lib, refused = originals(tmp_path), tmp_path / "m.onnx", gt.load(None, "offline"), 0
    for seed in range(400):
        path.write_bytes(mutant(models[seed % 2], random.Random(seed)))
        for load in (gt.load_tasks, lib.model):
            try:
                load(path)
            except gt.Error:
                refused += 1
    assert 400 < refused < 760


def filled(net, *shape):
    return net.ConstantOfShape(list(shape))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net: net.Range(0, 2**30, 1), "steps"),
        (lambda net: net.Tile(np.ones(2), [2**29]), "steps"),
        (lambda net: net.MatMul(*[filled(net, 2**13, 2**13)] * 2), "steps"),
        (lambda net: net.Erf(filled(net, 2**24)), "steps"),
        (lambda net: net.MaxPool(filled(net, 1, 1, 512, 512), kernel_shape=[256, 256]), "steps"),
        (lambda net: net.LRN(filled(net, 1, 1, 1, 1), size=2**30), "steps"),
        (lambda net: net.Conv(*[filled(net, 1, 1, 2**12, 2**12)] * 2), "steps"),
        (lambda net: net.ConstantOfShape([1] * 1000), "64 axes"),
        (lambda net: net.Unsqueeze("x", list(range(100))), "64 axes"),
        (lambda net: net.Sum(*["x"] * 100_002), "100,000 nodes"),
        (lambda net: net.Add("x", filled(net, 2**31, 1, 1)), "repeats its values"),
        (lambda net: net.Expand("x", [2**40, 1, 1, 1, 1]), r"2\^40"),
        (lambda net: net.LRN("x", size=2**30), r"below 2\^20"),
        (lambda net: net.Conv("x", np.ones(4, np.float32), kernel_shape=[1, 1]), "Conv"),
    ],
)
def test_a_small_model_cannot_ask_for_endless_work(build, message, tmp_path):
    net = Builder(x=[1, 1, 2, 2])
    with pytest.raises(gt.Error, match=message):
        gt.load(None, "offline").model(net.save(tmp_path / "m.onnx", build(net)))


def test_weights_that_only_repeat_a_number_cost_nothing_to_list(tmp_path):
    net = Builder(x=[1, 2**15])
    [task] = gt.load_tasks(net.save(tmp_path / "m.onnx", net.MatMul("x", filled(net, 2**15, 2**15))))
    assert task.workload.weight == (2**15, 2**15)


def test_a_cycle_is_refused(tmp_path):
    net = Builder(x=[1, 2])
    y = net.MatMul("x", net.random(2, 2))
    net.Mul(y, 2.0)
    net.nodes[-1].output[0] = y
    with pytest.raises(gt.Error, match="produced more than once"):
        gt.load_tasks(net.save(tmp_path / "m.onnx", "x"))


def test_a_node_is_checked_where_its_types_are_unknown(tmp_path):
    net = Builder(x=[2])
    path = net.save(tmp_path / "m.onnx", net.Add(net.Custom("x", domain="mine")))
    with pytest.raises(gt.Error, match="input size 1"):
        gt.load_tasks(path)


@pytest.mark.parametrize(("last", "message"), [("f0", "calls itself"), ("Relu", "100,000 nodes")])
def test_functions_are_counted_before_they_are_inlined(last, message, tmp_path):
    net = Builder(x=[2])
    model = onnx.load(net.save(tmp_path / "m.onnx", net.f0("x", domain="mine")))
    for level, callee in enumerate([*(f"f{level}" for level in range(1, 60)), last]):
        body = [helper.make_node(callee, [a], [b], domain="mine" * (callee != "Relu")) for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("mine", f"f{level}", ["a"], ["c"], body, model.opset_import))
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(gt.Error, match=message):
        gt.load_tasks(tmp_path / "m.onnx")
