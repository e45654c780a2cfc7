"""A float32 ONNX file, run in 16 bits."""

import json
import re

import decoders
import numpy as np
import onnx
import pytest
from onnx_models import Builder, bert_layer, onnx_runtime

import gputune as gt
from gputune.cli import main

FLOAT = onnx.TensorProto.FLOAT
pytestmark = pytest.mark.filterwarnings("ignore::gputune.UntunedWarning")


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def dtypes(path, **options):
    return [task.workload.dtype for task in gt.load_tasks(path, dtype="float16", **options) for _ in range(task.count)]


def matches(path, inputs, within=4e-3, dtype="float16", **options):
    """Returns the first output's largest error."""
    results = gt.load(None, "offline").model(path, dtype=dtype, **options).run(inputs)
    for got, wanted in zip(results, expected := onnx_runtime(path, inputs), strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, rtol=0, atol=within * np.abs(wanted).max())
    return np.abs(results[0] - expected[0]).max()


def launches(plan, sizes=()):
    return [call.kernel.split("_")[0] for call, _ in plan.launches(sizes)]


def encoder(path, length=5):
    net = Builder(x=[2, length, 16], mask=[2, length])
    mask = net.Mul(net.Sub(1.0, net.Cast(net.Unsqueeze("mask", [1, 2]), to=FLOAT)), -3e38)
    return net.save(path, bert_layer(net, "x", mask, 16, 2, 32), mask="int64")


def overflowing(path):
    """On inputs of about 100, its second layer passes float16's range, though its weights do not."""
    net = Builder(x=[4, 16])
    x = net.Relu(net.MatMul("x", net.random(16, 16)))
    x = net.LayerNormalization(net.Gemm(x, 4000 * net.random(16, 24)), net.random(24, low=0.5, high=1.5))
    return net.save(path, net.MatMul(x, net.random(24, 8)))


@pytest.mark.long
def test_an_encoder_fuses_as_in_float32_and_a_wholly_masked_row_stays_right(tmp_path, plans):
    path, mask = encoder(tmp_path / "m.onnx"), np.array([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]])
    assert dtypes(path) == ["float16"] * 7
    matches(path, {"x": normal(2, 5, 16), "mask": mask})
    assert [each for each in launches(plans[0]) if each != "generated"] == [
        *("dense", "attention", "dense", "norm", "dense", "dense", "norm")
    ]
    assert launches(plans[0]).count("generated") == 3  # the mask, and a cast at each end


def test_ranges_give_the_same_layers(tmp_path):
    path, shapes = encoder(tmp_path / "m.onnx", "length"), {"mask": (2, gt.Range(2, 8))}
    assert dtypes(path, shapes=shapes) == ["float16"] * 7


@pytest.mark.long
@pytest.mark.parametrize("fill", [-1e9, -3e38])
def test_scores_that_are_filled(fill, tmp_path):
    net = Builder(x=[1, 2, 4, 8], hidden=[1, 1, 4, 4])
    scores = net.Where("hidden", fill, net.MatMul("x", net.Transpose("x", perm=[0, 1, 3, 2])))
    path = net.save(tmp_path / "m.onnx", net.MatMul(net.Softmax(scores), "x"), hidden="bool")
    matches(path, {"x": normal(1, 2, 4, 8), "hidden": ~np.tri(4, k=-1, dtype=bool)[None, None]})


@pytest.mark.long
def test_a_norm_that_is_spelt_out_over_channels_keeps_its_squares_and_its_eps(tmp_path):
    net = Builder(x=[1, 8, 2, 2])
    x = net.Conv("x", net.random(8, 8, 1, 1))
    centred = net.Sub(x, net.ReduceMean(x, axes=[1]))
    spread = net.Sqrt(net.Add(net.ReduceMean(net.Mul(centred, centred), axes=[1]), 1e-12))
    path = net.save(tmp_path / "m.onnx", net.Conv(net.Div(centred, spread), net.random(8, 8, 1, 1)))
    assert dtypes(path) == ["float16"] * 2
    matches(path, {"x": normal(1, 8, 2, 2) * np.float32([[3000, 0], [1, 0.01]])})


@pytest.mark.long
def test_positions_and_angles_keep_their_precision(tmp_path):
    net = Builder(x=[3, 8], at=[3, 1])
    angles = net.MatMul(net.Cast("at", to=FLOAT), net.random(1, 8, low=0.5, high=1))
    x = net.MatMul("x", net.random(8, 8))
    turned = net.MatMul(net.Mul(x, net.Sin(angles)), net.random(8, 8))
    boxes = net.Add(net.Sigmoid(x), net.random(3, 8, low=4000, high=5000))
    path = net.save(tmp_path / "m.onnx", turned, net.Sub(boxes, net.Floor(boxes)), at="int64")
    assert dtypes(path) == ["float32", "float16", "float16"]
    matches(path, {"x": normal(3, 8), "at": np.array([[2049], [70001], [9999]])})


def test_a_sampling_grid_stays_in_float32(tmp_path):
    net = Builder(x=[1, 4, 2, 30], transform=[1, 3, 2])
    grid = net.Reshape(net.MatMul(net.random(1, 12, 3), "transform"), [1, 3, 4, 2])
    sampled = net.GridSample(net.Conv("x", net.random(4, 4, 1, 1)), grid)
    path = net.save(tmp_path / "m.onnx", net.Conv(sampled, net.random(4, 4, 1, 1)))
    assert dtypes(path) == ["float32", "float16", "float16"]


@pytest.mark.parametrize(
    ("factors", "wanted"),
    [
        ((1, 1e6, 1e-6, 1), ["float16", "float32", "float32", "float16"]),
        ((1e-8, 1, 1e8, 1), ["float32", "float32", "float32", "float16"]),
    ],
)
def test_weights_that_do_not_fit_keep_their_layers_in_float32(factors, wanted, tmp_path):
    net, x = Builder(x=[2, 8]), "x"
    for at, factor in enumerate(factors):
        x = net.MatMul(x, np.float32(factor) * net.random(8 + at, 9 + at))
    assert dtypes(net.save(tmp_path / "m.onnx", x)) == wanted


@pytest.mark.long
def test_a_batch_norm_is_folded_before_the_weights_are_rounded(tmp_path):
    net, x = Builder(x=[1, 8, 3, 3]), "x"
    for size in (1e6, 1e-8):
        parameters = (net.random(8, low=0.5, high=1.5), net.random(8), size * net.random(8))
        variance = size**2 * net.random(8, low=0.5, high=1.5)
        x = net.Relu(
            net.BatchNormalization(net.Conv(x, size * net.random(8, 8, 1, 1)), *parameters, variance, epsilon=0.0)
        )
    path = net.save(tmp_path / "m.onnx", x)
    assert dtypes(path) == ["float16"] * 2
    matches(path, {"x": normal(1, 8, 3, 3)})


def test_a_16_bit_file_is_left_as_it_is(tmp_path):
    net = Builder(x=[2, 8])
    wide = net.MatMul(net.Cast(net.MatMul("x", net.random(8, 8).astype("float16")), to=FLOAT), net.random(8, 8))
    path = net.save(tmp_path / "m.onnx", wide, x="float16")
    assert dtypes(path) == ["float16", "float32"]
    for dtype in ("bfloat16", "float32"):
        with pytest.raises(gt.Error, match="this one has float16 layers"):
            gt.load_tasks(path, dtype=dtype)


@pytest.mark.long
def test_a_decoder_has_a_float16_cache_and_as_many_launches(tmp_path, plans):
    path, shapes = decoders.optimum("llama", tmp_path), {"input_ids": (1, 1)}
    reference = decoders.Reference(path)
    steps = [reference.step(token) for token in (3, 7, 1)]
    options = {"dtype": "float16", "cache_length": 8, "samples": [steps[0][0]]}
    model = gt.load(None, "offline").model(path, shapes, **options)
    for inputs, _, (logits, *_) in steps:
        np.testing.assert_allclose(model.run(inputs)[0], logits, atol=5e-3 * np.abs(logits).max())
    assert plans[0].inputs[-1].dtype == "float16"
    assert launches(plans[0], (2,))[-7:] == ["projection", "attention", *["projection"] * 4, "generated"]


@pytest.mark.long
def test_samples_keep_the_layers_that_overflow_and_tell_the_error(tmp_path, caplog):
    path, inputs = overflowing(tmp_path / "m.onnx"), {"x": 100 * normal(4, 16)}
    assert dtypes(path) == ["float16"] * 4
    assert dtypes(path, samples=[{"x": normal(4, 16)}, inputs]) == ["float16", "float32", "float32", "float16"]
    assert "2 of 4 layers stay in float32: Gemm2_0, LayerNormalization3_0." in caplog.text
    error = matches(path, inputs, samples=[inputs])
    assert error / 3 < float(re.findall(r"'MatMul4_0' in float16: up to (\S+),", caplog.text)[-1]) < error * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": {"x": normal(4, 16)}}, "a list of one or more dicts"),
        ({"samples": []}, "a list of one or more dicts"),
        ({"samples": [{"y": normal(4, 16)}]}, r"sample 1 must have the inputs \['x'\]"),
        ({"samples": [{"x": normal(4, 16)}, {"x": np.ones((4, 16))}]}, "sample 2: .* of float32, not float64"),
        ({"samples": [{"x": normal(4, 15)}]}, r"sample 1: input 'x' has shape \[4, 16\]"),
        ({"samples": [{"x": normal(4, 16) * np.nan}]}, "holds a NaN"),
        ({"samples": [{"x": normal(4, 16)}], "dtype": None}, "give dtype float16 too"),
        ({"precision": "tf32"}, "is for float32, not float16"),
        ({"dtype": "int8"}, "dtype must be one of"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    path = overflowing(tmp_path / "m.onnx")
    for load in (gt.load_tasks, gt.load(None, "offline").model):
        with pytest.raises(gt.Error, match=message):
            load(path, **{"dtype": "float16"} | options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sample", "missing.npz"], "cannot read missing.npz"),
        (["--sample", "m.onnx"], "is not what numpy.savez"),
        (["--dtype", "float16,bfloat16"], "one dtype"),
        (["--records", "out/r.h5"], "lies inside"),
    ],
)
def test_the_command_refuses_before_it_tunes(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(overflowing(tmp_path / "m.onnx").parent)
    assert main(["tune", "m.onnx", "--export", "out", *flags]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


@pytest.mark.long
def test_one_command_gives_a_tuned_float16_export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(overflowing(tmp_path / "m.onnx").parent)
    np.savez("x.npz", **(inputs := {"x": 100 * normal(4, 16)}))
    command = "tune m.onnx --dtype float16 --sample x.npz --export out --runner offline --trials 4"
    assert main(command.split()) == 0
    assert "Exported m.onnx and" in capsys.readouterr().out
    kernels = json.loads((tmp_path / "out/manifest.json").read_text())["kernels"]
    assert [each["evidence"] for each in kernels if each["workload"]["op"] != "generated"] == ["estimated"] * 4
    [got], [wanted] = gt.load("out", "offline").model().run(inputs), onnx_runtime("m.onnx", inputs)
    np.testing.assert_allclose(got, wanted, atol=5e-3)
